//! What the programs of all towers are made of.

use super::tower::{Encoder, MERGED_PATCHES, STORED_ROWS};
use crate::blocks::attention::Heads;
use crate::blocks::encoder::{self, kernel};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, GatherRows, Join, Rope, Rotation, StoreMedia};
use kiln_program::{Builder, Matrix, NetworkBuilder, Space, Value};
use serde_json::json;
use std::sync::Arc;

pub(super) const CHANNELS: usize = 3;

/// The sizes that a tower's buffers follow from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub patch: usize,
    pub merge: usize,
    /// Of the largest view.
    pub patches: usize,
    pub heads: Heads,
}

/// A tower's program as it is built.
pub(super) struct TowerBuilder<'a> {
    pub p: Builder<'a>,
    pub encoder: Encoder,
    /// The pixels of each patch.
    pub patches: Value,
    tokens: Space,
}

impl<'a> TowerBuilder<'a> {
    pub fn new(network: &'a mut NetworkBuilder, shape: Shape) -> Self {
        let Shape { patch, merge, patches, heads } = shape;
        let mut p = network.encoder(patches);
        let cache = encoder::Heads::scratch(&mut p, patches, heads.cached, heads.width);
        Self {
            encoder: Encoder { program: p.id(), cache, patch, merge },
            patches: p.input(Space::Step, patch * patch * CHANNELS),
            tokens: p.extra_space(patches / (merge * merge)),
            p,
        }
    }

    /// Lets every patch attend to all.
    pub fn attend(
        &mut self,
        [query, key, value]: [Value; 3],
        rope: Option<&Arc<Rope>>,
    ) -> Result<Value> {
        self.encoder.cache.store(&mut self.p, [key, value], rope.cloned())?;
        self.encoder.cache.attend(&mut self.p, query, rope.cloned())
    }

    /// Makes a token of each square of patches.
    pub fn merge(&mut self, input: Value, join: Join) -> Result<Value> {
        let (space, taps) = (self.tokens, self.encoder.merge.pow(2));
        Ok(self.p.push(GatherRows { input, space, table: MERGED_PATCHES, taps, join })?)
    }

    /// Hands tokens to the decoder: output 0 as its embeddings, and output `n` after `n` layers.
    pub fn output(&mut self, index: usize, input: Value) -> Result<()> {
        Ok(self.p.store(StoreMedia { input, table: STORED_ROWS, column: index * input.width })?)
    }
}

/// A convolution over frames, as a linear layer over one patch of an image. The tower sees an image
/// as a video of equal frames, so their kernels add up.
pub(super) fn over_equal_frames(
    module: &Weights,
    outputs: usize,
    frames: usize,
    patch: usize,
) -> Result<Affine> {
    let Affine { weight, bias } = kernel(module, outputs, CHANNELS, &[frames, patch, patch])?;
    let (kernels, inputs) = (weight.read(0..outputs)?.decode(), weight.columns() / frames);
    let summed = kernels.chunks(weight.columns()).flat_map(|kernel| {
        (0..inputs).map(move |input| kernel[input..].iter().step_by(inputs).sum::<f32>())
    });
    Ok(Affine {
        weight: Matrix::from_f32(weight.name(), [outputs, inputs], summed.collect())?,
        bias,
    })
}

/// Heads that split the width evenly. `key` names their number.
pub(super) fn even_heads(config: &Config, key: &str) -> Result<Heads> {
    let (width, count) = (config.size("hidden_size")?, config.size(key)?);
    if !width.is_multiple_of(count) {
        return Err(config.error(key, format!("does not divide hidden_size, {width}")));
    }
    Ok(Heads { count, cached: count, width: width / count })
}

/// Rotates half of each head by a patch's column (axis 0) and half by its row (axis 1). `pair_of`
/// gives the numbers that an axis turns at its `n`th frequency, of a quarter of a head's width.
pub(super) fn axial_rope(
    config: &Config,
    default_base: f64,
    heads: Heads,
    pair_of: impl Fn(usize, usize) -> [usize; 2],
) -> Result<Arc<Rope>> {
    let section = config.section("rope_parameters")?;
    let base = config.optional("rope_theta")?.unwrap_or(default_base);
    let base = section.with_defaults(json!({"rope_theta": base})).positive("rope_theta")?;
    if section.only("rope_type", "default").is_err() {
        section.only("rope_type", "axial")?;
    }
    if !heads.width.is_multiple_of(4) {
        return Err(config.error("hidden_size", "must give each head a multiple of 4 numbers"));
    }
    let quarter = heads.width / 4;
    let rotation = |[index, axis]: [usize; 2]| {
        let [first, second] = pair_of(axis, index);
        let frequency = base.powf(-(index as f64) / quarter as f64) as f32;
        Rotation { first, second, frequency, axis }
    };
    Ok(Arc::new(Rope { rotations: super::cells([quarter, 2]).map(rotation).collect(), scale: 1.0 }))
}
