//! Phi-3 and Phi-4: Llama with fused projections, a partly rotated head, and LongRoPE.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::SLIDING;
use crate::blocks::linear::unfuse;
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let attention = SelfAttention::read_partial(&decoder)?.in_pool(decoder.pool(SLIDING)?);
    let mlp = GatedMlp::read(&decoder.config, "intermediate_size")?;
    let (width, queries, keys) =
        (decoder.width(), attention.heads.query_width(), attention.heads.key_width());
    decoder.pre_norm(
        |d, layer, x| {
            let module = layer.at("self_attn");
            let fused =
                attention.projection(&module.at("qkv_proj"), queries + 2 * keys, x.normed)?;
            let all = d.p.linear(x.normed, fused, None)?;
            let parts = [
                all.columns(0, queries),
                all.columns(queries, keys),
                all.columns(queries + keys, keys),
            ];
            let op = attention.attend(&mut d.p, &module, parts)?;
            attention.output(&mut d.p, &module, op, width, Some(x.residual))
        },
        |d, layer, x| {
            let module = layer.at("mlp");
            let fused = module.matrix("gate_up_proj", &[2 * mlp.inner, width])?;
            let [gate, up] = unfuse(&fused.into(), [mlp.inner; 2])?;
            let inner = d.p.linear(x.normed, mlp.gated(gate, up), None)?;
            Ok(d.p.linear(
                inner,
                module.matrix("down_proj", &[width, mlp.inner])?,
                Some(x.residual),
            )?)
        },
    )
}
