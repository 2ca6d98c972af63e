//! Qwen2 is Llama with biases on Q, K and V. Qwen3 norms each head of Q and K instead, and
//! Qwen3-MoE also has experts in place of the MLP.

use super::llama;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Layer, Stream};
use crate::blocks::experts::{Experts, Shared};
use crate::blocks::layer_types::{SLIDING, layer_types};
use crate::blocks::linear::Bias;
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result};
use kiln_program::op::{Combine, Route};
use kiln_program::{NetworkBuilder, Value};
use serde_json::json;

pub fn qwen2(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let decoder = decoder(source, network, json!({"max_window_layers": 28}))?;
    let (input_bias, output_bias) = (Bias::With, Bias::Without);
    let attention = SelfAttention { input_bias, output_bias, ..SelfAttention::read(&decoder)? };
    let kinds = windows(&decoder.config, decoder.config.get("max_window_layers")?)?;
    llama::dense(decoder, &attention, &kinds)
}

pub fn qwen3(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let decoder = decoder(source, network, json!({"head_dim": 128, "max_window_layers": 28}))?;
    let attention = SelfAttention::read(&decoder)?.with_head_norms(decoder.norms);
    let kinds = windows(&decoder.config, decoder.config.get("max_window_layers")?)?;
    llama::dense(decoder, &attention, &kinds)
}

pub fn qwen3_moe(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let decoder =
        decoder(source, network, json!({"num_key_value_heads": 4, "num_experts_per_tok": 8}))?;
    let attention = SelfAttention::read(&decoder)?.with_head_norms(decoder.norms);
    let kinds = windows(&decoder.config, 0)?;
    let mixture = Mixture::read_renamed(&decoder.config)?;
    decoder.pre_norm(
        |d, layer, x| {
            attention.in_pool(d.pool(kinds[layer.index])?).apply(
                &mut d.p,
                &layer.at("self_attn"),
                x,
            )
        },
        |d, layer, x| mixture.apply(d, layer, x),
    )
}

fn decoder<'a>(
    source: &'a Source,
    network: &'a mut NetworkBuilder,
    defaults: serde_json::Value,
) -> Result<Decoder<'a>> {
    let mut defaults = defaults;
    defaults["max_position_embeddings"] = 32768.into();
    defaults["sliding_window"] = 4096.into();
    Decoder::new(source, network, defaults)
}

/// Published configs carry a window that is switched off.
fn windows(config: &Config, full_layers: usize) -> Result<Vec<&'static str>> {
    let windowed = config.flag("use_sliding_window")?;
    let kinds = layer_types(config, SLIDING, |layer| !windowed || layer < full_layers)?;
    if !windowed && kinds.contains(&SLIDING) {
        return Err(
            config.error("use_sliding_window", "is off, but layer_types has sliding layers")
        );
    }
    Ok(kinds)
}

/// Qwen's feed-forward layers: softmax-routed experts, perhaps beside a gated shared one.
pub struct Mixture {
    experts: Experts,
    shared: Option<GatedMlp>,
    normalize: bool,
    /// Every so many layers have experts, except the listed ones.
    step: usize,
    dense_layers: Vec<usize>,
}

impl Mixture {
    pub fn read(config: &Config, count_key: &str, shared: Option<GatedMlp>) -> Result<Self> {
        let mlp = GatedMlp::read(config, "moe_intermediate_size")?;
        Ok(Self {
            experts: Experts::read(config, [count_key, "num_experts_per_tok"], mlp)?,
            shared,
            normalize: config.flag("norm_topk_prob")?,
            step: config.optional_size("decoder_sparse_step")?.unwrap_or(1),
            dense_layers: config.optional("mlp_only_layers")?.unwrap_or_default(),
        })
    }

    /// transformers now saves the number of experts under another name.
    pub fn read_renamed(config: &Config) -> Result<Self> {
        let renamed = config.has("num_local_experts");
        Self::read(config, if renamed { "num_local_experts" } else { "num_experts" }, None)
    }

    pub fn apply(&self, d: &mut Decoder, layer: &Layer, x: Stream) -> Result<Value> {
        self.run(d, layer, x.normed, Some(x.residual))
    }

    pub fn run(
        &self,
        d: &mut Decoder,
        layer: &Layer,
        input: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let (p, module) = (&mut d.p, layer.at("mlp"));
        if self.dense_layers.contains(&layer.index) || !(layer.index + 1).is_multiple_of(self.step)
        {
            return GatedMlp::read(&d.config, "intermediate_size")?
                .apply(p, input, &module, residual);
        }
        let load = |name, outputs| module.matrix(name, &[outputs, input.width]);
        let router = load("gate", self.experts.count)?;
        let (logits, shared) = match self.shared {
            None => (p.linear(input, router, None)?, None),
            Some(mlp) => {
                let [logits, gate] =
                    p.linears(input, [router.into(), load("shared_expert_gate", 1)?.into()])?;
                let weights = mlp.load(&module.at("shared_expert"), input.width)?;
                (logits, Some(Shared { mlp, weights, gate: Some(gate) }))
            }
        };
        let route = Route { normalize: self.normalize, ..self.experts.route(logits) };
        let weights =
            self.experts.load(&module.at("experts"), &module.at("switch_mlp"), input.width)?;
        let routed = self.experts.apply_beside(p, input, route, weights, shared)?;
        Ok(p.push(Combine { residual, ..routed })?)
    }
}
