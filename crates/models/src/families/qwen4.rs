//! Qwen4: Qwen3.5's layers between several residual streams, with sparse attention. Those with
//! experts may also add embeddings of n-grams to the streams.

use super::qwen::Mixture;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Layer};
use crate::blocks::indexer::Indexer;
use crate::blocks::layer_types::{FULL, kinds_of_layers};
use crate::blocks::mlp::GatedMlp;
use crate::blocks::ngrams::NgramEmbeddings;
use crate::blocks::norm::StoredGain;
use crate::blocks::recurrent::{DeltaInputs, GatedDeltaNet};
use crate::blocks::streams::HyperConnections;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::op::Attention;
use kiln_program::{Activation, NetworkBuilder, Value};
use serde_json::json;

const LINEAR: &str = "linear_attention";

pub fn dense(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let source = language_model(source)?;
    let defaults = json!({"intermediate_size": 12288, "indexer_n_heads": 16});
    let decoder = decoder(&source, network, defaults)?;
    let mlp = GatedMlp::read(&decoder.config, "intermediate_size")?;
    build(&source, decoder, None, |d, layer, x| mlp.apply(&mut d.p, x, &layer.at("mlp"), None))
}

pub fn mixture(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let source = language_model(source)?;
    let defaults = json!({
        "indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    let decoder = decoder(&source, network, defaults)?;
    let shared = GatedMlp::read(&decoder.config, "shared_expert_intermediate_size")?;
    let mixture = Mixture::read(&decoder.config, "num_experts", Some(shared))?;
    let ngrams = NgramEmbeddings::read(&decoder)?;
    build(&source, decoder, ngrams, |d, layer, x| mixture.run(d, layer, x, None))
}

fn language_model<'a>(source: &Source<'a>) -> Result<Source<'a>> {
    source.ignore_towers(&["visual", "vision_tower", "mtp", "language_model.mtp"]);
    source.language_model()
}

fn decoder<'a>(
    source: &'a Source,
    network: &'a mut NetworkBuilder,
    own_defaults: serde_json::Value,
) -> Result<Decoder<'a>> {
    let defaults = json!({
        "max_position_embeddings": 32768, "num_attention_heads": 16, "num_key_value_heads": 2,
        "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "hc_count": 4, "hc_lowrank": 320,
        "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4,
    });
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.config = decoder.config.with_defaults(own_defaults);
    decoder.rope = decoder.rope.with_axes([11, 11, 10]);
    if !source.root.is_random() {
        decoder.norms.stored = StoredGain::LessOne;
    }
    Ok(decoder)
}

fn build<'a>(
    source: &Source,
    mut d: Decoder<'a>,
    ngrams: Option<NgramEmbeddings>,
    feed_forward: impl Fn(&mut Decoder<'a>, &Layer, Value) -> Result<Value>,
) -> Result<Outline> {
    let (config, layers) = (&d.config, d.layers()?);
    let interval = config.size("full_attention_interval")?;
    let by_rule = |layer: usize| if (layer + 1).is_multiple_of(interval) { FULL } else { LINEAR };
    let kinds =
        kinds_of_layers(config, "layer_types", [LINEAR, "indexed_attention", FULL], by_rule)?;
    let mut delta_net = GatedDeltaNet::read(config, DeltaInputs::Apart, d.norms.eps)?;
    let gate_key = if config.has("output_gate_type") { "output_gate_type" } else { "hidden_act" };
    delta_net.gating = match config.get::<String>(gate_key)?.as_str() {
        "silu" => Activation::Silu,
        "sigmoid" => Activation::Sigmoid,
        _ => return Err(config.unsupported(gate_key, "silu and sigmoid")),
    };
    let attention = SelfAttention::read_partial(&d)?.with_head_norms(d.norms);
    let (indexer, streams) = (Indexer::read(&d, &attention)?, HyperConnections::read(&d)?);

    let embedded = d.embed(1.0)?;
    let mut all = streams.start(&mut d.p, embedded)?;
    for layer in &layers {
        if let Some(ngrams) = &ngrams {
            all = ngrams.add(&mut d.p, layer, all)?;
        }
        let (p, module) = (&mut d.p, layer.at("self_attn"));
        let branch = streams.branch(p, &layer.at("attn_hyper_connection"), all)?;
        let mixed = if kinds[layer.index] == LINEAR {
            delta_net.run(p, &layer.at("linear_attn"), branch.input, None)?
        } else {
            let selection = Some(indexer.select(p, &module.at("indexer"), branch.input)?);
            let gated = attention.project_with_output_gate(p, &module, branch.input)?;
            attention.output(p, &module, Attention { selection, ..gated }, embedded.width, None)?
        };
        all = branch.rejoin(p, mixed)?;
        if layer.index + 1 == layers.len() {
            // Nothing mixes rows from here on, so a prompt's other rows can stop.
            all = p.output_rows(all)?;
        }
        let branch = streams.branch(p, &layer.at("mlp_hyper_connection"), all)?;
        let fed = feed_forward(&mut d, layer, branch.input)?;
        all = branch.rejoin(&mut d.p, fed)?;
    }
    let merged = streams.finish(&mut d.p, &source.body.at("hyper_connection_mixer"), all)?;
    d.finish_normed(merged)
}
