//! Mamba-2's mixer.

use super::decoder::Stream;
use super::linear::{Bias, affine};
use super::mlp::activation;
use super::recurrent::ShortConvolution;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Norm, SelectiveScan};
use kiln_program::{Builder, State, Value};

/// What a family's config calls each setting.
pub struct MambaKeys {
    pub heads: &'static str,
    pub groups: &'static str,
    pub state_width: &'static str,
    pub taps: &'static str,
    pub convolution_bias: &'static str,
    pub bias: &'static str,
    pub activation: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct Mamba {
    heads: usize,
    head_width: usize,
    groups: usize,
    state_width: usize,
    convolution: ShortConvolution,
    bias: Bias,
    step_range: [f32; 2],
    eps: f32,
}

impl Mamba {
    pub fn read(config: &Config, keys: &MambaKeys, head_width: usize, eps: f32) -> Result<Self> {
        let (heads, groups) = (config.size(keys.heads)?, config.size(keys.groups)?);
        if !heads.is_multiple_of(groups) {
            return Err(config.error(keys.groups, format!("must divide {}", keys.heads)));
        }
        let step_range = match config.optional::<Vec<f32>>("time_step_limit")?.as_deref() {
            None => [0.0, f32::INFINITY],
            Some(&[least, most]) if (0.0..=most).contains(&least) => [least, most],
            Some(_) => {
                return Err(config.error("time_step_limit", "must be a range from 0 or more"));
            }
        };
        let convolution = ShortConvolution {
            taps: config.size(keys.taps)?,
            bias: Bias::from_flag(config, keys.convolution_bias)?,
            activation: activation(config, keys.activation)?,
        };
        let (state_width, bias) =
            (config.size(keys.state_width)?, Bias::from_flag(config, keys.bias)?);
        Ok(Self { heads, head_width, groups, state_width, convolution, bias, step_range, eps })
    }

    pub fn apply(&self, p: &mut Builder, module: &Weights, x: Stream) -> Result<Value> {
        let Self { heads, head_width, groups, state_width, .. } = *self;
        let (inner, keys, width) = (heads * head_width, groups * state_width, x.normed.width);
        let channels = inner + 2 * keys;
        let widen = affine(&module.at("in_proj"), &[inner + channels + heads, width], self.bias)?;
        let projected = p.linear(x.normed, widen, None)?;
        let mixed = projected.columns(inner, channels);
        let mixed = self.convolution.apply(p, &module.at("conv1d"), mixed)?;
        let scan = SelectiveScan {
            state: p.state(State::Scan {
                key_heads: groups,
                value_heads: heads,
                key_width: state_width,
                value_width: head_width,
            }),
            value: mixed.columns(0, inner),
            key: mixed.columns(inner, keys),
            query: mixed.columns(inner + keys, keys),
            gate: projected.columns(0, inner),
            step: projected.columns(inner + channels, heads),
            step_bias: module.vector("dt_bias", &[heads])?,
            decay_rate: module.vector("A_log", &[heads])?.iter().map(|log| log.exp()).collect(),
            skip: module.vector("D", &[heads])?,
            step_range: self.step_range,
        };
        let norm = Norm::rms(p.push(scan)?, module.vector("norm.weight", &[inner])?, self.eps);
        let normed = p.push(Norm { group: inner / groups, ..norm })?;
        let narrow = affine(&module.at("out_proj"), &[width, inner], self.bias)?;
        Ok(p.linear(normed, narrow, Some(x.residual))?)
    }
}
