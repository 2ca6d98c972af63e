//! gpt-oss: attention sinks, a window on every other layer, and experts with a clamped gate.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Stream};
use crate::blocks::experts::Experts;
use crate::blocks::layer_types::{SLIDING, layer_types};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Precision, Result, Weights};
use kiln_program::op::{Affine, Attention, Combine};
use kiln_program::{Activation, Builder, Matrix, NetworkBuilder, Plane, Value};
use serde_json::json;
use std::ops::Range;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8,
        "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
        "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let config = &decoder.config;
    let kinds = layer_types(config, SLIDING, |layer| layer % 2 == 1)?;
    let attention = SelfAttention::read(&decoder)?;
    let gate = Activation::ClampedSwish {
        alpha: config.get("swiglu_alpha")?,
        limit: config.get("swiglu_limit")?,
    };
    let mlp = GatedMlp::new(config.size("intermediate_size")?, gate);
    let experts = Experts::read(config, ["num_local_experts", "num_experts_per_tok"], mlp)?;
    decoder.pre_norm(
        |d, layer, x| {
            let (attention, module) =
                (attention.in_pool(d.pool(kinds[layer.index])?), layer.at("self_attn"));
            let sinks = Some(module.vector("sinks", &[attention.heads.count])?);
            let op = Attention { sinks, ..attention.project(&mut d.p, &module, x.normed)? };
            attention.output(&mut d.p, &module, op, x.normed.width, Some(x.residual))
        },
        |d, layer, x| mixture(&experts, &mut d.p, &layer.at("mlp"), x),
    )
}

fn mixture(experts: &Experts, p: &mut Builder, module: &Weights, x: Stream) -> Result<Value> {
    let router = Affine {
        weight: module.matrix_with(Precision::Fine, "router", &[experts.count, x.normed.width])?,
        bias: Some(module.vector("router.bias", &[experts.count])?),
    };
    let route = experts.route(p.linear(x.normed, router, None)?);
    let weights = load_experts(experts, &module.at("experts"), x.normed.width)?;
    let routed = experts.apply(p, x.normed, route, weights)?;
    Ok(p.push(Combine { residual: Some(x.residual), ..routed })?)
}

/// Hugging Face's layout alternates the gate's rows with the up's. It has mxfp4 blocks, or else
/// floats that are stored input first.
fn load_experts(experts: &Experts, module: &Weights, width: usize) -> Result<[Affine; 3]> {
    if !module.has("gate_up_proj_bias") {
        let shapes = experts.shapes(width);
        let load =
            |part: usize| affine(&module.at(GatedMlp::NAMES[part]), &shapes[part], Bias::With);
        return Ok([load(0)?, load(1)?, load(2)?]);
    }
    let (stored, count, inner) = (module.foreign(), experts.count, experts.mlp.inner);
    let load = |name: &str, outputs, inputs| -> Result<Affine> {
        let weight = match stored.has(&format!("{name}_blocks")) {
            true => stored.mxfp4_blocks(name, &[count, outputs, inputs])?,
            false => {
                stored.float_matrix(name, &[count, inputs, outputs])?.transpose_blocks(inputs)?
            }
        };
        Ok(Affine {
            weight,
            bias: Some(stored.vector(&format!("{name}_bias"), &[count, outputs])?),
        })
    };
    let fused = load("gate_up_proj", 2 * inner, width)?;
    let parts = [
        every_other_row(&fused, 0)?,
        every_other_row(&fused, 1)?,
        load("down_proj", width, inner)?,
    ];
    experts.export(module, &parts, width);
    Ok(parts)
}

/// Reads many pairs of rows at a time and drops half, which beats a read for each row.
fn every_other_row(fused: &Affine, first: usize) -> Result<Affine> {
    const PAIRS_AT_A_TIME: usize = 1024;
    let (weight, source) = (&fused.weight, fused.weight.clone());
    let read = move |plane: Plane, rows: Range<usize>, out: &mut [u8]| {
        let bytes = source.row_bytes(plane);
        for (start, out) in
            rows.step_by(PAIRS_AT_A_TIME).zip(out.chunks_mut(PAIRS_AT_A_TIME * bytes))
        {
            let mut pairs = vec![0; 2 * out.len()];
            source.read_plane(plane, 2 * start..2 * (start + out.len() / bytes), &mut pairs)?;
            let kept = pairs.chunks(bytes).skip(first).step_by(2);
            out.chunks_mut(bytes).zip(kept).for_each(|(row, kept)| row.copy_from_slice(kept));
        }
        Ok(())
    };
    Ok(Affine {
        weight: Matrix::new(
            weight.name(),
            [weight.rows() / 2, weight.columns()],
            weight.format(),
            read,
        )?,
        bias: fused.bias.as_ref().map(|bias| bias.iter().skip(first).step_by(2).copied().collect()),
    })
}
