//! Images and files in a message, in any of the three APIs' spellings.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use kiln::Part;

use super::reader::Reader;
use crate::error::Result;
use crate::json::{Field, Object};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

impl Reader<'_> {
    pub(super) fn openai_image(&mut self, block: &Object) -> Result<Part> {
        if let Some(file) = block.field("file_id") {
            return Err(file.invalid("files are not stored here; send a data URL in image_url"));
        }
        let image: Field = block.required("image_url")?;
        if image.value.is_string() {
            return self.image_at(&image);
        }
        self.image_at(&image.read::<Object>()?.required("url")?)
    }

    pub(super) fn anthropic_image(&mut self, source: &Object) -> Result<Part> {
        if source.kind(&["base64", "url"])? == "url" {
            return self.image_at(&source.required("url")?);
        }
        image_in(&source.required("data")?)
    }

    fn image_at(&mut self, url: &Field) -> Result<Part> {
        if is_data_url(url.read()?) {
            return image_in(url);
        }
        if !self.served.model.info().takes_images {
            return Err(url.invalid("this model takes no images"));
        }
        let file = self.served.fetcher.fetch(url, &mut self.downloads, &self.served.memory)?;
        Ok(Part::Image(file.into()))
    }
}

/// Chat wraps the file's fields once more than Responses does.
pub(super) fn openai_file(block: &Object) -> Result<Part> {
    let file = block.optional("file")?.unwrap_or_else(|| block.clone());
    if let Some(elsewhere) = file.any_field(&["file_id", "file_url"]) {
        return Err(elsewhere.invalid("files are not stored or fetched here; send file_data"));
    }
    file_in(&file.required("file_data")?, file.optional("filename")?)
}

/// The text of a file that is sent as base64, under its name.
pub(super) fn file_in(data: &Field, name: Option<&str>) -> Result<Part> {
    if data.read::<&str>()?.starts_with("data:image/") {
        return image_in(data);
    }
    let bytes =
        decode(data.read()?).map_err(|reason| data.invalid(format!("the file {reason}")))?;
    if bytes.starts_with(b"%PDF-") {
        return Err(data.invalid("PDF is not supported; send its text"));
    }
    let text = kiln_media::text::decode(&bytes).map_err(|reason| data.invalid(reason))?;
    Ok(Part::Text(name.map_or(String::new(), |name| format!("{name}\n")) + &text))
}

pub fn image_in(data: &Field) -> Result<Part> {
    let file =
        decode(data.read()?).map_err(|reason| data.invalid(format!("the image {reason}")))?;
    Ok(Part::Image(file.into()))
}

fn is_data_url(text: &str) -> bool {
    text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

/// Base64, bare or in a data URL.
fn decode(mut data: &str) -> Result<Vec<u8>, String> {
    if is_data_url(data) {
        data = data.split_once(";base64,").ok_or("is in a data URL, which must be base64")?.1;
    }
    // Command-line encoders wrap their lines.
    let unwrapped = |_| BASE64.decode(data.split_ascii_whitespace().collect::<String>());
    BASE64
        .decode(data)
        .or_else(unwrapped)
        .map_err(|reason| format!("is not valid base64: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn base64_may_be_wrapped_unpadded_or_in_a_url() {
        for data in ["AQIDBA==", "AQID\r\nBA==\n", "AQIDBA", "DATA:a/b;base64,AQIDBA"] {
            assert_eq!(decode(data), Ok(vec![1, 2, 3, 4]));
        }
        assert!(decode("AQ*D").is_err());
    }
}
