//! Reads a file's header, which says what decoding would cost, and then decodes it.

use super::upright::{Upright, upright_size};
use super::{Error, Rows, Size, jpeg};
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};
use std::io::Cursor;

/// Above the 48 and 64 million of phone cameras.
pub(super) const MAX_PIXELS: usize = 70_000_000;
pub(super) const MAX_SIDE: usize = 65_535;

/// What a decoder may allocate for its row buffers, and for profiles and comments, which a small
/// file can inflate without end.
const INCIDENTAL_BYTES: u64 = 8 << 20;

/// What a file says of itself. It costs next to nothing to read, and is within the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Once it is turned upright.
    pub size: Size,
    /// The most memory that [`decode`] takes, its result included.
    pub decoding_bytes: u64,
}

impl Header {
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        let (format, mut decoder) = open(file)?;
        let (stored, output) = (stored_size(&decoder), decoder.total_bytes());
        let working = match format {
            // The decoder copies the file.
            ImageFormat::Jpeg => (file.len() + jpeg::coefficient_bytes(file, stored)?) as u64,
            // A frame, and the canvas that it is drawn on.
            ImageFormat::WebP => 3 * output,
            ImageFormat::Gif => output + output / 4,
            _ => 0,
        };
        Ok(Self {
            size: upright_size(stored, decoder.orientation()?),
            decoding_bytes: output + working + INCIDENTAL_BYTES,
        })
    }
}

/// The image, or the first frame of an animation: upright, and on white where it is transparent.
pub fn decode(file: &[u8]) -> Result<impl Rows + use<>, Error> {
    let (_, mut decoder) = open(file)?;
    let (stored, color) = (stored_size(&decoder), decoder.color_type());
    let orientation = decoder.orientation()?;
    let mut samples = vec![0; decoder.total_bytes() as usize];
    // A GIF's frame has a size of its own, which may be far above the file's.
    decoder.set_limits(allowing(INCIDENTAL_BYTES + decoder.total_bytes()))?;
    decoder.read_image(&mut samples)?;
    Ok(Upright { samples, color, stored, orientation })
}

fn open(file: &[u8]) -> Result<(ImageFormat, impl ImageDecoder), Error> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    let Ok(format @ (Png | Jpeg | WebP | Gif)) = image::guess_format(file) else {
        return Err(Error::UnknownFormat);
    };
    if format == Png {
        // Its decoder would give up on a huge size before it could be asked for it.
        png_size(file).map_or(Ok(()), check_size)?;
    }
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(allowing(INCIDENTAL_BYTES));
    let decoder = reader.into_decoder()?;
    check_size(stored_size(&decoder))?;
    Ok((format, decoder))
}

fn png_size(file: &[u8]) -> Option<Size> {
    let fields = file.get(12..)?.strip_prefix(b"IHDR")?;
    let field = |at| Some(u32::from_be_bytes(*fields.get(at..)?.first_chunk()?) as usize);
    Some([field(0)?, field(4)?])
}

fn stored_size(decoder: &impl ImageDecoder) -> Size {
    let (width, height) = decoder.dimensions();
    [width as usize, height as usize]
}

fn check_size([width, height]: Size) -> Result<(), Error> {
    if width == 0 || height == 0 {
        return Err(Error::Broken("it has no pixels".into()));
    }
    if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        return Err(Error::TooLarge { width, height });
    }
    Ok(())
}

fn allowing(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        Self::Broken(error.to_string().trim_end().into())
    }
}
