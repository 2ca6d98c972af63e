//! Qwen3-ASR: an audio encoder whose rows stand in for tokens of a Qwen3 prompt.
//!
//! Three convolutions shrink each chunk of frames on its own, eightfold in time and in frequency.
//! Attention then works within blocks of a few chunks, so each block is one step of the encoder.

use super::convolution::{Convolution, table_entry, taps};
use super::layer::{AttentionModules, Layer, Stack, norm, positions, sinusoids};
use super::{Speech, WINDOW_FRAMES};
use crate::blocks::encoder::{Heads, PlainMlp, channels_last};
use crate::blocks::linear::Bias;
use crate::blocks::mlp::activation;
use crate::families::qwen;
use crate::source::{Media, Outline, Source};
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{GatherRows, Join, RowTable, StoreMedia};
use kiln_program::{NetworkBuilder, ProgramId, Space, Step, TokenId};
use serde_json::json;
use std::sync::Arc;

/// Holds a window, its text and a long prompt. The model's own limit would only waste cache.
const USUAL_CONTEXT: usize = 4096;

const CONVOLUTIONS: usize = 3;

/// After those of the convolutions: the bands of each token, and where the token is stored.
const BANDS_TABLE: usize = CONVOLUTIONS;
const STORE_TABLE: usize = CONVOLUTIONS + 1;

#[derive(Debug)]
pub struct Qwen3Asr {
    pub encoder: ProgramId,
    pub mel_bands: usize,
    /// The token that holds the place of a row of audio.
    pub placeholder: TokenId,
    /// The frames that one step reads, which are whole chunks.
    pub block_frames: usize,
    chunk_frames: usize,
    scratch: Heads,
}

/// The length of an axis after so many convolutions.
fn shrunk(length: usize, convolutions: usize) -> usize {
    length.div_ceil(1 << convolutions)
}

impl Qwen3Asr {
    /// The prompt's tokens for so many frames.
    pub fn tokens(&self, frames: usize) -> usize {
        frames / self.chunk_frames * shrunk(self.chunk_frames, CONVOLUTIONS)
            + shrunk(frames % self.chunk_frames, CONVOLUTIONS)
    }

    /// The encoder's step for the block that starts at that frame of `features`.
    pub fn step(&self, features: &[f32], first_frame: usize) -> Step {
        let block = &features[first_frame * self.mel_bands..];
        let frames = (block.len() / self.mel_bands).min(self.block_frames);
        let (chunks, rows) = (frames.div_ceil(self.chunk_frames), self.tokens(frames));
        let mut input = block[..frames * self.mel_bands].to_vec();
        input.resize(chunks * self.chunk_frames * self.mel_bands, 0.0);

        let mut tables: Vec<_> = (0..CONVOLUTIONS).map(|done| self.taps(chunks, done)).collect();
        let counted = |start: usize, count: usize| (start as u32..).take(count).collect();
        tables.push(counted(0, rows * shrunk(self.mel_bands, CONVOLUTIONS)));
        tables.push(counted(self.tokens(first_frame), rows));
        let places = |done| shrunk(self.chunk_frames, done) * shrunk(self.mel_bands, done);
        let chunk_rows = shrunk(self.chunk_frames, CONVOLUTIONS);
        Step {
            positions: (0..rows).map(|row| [(row % chunk_rows) as u32; 3]).collect(),
            sequences: vec![self.scratch.sequence(rows, self.scratch.pool.index() + 1)],
            inputs: vec![input],
            extra_rows: (0..=CONVOLUTIONS).map(|done| chunks * places(done)).collect(),
            tables,
            ..Step::default()
        }
    }

