//! The tower of Qwen3-VL and Qwen3.5. It takes an image at nearly its own size, and Qwen3-VL also
//! hands the decoder what some of the earlier layers saw.

use super::layers::{self, Shape, TowerBuilder};
use super::tower::Geometry;
use super::{Layout, Parts, Piece, Pixels, Reading, Size, Tower, TowerKind, Unfit, View, cells};
use crate::blocks::encoder::{PlainMlp, layer_norm};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::activation;
use crate::source::{Media, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::Join;
use kiln_program::{Activation, NetworkBuilder, Space, Step, Value};
use serde_json::json;

pub const QWEN: TowerKind = TowerKind {
    modules: ("vision_tower", &["model.visual", "visual", "model.language_model.visual"]),
    media,
    build,
};

/// Enough for a screen of 1920x1080. Published processors allow eight times as many, which would
/// take gigabytes of activations, and minutes of attention on a laptop.
const MAX_PATCHES: usize = 8192;
const MAX_ASPECT_RATIO: usize = 200;
const EPS: f32 = 1e-6;

fn media(source: &Source) -> Result<Media> {
    Ok(Media { spliced: true, deep_stack_layers: deep_stack(source)?.len(), two_way: false })
}

fn is_qwen3_vl(source: &Source) -> Result<bool> {
    Ok(source.config.get::<String>("model_type")?.starts_with("qwen3_vl"))
}

/// The layers whose output goes to the decoder, in order.
fn deep_stack(source: &Source) -> Result<Vec<usize>> {
    const KEY: &str = "deepstack_visual_indexes";
    if !is_qwen3_vl(source)? {
        return Ok(Vec::new());
    }
    let defaults = json!({KEY: [8, 16, 24], "depth": 27});
    let config = source.config.section("vision_config")?.with_defaults(defaults);
    let (layers, depth) = (config.get::<Vec<usize>>(KEY)?, config.size("depth")?);
    if !layers.iter().chain([&depth]).is_sorted_by(|earlier, later| earlier < later) {
        return Err(config.error(KEY, "must be layers of the tower, in rising order"));
    }
    Ok(layers)
}

fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Tower> {
    let config = parts.config(json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "temporal_patch_size": 2,
        "spatial_merge_size": 2, "num_position_embeddings": 2304,
    }))?;
    let processor = parts.processor.with_defaults(json!({
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }));
    let (patch, merge) = (config.size("patch_size")?, config.size("spatial_merge_size")?);
    processor.only("patch_size", patch)?;
    processor.only("merge_size", merge)?;
    let (module, width) = (&parts.module, config.size("hidden_size")?);
    let entries = config.size("num_position_embeddings")?;
    let positions = module.matrix("pos_embed", &[entries, width])?;
    let geometry = NearOwnSize {
        unit: patch * merge,
        pixels: pixel_range(&processor, MAX_PATCHES.saturating_mul(patch * patch))?,
        positions: positions.read(0..entries)?.decode(),
        side: entries.isqrt(),
        width,
    };
    let most_tokens = geometry.most_tokens().min(parts.context_length);
    let heads = layers::even_heads(&config, "num_heads")?;
    let shape = Shape { patch, merge, patches: most_tokens * merge * merge, heads };
    let mut t = TowerBuilder::new(network, shape);
    program(&mut t, parts, &config, shape)?;

    let is_vl = is_qwen3_vl(parts.source)?;
    let placeholder = parts.token("image_token_id", if is_vl { 151655 } else { 248056 })?;
    Ok(Tower {
        placeholder,
        row_token: placeholder,
        reading: Reading::OnGrid,
        pixels: Pixels::read(&processor)?,
        most_tokens,
        encoder: t.encoder,
        geometry: Box::new(geometry),
    })
}

fn program(t: &mut TowerBuilder, parts: &Parts, config: &Config, shape: Shape) -> Result<()> {
    let (module, width) = (&parts.module, config.size("hidden_size")?);
    let (inner, activation) =
        (config.size("intermediate_size")?, activation(config, "hidden_act")?);
    let mlp = PlainMlp { inner, outputs: width, activation };
    let (outputs, deep_stack) =
        (parts.text_config()?.size("hidden_size")?, deep_stack(parts.source)?);
    // The row's frequencies come first, then the column's, and each pairs the halves of the head.
    let quarter = shape.heads.width / 4;
    let rope = layers::axial_rope(config, 10_000.0, shape.heads, |axis, index| {
        [0, 2].map(|half| (half + 1 - axis) * quarter + index)
    })?;

    let frames = config.size("temporal_patch_size")?;
    let embed =
        layers::over_equal_frames(&module.at("patch_embed.proj"), width, frames, shape.patch)?;
    let positions = t.p.input(Space::Step, width);
    let mut x = t.p.linear(t.patches, embed, Some(positions))?;
    for index in 0..config.size("depth")? {
        let layer = module.at("blocks").at(index);
        let biased = |name, outputs| affine(&layer.at(name), &[outputs, width], Bias::With);
        let h = layer_norm(&mut t.p, x, &layer.at("norm1"), EPS)?;
        let fused = t.p.linear(h, biased("attn.qkv", 3 * width)?, None)?;
        let h = t.attend([0, 1, 2].map(|part| fused.columns(part * width, width)), Some(&rope))?;
        x = t.p.linear(h, biased("attn.proj", width)?, Some(x))?;
        let h = layer_norm(&mut t.p, x, &layer.at("norm2"), EPS)?;
        x = mlp.apply(&mut t.p, h, &linears(&layer.at("mlp")), Some(x))?;

        if let Some(depth) = deep_stack.iter().position(|&tapped| tapped == index) {
            let merger = module.at("deepstack_merger_list").at(depth);
            let merged = t.merge(x, Join::SideBySide)?;
            let normed = layer_norm(&mut t.p, merged, &merger.at("norm"), EPS)?;
            project(t, normed, &merger, outputs, depth + 1)?;
        }
    }
    let normed = layer_norm(&mut t.p, x, &module.at("merger.norm"), EPS)?;
    let merged = t.merge(normed, Join::SideBySide)?;
    project(t, merged, &module.at("merger"), outputs, 0)
}

