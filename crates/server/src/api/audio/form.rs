//! `multipart/form-data`, read in place so that an upload is in memory once.

use std::ops::Range;

use memchr::memmem;

use crate::error::{ApiError, Result};

const MOST_PARTS: usize = 64;
const LONGEST_HEADERS: usize = 8 << 10;

pub struct Form<'a> {
    body: &'a [u8],
    /// Each part's name, without the `[]` of a list, and where its content is.
    parts: Vec<(String, Range<usize>)>,
}

impl<'a> Form<'a> {
    pub fn parse(content_type: &str, body: &'a [u8]) -> Result<Self> {
        let is_form = content_type.to_ascii_lowercase().starts_with("multipart/form-data");
        let boundary =
            parameter(content_type, "boundary").filter(|_| is_form).ok_or_else(|| {
                ApiError::invalid("body", "must be multipart/form-data, with the audio as `file`")
            })?;
        let malformed = || ApiError::invalid("body", "the form is malformed or cut short");
        let delimiter = format!("\r\n--{boundary}");
        // The first one needs no line break before it.
        let first = memmem::find(body, &delimiter.as_bytes()[2..]).ok_or_else(malformed)?;
        let (mut start, mut parts) = (first + delimiter.len() - 2, Vec::new());
        while !body[start..].starts_with(b"--") {
            if parts.len() == MOST_PARTS {
                return Err(ApiError::invalid("body", format!("has over {MOST_PARTS} fields")));
            }
            let length =
                memmem::find(&body[start..], delimiter.as_bytes()).ok_or_else(malformed)?;
            let part = &body[start..start + length.min(LONGEST_HEADERS)];
            let headers = memmem::find(part, b"\r\n\r\n").ok_or_else(malformed)?;
            let name = name_in(&String::from_utf8_lossy(&part[..headers])).ok_or_else(malformed)?;
            parts.push((name, start + headers + 4..start + length));
            start += length + delimiter.len();
        }
        Ok(Self { body, parts })
    }

    /// Where the fields of that name are in the body.
    pub fn places(&self, name: &str) -> impl Iterator<Item = Range<usize>> {
        self.parts.iter().filter(move |(own, _)| own == name).map(|(_, place)| place.clone())
    }

    /// The values of a list. An empty one counts as unset.
    pub fn texts(&self, name: &str) -> Result<Vec<&'a str>> {
        let text = |place| {
            str::from_utf8(&self.body[place]).map_err(|_| ApiError::invalid(name, "must be UTF-8"))
        };
        self.places(name).filter(|place| !place.is_empty()).map(text).collect()
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>> {
        match self.texts(name)?[..] {
            [_, _, ..] => Err(ApiError::invalid(name, "is given more than once")),
            ref texts => Ok(texts.first().copied()),
        }
    }

    pub fn value<T: std::str::FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let wrong = |_| ApiError::invalid(name, format!("must be {expected}"));
        self.text(name)?.map(|text| text.trim().to_lowercase().parse().map_err(wrong)).transpose()
    }

    /// Whether that field is there, or a member of it such as `name[type]`.
    pub fn has(&self, name: &str) -> bool {
        self.parts.iter().any(|(own, _)| own.split('[').next() == Some(name))
    }
}

fn name_in(headers: &str) -> Option<String> {
    let is_disposition = |line: &&str| line.to_ascii_lowercase().starts_with("content-disposition");
    let name = parameter(headers.lines().find(is_disposition)?, "name")?;
    Some(name.strip_suffix("[]").unwrap_or(name).into())
}

fn parameter<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = header.split(';').filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::Form;

    const TYPE: &str = "Multipart/Form-Data; charset=utf-8; boundary=\"b=1\"";
    const BODY: &[u8] = b"--b=1\r\ncontent-disposition: form-data; name=kinds[]\r\n\r\nword\r\n\
        --b=1\r\nContent-Type: audio/wav\r\n\
        Content-Disposition: form-data; filename=\"\xff.wav\"; name=\"file\"\r\n\r\n\r\n--b\xff\r\n\
        --b=1\r\nContent-Disposition: form-data; name=\"language\"\r\n\r\n\r\n--b=1--";

    #[test]
    fn reads_lists_files_and_empty_fields() {
        let form = Form::parse(TYPE, BODY).unwrap();
        assert_eq!(form.texts("kinds").unwrap(), ["word"]);
        assert_eq!(&BODY[form.places("file").next().unwrap()], b"\r\n--b\xff");
        assert_eq!(form.text("language").unwrap(), None);
    }

    #[test]
    fn a_form_that_is_cut_anywhere_is_refused() {
        assert!((0..BODY.len()).all(|end| Form::parse(TYPE, &BODY[..end]).is_err()));
        assert!(Form::parse("application/json", BODY).is_err());
    }
}
