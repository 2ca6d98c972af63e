//! Layers that carry a state from token to token.

use super::decoder::Stream;
use super::linear::{Bias, affine, unfuse};
use super::mlp::activation;
use super::norm::RmsNorms;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, CausalConvolution, GatedDelta, Norm};
use kiln_program::{Activation, Builder, State, Value};

/// A depthwise convolution over each token and those just before it.
#[derive(Clone, Copy, Debug)]
pub struct ShortConvolution {
    pub taps: usize,
    pub bias: Bias,
    pub activation: Activation,
}

impl ShortConvolution {
    /// Hugging Face's layout has `[channels, 1, taps]`, and MLX's has `[channels, taps, 1]`.
    pub fn has_taps_last(module: &Weights) -> bool {
        matches!(module.shape("weight"), Some([_, 1, _]))
    }

    pub fn apply(&self, p: &mut Builder, module: &Weights, input: Value) -> Result<Value> {
        self.dilated(p, module, input, 1)
    }

    /// With its taps so many tokens apart.
    pub fn dilated(
        &self,
        p: &mut Builder,
        module: &Weights,
        input: Value,
        dilation: usize,
    ) -> Result<Value> {
        let (channels, taps) = (input.width, self.taps);
        let shape =
            if Self::has_taps_last(module) { [channels, 1, taps] } else { [channels, taps, 1] };
        let weight = module.vector("weight", &shape)?;
        module.define_vector("weight", &[channels, taps, 1], &weight);
        let bias =
            (self.bias == Bias::With).then(|| module.vector("bias", &[channels])).transpose()?;
        let reach = (taps - 1) * dilation + 1;
        let spaced = |own| (0..reach).map(move |at| tap_at(own, at, dilation));
        let weight = weight.chunks(taps).flat_map(spaced).collect();
        let state = p.state(State::Convolution { channels, taps: reach });
        Ok(p.push(CausalConvolution { state, input, weight, bias, activation: self.activation })?)
    }
}

fn tap_at(taps: &[f32], at: usize, dilation: usize) -> f32 {
    if at.is_multiple_of(dilation) { taps[at / dilation] } else { 0.0 }
}

/// How a Gated DeltaNet's input projections are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaInputs {
    /// Qwen3.5's four modules.
    Apart,
    /// Qwen3-Next's two, whose rows go by key head.
    ByKeyHead,
}

#[derive(Clone, Copy, Debug)]
pub struct GatedDeltaNet {
    key_heads: usize,
    value_heads: usize,
    key_width: usize,
    value_width: usize,
    convolution: ShortConvolution,
    inputs: DeltaInputs,
    /// See [`GatedDelta::tiled`]. llama.cpp's converter puts Qwen3.5's heads in that order.
    tiled: bool,
    norms: RmsNorms,
    /// Of the output's gate.
    pub gating: Activation,
}

impl GatedDeltaNet {
    pub fn read(config: &Config, inputs: DeltaInputs, eps: f32) -> Result<Self> {
        let key_heads = config.size("linear_num_key_heads")?;
        let value_heads = config.size("linear_num_value_heads")?;
        if !value_heads.is_multiple_of(key_heads) {
            return Err(config.error("linear_num_key_heads", "must divide linear_num_value_heads"));
        }
        let convolution = ShortConvolution {
            taps: config.size("linear_conv_kernel_dim")?,
            bias: Bias::Without,
            activation: activation(config, "hidden_act")?,
        };
        Ok(Self {
            key_heads,
            value_heads,
            key_width: config.size("linear_key_head_dim")?,
            value_width: config.size("linear_value_head_dim")?,
            convolution,
            inputs,
            tiled: config.flag("linear_value_heads_tiled")?,
            norms: RmsNorms::plain(eps),
            gating: Activation::Silu,
        })
    }

    pub fn apply(&self, p: &mut Builder, module: &Weights, stream: Stream) -> Result<Value> {
        self.run(p, module, stream.normed, Some(stream.residual))
    }

    pub fn run(
        &self,
        p: &mut Builder,
        module: &Weights,
        input: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let Self { key_heads, value_heads, key_width, value_width, .. } = *self;
        let (keys, values, width) = (key_heads * key_width, value_heads * value_width, input.width);
        let [mixed, gate, beta, decay] = p.linears(input, self.projections(module, width)?)?;
        let mixed = self.convolution.apply(p, &module.at("conv1d"), mixed)?;
        let delta = GatedDelta {
            state: p.state(State::Delta { key_heads, value_heads, key_width, value_width }),
            query: mixed.columns(0, keys),
            key: mixed.columns(keys, keys),
            value: mixed.columns(2 * keys, values),
            decay,
            beta,
            decay_rate: module
                .vector("A_log", &[value_heads])?
                .iter()
                .map(|log| log.exp())
                .collect(),
            decay_bias: module.vector("dt_bias", &[value_heads])?,
            tiled: self.tiled,
        };
        let recalled = p.push(delta)?;
        let norm = self.norms.of_groups(recalled, value_width, &module.at("norm"))?;
        let gated = p.push(Norm { gate: Some(gate), gating: self.gating, ..norm })?;
        Ok(p.linear(gated, module.matrix("out_proj", &[width, values])?, residual)?)
    }

    /// To the query, key and value together; to the output's gate; to beta; and to the decay.
    fn projections(&self, module: &Weights, width: usize) -> Result<[Affine; 4]> {
        let Self { key_heads, value_heads, key_width, value_width, .. } = *self;
        let (keys, values) = (key_heads * key_width, value_heads * value_width);
        let load = |name, outputs| affine(&module.at(name), &[outputs, width], Bias::Without);
        if self.inputs == DeltaInputs::Apart || module.has("in_proj_qkv") {
            let (mixed, gate) =
                (load("in_proj_qkv", 2 * keys + values)?, load("in_proj_z", values)?);
            return Ok([
                mixed,
                gate,
                load("in_proj_b", value_heads)?,
                load("in_proj_a", value_heads)?,
            ]);
        }
        let (share, fused) = (value_heads / key_heads, load("in_proj_qkvz", 2 * (keys + values))?);
        let [query, key, value, gate] =
            unfuse(&fused, [key_width, key_width, share * value_width, share * value_width])?;
        let [beta, decay] = unfuse(&load("in_proj_ba", 2 * value_heads)?, [share, share])?;
        let mixed = kiln_program::Matrix::stack(vec![query.weight, key.weight, value.weight])?;
        Ok([mixed.into(), gate, beta, decay])
    }
}
