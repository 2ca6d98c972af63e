//! From an image file to RGB pixels of a chosen size, as Pillow and torchvision would have them.

mod file;
mod jpeg;
mod resize;
mod upright;

pub use file::{Header, decode};
pub use resize::{Filter, resize, resize_bytes};

/// Red, green and blue, a byte each.
pub const CHANNELS: usize = 3;

/// Why a file gives no picture. Each message follows the name of the image.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is not a PNG, JPEG, WebP or GIF file")]
    UnknownFormat,
    #[error("cannot be decoded: {0}")]
    Broken(String),
    #[error(
        "is too large: it has {width}x{height} pixels, and the limit is {} million in all and {} \
         on a side",
        file::MAX_PIXELS / 1_000_000,
        file::MAX_SIDE
    )]
    TooLarge { width: usize, height: usize },
}

/// A width and a height, in pixels.
pub type Size = [usize; 2];

/// An image that can be read a row at a time.
pub trait Rows {
    fn size(&self) -> Size;

    /// Fills `out` with the RGB pixels of a row.
    fn read_row(&self, row: usize, out: &mut [u8]);
}

/// RGB pixels, row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Picture {
    size: Size,
    pixels: Vec<u8>,
}

impl Picture {
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// The part of that size whose top left corner is at `[left, top]`.
    #[must_use]
    pub fn crop(&self, [left, top]: Size, size: Size) -> Self {
        let [width, height] = size;
        let rows = (top..top + height).map(|row| &self.row(row)[left * CHANNELS..]);
        let rows: Vec<_> = rows.map(|row| &row[..width * CHANNELS]).collect();
        Self { size, pixels: rows.concat() }
    }

    /// Cuts it into squares, row by row, and drops what is left at the edges. A patch holds its
    /// pixels row by row, each channel as `level * scale + offset`.
    pub fn patches(&self, side: usize, scale: [f32; 3], offset: [f32; 3]) -> Vec<f32> {
        let [columns, rows] = self.size.map(|length| length / side);
        let (scale, offset) = (scale.repeat(side), offset.repeat(side));
        let mut patches = Vec::with_capacity(columns * rows * side * side * CHANNELS);
        for patch in 0..columns * rows {
            let (left, top) = (patch % columns * side, patch / columns * side);
            for row in top..top + side {
                let levels = self.row(row)[left * CHANNELS..].iter().zip(&scale).zip(&offset);
                patches.extend(levels.map(|((&level, a), b)| f32::from(level) * a + b));
            }
        }
        patches
    }

    fn row(&self, row: usize) -> &[u8] {
        let length = self.size[0] * CHANNELS;
        &self.pixels[row * length..][..length]
    }
}

impl Rows for Picture {
    fn size(&self) -> Size {
        self.size
    }

    fn read_row(&self, row: usize, out: &mut [u8]) {
        out.copy_from_slice(self.row(row));
    }
}

#[cfg(test)]
mod tests;
