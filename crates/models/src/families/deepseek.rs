//! DeepSeek-V2 and -V3, and GLM-4.7-Flash: latent attention, and experts beside a shared one.

use crate::blocks::decoder::{Decoder, Layer, Stream};
use crate::blocks::experts::{Experts, Shared};
use crate::blocks::latent_attention::{Expansion, LatentAttention};
use crate::blocks::layer_types::kinds_of_layers;
use crate::blocks::linear::Bias;
use crate::blocks::mlp::GatedMlp;
use crate::drafters::mtp::HeadGains;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result};
use kiln_program::op::{Combine, ExpertGroups, Route, Scoring};
use kiln_program::{NetworkBuilder, Value};
use serde_json::json;

pub fn v2(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 2048, "q_lora_rank": 1536, "first_k_dense_replace": 0,
        "n_shared_experts": 2, "routed_scaling_factor": 1, "topk_method": "greedy",
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let config = &decoder.config;
    config.only("scoring_func", "softmax")?;
    // transformers ignores this switch, and the authors' own code does not.
    config.only("norm_topk_prob", false)?;
    let groups = match config.get::<String>("topk_method")?.as_str() {
        "greedy" => None,
        "group_limited_greedy" => Experts::groups(config, 1)?,
        _ => return Err(config.unsupported("topk_method", "greedy and group_limited_greedy")),
    };
    let mixture = Mixture::read(config, Scoring::Softmax, groups)?;
    build(decoder, &mixture, Expansion::Fused)
}

pub fn v3(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
        "n_group": 8, "topk_group": 4,
    });
    sigmoid_routed(Decoder::new(source, network, defaults)?)
}

pub fn glm4_moe_lite(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 202752, "q_lora_rank": 768, "first_k_dense_replace": 1,
        "n_shared_experts": 1, "routed_scaling_factor": 1.8, "norm_topk_prob": true,
        "n_group": 1, "topk_group": 1, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "rms_norm_eps": 1e-5,
    });
    sigmoid_routed(Decoder::new(source, network, defaults)?)
}

fn sigmoid_routed(decoder: Decoder) -> Result<Outline> {
    let mixture = Mixture::sigmoid(&decoder.config)?;
    build(decoder, &mixture, Expansion::Split)
}

fn build(mut decoder: Decoder, mixture: &Mixture, layout: Expansion) -> Result<Outline> {
    decoder.mtp = Some(HeadGains::Plain);
    let config = &decoder.config;
    config.only("moe_layer_freq", 1)?;
    let dense_layers: usize = config.get("first_k_dense_replace")?;
    let by_rule = |layer| if layer < dense_layers { "dense" } else { "sparse" };
    let kinds = kinds_of_layers(config, "mlp_layer_types", ["dense", "sparse"], by_rule)?;
    decoder.ignore_draft_layers()?;
    let attention = LatentAttention::read(&decoder, layout)?;
    decoder.pre_norm(
        |d, layer, x| attention.apply(&mut d.p, &layer.at("self_attn"), x),
        |d, layer, x| match kinds.get(layer.index).copied() {
            Some("dense") => {
                let mlp = GatedMlp {
                    bias: mixture.bias,
                    ..GatedMlp::read(&d.config, "intermediate_size")?
                };
                mlp.apply(&mut d.p, x.normed, &layer.at("mlp"), Some(x.residual))
            }
            _ => mixture.apply(d, layer, x),
        },
    )
}

pub struct Mixture {
    experts: Experts,
    shared_experts: Option<usize>,
    /// Of the dense and shared MLPs.
    bias: Bias,
    scoring: Scoring,
    groups: Option<ExpertGroups>,
    normalize: bool,
    scale: f32,
}

impl Mixture {
    /// As DeepSeek-V3 routes.
    pub fn sigmoid(config: &Config) -> Result<Self> {
        config.only("scoring_func", "sigmoid")?;
        config.only("topk_method", "noaux_tc")?;
        Self::read(config, Scoring::Sigmoid, Experts::groups(config, 2)?)
    }

    fn read(config: &Config, scoring: Scoring, groups: Option<ExpertGroups>) -> Result<Self> {
        let mlp = GatedMlp::read(config, "moe_intermediate_size")?;
        Ok(Self {
            experts: Experts::read(config, ["n_routed_experts", "num_experts_per_tok"], mlp)?,
            shared_experts: config.optional_size("n_shared_experts")?,
            bias: Bias::from_flag(config, "mlp_bias")?,
            scoring,
            groups,
            normalize: config.flag("norm_topk_prob")?,
            scale: config.get("routed_scaling_factor")?,
        })
    }

    pub fn apply(&self, d: &mut Decoder, layer: &Layer, x: Stream) -> Result<Value> {
        let Self { experts, bias, scoring, groups, normalize, scale, .. } = *self;
        let (p, module, input) = (&mut d.p, layer.at("mlp"), x.normed);
        let shape = [experts.count, input.width];
        let router = match module.is_random() {
            // Even in quantized checkpoints it is floats.
            true => module.float_matrix("gate.weight", &shape)?,
            false => module.matrix("gate", &shape)?,
        };
        let logits = p.linear(input, router, None)?;
        let selection_bias = (scoring == Scoring::Sigmoid)
            .then(|| module.vector("gate.e_score_correction_bias", &[experts.count]))
            .transpose()?;
        let route =
            Route { scoring, groups, normalize, scale, selection_bias, ..experts.route(logits) };
        let shared = self.shared_experts.map(|count| {
            let mlp = GatedMlp { inner: count * experts.mlp.inner, bias, ..experts.mlp };
            let weights = mlp.load(&module.at("shared_experts"), input.width);
            weights.map(|weights| Shared { mlp, weights, gate: None })
        });
        let shared = shared.transpose()?;
        let weights = experts.load(&module.at("experts"), &module.at("switch_mlp"), input.width)?;
        let routed = experts.apply_beside(p, input, route, weights, shared)?;
        Ok(p.push(Combine { residual: Some(x.residual), ..routed })?)
    }
}
