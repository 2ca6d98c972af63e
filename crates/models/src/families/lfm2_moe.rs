//! LFM2-MoE: LFM2 with sigmoid-routed experts in all but its first layers.

use super::lfm2;
use crate::blocks::experts::Experts;
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use kiln_program::op::{Combine, Route, Scoring};
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "num_key_value_heads": 8, "conv_L_cache": 3, "num_dense_layers": 2, "num_experts": 32,
        "num_experts_per_tok": 4, "use_expert_bias": true, "norm_topk_prob": true,
        "routed_scaling_factor": 1,
    });
    let decoder = lfm2::decoder(source, network, defaults)?;
    let config = decoder.config.clone();
    let (dense, dense_layers) =
        (GatedMlp::read(&config, "intermediate_size")?, config.get("num_dense_layers")?);
    let mlp = GatedMlp::read(&config, "moe_intermediate_size")?;
    let experts = Experts::read(&config, ["num_experts", "num_experts_per_tok"], mlp)?;
    lfm2::hybrid(decoder, |d, layer, x| {
        let (p, module, residual) = (&mut d.p, layer.at("feed_forward"), Some(x.residual));
        if layer.index < dense_layers {
            return dense.apply(p, x.normed, &module, residual);
        }
        let router = module.matrix("gate", &[experts.count, x.normed.width])?;
        let bias = || module.vector("expert_bias", &[experts.count]);
        let route = Route {
            scoring: Scoring::Sigmoid,
            selection_bias: config.flag("use_expert_bias")?.then(bias).transpose()?,
            normalize: config.flag("norm_topk_prob")?,
            scale: config.get("routed_scaling_factor")?,
            ..experts.route(p.linear(x.normed, router, None)?)
        };
        let routed = experts.apply_from(p, &module, x.normed, route)?;
        Ok(p.push(Combine { residual, ..routed })?)
    })
}
