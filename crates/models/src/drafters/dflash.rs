//! DFlash: Qwen3's layers, which fill in a block of masks in one pass. Their keys and values for
//! the context all come from a few of the model's layers. DFlash2 adds a short filter around each
//! half of a layer, and a selector.

use super::{Drafter, expect_size};
use crate::blocks::attention::{Heads, SelfAttention};
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::{FULL, SLIDING, layer_types};
use crate::blocks::linear::Bias;
use crate::blocks::mlp::GatedMlp;
use crate::blocks::norm::RmsNorms;
use crate::blocks::rope::RopeSettings;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{
    Affine, Embed, EmbedIndex, GatherRows, Join, Norm, Projection, RowTable, Splice, SpliceMedia,
    StoreKv, Visibility,
};
use kiln_program::{
    Activation, Builder, DraftBlock, DraftHead, DraftKind, Matrix, Pool, Selector, Space, TokenId,
    Value, Vector,
};
use serde_json::json;

const MAX_LAYERS: usize = 64;
const MAX_TAPS: usize = 8;
const MAX_CANDIDATES: usize = 256;

/// Adds the drafter to a decoder that has its logits.
pub fn attach(d: &mut Decoder, drafter: &Drafter, output_head: Matrix) -> Result<()> {
    let defaults = json!({
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "head_dim": 128,
        "max_position_embeddings": 32768, "block_size": 16, "input_embedding_scale": 1,
        "output_multiplier": 1,
    });
    let (config, root) = (drafter.config.with_defaults(defaults), &drafter.root);
    let (vocabulary, width) = (output_head.rows(), d.width());
    expect_size(&config, "hidden_size", width)?;
    expect_size(&config, "vocab_size", vocabulary)?;
    expect_size(&config, "num_target_layers", d.config.size("num_hidden_layers")?)?;
    // Each of these may be at the top level or in the section.
    let section = config.section("dflash_config")?;
    let holder = |key: &str| if section.has(key) { &section } else { &config };
    let size = |key: &str| holder(key).size(key);
    let within = |key: &str, most: usize| match size(key)? {
        size if size <= most => Ok(size),
        _ => Err(holder(key).error(key, format!("is above {most}"))),
    };
    let factor = |key: &str| holder(key).positive(key).map(|factor| factor as f32);
    let mask: usize = holder("mask_token_id").get("mask_token_id")?;
    if mask >= vocabulary {
        return Err(holder("mask_token_id").error("mask_token_id", "is not in the vocabulary"));
    }

    let norms = RmsNorms::plain(config.positive("rms_norm_eps")? as f32);
    let context = join_states(d, holder("target_layer_ids"), root)?;
    let context = d.p.push(norms.of(context, &root.at("hidden_norm"))?)?;
    let mut layers = Vec::new();
    within("num_hidden_layers", MAX_LAYERS)?;
    for (index, kind) in layer_types(&config, SLIDING, |_| true)?.into_iter().enumerate() {
        let (attention, weights) =
            (attention(d, &config, kind, norms)?, root.at("layers").at(index));
        let module = weights.at("self_attn");
        let [key, value] = d.p.linears(context, attention.key_and_value(&module, context)?)?;
        let store = attention.store(&mut d.p, &module, key, value)?;
        d.p.store(store.clone())?;
        layers.push((weights, attention, store));
    }

    let is_second = holder("selector_rank").has("selector_rank");
    let filter = is_second
        .then(|| {
            Filter::new(
                &config,
                width,
                size("conv_group_size")?,
                within("conv_kernel_size", MAX_TAPS)?,
            )
        })
        .transpose()?;
    let (mlp, filter) = (GatedMlp::read(&config, "intermediate_size")?, filter.as_ref());
    let program = d.p.begin_draft_program();
    let mut x = d.embed_tokens(d.embedding_scale * factor("input_embedding_scale")?)?;
    let p = &mut d.p;
    for (weights, attention, store) in layers {
        let (normed, module) =
            (norms.of(x, &weights.at("input_layernorm"))?, weights.at("self_attn"));
        x = filtered(p, (filter, &weights.at("attention_conv")), normed, |p, input, residual| {
            let [query, key, value] = p.linears(input, attention.projections(&module, input)?)?;
            let attending = attention.query(&module, store.cache, query)?;
            p.store(StoreKv { key, value: Some(value), ..store })?;
            attention.output(p, &module, attending, width, residual)
        })?;
        let normed = norms.of(x, &weights.at("post_attention_layernorm"))?;
        x = filtered(p, (filter, &weights.at("mlp_conv")), normed, |p, input, residual| {
            mlp.apply(p, input, &weights.at("mlp"), residual)
        })?;
    }
    let (last_norm, output_rows) = (norms.of(x, &root.at("norm"))?, p.output_rows(x)?);
    let scale = factor("output_multiplier")?;
    let normed = p.push(Norm { input: output_rows, scale, ..last_norm.clone() })?;
    let cap = holder("final_logit_softcapping").optional::<f32>("final_logit_softcapping")?;
    let activation = cap.filter(|&cap| cap > 0.0).map_or(Activation::Identity, Activation::SoftCap);
    let logits = p.linear(normed, Projection { activation, ..output_head.into() }, None)?;
    p.set_logits(logits)?;

    let selector = is_second.then(|| {
        let (module, shape) = (root.at("candidate_selector"), [vocabulary, size("selector_rank")?]);
        add_selector(p, &module, last_norm, shape, within("selector_top_k", MAX_CANDIDATES)?)
    });
    let block = DraftBlock {
        mask: TokenId(mask as u32),
        most_masks: size("block_size")? - 1,
        rows_behind: filter.map_or(0, |filter| filter.taps - 1),
        selector: selector.transpose()?,
    };
    p.return_to_decoder();
    Ok(p.set_draft_head(DraftHead { program, kind: DraftKind::Block(block) })?)
}

