//! Walks a JPEG file from marker to marker, for what its decoder does not tell.

use super::{Error, Size};
use std::ops::RangeInclusive;

const MARKER: u8 = 0xff;
const START_OF_FRAME: RangeInclusive<u8> = 0xc0..=0xc2;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;

/// Even a blank block of 8x8 pixels takes a bit.
const MOST_PIXELS_IN_A_BYTE: usize = 8 * 64;

/// What the decoder keeps from one scan to the next. Fails unless the file is whole, because the
/// decoder would paint what is missing grey.
pub(super) fn coefficient_bytes(file: &[u8], [width, height]: Size) -> Result<usize, Error> {
    if file.len() < width * height / MOST_PIXELS_IN_A_BYTE {
        return Err(Error::Broken(format!(
            "it is too short for its size, {width}x{height} pixels"
        )));
    }
    let (mut rest, mut scans, mut samples) = (file, 0, 0);
    while let Some(start) = rest.iter().position(|&byte| byte == MARKER) {
        rest = &rest[start + 1..];
        match *rest {
            [END_OF_IMAGE, ..] => {
                return Ok(if scans > 1 { samples * size_of::<i16>() } else { 0 });
            }
            // Padding, an escaped byte of a scan, a restart or the start: none has a length.
            [MARKER | 0 | 0xd0..=0xd8, ..] => {}
            [kind, high, low, ..] => {
                scans += usize::from(kind == START_OF_SCAN);
                if START_OF_FRAME.contains(&kind) {
                    samples = samples.max(count_samples(rest, width * height).unwrap_or(0));
                }
                let length = usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(1 + length..).unwrap_or_default();
            }
            _ => break,
        }
    }
    Err(Error::Broken("the JPEG data is cut short".into()))
}

/// Colour often has fewer samples than brightness. A frame's header gives each component's share.
fn count_samples(frame: &[u8], pixels: usize) -> Option<usize> {
    let (&count, components) = frame.get(8..)?.split_first()?;
    let components = components.as_chunks::<3>().0.iter().take(count.into());
    let shares = components.map(|[_, factors, _]| usize::from((factors >> 4) * (factors & 0xf)));
    (pixels * shares.clone().sum::<usize>()).checked_div(shares.max()?)
}
