//! Self-attention over a paged cache, with any number of key heads.

use super::decoder::{Decoder, Stream};
use super::linear::{Bias, affine, repeat, unfuse};
use super::norm::RmsNorms;
use super::rope::{RopeSettings, RopeSpan};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, Attention, HeadNorm, Rope, StoreKv, Visibility};
use kiln_program::{Builder, Cache, CacheId, CachedValue, Pool, Value};
use serde_json::json;
use std::sync::Arc;

/// The sizes of one layer's heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub count: usize,
    pub cached: usize,
    pub width: usize,
}

impl Heads {
    pub fn read(config: &Config) -> Result<Self> {
        let count = config.size("num_attention_heads")?;
        let cached = config.optional_size("num_key_value_heads")?.unwrap_or(count);
        if !count.is_multiple_of(cached) {
            let problem =
                format!("is {cached}, which does not divide num_attention_heads, {count}");
            return Err(config.error("num_key_value_heads", problem));
        }
        let implied = json!({"head_dim": config.size("hidden_size")? / count});
        Ok(Self { count, cached, width: config.with_defaults(implied).size("head_dim")? })
    }

    pub fn query_width(self) -> usize {
        self.count * self.width
    }

    pub fn key_width(self) -> usize {
        self.cached * self.width
    }
}

