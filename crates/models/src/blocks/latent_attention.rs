//! Multi-head latent attention, in its absorbed form.
//!
//! The cache holds one latent and one rotated key for each token. Each query head is carried into
//! the latent's space, all heads attend over that one cached head, and each result is carried back.

use super::decoder::{Decoder, Stream};
use super::linear::{Bias, affine, unfuse};
use super::norm::RmsNorms;
use super::rope::{Pairing, RopeSpan};
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{Attention, HeadLinear, Rope, StoreKv};
use kiln_program::{Builder, Cache, CachedValue, Matrix, Pool, Value};
use serde_json::json;
use std::sync::Arc;

/// The norms of the two latents do not follow `rms_norm_eps`.
const LATENT_EPS: f32 = 1e-6;

/// The canonical form of the matrices that expand the latent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expansion {
    /// As `kv_b_proj`.
    Fused,
    /// As `embed_q` and `unembed_out`.
    Split,
}

pub struct LatentAttention {
    heads: usize,
    query_rank: Option<usize>,
    rank: usize,
    /// The part of a key that comes from the latent, and the part that is rotated.
    content_width: usize,
    position_width: usize,
    value_width: usize,
    scale: f32,
    rope: Arc<Rope>,
    bias: Bias,
    layout: Expansion,
}

impl LatentAttention {
    pub fn read(decoder: &Decoder, layout: Expansion) -> Result<Self> {
        let config = decoder.config.with_defaults(json!({
            "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "rope_interleave": true,
        }));
        let (rank, content_width) =
            (config.size("kv_lora_rank")?, config.size("qk_nope_head_dim")?);
        let position_width = config.size("qk_rope_head_dim")?;
        let pairing =
            if config.flag("rope_interleave")? { Pairing::Neighbours } else { Pairing::Halves };
        let span = RopeSpan { start: rank, pairing, ..decoder.rope.whole_span(position_width)? };
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            query_rank: config.optional_size("q_lora_rank")?,
            rank,
            content_width,
            position_width,
            value_width: config.size("v_head_dim")?,
            scale: decoder.rope.score_factor()? / ((content_width + position_width) as f32).sqrt(),
            rope: decoder.rope.build(span, decoder.context_length)?,
            bias: Bias::from_flag(&config, "attention_bias")?,
            layout,
        })
    }

    pub fn apply(&self, p: &mut Builder, module: &Weights, x: Stream) -> Result<Value> {
        let Self { heads, rank, position_width, .. } = *self;
        let (query, latent) = self.project(p, module, x.normed)?;
        let (into_latent, from_latent) = self.head_matrices(module)?;
        let query = p.push(HeadLinear {
            input: query,
            weight: into_latent,
            heads,
            carried: position_width,
        })?;

        let (pool, value) = (p.pool(Pool::Full), CachedValue::KeyPrefix(rank));
        let cache = p.cache(Cache { pool, heads: 1, key_width: latent.width, value });
        let key_norm =
            Some(RmsNorms::plain(LATENT_EPS).of_head(rank, &module.at("kv_a_layernorm"))?);
        let rope = Some(self.rope.clone());
        p.store(StoreKv {
            cache,
            key: latent,
            value: None,
            key_norm,
            value_norm: None,
            rope: rope.clone(),
        })?;
        let mixed = p.push(Attention { rope, ..Attention::causal(cache, query, self.scale) })?;

        let mixed = p.push(HeadLinear { input: mixed, weight: from_latent, heads, carried: 0 })?;
        let output = affine(&module.at("o_proj"), &[x.normed.width, mixed.width], self.bias)?;
        Ok(p.linear(mixed, output, Some(x.residual))?)
    }

    /// The query, and the latent with its rotated key.
    fn project(&self, p: &mut Builder, module: &Weights, input: Value) -> Result<(Value, Value)> {
        let load = |name, outputs, bias| affine(&module.at(name), &[outputs, input.width], bias);
        let latent = load("kv_a_proj_with_mqa", self.rank + self.position_width, self.bias)?;
        let query_width = self.heads * (self.content_width + self.position_width);
        let Some(query_rank) = self.query_rank else {
            return Ok(p
                .linears(input, [load("q_proj", query_width, Bias::Without)?, latent])?
                .into());
        };
        let [query, latent] =
            p.linears(input, [load("q_a_proj", query_rank, self.bias)?, latent])?;
        let query = p.push(RmsNorms::plain(LATENT_EPS).of(query, &module.at("q_a_layernorm"))?)?;
        Ok((p.linear(query, module.matrix("q_b_proj", &[query_width, query_rank])?, None)?, latent))
    }

    /// Each head's matrices into the latent's space and out of it.
    fn head_matrices(&self, module: &Weights) -> Result<(Matrix, Matrix)> {
        let Self { heads, rank, content_width, value_width, .. } = *self;
        let (into_shape, from_shape) = ([heads, rank, content_width], [heads, value_width, rank]);
        if module.has("embed_q") || module.is_random() {
            return Ok((
                module.matrix("embed_q", &into_shape)?,
                module.matrix("unembed_out", &from_shape)?,
            ));
        }
        let stored =
            if self.layout == Expansion::Split { module.as_stored() } else { module.clone() };
        let fused = stored.matrix("kv_b_proj", &[heads * (content_width + value_width), rank])?;
        let [keys, values] = unfuse(&fused.into(), [content_width, value_width])?;
        let (into_latent, from_latent) =
            (keys.weight.transpose_blocks(content_width)?, values.weight);
        if self.layout == Expansion::Split {
            module.define_matrix("embed_q", &into_shape, &into_latent);
            module.define_matrix("unembed_out", &from_shape, &from_latent);
        }
        Ok((into_latent, from_latent))
    }
}
