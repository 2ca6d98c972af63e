//! Turns and converts a decoded image as its rows are read, so that a photo is never copied.

use super::{CHANNELS, Rows, Size};
use image::ColorType;
use image::metadata::Orientation;

pub(super) struct Upright {
    /// As decoded: grey or RGB, with or without alpha, in 8 bits or 16 in the machine's order.
    pub samples: Vec<u8>,
    pub color: ColorType,
    pub stored: Size,
    pub orientation: Orientation,
}

/// How an upright image's pixel is found in the stored one.
struct Turn {
    /// Whether its rows are the stored columns.
    transposed: bool,
    /// For each axis of the stored image, whether it runs backwards.
    reversed: [bool; 2],
}

impl From<Orientation> for Turn {
    fn from(orientation: Orientation) -> Self {
        let (transposed, reversed) = match orientation {
            Orientation::NoTransforms => (false, [false, false]),
            Orientation::FlipHorizontal => (false, [true, false]),
            Orientation::FlipVertical => (false, [false, true]),
            Orientation::Rotate180 => (false, [true, true]),
            Orientation::Rotate90FlipH => (true, [false, false]),
            Orientation::Rotate270 => (true, [true, false]),
            Orientation::Rotate90 => (true, [false, true]),
            Orientation::Rotate270FlipH => (true, [true, true]),
        };
        Self { transposed, reversed }
    }
}

pub(super) fn upright_size([width, height]: Size, orientation: Orientation) -> Size {
    if Turn::from(orientation).transposed { [height, width] } else { [width, height] }
}

impl Rows for Upright {
    fn size(&self) -> Size {
        upright_size(self.stored, self.orientation)
    }

    fn read_row(&self, row: usize, out: &mut [u8]) {
        let Turn { transposed, reversed } = self.orientation.into();
        let pixel_bytes = usize::from(self.color.bytes_per_pixel());
        let channels = usize::from(self.color.channel_count());
        let sample_bytes = pixel_bytes / channels;
        let high_byte = if cfg!(target_endian = "little") { sample_bytes - 1 } else { 0 };
        let colors = if self.color.has_color() { [0, 1, 2] } else { [0; CHANNELS] };
        let alpha = self.color.has_alpha().then_some(channels - 1);
        for (column, out) in out.as_chunks_mut::<CHANNELS>().0.iter_mut().enumerate() {
            let place = if transposed { [row, column] } else { [column, row] };
            let along = |axis: usize| match reversed[axis] {
                true => self.stored[axis] - 1 - place[axis],
                false => place[axis],
            };
            let pixel = &self.samples[(along(1) * self.stored[0] + along(0)) * pixel_bytes..];
            let sample = |channel: usize| pixel[channel * sample_bytes + high_byte];
            *out = colors.map(sample);
            if let Some(alpha) = alpha.map(sample) {
                *out = out.map(|level| on_white(level, alpha));
            }
        }
    }
}

fn on_white(level: u8, alpha: u8) -> u8 {
    let ink = u32::from(u8::MAX - level) * u32::from(alpha);
    u8::MAX - ((ink + 127) / 255) as u8
}