    /// Rows run by chunk, then time, then band. A kernel's taps run by band, then time.
    fn taps(&self, chunks: usize, done: usize) -> Vec<u32> {
        let (times, bands) = (shrunk(self.chunk_frames, done), shrunk(self.mel_bands, done));
        let mut table = Vec::new();
        for (chunk, time) in (0..chunks).flat_map(|c| (0..shrunk(times, 1)).map(move |t| (c, t))) {
            for band in (0..shrunk(bands, 1)).flat_map(|band| taps(band, 2, bands)) {
                let row = |time: Option<usize>| Some((chunk * times + time?) * bands + band?);
                table.extend(taps(time, 2, times).map(row).map(table_entry));
            }
        }
        table
    }
}

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    // The `qwen-asr` package nests everything under `thinker`. MLX keeps its config, but not that
    // level of the tensor names.
    let nested = source.config.has("thinker_config");
    let config =
        if nested { source.config.section("thinker_config")? } else { source.config.clone() };
    let root = &source.root;
    let text = json!({"max_position_embeddings": 65536});
    let mut decoder = Source {
        config: config.section("text_config")?.with_defaults(text),
        body: root.at_any("model", &["thinker.model"]),
        head: root.at_any("lm_head", &["thinker.lm_head"]),
        tied_by_wrapper: config.optional("tie_word_embeddings")?.unwrap_or(true),
        media: Media { spliced: true, ..Media::default() },
        ..source.clone()
    };
    if root.has("model.language_model") {
        decoder.body = root.renamed("model", "model.language_model");
    }
    let outline = qwen::qwen3(&decoder, network)?;

    let placeholder = config.optional("audio_token_id")?.unwrap_or(151_676usize);
    let config = config.section("audio_config")?.with_defaults(json!({
        "num_mel_bins": 128, "activation_function": "gelu", "n_window": 50, "n_window_infer": 800,
        "downsample_hidden_size": 480,
    }));
    let (stack, mel_bands) = (Stack::read(&config, "encoder")?, config.size("num_mel_bins")?);
    let chunk_frames = 2 * config.size("n_window")?;
    let chunks = config.size("n_window_infer")? / chunk_frames;
    if chunks == 0 {
        return Err(config.error("n_window_infer", "must be at least twice n_window"));
    }
    let chunks = chunks.min(WINDOW_FRAMES.div_ceil(chunk_frames));
    let chunk_rows = shrunk(chunk_frames, CONVOLUTIONS);
    let tower = root.at_any("audio_tower", &["model.audio_tower", "thinker.audio_tower"]);

    let p = &mut network.encoder(chunks * chunk_rows);
    let places = |done| chunks * shrunk(chunk_frames, done) * shrunk(mel_bands, done);
    let spectrogram = p.extra_space(places(0));
    let mut x = p.input(spectrogram, 1);
    for table in 0..CONVOLUTIONS {
        let space = p.extra_space(places(table + 1));
        let outputs = config.size("downsample_hidden_size")?;
        let module = tower.at(format!("conv2d{}", table + 1));
        x = Convolution { axes: 2, outputs, space, table }.apply(p, x, &module, None)?;
    }
    let (table, taps) = (RowTable::Given(BANDS_TABLE), shrunk(mel_bands, CONVOLUTIONS));
    x = p.push(GatherRows { input: x, space: Space::Step, table, taps, join: Join::SideBySide })?;
    let merge = tower.matrix("conv_out", &[stack.width, x.width])?;
    let placed = positions(p, sinusoids(chunk_rows, stack.width)?)?;
    x = p.linear(x, channels_last(merge, stack.width, taps)?, Some(placed))?;

    let scratch = Heads::scratch(p, chunks * chunk_rows, stack.heads, stack.head_width());
    x = stack.encode(p, x, scratch, |index| layer(&tower.at("layers").at(index)))?;
    x = norm(p, x, &tower.at("ln_post"))?;
    let projector = PlainMlp {
        inner: stack.width,
        outputs: decoder.config.size("hidden_size")?,
        activation: activation(&config, "activation_function")?,
    };
    let modules = [1, 2].map(|number| {
        let name = format!("audio_tower.proj{number}");
        let renamed = format!("model.multi_modal_projector.linear_{number}");
        root.at_any(&name, &[&renamed, &format!("thinker.{name}")])
    });
    let input = projector.apply(p, x, &modules, None)?;
    p.store(StoreMedia { input, table: RowTable::Given(STORE_TABLE), column: 0 })?;

    let model = Qwen3Asr {
        encoder: p.id(),
        mel_bands,
        placeholder: TokenId(placeholder as u32),
        block_frames: chunks * chunk_frames,
        chunk_frames,
        scratch,
    };
    let usual = outline.context_length.min(USUAL_CONTEXT);
    let context_length = source.options.max_context.unwrap_or(usual);
    Ok(Outline { context_length, speech: Some(Speech::Qwen3Asr(Arc::new(model))), ..outline })
}

fn layer<'a>(module: &Weights<'a>) -> Layer<'a> {
    let projections = ["q_proj", "k_proj", "v_proj", "out_proj"];
    Layer {
        attention: AttentionModules {
            norm: module.at("self_attn_layer_norm"),
            projections: projections.map(|name| module.at("self_attn").at(name)),
            key_bias: Bias::With,
        },
        mlp_norm: module.at("final_layer_norm"),
        mlp: [module.at("fc1"), module.at("fc2")],
    }
}
