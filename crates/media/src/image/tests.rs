//! Against Pillow and torchvision, as `scripts/make_image_fixtures.py` recorded them.

use super::*;
use serde_json::Value;

fn recorded(section: &str) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("../../fixtures/images.json")).unwrap();
    all[section].as_array().unwrap().clone()
}

fn bytes(hex: &Value) -> Vec<u8> {
    let hex = hex.as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn expected(case: &Value) -> Picture {
    let size = serde_json::from_value(case["size"].clone()).unwrap();
    Picture { size, pixels: bytes(&case["pixels"]) }
}

fn file(name: &str) -> Vec<u8> {
    bytes(&recorded("decoded").iter().find(|case| case["name"] == name).unwrap()["file"])
}

fn read(file: &[u8]) -> Result<Picture, Error> {
    let size = Header::read(file)?.size;
    Ok(resize(&decode(file)?, size, Filter::Bilinear))
}

#[test]
fn every_kind_of_file_gives_pillows_pixels() {
    for case in recorded("decoded") {
        let (name, expected) = (case["name"].as_str().unwrap(), expected(&case));
        let found = read(&bytes(&case["file"])).unwrap();
        assert_eq!(found, expected, "{name}");
    }
}

/// Pillow clips such a file to white, which is of no use to a model.
#[test]
fn grey_of_16_bits_is_scaled() {
    let grey = ::image::ImageBuffer::<::image::Luma<u16>, _>::from_raw(2, 1, vec![0x12ff, 0xfe01]);
    let mut file = std::io::Cursor::new(Vec::new());
    grey.unwrap().write_to(&mut file, ::image::ImageFormat::Png).unwrap();
    assert_eq!(read(file.get_ref()).unwrap().pixels, [0x12, 0x12, 0x12, 0xfe, 0xfe, 0xfe]);
}

#[test]
fn resizing_gives_torchvisions_bytes() {
    let plain = read(&file("plain.png")).unwrap();
    for case in recorded("resized") {
        let filter = match case["filter"].as_str().unwrap() {
            "bilinear" => Filter::Bilinear,
            "bicubic" => Filter::Bicubic,
            _ => Filter::Lanczos,
        };
        let expected = expected(&case);
        assert_eq!(resize(&plain, expected.size, filter), expected, "{filter:?}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_or_complete() {
    for case in recorded("decoded") {
        let file = bytes(&case["file"]);
        let whole = read(&file).unwrap();
        for length in 0..file.len() {
            let outcome = read(&file[..length]).ok();
            assert!(outcome.is_none_or(|cut| cut == whole), "{} at {length}", case["name"]);
        }
    }
}

#[test]
fn a_huge_size_is_refused_from_the_header() {
    let claiming = |name, at: usize, size: &[u8]| {
        let mut file = file(name);
        file[at..at + size.len()].copy_from_slice(size);
        Header::read(&file)
    };
    let too_large = |side| Err(Error::TooLarge { width: side, height: side });
    assert_eq!(claiming("plain.png", 16, &[0x7f; 8]), too_large(0x7f7f_7f7f));
    assert_eq!(claiming("animated.gif", 6, &[0xff; 4]), too_large(0xffff));

    let frame = file("grey.jpg").windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    assert!(claiming("grey.jpg", frame + 5, &[0xf0; 4]).is_err());
    let within_limits = claiming("grey.jpg", frame + 5, &[0x10; 4]).unwrap_err();
    assert!(within_limits.to_string().contains("too short for its size, 4112x4112"));
}

#[test]
fn only_a_jpeg_of_several_scans_needs_room_for_its_coefficients() {
    assert_eq!(jpeg::coefficient_bytes(&file("progressive.jpg"), [18, 12]), Ok(18 * 12 * 3 * 2));
    assert_eq!(jpeg::coefficient_bytes(&file("phone.jpg"), [18, 12]), Ok(0));
}

#[test]
fn other_formats_are_refused() {
    for file in [&b""[..], b"BM and a bitmap", b"<svg/>"] {
        assert_eq!(Header::read(file), Err(Error::UnknownFormat));
    }
}
