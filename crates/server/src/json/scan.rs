//! One pass over JSON text, before any memory is spent on parsing it.

use crate::error::{ApiError, Result};
use crate::limits;

/// Checks the depth, and returns an upper bound on the number of values and keys.
///
/// Half a surrogate pair becomes U+FFFD. JavaScript clients send one when they cut a string short,
/// and a refusal would recur on every later turn of that conversation.
pub fn scan(text: &mut [u8]) -> Result<usize> {
    let (mut values, mut depth, mut at) = (1, 0usize, 0);
    while let Some(&byte) = text.get(at) {
        at += 1;
        match byte {
            b'"' => at = string_end(text, at),
            b'[' | b'{' => (values, depth) = (values + 1, depth + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => values += 1,
            _ => {}
        }
        if depth > limits::JSON_DEPTH {
            let reason = format!("the JSON is nested more than {} deep", limits::JSON_DEPTH);
            return Err(ApiError::invalid("body", reason));
        }
    }
    Ok(values)
}

fn string_end(text: &mut [u8], mut at: usize) -> usize {
    while at < text.len() {
        match text[at] {
            b'"' => break,
            b'\\' => at += mend_escape(&mut text[at..]),
            _ => at += 1,
        }
    }
    at + 1
}

/// Returns how many bytes to step over.
fn mend_escape(text: &mut [u8]) -> usize {
    match code_unit(text) {
        Some(0xD800..0xDC00) if matches!(code_unit(&text[6..]), Some(0xDC00..0xE000)) => 12,
        Some(0xD800..0xE000) => {
            text[..6].copy_from_slice(br"\uFFFD");
            6
        }
        _ => 2,
    }
}

fn code_unit(text: &[u8]) -> Option<u16> {
    let digits = text.strip_prefix(br"\u")?.get(..4)?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn string(json: &str) -> String {
        let mut text = json.as_bytes().to_vec();
        scan(&mut text).unwrap();
        serde_json::from_slice(&text).unwrap()
    }

    #[test]
    fn only_lone_surrogates_are_replaced() {
        assert_eq!(string(r#""\ud83d\ude00""#), "😀");
        assert_eq!(string(r#""a\ud83d""#), "a\u{fffd}");
        assert_eq!(string(r#""\ude00\ud83d\ud83d\ude00""#), "\u{fffd}\u{fffd}😀");
        assert_eq!(string(r#""\\ud83d""#), r"\ud83d");
    }

    #[test]
    fn punctuation_in_strings_is_not_structure() {
        let mut text = format!(r#"{{"a": ["\"{}", 1]}}"#, "[,".repeat(500)).into_bytes();
        assert_eq!(scan(&mut text), Ok(5));
    }

    #[test]
    fn depth_is_limited() {
        assert!(scan(&mut b"[".repeat(limits::JSON_DEPTH)).is_ok());
        assert!(scan(&mut b"[".repeat(limits::JSON_DEPTH + 1)).is_err());
    }

    #[test]
    fn text_cut_anywhere_is_left_for_the_parser() {
        let text = br#"{"a": "\ud83d\ude00\\"}"#;
        assert!((0..text.len()).all(|end| scan(&mut text[..end].to_vec()).is_ok()));
    }
}
