//! Vision towers, which llama.cpp keeps in a second file, the `mmproj`.

use super::settings::Conversion;
use super::tensors::{Renaming, Tensors};
use super::vocabulary::Tokens;
use crate::tensors::Prepared;
use crate::{Config, Error, Result};
use serde_json::{Value, json};

const CHANNELS: usize = 3;

struct Tower<'a> {
    fields: &'a Config,
    tensors: Tensors,
    tokens: &'a Tokens<'a>,
    /// The config of the whole model.
    wrapper: Value,
    processor: Value,
}

/// Adds a tower to a converted text model, and returns the settings of its image processor. After
/// an error the model is as it was.
pub(super) fn attach(
    model: &mut Conversion,
    fields: &Config,
    mut tensors: Tensors,
    tokens: &Tokens,
) -> Result<Value> {
    let key = if fields.has("clip.vision.projector_type") {
        "clip.vision.projector_type"
    } else {
        "clip.projector_type"
    };
    let convert = match (fields.get::<String>(key)?.as_str(), model.architecture) {
        ("qwen3vl_merger", "qwen3vl" | "qwen3vlmoe" | "qwen35" | "qwen35moe") => qwen,
        ("gemma4v", "gemma4") => gemma4,
        ("idefics3", "llama") => smolvlm,
        _ => {
            return Err(fields.unsupported(
                key,
                "the towers of Qwen3-VL, Qwen3.5, Gemma 4 and SmolVLM, each with its own model",
            ));
        }
    };
    if fields.size("clip.vision.projection_dim")? != model.known("hidden_size")? {
        return Err(Error::file(fields.file(), "is the tower of a model of another width"));
    }
    // Gemma 4 has its audio tower in the same file.
    tensors.0.retain(|name, _| !name.starts_with("a.") && !name.starts_with("mm.a."));
    let size = |key: &str| fields.size(&format!("clip.vision.{key}"));
    let wrapper = json!({
        "model_type": model.config["model_type"],
        "text_config": model.config,
        "vision_config": {
            "hidden_size": size("embedding_length")?,
            "intermediate_size": size("feed_forward_length")?,
            "num_hidden_layers": size("block_count")?,
            "num_attention_heads": size("attention.head_count")?,
            "patch_size": size("patch_size")?,
        },
    });
    let processor = json!({
        "image_mean": fields.get::<Vec<f64>>("clip.vision.image_mean")?,
        "image_std": fields.get::<Vec<f64>>("clip.vision.image_std")?,
    });
    let mut tower = Tower { fields, tensors, tokens, wrapper, processor };
    convert(&mut tower)?;
    if model.architecture == "llama" {
        model.tensors.rename(&[("model", "model.text_model")], ["blk.", "blk."], &[]);
    }
    model.tensors.0.append(&mut tower.tensors.0);
    model.config = tower.wrapper;
    Ok(tower.processor)
}

impl Tower<'_> {
    fn size(&self, key: &str) -> Result<usize> {
        self.fields.size(&format!("clip.vision.{key}"))
    }

    fn set(&mut self, fields: Value) {
        for (key, value) in fields.as_object().into_iter().flatten() {
            self.wrapper["vision_config"][key] = value.clone();
        }
    }

    /// Finds a token by the first of its spellings that the vocabulary has.
    fn set_token(&mut self, key: &str, spellings: &[&str]) -> Result<()> {
        let id = spellings.iter().find_map(|text| self.tokens.id(text));
        let lacks = || {
            Error::file(
                self.fields.file(),
                format!("needs the token {}, which the model lacks", spellings[0]),
            )
        };
        self.wrapper[key] = id.ok_or_else(lacks)?.into();
        Ok(())
    }
}

fn qwen(t: &mut Tower) -> Result<()> {
    /// The areas of every published processor, which the file does not hold.
    const PIXELS: [usize; 2] = [1 << 16, 1 << 24];
    t.set_token("image_token_id", &["<|image_pad|>"])?;
    let marks: Vec<bool> =
        t.fields.optional("clip.vision.is_deepstack_layers")?.unwrap_or_default();
    let deep_stack: Vec<_> = (0..marks.len()).filter(|&layer| marks[layer]).collect();
    for (index, layer) in deep_stack.iter().enumerate() {
        for (from, to) in [("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")] {
            for leaf in ["weight", "bias"] {
                let tensor = t.tensors.0.remove(&format!("v.deepstack.{layer}.{from}.{leaf}"));
                let name = format!("vision_tower.deepstack_merger_list.{index}.{to}.{leaf}");
                t.tensors.0.extend(tensor.map(|tensor| (name, tensor)));
            }
        }
    }
    // The convolution over two frames was cut into one for each.
    let (width, patch) = (t.size("embedding_length")?, t.size("patch_size")?);
    let second = t.tensors.take_numbers("v.patch_embd.weight.1")?.unwrap_or_default();
    t.tensors.change("v.patch_embd.weight", |first| {
        let numbers = first.numbers()?;
        let frames = numbers.chunks(patch * patch).zip(second.chunks(patch * patch));
        let both = frames.flat_map(|(first, second)| [first, second].concat()).collect();
        Prepared::from_numbers(first.matrix.name(), vec![width, CHANNELS, 2, patch, patch], both)
    })?;
    t.set(json!({
        "depth": t.size("block_count")?,
        "num_heads": t.size("attention.head_count")?,
        "spatial_merge_size": t.fields.optional_size("clip.vision.spatial_merge_size")?,
        "num_position_embeddings": t.tensors.get("v.position_embd.weight")?.matrix.rows(),
        "deepstack_visual_indexes": deep_stack,
    }));
    for (key, own, usual) in [
        ("min_pixels", "image_min_pixels", PIXELS[0]),
        ("max_pixels", "image_max_pixels", PIXELS[1]),
    ] {
        t.processor[key] =
            t.fields.optional(&format!("clip.vision.{own}"))?.unwrap_or(usual).into();
    }
    let top: &[Renaming] = &[
        ("v.patch_embd", "vision_tower.patch_embed.proj"),
        ("v.position_embd", "vision_tower.pos_embed"),
        ("v.post_ln", "vision_tower.merger.norm"),
        ("mm.0", "vision_tower.merger.linear_fc1"),
        ("mm.2", "vision_tower.merger.linear_fc2"),
    ];
    let layers: &[Renaming] = &[
        ("ln1", "norm1"),
        ("ln2", "norm2"),
        ("attn_qkv", "attn.qkv"),
        ("attn_out", "attn.proj"),
        ("ffn_up", "mlp.linear_fc1"),
        ("ffn_down", "mlp.linear_fc2"),
    ];
    t.tensors.rename(top, ["v.blk.", "vision_tower.blocks."], layers);
    Ok(())
}

