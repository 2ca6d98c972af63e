//! The numbers by which GGUF names a tensor's type.

use kiln_program::GgmlType::*;
use kiln_program::{FloatType, Format};

/// The error is the name of a type that Kiln lacks.
pub(super) fn format(id: u32) -> Result<Format, String> {
    let lacked = |name: &str| Err(name.into());
    match id {
        0 => Ok(Format::Float(FloatType::F32)),
        1 => Ok(Format::Float(FloatType::F16)),
        2 => Ok(Format::Ggml(Q4_0)),
        3 => Ok(Format::Q4_1),
        6 => Ok(Format::Ggml(Q5_0)),
        7 => Ok(Format::Q5_1),
        8 => Ok(Format::Ggml(Q8_0)),
        9 => lacked("Q8_1"),
        10 => Ok(Format::Ggml(Q2_K)),
        11 => Ok(Format::Ggml(Q3_K)),
        12 => Ok(Format::Ggml(Q4_K)),
        13 => Ok(Format::Ggml(Q5_K)),
        14 => Ok(Format::Ggml(Q6_K)),
        15 => lacked("Q8_K"),
        16 => lacked("IQ2_XXS"),
        17 => lacked("IQ2_XS"),
        18 => lacked("IQ3_XXS"),
        19 => lacked("IQ1_S"),
        20 => Ok(Format::Ggml(IQ4_NL)),
        21 => Ok(Format::Ggml(IQ3_S)),
        22 => lacked("IQ2_S"),
        23 => Ok(Format::Ggml(IQ4_XS)),
        24..=28 => lacked(["I8", "I16", "I32", "I64", "F64"][id as usize - 24]),
        29 => lacked("IQ1_M"),
        30 => Ok(Format::Float(FloatType::Bf16)),
        34 => lacked("TQ1_0"),
        35 => lacked("TQ2_0"),
        39 => Ok(Format::Mxfp4),
        40..=43 => lacked(["NVFP4", "Q1_0", "Q2_0", "F8_E4M3"][id as usize - 40]),
        _ => Err(format!("number {id}")),
    }
}
