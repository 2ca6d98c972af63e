//! The content of a message: a string, or parts in any of the three APIs' spellings.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use kiln::Part;
use serde_json::Value;

use super::Reader;
use crate::error::Result;
use crate::json::{Field, Object};
use crate::limits;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Claude Code puts this line first in its system prompt, with a value that changes every time.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

impl Reader<'_> {
    pub fn content(&mut self, content: Option<Field>) -> Result<Vec<Part>> {
        let Some(content) = content else { return Ok(Vec::new()) };
        let mut parts = Vec::new();
        match content.value {
            Value::String(text) => parts.push(Part::Text(text.clone())),
            Value::Array(_) => {
                for item in content.read::<Vec<Field>>()? {
                    match item.value.as_str() {
                        Some(text) => parts.push(Part::Text(text.into())),
                        None => parts.extend(self.block(&item.read()?)?),
                    }
                }
            }
            _ => return Err(content.expected("a string or an array of parts")),
        }
        Ok(parts)
    }

    /// A block of an unknown type gives no parts.
    pub fn block(&mut self, block: &Object) -> Result<Vec<Part>> {
        let text = |key| Ok(vec![Part::Text(block.required(key)?)]);
        match block.required("type")? {
            "text" | "input_text" | "output_text" => text("text"),
            "refusal" => text("refusal"),
            "tool_reference" => text("tool_name"),
            "search_result" => self.titled(block, block.field("content")),
            "document" => self.document(block),
            "image_url" | "input_image" => Ok(vec![self.openai_image(block)?]),
            "image" => Ok(vec![self.anthropic_image(&block.required("source")?)?]),
            kind @ ("input_audio" | "audio_url" | "video_url" | "file" | "input_file") => {
                Err(block.invalid("type", format!("{kind} is not supported; send text or images")))
            }
            _ => Ok(Vec::new()),
        }
    }

    fn document(&mut self, block: &Object) -> Result<Vec<Part>> {
        let source: Object = block.required("source")?;
        match source.required("type")? {
            "text" => self.titled(block, source.field("data")),
            "content" => self.titled(block, source.field("content")),
            _ => Err(block.invalid("source", "a document must be text; PDF is not supported")),
        }
    }

    fn titled(&mut self, block: &Object, content: Option<Field>) -> Result<Vec<Part>> {
        let title = block.optional::<&str>("title")?.map(|title| Part::Text(format!("{title}\n")));
        Ok(title.into_iter().chain(self.content(content)?).collect())
    }

    fn openai_image(&mut self, block: &Object) -> Result<Part> {
        if let Some(file) = block.field("file_id") {
            return Err(file.invalid("files are not stored here; send a data URL in image_url"));
        }
        let image: Field = block.required("image_url")?;
        if image.value.is_string() {
            return self.image_at(&image);
        }
        self.image_at(&image.read::<Object>()?.required("url")?)
    }

    fn anthropic_image(&mut self, source: &Object) -> Result<Part> {
        if source.kind(&["base64", "url"])? == "url" {
            return self.image_at(&source.required("url")?);
        }
        let data: Field = source.required("data")?;
        decode_image(data.read()?).map_err(|reason| data.invalid(reason))
    }

    fn image_at(&mut self, url: &Field) -> Result<Part> {
        let text: &str = url.read()?;
        if text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
            let data = text.split_once(";base64,").map(|(_, data)| data);
            let data = data.ok_or_else(|| url.invalid("an image's data URL must be base64"))?;
            return decode_image(data).map_err(|reason| url.invalid(reason));
        }
        if !self.served.model.info().takes_images {
            return Err(url.invalid("this model takes no images"));
        }
        let file = self.served.fetcher.fetch(url, &mut self.downloads, &self.served.memory)?;
        Ok(Part::Image(file.into()))
    }
}

fn decode_image(data: &str) -> Result<Part, String> {
    // Command-line encoders wrap their lines.
    let unwrapped = |_| BASE64.decode(data.split_ascii_whitespace().collect::<String>());
    match BASE64.decode(data).or_else(unwrapped) {
        Ok(file) => Ok(Part::Image(file.into())),
        Err(reason) => Err(format!("the image is not valid base64: {reason}")),
    }
}

/// Drops the billing header, which would keep every prompt from matching the cache.
pub fn system_parts(parts: Vec<Part>) -> Vec<Part> {
    let keep = |part| match part {
        Part::Text(text) if text.trim_start().starts_with(BILLING_HEADER) => {
            let rest = text.trim_start().split_once('\n')?.1.trim_start();
            (!rest.is_empty()).then(|| Part::Text(rest.into()))
        }
        other => Some(other),
    };
    parts.into_iter().filter_map(keep).collect()
}

/// The `text` of each of a list's items, as paragraphs.
pub fn text_of(items: &[Object]) -> Result<String> {
    let texts = items.iter().filter_map(|item| item.optional::<&str>("text").transpose());
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n\n"))
}

/// The messages or items of a conversation.
pub fn non_empty_list<'a>(field: &Field<'a>) -> Result<Vec<Object<'a>>> {
    let items = field.list(limits::MESSAGES)?;
    if items.is_empty() { Err(field.invalid("must not be empty")) } else { Ok(items) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_billing_header_goes_and_the_text_after_it_stays() {
        let parts = |texts: &[&str]| texts.iter().map(|&text| Part::Text(text.into())).collect();
        let sent =
            ["x-anthropic-billing-header: a;", "One.", "x-anthropic-billing-header: b\nTwo."];
        let kept: Vec<Part> = parts(&["One.", "Two."]);
        assert_eq!(system_parts(parts(&sent)), kept);
    }

    #[test]
    fn base64_may_be_wrapped_or_unpadded() {
        for data in ["AQIDBA==", "AQID\r\nBA==\n", "AQIDBA"] {
            assert_eq!(decode_image(data), Ok(Part::Image([1, 2, 3, 4].into())));
        }
        assert!(decode_image("AQ*D").is_err());
    }
}
