//! Which file of `kernels/formats` decodes each format.

use kiln_program::GgmlType::*;
use kiln_program::ggml::{IQ4_LEVELS, iq3_grid};
use kiln_program::{FloatType, Format};

/// The decoder, and the type of the format's floats.
pub fn decoder(format: Format) -> (&'static str, Option<FloatType>) {
    match format {
        Format::Float(float) => ("float", Some(float)),
        Format::Affine { scale_type, .. } => ("affine", Some(scale_type)),
        Format::Mxfp4 | Format::Mxfp8 | Format::Nvfp4 => ("microscaled", None),
        Format::Nvfp4F16 => ("microscaled", Some(FloatType::F16)),
        Format::Ggml(Q4_0 | Q5_0 | Q8_0 | Q4_K | Q5_K) => ("affine", Some(FloatType::F16)),
        Format::Ggml(Q2_K | Q3_K | Q6_K) => ("half_runs", None),
        Format::Ggml(IQ4_NL | IQ4_XS | IQ3_S) => ("codebook", None),
    }
}

/// Whether a run is codes of four bits with one scale and one bias.
pub fn is_affine4(format: Format) -> bool {
    decoder(format).0 == "affine" && format.bits() == 4
}

/// The table that the format's codes index. Most have none.
pub fn codebook(format: Format) -> Vec<u32> {
    match format {
        Format::Ggml(IQ4_NL | IQ4_XS) => IQ4_LEVELS.map(|level| f32::from(level).to_bits()).into(),
        Format::Ggml(IQ3_S) => iq3_grid().into(),
        _ => Vec::new(),
    }
}
