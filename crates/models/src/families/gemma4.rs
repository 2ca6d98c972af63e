//! Gemma 4: Gemma 3's layers, with wider heads on the global ones, and by config layers that share
//! a cache, an embedding for each layer, and experts beside the MLP.

use super::gemma3::{self, add_normed};
use crate::blocks::attention::{Heads, SelfAttention};
use crate::blocks::decoder::{Decoder, Layer};
use crate::blocks::experts::Experts;
use crate::blocks::layer_types::{FULL, SLIDING, layer_types};
use crate::blocks::mlp::{GatedMlp, activation};
use crate::blocks::rope::RopeSettings;
use crate::drafters::Kind;
use crate::drafters::assistant::{self, Backbone};
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Embed, EmbedIndex, HeadNorm, Norm, Projection, Route, StoreKv};
use kiln_program::{Activation, CacheId, NetworkBuilder, Value};
use serde_json::json;
use std::f32::consts::FRAC_1_SQRT_2;

pub fn multimodal(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    source.ignore_towers(&["vision_tower", "embed_vision", "audio_tower", "embed_audio"]);
    text(&gemma3::language_model(source)?, network)
}

/// The encoder-free variant, whose text model has no embedding for each layer.
pub fn unified(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    source.ignore_towers(&["vision_embedder", "embed_vision", "embed_audio"]);
    let mut source = gemma3::language_model(source)?;
    source.config = source.config.with_defaults(json!({
        "hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262144,
    }));
    text(&source, network)
}

pub fn text(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let mut d = decoder(source, network)?;
    let mut mixers = Mixers::read(&d, source)?;
    let shared = d.config.optional("num_kv_shared_layers")?.unwrap_or(0);
    let first_shared = d.config.size("num_hidden_layers")?.saturating_sub(shared);
    let x = d.embed((d.width() as f32).sqrt())?;
    let x = layers(&mut d, &source.body, &mut mixers, x, first_shared)?;
    let output_rows = d.p.output_rows(x)?;
    let Some(drafter) = source.drafter_of(Kind::Assistant) else { return d.finish(output_rows) };

    let state = d.final_norm(x)?;
    d.p.store_hidden(state)?;
    let (embeddings, context_length) = (d.embeddings.clone(), d.context_length);
    let outline = d.finish(output_rows)?;
    assistant::attach(source, drafter, &Backbone { embeddings, mixers, context_length }, network)?;
    Ok(outline)
}

pub fn decoder<'a>(source: &'a Source, network: &'a mut NetworkBuilder) -> Result<Decoder<'a>> {
    let defaults = json!({
        "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
        "global_head_dim": 512, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    });
    source.config.only("use_bidirectional_attention", "vision")?;
    gemma3::decoder(source, network, defaults)
}

/// The layers from `first_shared` on attend to the caches that `mixers` has by then.
pub fn layers(
    d: &mut Decoder,
    body: &Weights,
    mixers: &mut Mixers,
    mut x: Value,
    first_shared: usize,
) -> Result<Value> {
    let (kinds, activation) = (kinds(&d.config)?, activation(&d.config, "hidden_activation")?);
    let per_layer = per_layer_inputs(d, body, x, kinds.len())?;
    for layer in d.layers()? {
        let mixer = if kinds[layer.index] == FULL { &mut mixers.global } else { &mut mixers.local };
        let shares_cache = layer.index >= first_shared;
        let (h, module) = (d.norm(x, &layer.at("input_layernorm"))?, layer.at("self_attn"));
        let (cache, query) =
            if shares_cache { mixer.reuse(d, &module, h)? } else { mixer.store(d, &module, h)? };
        let attention = mixer.attention.query(&module, cache, query)?;
        let h = mixer.attention.output(&mut d.p, &module, attention, x.width, None)?;
        x = add_normed(d, x, h, &layer.at("post_attention_layernorm"), 1.0)?;

        let widening = if shares_cache && d.config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        let mlp = GatedMlp::new(widening * d.config.size("intermediate_size")?, activation);
        let h = d.norm(x, &layer.at("pre_feedforward_layernorm"))?;
        let mut h = mlp.apply(&mut d.p, h, &layer.at("mlp"), None)?;
        if d.config.flag("enable_moe_block")? {
            let dense = d.norm(h, &layer.at("post_feedforward_layernorm_1"))?;
            let routed = mixture(d, &layer, x, activation)?;
            h = add_normed(d, dense, routed, &layer.at("post_feedforward_layernorm_2"), 1.0)?;
        }

        let mut last_norm = layer.at("post_feedforward_layernorm");
        if let Some(inputs) = &per_layer {
            x = add_normed(d, x, h, &last_norm, 1.0)?;
            h = per_layer_branch(d, &layer, x, inputs[layer.index], activation)?;
            last_norm = layer.at("post_per_layer_input_norm");
        }
        x = add_normed(d, x, h, &last_norm, layer.weights.vector("layer_scalar", &[1])?[0])?;
        d.layer_outputs.push(x);
    }
    Ok(x)
}

