//! Decodes an image, resizes it and cuts out its views.

use super::expand::Placed;
use kiln_engine::ContentHash;
use kiln_media::image::{self, CHANNELS, Filter, Picture, Size};
use kiln_models::vision::{Resampling, View};
use sha2::{Digest, Sha256};

/// What the tower sees of one view.
pub(super) struct Seen {
    /// Of the pixels, so that the engine knows them again in a file of another format.
    pub hash: ContentHash,
    pub picture: Picture,
}

impl Placed {
    /// What the views take together.
    pub fn kept_bytes(&self) -> u64 {
        self.layout.views().map(|view| bytes_of(view.size)).sum()
    }

    /// What [`Placed::views`] takes beside that, at its peak.
    pub fn working_bytes(&self) -> u64 {
        let (mut source, mut source_bytes) = (self.header.size, self.header.decoding_bytes);
        let mut peak = 0;
        for &size in &self.layout.sizes {
            peak = peak.max(source_bytes + image::resize_bytes(source, size));
            (source, source_bytes) = (size, bytes_of(size));
        }
        peak
    }

    pub fn views(&self, resampling: Resampling) -> Result<Vec<Seen>, image::Error> {
        let filter = match resampling {
            Resampling::Lanczos => Filter::Lanczos,
            Resampling::Bilinear => Filter::Bilinear,
            Resampling::Bicubic => Filter::Bicubic,
        };
        let sizes = &self.layout.sizes;
        let mut picture = image::resize(&image::decode(&self.file)?, sizes[0], filter);
        let mut resized = 0;
        let mut see = |view: View| {
            while resized < view.resized {
                resized += 1;
                picture = image::resize(&picture, sizes[resized], filter);
            }
            Seen::new(picture.crop(view.corner, view.size), view.size)
        };
        Ok(self.layout.views().map(&mut see).collect())
    }
}

impl Seen {
    fn new(picture: Picture, [width, _]: Size) -> Self {
        let digest = Sha256::new().chain_update(width.to_le_bytes()).chain_update(picture.pixels());
        Self { hash: ContentHash(digest.finalize().into()), picture }
    }
}

fn bytes_of([width, height]: Size) -> u64 {
    (width * height * CHANNELS) as u64
}
