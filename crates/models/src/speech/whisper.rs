//! Whisper: an encoder over 30 seconds of spectrogram, and a decoder that attends to its output.
//!
//! MLX keeps the names of the original release, in its tensors and in its config.

use super::convolution::{Convolution, table_entry, taps};
use super::layer::{AttentionModules, Layer, Stack, norm, positions, sinusoids};
use super::{Speech, WINDOW_FRAMES};
use crate::blocks::encoder::Heads;
use crate::blocks::linear::Bias;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Error, Result, Weights};
use kiln_program::op::{Embed, EmbedIndex};
use kiln_program::{Builder, NetworkBuilder, Pool, ProgramId, Space, Step, Value};
use serde_json::{Map, json};
use std::sync::Arc;

/// The encoder's rows: one for two frames.
const ROWS: usize = WINDOW_FRAMES / 2;

/// Scratch, the source and the decoder's own tokens.
const POOLS: usize = 3;

/// The config's sizes, as transformers and as MLX name them.
pub(crate) const SIZES: [(&str, &str); 10] = [
    ("num_mel_bins", "n_mels"),
    ("max_source_positions", "n_audio_ctx"),
    ("d_model", "n_audio_state"),
    ("encoder_attention_heads", "n_audio_head"),
    ("encoder_layers", "n_audio_layer"),
    ("vocab_size", "n_vocab"),
    ("max_target_positions", "n_text_ctx"),
    ("d_model", "n_text_state"),
    ("decoder_attention_heads", "n_text_head"),
    ("decoder_layers", "n_text_layer"),
];

/// For each alignment head, the encoder keeps its keys and the decoder its queries.
#[derive(Debug)]
pub struct Whisper {
    pub encoder: ProgramId,
    pub mel_bands: usize,
    pub head_width: usize,
    /// How many heads follow the timing of words. Not every checkpoint names any.
    pub alignment_heads: usize,
    scratch: Heads,
}

impl Whisper {
    /// The encoder's step for [`WINDOW_FRAMES`] rows of features.
    pub fn step(&self, features: Vec<f32>) -> Step {
        let table = |stride: usize| {
            let rows = (0..WINDOW_FRAMES / stride).flat_map(|row| taps(row, stride, WINDOW_FRAMES));
            rows.map(table_entry).collect()
        };
        Step {
            positions: (0..ROWS as u32).map(|row| [row; 3]).collect(),
            sequences: vec![self.scratch.sequence(ROWS, POOLS)],
            inputs: vec![features],
            extra_rows: vec![WINDOW_FRAMES],
            tables: vec![table(1), table(2)],
            ..Step::default()
        }
    }
}

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let config = &settings(source)?;
    let stack = Stack::read(config, "decoder")?;
    let body = source.root.at_any("decoder", &["model.decoder"]);
    let (width, head_width) = (stack.width, stack.head_width());
    let mel_bands = config.size("num_mel_bins")?;
    let aligned = alignment_heads(source, &stack)?;
    let keep_heads = |p: &mut Builder, layer: usize, heads: Value| {
        for &(_, head) in aligned.iter().filter(|(of, _)| *of == layer) {
            p.keep(heads.columns(head * head_width, head_width));
        }
    };

    let p = &mut network.encoder(ROWS);
    let (audio, scratch) = encode(p, &source.root.at_any("encoder", &["model.encoder"]), config)?;
    let mut crossings = Vec::new();
    for index in 0..stack.layers {
        let modules = attention(&block(&body, index), ["cross_attn", "encoder_attn"]);
        let [query, key, value, output] = modules.load(width)?;
        let [key, value] = p.linears(audio, [key, value])?;
        let heads = Heads::new(p, Pool::Source { tokens: ROWS }, stack.heads, head_width);
        heads.store(p, [key, value], None)?;
        keep_heads(p, index, key);
        crossings.push((modules.norm, query, heads, output));
    }
    let (encoder, alignment_heads) = (p.id(), aligned.len());

    let p = &mut network.decoder();
    let longest = config.size("max_target_positions")?;
    let embeddings = body
        .at_any("token_embedding", &["embed_tokens"])
        .matrix("", &[config.size("vocab_size")?, width])?;
    let table = body.at_any("positional_embedding", &["embed_positions.weight"]);
    let placed = positions(p, table.float_matrix("", &[longest, width])?)?;
    let tokens =
        p.push(Embed { table: embeddings.clone(), index: EmbedIndex::Token, scale: 1.0 })?;
    let mut x = p.add(tokens, placed)?;
    for (index, (cross_norm, query, audio, output)) in crossings.into_iter().enumerate() {
        let (layer, own) =
            (layer(&body, index), Heads::new(p, Pool::Full, stack.heads, head_width));
        x = layer.attention.attend_to_self(p, x, own)?;
        let normed = norm(p, x, &cross_norm)?;
        let query = p.linear(normed, query, None)?;
        keep_heads(p, index, query);
        let heard = audio.attend(p, query, None)?;
        x = p.linear(heard, output, Some(x))?;
        x = stack.feed_forward(p, x, &layer)?;
    }
    let x = p.output_rows(x)?;
    let x = norm(p, x, &body.at_any("ln", &["layer_norm"]))?;
    let logits = p.linear(x, embeddings, None)?;
    p.set_logits(logits)?;
    source.root.ignore("proj_out");

    let context_length = source.options.max_context.unwrap_or(longest);
    if context_length > longest {
        return Err(Error::Option(format!(
            "--max-model-len is {context_length}, but Whisper's context holds {longest} tokens"
        )));
    }
    let whisper = Whisper { encoder, mel_bands, head_width, alignment_heads, scratch };
    Ok(Outline { context_length, speech: Some(Speech::Whisper(Arc::new(whisper))), decoder: None })
}

