//! Reads text as people save it.

/// Why some bytes are no text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it is not UTF-8 text; save it as UTF-8")]
pub struct NotText;

/// UTF-8, or UTF-16 behind a byte order mark. The mark is dropped, and Windows line ends become `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| match rest.as_chunks() {
        (pairs, []) => {
            String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok()
        }
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    Ok(text.ok_or(NotText)?.replace("\r\n", "\n"))
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        for bytes in [
            &b"\xc3\xa9\n"[..],
            b"\xef\xbb\xbf\xc3\xa9\r\n",
            b"\xff\xfe\xe9\0\n\0",
            b"\xfe\xff\0\xe9\0\n",
        ] {
            assert_eq!(decode(bytes).unwrap(), "é\n");
        }
        for bytes in [&b"\xe9\n"[..], b"a\0b\0", b"\xff\xfea"] {
            assert!(decode(bytes).is_err());
        }
    }
}
