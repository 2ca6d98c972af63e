//! Multi-token prediction: one more layer of the model's own kind, which takes a token's embedding
//! and the normed state before it. Qwen, DeepSeek and GLM differ only in their names.

use super::{Drafter, Kind, expect_size, text_config};
use crate::blocks::decoder::{Decoder, Layer};
use crate::blocks::norm::StoredGain;
use kiln_checkpoint::{MTP_FILE, Package, Result, Weights};
use kiln_program::op::{CausalConvolution, Projection, Splice, SpliceMedia, Visibility};
use kiln_program::{Activation, DraftHead, DraftKind, State, Value};

const ANNOUNCEMENTS: [&str; 2] = ["mtp_num_hidden_layers", "num_nextn_predict_layers"];

/// Where a checkpoint's own head is.
#[derive(Debug)]
pub enum MtpHead {
    Inside,
    Beside(Box<Package>),
    /// This field of the config announces it, but a converter dropped its tensors.
    Dropped(&'static str),
    None,
}

impl MtpHead {
    pub fn of(package: &Package) -> Result<Self> {
        let (config, weights) = (text_config(package.config())?, package.weights());
        let is_set = |key: &&str| config.get::<usize>(key).is_ok_and(|layers| layers > 0);
        let announced = ANNOUNCEMENTS.into_iter().find(is_set);
        if weights.is_random() {
            // With only the config to go by: MLX's converters drop the head.
            let place =
                |key| if package.is_quantized() { Self::Dropped(key) } else { Self::Inside };
            return Ok(announced.map_or(Self::None, place));
        }
        let layers = config.optional_size("num_hidden_layers")?.unwrap_or(0);
        if Modules::find(&weights, layers).projection.has("") {
            return Ok(Self::Inside);
        }
        let beside = package.side_file(MTP_FILE, "mtplx_mtp_quantization")?;
        Ok(beside.map(Box::new).map_or(announced.map_or(Self::None, Self::Dropped), Self::Beside))
    }
}

struct Modules<'a> {
    embedding_norm: Weights<'a>,
    state_norm: Weights<'a>,
    projection: Weights<'a>,
    layer: Weights<'a>,
    last_norm: Weights<'a>,
}

impl<'a> Modules<'a> {
    fn find(root: &Weights<'a>, layers: usize) -> Self {
        let (model, last) = (root.at("model"), root.at("model.layers").at(layers));
        let deepseek = |head: &Weights<'a>, layer, last_norm| Self {
            embedding_norm: head.at("enorm"),
            state_norm: head.at("hnorm"),
            projection: head.at("eh_proj"),
            layer,
            last_norm: head.at(last_norm),
        };
        if last.has("eh_proj") {
            return deepseek(&last, last.clone(), "shared_head.norm");
        }
        if model.has("mtp_block") {
            return deepseek(&model, model.at("mtp_block"), "shared_head_norm");
        }
        let others = ["model.mtp", "language_model.mtp", "model.language_model.mtp"];
        let head = if root.has("fc") { root.clone() } else { root.at_any("mtp", &others) };
        Self {
            embedding_norm: head.at("pre_fc_norm_embedding"),
            state_norm: head.at("pre_fc_norm_hidden"),
            projection: head.at("fc"),
            layer: head.at("layers.0"),
            last_norm: head.at("norm"),
        }
    }

    /// Qwen's heads come with and without the 1 added, under the same names. The first two gains
    /// are from 0.5 to 1, which tells them apart.
    fn stored_gain(&self, width: usize) -> Result<StoredGain> {
        const LOWEST_GAIN: f32 = 0.25;
        let mut sum = 0.0;
        for norm in [&self.embedding_norm, &self.state_norm] {
            sum += norm.vector("weight", &[width])?.iter().sum::<f32>();
        }
        let is_less_one = sum / ((2 * width) as f32) < LOWEST_GAIN;
        Ok(if is_less_one { StoredGain::LessOneUntilConverted } else { StoredGain::AsIs })
    }
}

/// How a family's head stores its norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadGains {
    Plain,
    EitherWay,
}

/// Adds the head to a decoder that has its logits, and whose last layer gave `stream`. `layer`
/// appends one of the family's layers.
pub fn attach<'a>(
    d: &mut Decoder<'a>,
    (drafter, gains): (&Drafter<'a>, HeadGains),
    [embedded, stream]: [Value; 2],
    output_head: Projection,
    layer: impl FnOnce(&mut Decoder<'a>, &Layer<'a>, Value) -> Result<Value>,
) -> Result<()> {
    let (width, layers) = (d.width(), d.config.size("num_hidden_layers")?);
    let (own, is_repository) = (text_config(&drafter.config)?, Kind::of(&drafter.config).is_some());
    expect_size(&own, "hidden_size", width)?;
    expect_size(&own, "vocab_size", output_head.main.weight.rows())?;
    let state = d.final_norm(stream)?;
    d.p.store_hidden(state)?;
    let state_before = row_before(d, state)?;

    let modules = Modules::find(&drafter.root, layers);
    if is_repository {
        d.norms.stored = StoredGain::AsIs;
    } else if gains == HeadGains::EitherWay
        && (drafter.is_apart || d.norms.stored == StoredGain::AsIs)
    {
        d.norms.stored = modules.stored_gain(width)?;
    }
    let program = d.p.begin_draft_program();
    let token = d.embed_tokens(d.embedding_scale)?;
    let given = d.p.push(SpliceMedia { input: token, column: 0, mode: Splice::Replace })?;
    let projection = modules.projection.matrix("", &[width, 2 * width])?;
    let normed = d.norm(token, &modules.embedding_norm)?;
    let x = d.p.linear(normed, projection.column_part(0, 2)?, None)?;
    let normed = d.norm(given, &modules.state_norm)?;
    let x = d.p.linear(normed, projection.column_part(1, 2)?, Some(x))?;
    let x = layer(d, &Layer { index: layers, weights: modules.layer.clone() }, x)?;
    let x = d.norm(x, &modules.last_norm)?;
    d.p.store_hidden(x)?;
    let output_rows = d.p.output_rows(x)?;
    let logits = d.p.linear(output_rows, output_head, None)?;
    d.p.set_logits(logits)?;
    // No state comes before the first token, so its place holds nothing of use.
    d.p.set_visibility(Visibility::AfterFirst);

    d.p.return_to_decoder();
    d.p.copy_cache_writes(program, &[(token, embedded), (given, state_before)])?;
    // These repeat the model's own.
    ["model.embed_tokens", "lm_head"].into_iter().for_each(|name| drafter.root.ignore(name));
    Ok(d.p.set_draft_head(DraftHead { program, kind: DraftKind::Chained })?)
}

/// A filter of two taps that passes only the earlier, so that a slot carries a row between steps.
fn row_before(d: &mut Decoder, input: Value) -> Result<Value> {
    let state = d.p.state(State::Convolution { channels: input.width, taps: 2 });
    let weight = [1.0, 0.0].repeat(input.width).into();
    let activation = Activation::Identity;
    Ok(d.p.push(CausalConvolution { state, input, weight, bias: None, activation })?)
}
