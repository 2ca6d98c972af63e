//! What a tower asks of the memory plan.

use kiln_media::image::CHANNELS;
use kiln_models::Model as Built;
use kiln_models::vision::Reading;
use kiln_program::Matrix;

/// Enough for a photo of 70 million pixels.
const MOST_DECODING_BYTES: u64 = 320_000_000;
/// Enough for a screenshot, beside the copies that resizing makes.
const LEAST_DECODING_BYTES: u64 = 16_000_000;
/// Enough for 80 screenshots of 1920x1080.
const MOST_KEPT_BYTES: u64 = 512_000_000;

/// All zeros for a model without a tower.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Allowance {
    /// The host memory for decoding and resizing, which is done to one image at a time.
    pub decoding_bytes: u64,
    /// The host memory for resized images: those of unfinished requests, and then recent ones.
    pub kept_bytes: u64,
    /// The most tokens of one image.
    pub rows: usize,
    /// The most that must be in one step.
    pub two_way_rows: usize,
}

impl Allowance {
    /// Images get at most a quarter of what the weights leave under the ceiling, unless that is too
    /// little for even one.
    pub fn new(built: &Built, ceiling: u64) -> Self {
        let Ok(tower) = &built.vision else { return Self::default() };
        let weights = built.network.matrices().into_iter().map(Matrix::bytes).sum();
        let room = ceiling.saturating_sub(weights);
        let largest = (tower.most_tokens * tower.token_side().pow(2) * CHANNELS) as u64;
        Self {
            decoding_bytes: (room / 6)
                .min(MOST_DECODING_BYTES)
                .max(LEAST_DECODING_BYTES + 3 * largest),
            kept_bytes: (room / 12).min(MOST_KEPT_BYTES).max(2 * largest),
            rows: tower.most_tokens,
            two_way_rows: if tower.reading == Reading::TwoWay { tower.most_tokens } else { 0 },
        }
    }

    pub fn host_bytes(&self) -> u64 {
        self.decoding_bytes + self.kept_bytes
    }
}
