//! The settings that all of transformers' image processors share.

use kiln_checkpoint::{Config, Result};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resampling {
    Lanczos,
    Bilinear,
    Bicubic,
}

/// How pixels are resized, and how they become numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pixels {
    pub resampling: Resampling,
    /// Each channel's level, from 0 to 255, is multiplied by its scale. Then its offset is added.
    pub scale: [f32; 3],
    pub offset: [f32; 3],
}

impl Pixels {
    pub(super) fn read(processor: &Config) -> Result<Self> {
        let config = processor.with_defaults(json!({
            "resample": 3, "do_rescale": true, "rescale_factor": 1.0 / 255.0, "do_normalize": true,
            "image_mean": 0.5, "image_std": 0.5,
        }));
        config.only("do_resize", true)?;
        let resampling = match config.get::<usize>("resample")? {
            1 => Resampling::Lanczos,
            2 => Resampling::Bilinear,
            3 => Resampling::Bicubic,
            _ => return Err(config.unsupported("resample", "1, 2 and 3")),
        };
        let rescale = if config.get("do_rescale")? { config.get("rescale_factor")? } else { 1.0 };
        let mut pixels = Self { resampling, scale: [rescale; 3], offset: [0.0; 3] };
        if config.get("do_normalize")? {
            let deviation = by_channel(&config, "image_std")?;
            if deviation.contains(&0.0) {
                return Err(config.error("image_std", "must not be 0"));
            }
            pixels = pixels.normalized(by_channel(&config, "image_mean")?, deviation);
        }
        Ok(pixels)
    }

    #[must_use]
    pub(super) fn normalized(mut self, mean: [f32; 3], deviation: [f32; 3]) -> Self {
        for channel in 0..3 {
            self.scale[channel] /= deviation[channel];
            self.offset[channel] = (self.offset[channel] - mean[channel]) / deviation[channel];
        }
        self
    }
}

fn by_channel(config: &Config, key: &str) -> Result<[f32; 3]> {
    match config.get::<Vec<f32>>(key)?[..] {
        [all] => Ok([all; 3]),
        [red, green, blue] => Ok([red, green, blue]),
        _ => Err(config.error(key, "must have one number, or three")),
    }
}
