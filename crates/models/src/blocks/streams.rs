//! Hyper-connections: several residual streams, which each branch reads and writes through gates.

use super::decoder::Decoder;
use super::norm::RmsNorms;
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{Affine, MergeStreams, Norm, Projection, SpreadStreams};
use kiln_program::{Activation, Builder, Value};

pub struct HyperConnections {
    streams: usize,
    /// Of the projection to the gates that read.
    rank: usize,
    norms: RmsNorms,
}

/// Half a layer, between its reading of the streams and its writing.
pub struct Branch {
    pub input: Value,
    residual: Value,
    gates: Value,
}

impl HyperConnections {
    pub fn read(decoder: &Decoder) -> Result<Self> {
        let (streams, rank) =
            (decoder.config.size("hc_count")?, decoder.config.size("hc_lowrank")?);
        Ok(Self { streams, rank, norms: decoder.norms })
    }

    /// Every stream starts as the input.
    pub fn start(&self, p: &mut Builder, input: Value) -> Result<Value> {
        let streams = self.streams;
        Ok(p.push(SpreadStreams { input, streams, gates: None, scale: 1.0, residual: None })?)
    }

    pub fn branch(&self, p: &mut Builder, module: &Weights, all: Value) -> Result<Branch> {
        let (normed, down) = self.norm(p, module, all)?;
        let inject = module.matrix("block_inject_weight", &[self.streams, all.width])?;
        let [low, gates] = p.linears(normed, [down, inject.into()])?;
        Ok(Branch { input: self.merge(p, module, normed, low)?, residual: all, gates })
    }

    /// One stream from all, for the output head.
    pub fn finish(&self, p: &mut Builder, module: &Weights, all: Value) -> Result<Value> {
        let (normed, down) = self.norm(p, module, all)?;
        let low = p.linear(normed, down, None)?;
        self.merge(p, module, normed, low)
    }

    /// All that reads the normed streams divides by their number, so the norm does.
    fn norm(&self, p: &mut Builder, module: &Weights, all: Value) -> Result<(Value, Affine)> {
        let norm = self.norms.of_streams(all, self.streams, &module.at("hc_norm"))?;
        let normed = p.push(Norm { scale: (self.streams as f32).recip(), ..norm })?;
        Ok((normed, module.matrix("input_mix_weight_down", &[self.rank, all.width])?.into()))
    }

    fn merge(&self, p: &mut Builder, module: &Weights, normed: Value, low: Value) -> Result<Value> {
        let low = p.activate(low, Activation::Silu)?;
        let up = module.matrix("input_mix_weight_up", &[normed.width, self.rank])?;
        let weights =
            p.linear(low, Projection { activation: Activation::Sigmoid, ..up.into() }, None)?;
        Ok(p.push(MergeStreams { input: normed, weights, streams: self.streams })?)
    }
}

impl Branch {
    /// Adds the branch's result to every stream.
    pub fn rejoin(self, p: &mut Builder, result: Value) -> Result<Value> {
        let (streams, gates, residual) = (self.gates.width, Some(self.gates), Some(self.residual));
        Ok(p.push(SpreadStreams { input: result, streams, gates, scale: 2.0, residual })?)
    }
}
