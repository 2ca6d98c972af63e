//! WAV in its many forms. Compressed formats need an encoder, and are in `checks/`.

use super::{Error, RATE, Recording, Result};
use std::io::Cursor;

const INTEGERS: u16 = 1;
const FLOATS: u16 = 3;

/// `claimed` is the length that the header gives the samples.
fn wav(kind: u16, bits: u16, channels: u16, rate: u32, claimed: u32, samples: &[u8]) -> Vec<u8> {
    let block = channels * bits / 8;
    let fields: [&[u8]; 12] = [
        b"RIFF",
        &claimed.saturating_add(48).to_le_bytes(),
        b"WAVEodd!\x03\0\0\0abc\0fmt \x10\0\0\0",
        &kind.to_le_bytes(),
        &channels.to_le_bytes(),
        &rate.to_le_bytes(),
        &(rate * u32::from(block)).to_le_bytes(),
        &block.to_le_bytes(),
        &bits.to_le_bytes(),
        b"data",
        &claimed.to_le_bytes(),
        samples,
    ];
    fields.concat()
}

fn decode(file: Vec<u8>) -> Result<Vec<f32>> {
    let (mut recording, mut all) = (Recording::open(Cursor::new(file))?, Vec::new());
    while let samples @ [_, ..] = recording.peek(1000)? {
        let count = samples.len();
        all.extend(samples);
        recording.skip(count);
    }
    Ok(all)
}

#[test]
fn every_sample_type_is_scaled_alike_and_channels_are_averaged() {
    let (half, quarter) = (0.5f64.to_le_bytes(), (-0.25f64).to_le_bytes());
    let frames: [(u16, u16, &[u8]); 6] = [
        (INTEGERS, 8, &[0xc0, 0x60]),
        (INTEGERS, 16, &[0, 0x40, 0, 0xe0]),
        (INTEGERS, 24, &[0, 0, 0x40, 0, 0, 0xe0]),
        (INTEGERS, 32, &[0, 0, 0, 0x40, 0, 0, 0, 0xe0]),
        (FLOATS, 32, &[0, 0, 0, 0x3f, 0, 0, 0x80, 0xbe]),
        (FLOATS, 64, &[half, quarter].concat()),
    ];
    for ((kind, bits, pair), channels) in frames.into_iter().zip([2, 64, 6, 8, 18, 50]) {
        let samples = pair.repeat(2500 * usize::from(channels / 2));
        let file = wav(kind, bits, channels, RATE as u32, samples.len() as u32, &samples);
        assert_eq!(decode(file), Ok(vec![0.125; 2500]), "{bits} bits, {channels} channels");
    }
}

#[test]
fn a_streamed_header_is_believed_only_as_far_as_the_file_goes() {
    let lengths =
        |claimed| decode(wav(INTEGERS, 16, 1, 8000, claimed, &[1; 4001])).map(|s| s.len());
    for claimed in [0, 0x7fff_f000, 0x8000_0000, u32::MAX] {
        assert_eq!(lengths(claimed), Ok(4000), "{claimed:x}");
    }
    assert_eq!(lengths(2000), Ok(2000));
    assert_eq!(lengths(8000), Err(Error::CutShort));
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let file = wav(INTEGERS, 16, 1, 1000, 300, &[1; 300]);
    assert!(decode(file.clone()).is_ok());
    assert!((0..file.len()).all(|end| decode(file[..end].to_vec()).is_err()));
}

#[test]
fn each_fault_has_its_own_error() {
    let nan = f32::NAN.to_le_bytes().repeat(100);
    let five_hours = vec![0; 5 * 3600 * 1000];
    assert_eq!(decode(Vec::new()), Err(Error::Empty));
    assert_eq!(decode(b"%PDF-1.7\n".repeat(99)), Err(Error::UnknownFormat));
    assert_eq!(decode(wav(INTEGERS, 16, 1, 8000, 0, &[])), Err(Error::NoAudio));
    assert_eq!(decode(wav(INTEGERS, 16, 1, 8000, 0, &[1; 100])), Err(Error::TooShort));
    assert_eq!(decode(wav(INTEGERS, 8, 1, 1000, 0, &five_hours)), Err(Error::TooLong));
    assert!(matches!(decode(wav(FLOATS, 32, 1, 8000, 0, &nan)), Err(Error::Damaged(_))));
    assert!(matches!(decode(wav(INTEGERS, 8, 1, 1, 0, &[0; 9])), Err(Error::Unsupported(_))));
    assert!(decode(wav(INTEGERS, 16, 1, 0, 0, &[0; 8])).is_err());
    assert!(decode(wav(INTEGERS, 16, 0, 8000, 0, &[0; 8])).is_err());
}

#[test]
fn a_pair_with_one_channel_inverted_does_not_cancel() {
    let frames = [0, 0x40, 0, 0xc0].repeat(2500);
    let file = wav(INTEGERS, 16, 2, RATE as u32, frames.len() as u32, &frames);
    assert_eq!(decode(file), Ok(vec![0.5; 2500]));
}