/// Everything about a layer's attention but its weights. [`SelfAttention::apply`] is the usual
/// layer; a family with another one puts it together from the same steps.
#[derive(Clone, Debug)]
pub struct SelfAttention {
    pub heads: Heads,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub rope: Arc<Rope>,
    pub pool: Pool,
    pub visibility: Visibility,
    pub input_bias: Bias,
    pub output_bias: Bias,
    pub output_name: &'static str,
    /// How each head of the query and of the key is normed, and their modules.
    pub head_norms: Option<(RmsNorms, [&'static str; 2])>,
}

impl SelfAttention {
    /// Full causal attention as the config describes it, with whole heads rotated.
    pub fn read(decoder: &Decoder) -> Result<Self> {
        Self::rotating(
            decoder,
            &decoder.rope,
            Heads::read(&decoder.config)?,
            RopeSettings::whole_span,
        )
    }

    /// As [`SelfAttention::read`], in a family that has `partial_rotary_factor`.
    pub fn read_partial(decoder: &Decoder) -> Result<Self> {
        Self::rotating(
            decoder,
            &decoder.rope,
            Heads::read(&decoder.config)?,
            RopeSettings::partial_span,
        )
    }

    pub fn rotating(
        decoder: &Decoder,
        rope: &RopeSettings,
        heads: Heads,
        span: fn(&RopeSettings, usize) -> Result<RopeSpan>,
    ) -> Result<Self> {
        let bias = Bias::from_flag(&decoder.config, "attention_bias")?;
        Ok(Self {
            heads,
            scale: (heads.width as f32).sqrt().recip(),
            rope: rope.build(span(rope, heads.width)?, decoder.context_length)?,
            soft_cap: None,
            pool: Pool::Full,
            visibility: Visibility::Causal,
            input_bias: bias,
            output_bias: bias,
            output_name: "o_proj",
            head_norms: None,
        })
    }

    #[must_use]
    pub fn with_head_norms(self, norms: RmsNorms) -> Self {
        Self { head_norms: Some((norms, ["q_norm", "k_norm"])), ..self }
    }

    #[must_use]
    pub fn without_positions(self) -> Self {
        Self { rope: Arc::new(Rope { rotations: Vec::new(), scale: 1.0 }), ..self }
    }

    #[must_use]
    pub fn in_pool(&self, pool: Pool) -> Self {
        Self { pool, ..self.clone() }
    }

    pub fn apply(&self, p: &mut Builder, module: &Weights, stream: Stream) -> Result<Value> {
        let attention = self.project(p, module, stream.normed)?;
        self.output(p, module, attention, stream.normed.width, Some(stream.residual))
    }

    /// Projects the input, caches its keys and values, and returns the op that attends to them.
    pub fn project(&self, p: &mut Builder, module: &Weights, input: Value) -> Result<Attention> {
        let parts = p.linears(input, self.projections(module, input)?)?;
        self.attend(p, module, parts)
    }

    /// To the query, the key and the value.
    pub fn projections(&self, module: &Weights, input: Value) -> Result<[Affine; 3]> {
        let query = self.projection(&module.at("q_proj"), self.heads.query_width(), input)?;
        let [key, value] = self.key_and_value(module, input)?;
        Ok([query, key, value])
    }

    /// As [`SelfAttention::project`], beside a `g_proj` with so many outputs. Also returns those,
    /// each repeated over its share of the heads' width.
    pub fn project_gated(
        &self,
        p: &mut Builder,
        module: &Weights,
        input: Value,
        gates: usize,
    ) -> Result<(Attention, Value)> {
        let [query, key, value] = self.projections(module, input)?;
        let gate = module.at_any("g_proj", &["gate_proj"]).matrix("", &[gates, input.width])?;
        let [query, key, value, gate] = p.linears(input, [query, key, value, gate.into()])?;
        let gate = if gates == query.width { gate } else { repeat(p, gate, query.width / gates)? };
        Ok((self.attend(p, module, [query, key, value])?, gate))
    }

    /// As [`SelfAttention::project`], where `q_proj` also gives each head a gate for its output.
    pub fn project_with_output_gate(
        &self,
        p: &mut Builder,
        module: &Weights,
        input: Value,
    ) -> Result<Attention> {
        let fused = self.projection(&module.at("q_proj"), 2 * self.heads.query_width(), input)?;
        let [query, gate] = unfuse(&fused, [self.heads.width; 2])?;
        let [key, value] = self.key_and_value(module, input)?;
        let [query, key, value, gate] = p.linears(input, [query, key, value, gate])?;
        Ok(Attention { gate: Some(gate), ..self.attend(p, module, [query, key, value])? })
    }

    pub fn projection(&self, module: &Weights, outputs: usize, input: Value) -> Result<Affine> {
        affine(module, &[outputs, input.width], self.input_bias)
    }

    pub fn key_and_value(&self, module: &Weights, input: Value) -> Result<[Affine; 2]> {
        let load = |name| self.projection(&module.at(name), self.heads.key_width(), input);
        Ok([load("k_proj")?, load("v_proj")?])
    }

    /// Caches the keys and values, and returns the op that attends to them.
    pub fn attend(
        &self,
        p: &mut Builder,
        module: &Weights,
        [query, key, value]: [Value; 3],
    ) -> Result<Attention> {
        let store = self.store(p, module, key, value)?;
        let attention = self.query(module, store.cache, query)?;
        p.store(store)?;
        Ok(attention)
    }

    /// Adds the layer's cache, and returns the op that writes to it.
    pub fn store(
        &self,
        p: &mut Builder,
        module: &Weights,
        key: Value,
        value: Value,
    ) -> Result<StoreKv> {
        let (pool, heads, key_width) = (p.pool(self.pool), self.heads.cached, self.heads.width);
        Ok(StoreKv {
            cache: p.cache(Cache { pool, heads, key_width, value: CachedValue::Separate }),
            key,
            value: Some(value),
            key_norm: self.head_norm(module, 1)?,
            value_norm: None,
            rope: self.rotation(),
        })
    }

    /// The op that attends to a cache, which may be another layer's.
    pub fn query(&self, module: &Weights, cache: CacheId, query: Value) -> Result<Attention> {
        Ok(Attention {
            query_norm: self.head_norm(module, 0)?,
            rope: self.rotation(),
            visibility: self.visibility,
            soft_cap: self.soft_cap,
            ..Attention::causal(cache, query, self.scale)
        })
    }

    /// Attends, and projects the result to `width`.
    pub fn output(
        &self,
        p: &mut Builder,
        module: &Weights,
        attention: Attention,
        width: usize,
        residual: Option<Value>,
    ) -> Result<Value> {
        let mixed = p.push(attention)?;
        let output = affine(&module.at(self.output_name), &[width, mixed.width], self.output_bias)?;
        Ok(p.linear(mixed, output, residual)?)
    }

    fn rotation(&self) -> Option<Arc<Rope>> {
        Some(self.rope.clone()).filter(|rope| !rope.rotations.is_empty())
    }

    fn head_norm(&self, module: &Weights, which: usize) -> Result<Option<HeadNorm>> {
        let load = |(norms, names): (RmsNorms, [&str; 2])| {
            norms.of_head(self.heads.width, &module.at(names[which]))
        };
        self.head_norms.map(load).transpose()
    }
}