fn project(
    t: &mut TowerBuilder,
    merged: Value,
    merger: &Weights,
    width: usize,
    output: usize,
) -> Result<()> {
    let mlp = PlainMlp { inner: merged.width, outputs: width, activation: Activation::Gelu };
    let tokens = mlp.apply(&mut t.p, merged, &linears(merger), None)?;
    t.output(output, tokens)
}

fn linears<'a>(mlp: &Weights<'a>) -> [Weights<'a>; 2] {
    ["linear_fc1", "linear_fc2"].map(|name| mlp.at(name))
}

/// The fewest and the most pixels of a resized image. Despite their names, the edges are areas.
fn pixel_range(processor: &Config, cap: usize) -> Result<[usize; 2]> {
    let defaults = json!({"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280});
    let size = processor.section("size")?.with_defaults(defaults);
    let most = processor.optional("max_pixels")?.unwrap_or(size.get::<usize>("longest_edge")?);
    let fewest = processor.optional("min_pixels")?.unwrap_or(size.get::<usize>("shortest_edge")?);
    Ok([fewest, most].map(|pixels| pixels.clamp(1, cap)))
}

#[derive(Debug)]
struct NearOwnSize {
    /// The side of a token, in pixels.
    unit: usize,
    pixels: [usize; 2],
    /// The learnt embeddings of a square grid with that side, which is stretched over the image.
    positions: Vec<f32>,
    side: usize,
    width: usize,
}

impl NearOwnSize {
    fn most_tokens(&self) -> usize {
        let [fewest, most] = self.pixels.map(|pixels| pixels.div_ceil(self.unit * self.unit));
        // A small image's sides are rounded up, and a narrow one's short side is a token at least.
        let longest_side = (MAX_ASPECT_RATIO * fewest).isqrt() + 1;
        most.max(fewest + 2 * longest_side).max(MAX_ASPECT_RATIO)
    }

    /// The two nearest points of the learnt grid along one axis, and their weights.
    fn neighbours(&self, index: usize, length: usize) -> [(usize, f32); 2] {
        let last = self.side - 1;
        let place = (index * last) as f32 / (length - 1).max(1) as f32;
        [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(last), place.fract())]
    }
}

impl Geometry for NearOwnSize {
    fn layout(&self, size: Size) -> Result<Layout, Unfit> {
        if size[0].max(size[1]) > MAX_ASPECT_RATIO * size[0].min(size[1]) {
            return Err(Unfit::TooNarrow(MAX_ASPECT_RATIO));
        }
        let (unit, [fewest, most]) = (self.unit as f64, self.pixels.map(|pixels| pixels as f64));
        let own = size.map(|length| length as f64);
        let mut tokens = own.map(|length| (length / unit).round_ties_even());
        let (area, rounded_area) = (own[0] * own[1], tokens[0] * tokens[1] * unit * unit);
        if rounded_area > most {
            tokens = own.map(|length| (length / (area / most).sqrt() / unit).floor().max(1.0));
        } else if rounded_area < fewest {
            tokens = own.map(|length| (length * (fewest / area).sqrt() / unit).ceil());
        }
        let size = tokens.map(|count| count as usize * self.unit);
        Ok(Layout { sizes: vec![size], pieces: vec![Piece::View(View::whole(0, size))] })
    }

    fn place(&self, grid: Size, step: &mut Step) {
        let mut embeddings = vec![0.0; grid[0] * grid[1] * self.width];
        for ([column, row], out) in cells(grid).zip(embeddings.chunks_mut(self.width)) {
            for (y, down) in self.neighbours(row, grid[1]) {
                for (x, across) in self.neighbours(column, grid[0]) {
                    let learnt = &self.positions[(y * self.side + x) * self.width..];
                    out.iter_mut().zip(learnt).for_each(|(sum, n)| *sum += down * across * n);
                }
            }
        }
        step.inputs.push(embeddings);
    }
}