/// Projects the outputs of the layers that the config names.
fn join_states(d: &mut Decoder, config: &Config, root: &Weights) -> Result<Value> {
    const KEY: &str = "target_layer_ids";
    let layers: Vec<usize> = config.get(KEY)?;
    let unknown = || config.error(KEY, "must name layers that this model has");
    let states: Option<Vec<_>> =
        layers.iter().map(|&layer| d.layer_outputs.get(layer).copied()).collect();
    let states = states.filter(|states| !states.is_empty()).ok_or_else(unknown)?;
    let projection = root.matrix("fc", &[d.width(), states.len() * d.width()])?;
    let mut sum = None;
    for (part, &state) in states.iter().enumerate() {
        sum = Some(d.p.linear(state, projection.column_part(part, states.len())?, sum)?);
    }
    sum.ok_or_else(unknown)
}

fn attention(d: &Decoder, config: &Config, kind: &str, norms: RmsNorms) -> Result<SelfAttention> {
    let (rope, heads) = (RopeSettings::read(config)?, Heads::read(config)?);
    let plain = SelfAttention::rotating(d, &rope, heads, RopeSettings::whole_span)?;
    let window = (kind != FULL).then(|| config.size("sliding_window")).transpose()?;
    let is_causal = config.optional("is_causal")?.unwrap_or(window.is_some());
    let bias = Bias::from_flag(config, "attention_bias")?;
    Ok(SelfAttention {
        pool: window.filter(|&window| window < d.context_length).map_or(Pool::Full, Pool::Window),
        visibility: if is_causal { Visibility::Causal } else { Visibility::Whole },
        input_bias: bias,
        output_bias: bias,
        ..plain.with_head_norms(norms)
    })
}

/// Half a layer: the norm, `mix` and the residual, with any filter on both sides of `mix`.
fn filtered(
    p: &mut Builder,
    (filter, module): (Option<&Filter>, &Weights),
    norm: Norm,
    mix: impl FnOnce(&mut Builder, Value, Option<Value>) -> Result<Value>,
) -> Result<Value> {
    let (residual, normed) = (norm.input, p.push(norm)?);
    let Some(filter) = filter else { return mix(p, normed, Some(residual)) };
    let (taps, groups, width) = (filter.taps, filter.spread.columns(), normed.width);
    let fixed = module.vector("base_kernel", &[2, taps, width])?;
    let projection = module.matrix("kernel_projection", &[2 * taps * groups, width])?;
    let varying = p.linear(normed, projection, None)?;
    let input = filter.apply(p, normed, (0, &fixed, varying), None)?;
    let mixed = mix(p, input, None)?;
    filter.apply(p, mixed, (1, &fixed, varying), Some(residual))
}

/// A causal filter over a block's rows. A tap is a fixed number for each channel, plus one that
/// the row gives each group of channels.
struct Filter {
    taps: usize,
    /// Repeats a group's number over its channels.
    spread: Matrix,
}

impl Filter {
    fn new(config: &Config, width: usize, group: usize, taps: usize) -> Result<Self> {
        if !width.is_multiple_of(group) {
            return Err(config.error("conv_group_size", "must divide hidden_size"));
        }
        let groups = width / group;
        let row = |channel: usize| (0..groups).map(move |it| f32::from(it == channel / group));
        let ones = (0..width).flat_map(row).collect();
        Ok(Self { taps, spread: Matrix::from_f32("spread", [width, groups], ones)? })
    }

    fn apply(
        &self,
        p: &mut Builder,
        input: Value,
        (side, fixed, varying): (usize, &Vector, Value),
        mut sum: Option<Value>,
    ) -> Result<Value> {
        let (groups, width) = (self.spread.columns(), input.width);
        for behind in 0..self.taps {
            let tap = side * self.taps + behind;
            let bias = Some(fixed[tap * width..][..width].into());
            let affine = Affine { weight: self.spread.clone(), bias };
            let factors = p.linear(varying.columns(tap * groups, groups), affine, None)?;
            let (space, table, join) = (Space::Step, RowTable::Given(behind), Join::SideBySide);
            let earlier = GatherRows { input, space, table, taps: 1, join };
            let rows = if behind == 0 { input } else { p.push(earlier)? };
            let term = p.multiply(rows, factors)?;
            sum = Some(sum.map_or(Ok(term), |sum| p.add(sum, term))?);
        }
        Ok(sum.unwrap_or(input))
    }
}

/// Ends the block's program with each row's share of the scores, and adds the selector's.
fn add_selector(
    p: &mut Builder,
    module: &Weights,
    last_norm: Norm,
    shape @ [_, rank]: [usize; 2],
    candidates: usize,
) -> Result<Selector> {
    let codebook = |name: &str| match module.shape(name) {
        Some(_) => module.float_matrix(name, &shape),
        None => module.matrix(name, &shape),
    };
    let normed = p.push(last_norm)?;
    let share =
        p.linear(normed, module.matrix("hidden_projection", &[rank, normed.width])?, None)?;
    p.store_hidden(share)?;

    let (program, table) = (p.begin_draft_program(), codebook("predecessor_codebook")?);
    let before = p.push(Embed { table, index: EmbedIndex::Token, scale: 1.0 })?;
    let share = p.push(SpliceMedia { input: before, column: 0, mode: Splice::Replace })?;
    let product = p.multiply(before, share)?;
    let output_rows = p.output_rows(product)?;
    let scores = p.linear(output_rows, codebook("successor_codebook")?, None)?;
    p.set_logits(scores)?;
    Ok(Selector { program, candidates })
}
