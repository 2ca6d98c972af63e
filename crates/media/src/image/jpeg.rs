//! Checks that a JPEG file is whole, because its decoder would paint what is missing grey.

use super::{Error, Size};

const MARKER: u8 = 0xff;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;

/// Even a blank block of 8x8 pixels takes a bit.
const MOST_PIXELS_IN_A_BYTE: usize = 8 * 64;

/// Walks from marker to marker, up to the one that ends the image.
pub(super) fn count_scans(file: &[u8], [width, height]: Size) -> Result<usize, Error> {
    if file.len() < width * height / MOST_PIXELS_IN_A_BYTE {
        return Err(Error::Broken(format!(
            "it is too short for its size, {width}x{height} pixels"
        )));
    }
    let (mut rest, mut scans) = (file, 0);
    while let Some(start) = rest.iter().position(|&byte| byte == MARKER) {
        rest = &rest[start + 1..];
        match *rest {
            [END_OF_IMAGE, ..] => return Ok(scans),
            // Padding, an escaped byte of a scan, a restart or the start: none has a length.
            [MARKER | 0 | 0xd0..=0xd8, ..] => {}
            [kind, high, low, ..] => {
                scans += usize::from(kind == START_OF_SCAN);
                let length = usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(1 + length..).unwrap_or_default();
            }
            _ => break,
        }
    }
    Err(Error::Broken("the JPEG data is cut short".into()))
}