fn kinds(config: &Config) -> Result<Vec<&'static str>> {
    let mut kinds = layer_types(config, SLIDING, |layer| (layer + 1) % 6 == 0)?;
    // transformers makes the last layer global, whatever the config says.
    kinds.splice(kinds.len() - 1.., [FULL]);
    Ok(kinds)
}

pub struct Mixers {
    global: Mixer,
    local: Mixer,
}

impl Mixers {
    pub fn read(d: &Decoder, source: &Source) -> Result<Self> {
        Ok(Self { global: Mixer::read(d, source, FULL)?, local: Mixer::read(d, source, SLIDING)? })
    }

    /// Takes the last cache of each kind from another model's layers.
    pub fn borrow_caches(&mut self, lender: &Self, config: &Config) -> Result<()> {
        for (own, lent, key) in [
            (&mut self.global, &lender.global, "global_head_dim"),
            (&mut self.local, &lender.local, "head_dim"),
        ] {
            if own.attention.heads.width != lent.attention.heads.width {
                return Err(config.error(key, "is not the model's, so it is for another model"));
            }
            own.cache = lent.cache;
        }
        Ok(())
    }
}

/// The attention of the global layers, or of the local ones.
struct Mixer {
    attention: SelfAttention,
    key_is_value: bool,
    /// That of the latest such layer that has one.
    cache: Option<CacheId>,
}

impl Mixer {
    fn read(d: &Decoder, source: &Source, kind: &str) -> Result<Self> {
        let key_is_value = kind == FULL && d.config.flag("attention_k_eq_v")?;
        let heads = heads(&d.config, kind)?;
        let mut section = d.config.section("rope_parameters")?.section(kind)?;
        if !d.config.has("rope_parameters") {
            section = section.with_defaults(match kind {
                FULL => json!({"rope_type": "proportional", "partial_rotary_factor": 0.25}),
                _ => json!({"rope_theta": 10000}),
            });
        }
        let rope = RopeSettings::from_section(&d.config, section)?;
        let plain = SelfAttention::rotating(d, &rope, heads, RopeSettings::whole_span)?;
        let mut attention =
            SelfAttention { scale: 1.0, pool: d.pool(kind)?, ..plain.with_head_norms(d.norms) };
        if kind == SLIDING && d.config.has("use_bidirectional_attention") {
            attention.visibility = source.media.visibility();
        }
        Ok(Self { attention, key_is_value, cache: None })
    }

    /// Fills a cache of the layer's own, and returns it with the query.
    fn store(
        &mut self,
        d: &mut Decoder,
        module: &Weights,
        input: Value,
    ) -> Result<(CacheId, Value)> {
        let (attention, heads) = (&self.attention, self.attention.heads);
        let query = attention.projection(&module.at("q_proj"), heads.query_width(), input)?;
        let [query, key, value] = if self.key_is_value {
            let key = attention.projection(&module.at("k_proj"), heads.key_width(), input)?;
            let [query, key] = d.p.linears(input, [query, key])?;
            [query, key, key]
        } else {
            let [key, value] = attention.key_and_value(module, input)?;
            d.p.linears(input, [query, key, value])?
        };
        let value_norm = Some(HeadNorm { width: heads.width, weight: None, eps: d.norms.eps });
        let store = StoreKv { value_norm, ..attention.store(&mut d.p, module, key, value)? };
        let cache = *self.cache.insert(store.cache);
        d.p.store(store)?;
        Ok((cache, query))
    }

    /// Returns an earlier layer's cache with the query.
    fn reuse(&self, d: &mut Decoder, module: &Weights, input: Value) -> Result<(CacheId, Value)> {
        // Published checkpoints keep these, though nothing reads them.
        ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|name| module.ignore(name));
        let problem = "leaves a kind of layer with no cache to share";
        let cache = self.cache.ok_or_else(|| d.config.error("num_kv_shared_layers", problem))?;
        let query = self.attention.projection(
            &module.at("q_proj"),
            self.attention.heads.query_width(),
            input,
        )?;
        Ok((cache, d.p.linear(input, query, None)?))
    }
}