fn gemma4(t: &mut Tower) -> Result<()> {
    t.set_token("image_token_id", &["<|image|>"])?;
    t.set_token("boi_token_id", &["<|image>"])?;
    t.set_token("eoi_token_id", &["<image|>"])?;
    // The converter made a convolution of it, with the channels first.
    let (width, patch) = (t.size("embedding_length")?, t.size("patch_size")?);
    t.tensors.change("v.patch_embd.weight", |kernel| {
        let (numbers, places) = (kernel.numbers()?, patch * patch);
        let rows = numbers.chunks_exact(CHANNELS * places);
        let turned = rows.flat_map(|row| {
            (0..row.len()).map(|index| row[index % CHANNELS * places + index / CHANNELS])
        });
        Prepared::from_numbers(
            kernel.matrix.name(),
            vec![width, places * CHANNELS],
            turned.collect(),
        )
    })?;
    let head_width = t.tensors.get("v.blk.0.attn_q_norm.weight")?.matrix.columns();
    t.set(json!({
        "head_dim": head_width,
        "num_key_value_heads": t.tensors.get("v.blk.0.attn_k.weight")?.matrix.rows() / head_width,
        "position_embedding_size": t.tensors.get("v.position_embd.weight")?.matrix.rows() / 2,
        "pooling_kernel_size": t.fields.optional_size("clip.vision.projector.scale_factor")?,
        "rms_norm_eps": t.fields.positive("clip.vision.attention.layer_norm_epsilon")?,
        "standardize": t.tensors.has("v.std_bias"),
        "use_clipped_linears": t.tensors.has_any(".input_max"),
    }));
    // As in llama.cpp, an image's rows see each other except in the small models.
    let text = &mut t.wrapper["text_config"];
    if text["hidden_size_per_layer_input"] == 0 {
        text["use_bidirectional_attention"] = "vision".into();
    }
    let top: &[Renaming] = &[
        ("v.patch_embd", "vision_tower.patch_embedder.input_proj"),
        ("v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table"),
        ("v.std_bias", "vision_tower.std_bias"),
        ("v.std_scale", "vision_tower.std_scale"),
        ("mm.input_projection", "embed_vision.embedding_projection"),
    ];
    let layers: &[Renaming] = &[
        ("ln1", "input_layernorm"),
        ("attn_post_norm", "post_attention_layernorm"),
        ("ln2", "pre_feedforward_layernorm"),
        ("ffn_post_norm", "post_feedforward_layernorm"),
        ("attn_q_norm", "self_attn.q_norm"),
        ("attn_k_norm", "self_attn.k_norm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_out", "self_attn.o_proj"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ];
    t.tensors.rename(top, ["v.blk.", "vision_tower.encoder.layers."], layers);
    // Each projection in a layer wraps its linear, beside its bounds.
    let wrap = |name: String| {
        if name.contains(".layers.") {
            name.replace("_proj.weight", "_proj.linear.weight")
        } else {
            name
        }
    };
    t.tensors.0 = std::mem::take(&mut t.tensors.0)
        .into_iter()
        .map(|(name, tensor)| (wrap(name), tensor))
        .collect();
    Ok(())
}

fn smolvlm(t: &mut Tower) -> Result<()> {
    t.set_token("image_token_id", &["<image>"])?;
    t.wrapper["model_type"] = "idefics3".into();
    t.wrapper["scale_factor"] = t.size("projector.scale_factor")?.into();
    let tile = t.size("image_size")?;
    t.set(json!({
        "image_size": tile,
        "layer_norm_eps": t.fields.positive("clip.vision.attention.layer_norm_epsilon")?,
    }));
    let longest = t.fields.optional_size("clip.vision.preproc_image_size")?;
    t.processor["size"] = json!({"longest_edge": longest.unwrap_or(tile)});
    let top: &[Renaming] = &[
        ("v.patch_embd", "vision_model.embeddings.patch_embedding"),
        ("v.position_embd", "vision_model.embeddings.position_embedding"),
        ("v.post_ln", "vision_model.post_layernorm"),
        ("mm.model.fc", "connector.modality_projection.proj"),
    ];
    // Early converters had the two names of the MLP the wrong way round.
    let is_swapped =
        t.tensors.get("v.blk.0.ffn_up.weight")?.matrix.columns() != t.size("embedding_length")?;
    let [widen, narrow] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
    let layers: &[Renaming] = &[
        ("ln1", "layer_norm1"),
        ("ln2", "layer_norm2"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_out", "self_attn.out_proj"),
        (widen, "mlp.fc1"),
        (narrow, "mlp.fc2"),
    ];
    t.tensors.rename(top, ["v.blk.", "vision_model.encoder.layers."], layers);
    Ok(())
}
