//! SmolVLM's tower, which is SigLIP's. It sees an image as square tiles, and then once as a whole.

use super::layers::{self, CHANNELS, Shape, TowerBuilder};
use super::tower::Geometry;
use super::{Layout, Parts, Piece, Pixels, Reading, Size, Tower, TowerKind, Unfit, View, cells};
use crate::blocks::encoder::{PlainMlp, kernel, layer_norm};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::activation;
use crate::source::Media;
use kiln_checkpoint::{Config, Result};
use kiln_program::op::{Embed, EmbedIndex, Join};
use kiln_program::{NetworkBuilder, Step};
use serde_json::json;

pub const SMOLVLM: TowerKind = TowerKind {
    modules: ("vision_model", &["model.vision_model"]),
    media: |_| Ok(Media { spliced: true, ..Media::default() }),
    build,
};

const BORDER: &str = "<fake_token_around_image>";
const WHOLE_IMAGE: &str = "<global-img>";
/// transformers keeps an image within this, whatever the processor's config says.
const MAX_SIDE: usize = 4096;

fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Tower> {
    let config = parts.config(json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 16, "image_size": 224, "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
    }))?;
    let processor =
        parts.processor.with_defaults(json!({"resample": 1, "do_image_splitting": true}));
    let (patch, tile) = (config.size("patch_size")?, config.size("image_size")?);
    let wrapper = parts.source.config.with_defaults(json!({"scale_factor": 2}));
    let (side, merge) = (tile / patch, wrapper.size("scale_factor")?);
    if side == 0 || !side.is_multiple_of(merge) {
        return Err(wrapper.error("scale_factor", format!("must divide a tile's {side} patches")));
    }
    processor.section("max_image_size")?.only("longest_edge", tile)?;
    let size = processor.section("size")?.with_defaults(json!({"longest_edge": 4 * 364}));
    let longest = size.size("longest_edge")?;
    if longest > MAX_SIDE {
        return Err(size.unsupported("longest_edge", &format!("at most {MAX_SIDE}")));
    }
    let geometry = Tiles { tile, longest, split: processor.get("do_image_splitting")? };

    let heads = layers::even_heads(&config, "num_attention_heads")?;
    let shape = Shape { patch, merge, patches: side * side, heads };
    let mut t = TowerBuilder::new(network, shape);
    program(&mut t, parts, &config, shape)?;
    let placeholder = parts.token("image_token_id", 128257)?;
    Ok(Tower {
        placeholder,
        row_token: placeholder,
        reading: Reading::AsText,
        pixels: Pixels::read(&processor)?,
        most_tokens: geometry.arrange([1, 1]).views().count() * (side / merge).pow(2),
        encoder: t.encoder,
        geometry: Box::new(geometry),
    })
}

fn program(t: &mut TowerBuilder, parts: &Parts, config: &Config, shape: Shape) -> Result<()> {
    let (module, width) = (&parts.module, config.size("hidden_size")?);
    let (inner, activation) =
        (config.size("intermediate_size")?, activation(config, "hidden_act")?);
    let mlp = PlainMlp { inner, outputs: width, activation };
    let eps = config.positive("layer_norm_eps")? as f32;

    let embeddings = module.at("embeddings");
    let table = embeddings.matrix("position_embedding", &[shape.patches, width])?;
    let place = t.p.push(Embed { table, index: EmbedIndex::Position(2), scale: 1.0 })?;
    let embed = kernel(&embeddings.at("patch_embedding"), width, CHANNELS, &[shape.patch; 2])?;
    let mut x = t.p.linear(t.patches, embed, Some(place))?;
    for index in 0..config.size("num_hidden_layers")? {
        let layer = module.at("encoder.layers").at(index);
        let square = |name| affine(&layer.at("self_attn").at(name), &[width, width], Bias::With);
        let h = layer_norm(&mut t.p, x, &layer.at("layer_norm1"), eps)?;
        let projected =
            t.p.linears(h, [square("q_proj")?, square("k_proj")?, square("v_proj")?])?;
        let h = t.attend(projected, None)?;
        x = t.p.linear(h, square("out_proj")?, Some(x))?;
        let h = layer_norm(&mut t.p, x, &layer.at("layer_norm2"), eps)?;
        x = mlp.apply(&mut t.p, h, &[layer.at("mlp.fc1"), layer.at("mlp.fc2")], Some(x))?;
    }
    let normed = layer_norm(&mut t.p, x, &module.at("post_layernorm"), eps)?;
    let merged = t.merge(normed, Join::SideBySide)?;
    let connector = parts.source.root.at_any("connector", &["model.connector"]);
    let shape = [parts.text_config()?.size("hidden_size")?, merged.width];
    let projection = connector.matrix("modality_projection.proj", &shape)?;
    let tokens = t.p.linear(merged, projection, None)?;
    t.output(0, tokens)
}

#[derive(Debug)]
struct Tiles {
    /// The side of a tile, in pixels.
    tile: usize,
    /// Every image is first scaled up or down until its longer side is this long.
    longest: usize,
    split: bool,
}

impl Tiles {
    fn arrange(&self, size: Size) -> Layout {
        let scaled = with_longer_side(size, self.longest, |short| short.next_multiple_of(2).max(1));
        let (mut sizes, mut pieces, mut text) = (vec![scaled], Vec::new(), String::new());
        let (tile, square) = (self.tile, [self.tile; 2]);
        if self.split && self.longest > tile {
            let whole_tiles = |length: usize| length.max(1).next_multiple_of(tile);
            let tiled = with_longer_side(scaled, whole_tiles(self.longest), whole_tiles);
            sizes.push(tiled);
            let grid = tiled.map(|length| length / tile);
            for cell @ [column, row] in cells(grid) {
                let label = format!("{text}{BORDER}<row_{}_col_{}>", row + 1, column + 1);
                let view = View { resized: 1, corner: cell.map(|n| n * tile), size: square };
                pieces.extend([Piece::Text(label), Piece::View(view)]);
                text = if column + 1 == grid[0] { "\n" } else { "" }.into();
            }
            text.push('\n');
        }
        pieces.extend([
            Piece::Text(format!("{text}{BORDER}{WHOLE_IMAGE}")),
            Piece::View(View::whole(sizes.len(), square)),
            Piece::Text(BORDER.into()),
        ]);
        sizes.push(square);
        Layout { sizes, pieces }
    }
}

/// Scales a size, with transformers' floating-point steps, and rounds its shorter side.
fn with_longer_side([width, height]: Size, length: usize, round: impl Fn(usize) -> usize) -> Size {
    let ratio = width as f64 / height as f64;
    if width >= height {
        [length, round((length as f64 / ratio) as usize)]
    } else {
        [round((length as f64 * ratio) as usize), length]
    }
}

impl Geometry for Tiles {
    fn layout(&self, size: Size) -> Result<Layout, Unfit> {
        Ok(self.arrange(size))
    }

    /// The position embeddings are one table for the whole tile.
    fn place(&self, _grid: Size, step: &mut Step) {
        (0..).zip(&mut step.positions).for_each(|(index, position)| position[2] = index);
    }
}