/// The heads of one kind of layer, from the published fields or from the newer `per_layer_config`.
pub fn heads(config: &Config, kind: &str) -> Result<Heads> {
    let (kinds, key_is_value) = (kinds(config)?, config.flag("attention_k_eq_v")?);
    let mut heads = Heads::read(config)?;
    if !config.has("per_layer_config") {
        if kind == FULL {
            let cached =
                config.optional_size("num_global_key_value_heads")?.filter(|_| key_is_value);
            heads = Heads {
                width: config.size("global_head_dim")?,
                cached: cached.unwrap_or(heads.cached),
                ..heads
            };
        }
        return Ok(heads);
    }
    let per_layer = config.section("per_layer_config")?;
    let mut of_layers = vec![heads; kinds.len()];
    for key in per_layer.fields().keys() {
        let own = per_layer.section(key)?;
        let is_known =
            |field: &&String| ["head_dim", "num_key_value_heads"].contains(&field.as_str());
        if let Some(field) = own.fields().keys().find(|field| !is_known(field)) {
            return Err(own.error(field, "cannot be set for one layer"));
        }
        let layer = key.parse().ok().and_then(|layer: usize| of_layers.get_mut(layer));
        let layer = layer.ok_or_else(|| per_layer.error(key, "is not a layer"))?;
        layer.width = own.optional_size("head_dim")?.unwrap_or(heads.width);
        layer.cached = own.optional_size("num_key_value_heads")?.unwrap_or(heads.cached);
    }
    let mut alike =
        of_layers.into_iter().zip(kinds).filter(|(_, own)| *own == kind).map(|(heads, _)| heads);
    let first = alike.next().unwrap_or(heads);
    if alike.all(|other| other == first) {
        return Ok(first);
    }
    Err(config.error("per_layer_config", format!("must be the same for all {kind} layers")))
}

/// For each layer, its own embedding of the token plus a projection of the main one.
fn per_layer_inputs(
    d: &mut Decoder,
    body: &Weights,
    x: Value,
    layers: usize,
) -> Result<Option<Vec<Value>>> {
    let Some(width) = d.config.optional_size("hidden_size_per_layer_input")? else {
        return Ok(None);
    };
    let entries = d.config.size("vocab_size_per_layer_input")?;
    if entries < d.config.size("vocab_size")? {
        return Err(d.config.error("vocab_size_per_layer_input", "must cover vocab_size"));
    }
    let table = body.matrix("embed_tokens_per_layer", &[entries, layers * width])?;
    let embedded =
        d.p.push(Embed { table, index: EmbedIndex::Token, scale: (width as f32).sqrt() })?;
    let projection = body.matrix("per_layer_model_projection", &[layers * width, x.width])?;
    let projected = d.p.linear(x, projection, None)?;
    let norm = d.norms.of_groups(projected, width, &body.at("per_layer_projection_norm"))?;
    // The projection is divided by the root of the model's width, which only the norm's eps feels.
    let eps = norm.eps * x.width as f32;
    let all = d.p.push(Norm { eps, residual: Some(embedded), scale: FRAC_1_SQRT_2, ..norm })?;
    Ok(Some((0..layers).map(|layer| all.columns(layer * width, width)).collect()))
}

fn per_layer_branch(
    d: &mut Decoder,
    layer: &Layer,
    x: Value,
    input: Value,
    activation: Activation,
) -> Result<Value> {
    let gate = layer.weights.matrix("per_layer_input_gate", &[input.width, x.width])?;
    let gate = d.p.linear(x, Projection { activation, ..gate.into() }, None)?;
    let gated = d.p.multiply(gate, input)?;
    Ok(d.p.linear(
        gated,
        layer.weights.matrix("per_layer_projection", &[x.width, input.width])?,
        None,
    )?)
}

fn mixture(d: &mut Decoder, layer: &Layer, x: Value, activation: Activation) -> Result<Value> {
    let mlp = GatedMlp::new(d.config.size("moe_intermediate_size")?, activation);
    let experts = Experts::read(&d.config, ["num_experts", "top_k_experts"], mlp)?;
    let router = layer.at("router");
    let norm = Norm::rms(x, router.vector("scale", &[x.width])?, d.norms.eps);
    let h = d.p.push(Norm { scale: (x.width as f32).sqrt().recip(), ..norm })?;
    let logits = d.p.linear(h, router.matrix("proj", &[experts.count, x.width])?, None)?;
    let expert_scales = Some(router.vector("per_expert_scale", &[experts.count])?);
    let route = Route { expert_scales, ..experts.route(logits) };

    let h = d.norm(x, &layer.at("pre_feedforward_layernorm_2"))?;
    let weights = experts.load(&layer.at("experts"), &layer.at("experts.switch_glu"), x.width)?;
    let routed = experts.apply(&mut d.p, h, route, weights)?;
    Ok(d.p.push(routed)?)
}
