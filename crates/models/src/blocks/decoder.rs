//! What every decoder has around its layers: the embedding, the context length and the head.

use super::layer_types::SLIDING;
use super::linear::is_copy;
use super::norm::RmsNorms;
use super::rope::RopeSettings;
use crate::drafters::mtp::{self, HeadGains};
use crate::drafters::{Kind, dflash};
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Error, Result, Weights};
use kiln_program::op::{Embed, EmbedIndex, Norm, Projection, Splice, SpliceMedia};
use kiln_program::{Activation, Builder, Matrix, NetworkBuilder, Pool, Value};
use serde_json::json;

/// Beyond this, an f32 cannot hold a position.
const MAX_CONTEXT: usize = 1 << 24;
/// Several times what the deepest models have.
const MAX_LAYERS: usize = 1024;

pub struct Decoder<'a> {
    pub p: Builder<'a>,
    /// With the family's defaults.
    pub config: Config,
    pub norms: RmsNorms,
    pub rope: RopeSettings,
    pub context_length: usize,
    /// The module of the norm before the head.
    pub last_norm: &'static str,
    /// Applied to the logits.
    pub head_activation: Activation,
    /// Multiplies the logits, before that.
    pub logit_scale: f32,
    /// Multiplies the embeddings in [`Decoder::pre_norm`].
    pub embedding_scale: f32,
    /// Set by a family whose layers can also be its MTP head's, which has the index after the last.
    pub mtp: Option<HeadGains>,
    /// The stream after each layer so far, for a drafter to read.
    pub layer_outputs: Vec<Value>,
    pub embeddings: Matrix,
    source: &'a Source<'a>,
}

#[derive(Clone)]
pub struct Layer<'a> {
    pub index: usize,
    pub weights: Weights<'a>,
}

/// The input of one half of a layer, which returns its result with the residual added.
#[derive(Clone, Copy)]
pub struct Stream {
    pub normed: Value,
    pub residual: Value,
}

impl<'a> Layer<'a> {
    pub fn at(&self, name: &str) -> Weights<'a> {
        self.weights.at(name)
    }
}

impl<'a> Decoder<'a> {
    /// `defaults` are what transformers gives the fields that a config of this family leaves out.
    pub fn new(
        source: &'a Source<'a>,
        network: &'a mut NetworkBuilder,
        defaults: serde_json::Value,
    ) -> Result<Self> {
        Self::with_embeddings(source, network, defaults, "embed_tokens")
    }

    /// As [`Decoder::new`], in a family that has another name for that module.
    pub fn with_embeddings(
        source: &'a Source<'a>,
        network: &'a mut NetworkBuilder,
        defaults: serde_json::Value,
        embeddings: &str,
    ) -> Result<Self> {
        let common = json!({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000});
        let config = source.config.with_defaults(defaults).with_defaults(common);
        config.only("is_causal", true)?;
        if config.size("num_hidden_layers")? > MAX_LAYERS {
            return Err(config.error("num_hidden_layers", format!("is above {MAX_LAYERS}")));
        }
        let rope = RopeSettings::read(&config)?;
        let shape = [config.size("vocab_size")?, config.size("hidden_size")?];
        Ok(Self {
            p: network.decoder(),
            norms: RmsNorms::plain(config.positive("rms_norm_eps")? as f32),
            context_length: context_length(&rope, source.options.max_context)?,
            last_norm: "norm",
            head_activation: Activation::Identity,
            logit_scale: 1.0,
            embedding_scale: 1.0,
            mtp: None,
            layer_outputs: Vec::new(),
            embeddings: source.body.matrix(embeddings, &shape)?,
            config,
            rope,
            source,
        })
    }

    pub fn width(&self) -> usize {
        self.embeddings.columns()
    }