fn encode(p: &mut Builder, body: &Weights, config: &Config) -> Result<(Value, Heads)> {
    let stack = Stack::read(config, "encoder")?;
    let scratch = Heads::scratch(p, ROWS, stack.heads, stack.head_width());
    let table = match body.has("embed_positions") {
        true => body.as_stored().float_matrix("embed_positions.weight", &[ROWS, stack.width])?,
        false => sinusoids(ROWS, stack.width)?,
    };
    // Some converters save the sinusoids too.
    body.ignore("positional_embedding");
    body.ignore("_positional_embedding");

    let frames = p.extra_space(WINDOW_FRAMES);
    let convolution = |space, table| Convolution { axes: 1, outputs: stack.width, space, table };
    let x = p.input(frames, config.size("num_mel_bins")?);
    let x = convolution(frames, 0).apply(p, x, &body.at("conv1"), None)?;
    let placed = positions(p, table)?;
    let x = convolution(Space::Step, 1).apply(p, x, &body.at("conv2"), Some(placed))?;
    let x = stack.encode(p, x, scratch, |index| layer(body, index))?;
    Ok((norm(p, x, &body.at_any("ln_post", &["layer_norm"]))?, scratch))
}

/// The config under transformers' names.
fn settings(source: &Source) -> Result<Config> {
    let config = &source.config;
    let mut defaults = Map::new();
    for (name, mlx_name) in SIZES {
        let size = config.size(if config.has(mlx_name) { mlx_name } else { name })?;
        if name == "max_source_positions" && size != ROWS {
            return Err(config.error(name, format!("must be {ROWS}, which is 30 seconds")));
        }
        defaults.insert(name.into(), size.into());
    }
    config.only("scale_embedding", false)?;
    config.only("tie_word_embeddings", true)?;
    let config = config.with_defaults(defaults.into());
    let inner = 4 * config.size("d_model")?;
    Ok(config.with_defaults(
        json!({"activation_function": "gelu", "encoder_ffn_dim": inner, "decoder_ffn_dim": inner}),
    ))
}

/// Layers and heads. A distilled model may have copied the list of a deeper one, which is no use.
fn alignment_heads(source: &Source, stack: &Stack) -> Result<Vec<(usize, usize)>> {
    const KEY: &str = "alignment_heads";
    let listed: Vec<usize> = match source.root.shape(KEY) {
        Some(_) => source.root.integers(KEY)?,
        None => source.generation.optional::<Vec<Vec<_>>>(KEY)?.unwrap_or_default().concat(),
    };
    let heads: Vec<_> = listed.as_chunks().0.iter().map(|&[layer, head]| (layer, head)).collect();
    let exist = heads.iter().all(|&(layer, head)| layer < stack.layers && head < stack.heads);
    Ok(if exist { heads } else { Vec::new() })
}

fn block<'a>(body: &Weights<'a>, index: usize) -> Weights<'a> {
    body.at_any("blocks", &["layers"]).at(index)
}

fn layer<'a>(body: &Weights<'a>, index: usize) -> Layer<'a> {
    let block = block(body, index);
    Layer {
        attention: attention(&block, ["attn", "self_attn"]),
        mlp_norm: block.at_any("mlp_ln", &["final_layer_norm"]),
        mlp: [block.at_any("mlp1", &["fc1"]), block.at_any("mlp2", &["fc2"])],
    }
}

fn attention<'a>(block: &Weights<'a>, [mlx_name, name]: [&str; 2]) -> AttentionModules<'a> {
    let module = block.at_any(mlx_name, &[name]);
    let parts = [("query", "q_proj"), ("key", "k_proj"), ("value", "v_proj"), ("out", "out_proj")];
    AttentionModules {
        norm: block.at_any(&format!("{mlx_name}_ln"), &[&format!("{name}_layer_norm")]),
        projections: parts.map(|(mlx_name, name)| module.at_any(mlx_name, &[name])),
        key_bias: Bias::Without,
    }
}
