//! Weights for a bare shape. They are scaled so that activations stay near 1, and so that a row
//! depends mostly on its own token, which spreads the routing over the experts.

use crate::{Config, Error, Result};
use kiln_program::{FloatType, Format, GgmlType, Matrix, Random, Vector};

/// A mixer's output is much alike from one token to the next. At full strength it would send all
/// of a stream's tokens to the same few experts.
const MIXER_GAIN: f32 = 0.05;

/// A terabyte of 8-bit weights in one tensor: no machine holds that.
const MAX_MATRIX: usize = 1 << 40;
const MAX_VECTOR: usize = 1 << 26;

/// The types of a shape whose config has `gguf_type`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GgufMix {
    Only(GgmlType),
    /// As `llama-quantize` mixes Q4_K and Q6_K in a model of so many layers.
    Q4KM {
        layers: usize,
        tied: bool,
    },
}

impl GgufMix {
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let Some(name) = config.optional::<String>("gguf_type")? else { return Ok(None) };
        if name == "Q4_K_M" {
            let text =
                if config.has("text_config") { &config.section("text_config")? } else { config };
            let tied = config.flag("tie_word_embeddings")?;
            return Ok(Some(Self::Q4KM { layers: text.size("num_hidden_layers")?, tied }));
        }
        let known = GgmlType::ALL.map(GgmlType::name).join(", ");
        let kind = GgmlType::ALL.into_iter().find(|kind| kind.name() == name);
        let kind =
            kind.ok_or_else(|| config.unsupported("gguf_type", &format!("{known} and Q4_K_M")))?;
        Ok(Some(Self::Only(kind)))
    }

    pub fn format(self, module: &str, columns: usize) -> Format {
        let kind = match self {
            Self::Only(kind) => kind,
            Self::Q4KM { layers, tied } => {
                let layer = module.split('.').find_map(|step| step.parse::<usize>().ok());
                let is_sensitive = layer.is_some_and(|layer| {
                    layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
                });
                let finer = match module.rsplit('.').next() {
                    Some("v_proj" | "down_proj") => is_sensitive,
                    Some("embed_tokens") => tied,
                    name => name == Some("lm_head"),
                };
                if finer { GgmlType::Q6_K } else { GgmlType::Q4_K }
            }
        };
        let narrower = if kind.bits() > 5 { GgmlType::Q8_0 } else { GgmlType::Q5_0 };
        let fitting =
            [kind, narrower].into_iter().find(|kind| columns.is_multiple_of(kind.group()));
        fitting.map_or(Format::Float(FloatType::F16), Format::Ggml)
    }
}

pub(crate) fn matrix(name: &str, shape: &[usize], format: Format) -> Result<Matrix> {
    let (numbers, columns) = (count(name, shape, MAX_MATRIX)?, shape[shape.len() - 1]);
    let ends_a_mixer = name.ends_with("o_proj.weight") || name.ends_with("out_proj.weight");
    let deviation = if ends_a_mixer { MIXER_GAIN } else { 1.0 } / (columns as f32).sqrt();
    Ok(Matrix::random(name, [numbers / columns, columns], format, deviation)?)
}

pub(crate) fn vector(name: &str, shape: &[usize]) -> Result<Vector> {
    let (mean, deviation) = match shape {
        _ if name.ends_with("A_log") => (-1.0, 1.0),
        _ if name.ends_with("bias") => (0.0, 0.01),
        // Its gates halve what it passes on.
        _ if name.ends_with("hc_norm.weight") => (2.0, 0.2),
        [_] => (1.0, 0.1),
        _ => (0.0, 0.5),
    };
    Ok(Random::named(name).vector(count(name, shape, MAX_VECTOR)?, mean, deviation))
}

fn count(name: &str, shape: &[usize], most: usize) -> Result<usize> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    let impossible = || Error::tensor(name, format!("cannot have the shape {shape:?}"));
    count.filter(|count| (1..=most).contains(count)).ok_or_else(impossible)
}