    pub fn layers(&self) -> Result<Vec<Layer<'a>>> {
        let layers = self.source.body.at("layers");
        let indices = 0..self.config.size("num_hidden_layers")?;
        Ok(indices.map(|index| Layer { index, weights: layers.at(index) }).collect())
    }

    /// The RoPE of one kind of layer, in a family whose `rope_parameters` has a section for each.
    pub fn rope_of(&self, layer_type: &str) -> Result<RopeSettings> {
        RopeSettings::from_section(
            &self.config,
            self.config.section("rope_parameters")?.section(layer_type)?,
        )
    }

    /// Accepts the layers that draft several tokens at once, which follow the model's own.
    pub fn ignore_draft_layers(&self) -> Result<()> {
        let (config, layers) = (&self.config, self.source.body.at("layers"));
        let count = config.optional_size("num_nextn_predict_layers")?;
        let count = count.or(config.optional_size("num_mtp_layers")?).unwrap_or(0);
        let first = config.size("num_hidden_layers")?;
        (first..first + count.min(MAX_LAYERS)).for_each(|layer| layers.at(layer).ignore(""));
        Ok(())
    }

    /// The pages for a layer of that kind. A window that no sequence can outgrow is none.
    pub fn pool(&self, layer_type: &str) -> Result<Pool> {
        let window =
            if layer_type == SLIDING { self.config.optional("sliding_window")? } else { None };
        match window {
            Some(0) => Err(self.config.error("sliding_window", "must be above 0")),
            Some(window) if window < self.context_length => Ok(Pool::Window(window)),
            _ => Ok(Pool::Full),
        }
    }

    pub fn embed(&mut self, scale: f32) -> Result<Value> {
        self.embedding_scale = scale;
        let mut x = self.embed_tokens(scale)?;
        if self.source.media.spliced {
            x = self.p.push(SpliceMedia { input: x, column: 0, mode: Splice::Replace })?;
        }
        Ok(x)
    }

    /// With no media in their place.
    pub fn embed_tokens(&mut self, scale: f32) -> Result<Value> {
        self.embed_from(self.embeddings.clone(), scale)
    }

    pub fn embed_from(&mut self, table: Matrix, scale: f32) -> Result<Value> {
        Ok(self.p.push(Embed { table, index: EmbedIndex::Token, scale })?)
    }

    /// The state that the output head reads.
    pub fn final_norm(&mut self, input: Value) -> Result<Value> {
        self.norm(input, &self.source.body.at(self.last_norm))
    }

    pub fn norm(&mut self, input: Value, module: &Weights) -> Result<Value> {
        Ok(self.p.push(self.norms.of(input, module)?)?)
    }

    /// A whole model whose layers norm the stream, mix tokens, norm it again and feed forward.
    pub fn pre_norm(
        self,
        mix: impl Fn(&mut Self, &Layer, Stream) -> Result<Value>,
        feed_forward: impl Fn(&mut Self, &Layer, Stream) -> Result<Value>,
    ) -> Result<Outline> {
        self.pre_norm_named(["input_layernorm", "post_attention_layernorm"], mix, feed_forward)
    }

    pub fn pre_norm_named(
        mut self,
        norms: [&str; 2],
        mix: impl Fn(&mut Self, &Layer, Stream) -> Result<Value>,
        feed_forward: impl Fn(&mut Self, &Layer, Stream) -> Result<Value>,
    ) -> Result<Outline> {
        self.config.only("per_layer_config", json!({}))?;
        let (layers, deep_stack) = (self.layers()?, self.source.media.deep_stack_layers);
        let layer_of = |d: &mut Self, layer: &Layer, x: Value, keeps_outputs_only: bool| {
            let normed = d.norm(x, &layer.at(norms[0]))?;
            let mut x = mix(d, layer, Stream { normed, residual: x })?;
            if keeps_outputs_only {
                x = d.p.output_rows(x)?;
            }
            let normed = d.norm(x, &layer.at(norms[1]))?;
            feed_forward(d, layer, Stream { normed, residual: x })
        };
        // Nothing mixes rows after the last attention, so a prompt's other rows can stop there.
        let stops_early = deep_stack < layers.len() && self.source.drafter.is_none();
        let embedded = self.embed(self.embedding_scale)?;
        let mut x = embedded;
        for layer in &layers {
            x = layer_of(&mut self, layer, x, stops_early && layer.index + 1 == layers.len())?;
            if layer.index < deep_stack {
                let column = (layer.index + 1) * x.width;
                x = self.p.push(SpliceMedia { input: x, column, mode: Splice::Add })?;
            }
            self.layer_outputs.push(x);
        }
        let output_rows = if stops_early { x } else { self.p.output_rows(x)? };
        let Some(drafter) = self.source.drafter_of(Kind::Mtp).zip(self.mtp) else {
            return self.finish(output_rows);
        };
        let head = self.project_logits(output_rows)?;
        mtp::attach(&mut self, drafter, [embedded, x], head, |d, it, x| layer_of(d, it, x, false))?;
        Ok(self.outline())
    }

    /// Turns the output rows into logits, and adds a drafter that suits any family.
    pub fn finish(mut self, output_rows: Value) -> Result<Outline> {
        let head = self.project_logits(output_rows)?;
        let drafter = self.source.drafter_of(Kind::DFlash);
        if let Some(drafter) = drafter.filter(|_| !self.layer_outputs.is_empty()) {
            dflash::attach(&mut self, drafter, head.main.weight)?;
        }
        Ok(self.outline())
    }

    /// As [`Decoder::finish`], for rows that need no norm. No drafter is added.
    pub fn finish_normed(mut self, normed: Value) -> Result<Outline> {
        self.project_normed(normed)?;
        Ok(self.outline())
    }

    /// Returns the output head.
    pub fn project_logits(&mut self, output_rows: Value) -> Result<Projection> {
        let norm = self.norms.of(output_rows, &self.source.body.at(self.last_norm))?;
        let normed = self.p.push(Norm { scale: self.logit_scale, ..norm })?;
        self.project_normed(normed)
    }

    fn project_normed(&mut self, normed: Value) -> Result<Projection> {
        let head = Projection { activation: self.head_activation, ..self.head()?.into() };
        let logits = self.p.linear(normed, head.clone(), None)?;
        self.p.set_logits(logits)?;
        Ok(head)
    }

    fn outline(self) -> Outline {
        Outline { context_length: self.context_length, speech: None, decoder: Some(self.config) }
    }

    /// As in transformers, a stored head that differs from the embeddings overrules a tie.
    fn head(&self) -> Result<Matrix> {
        let (embeddings, head) = (&self.embeddings, &self.source.head);
        let shape = [embeddings.rows(), embeddings.columns()];
        let tied = self.source.tied_by_wrapper || self.config.flag("tie_word_embeddings")?;
        if tied && (!head.has("") || is_copy(&head.as_stored().matrix("", &shape)?, embeddings)?) {
            return Ok(embeddings.clone());
        }
        head.matrix("", &shape)
    }
}

fn context_length(rope: &RopeSettings, asked: Option<usize>) -> Result<usize> {
    let (usual, most) = rope.context_lengths()?;
    let [usual, most] = [usual, most].map(|length| (length as usize).clamp(1, MAX_CONTEXT));
    match asked.unwrap_or(usual) {
        length if (1..=most).contains(&length) => Ok(length),
        length => Err(Error::Option(format!(
            "--max-model-len is {length}, but this model's context holds from 1 to {most} tokens"
        ))),
    }
}
