//! The fields of a `config.json` that follow from a GGUF file's metadata in every architecture.

use super::tensors::Tensors;
use crate::{Config, Result, Setting};
use serde_json::{Value, json};

/// As many as the families take.
const MAX_LAYERS: usize = 1024;

/// Those whose first block after the layers runs as an MTP head.
const MTP_ARCHITECTURES: [&str; 5] = ["qwen3next", "qwen35", "qwen35moe", "deepseek2", "glm4moe"];

/// Keys that change what a model computes, in ways that no family here has.
const UNSUPPORTED: [&str; 4] = [
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "attention.qk_clip",
    "attention.rope_pattern",
];

/// A model on its way from GGUF's layout to the canonical one.
pub(super) struct Conversion<'a> {
    pub fields: &'a Config,
    pub architecture: &'a str,
    pub tensors: Tensors,
    pub config: Value,
    /// Without those that draft several tokens at once.
    pub layers: usize,
}

impl<'a> Conversion<'a> {
    pub fn begin(fields: &'a Config, architecture: &'a str, tensors: Tensors) -> Result<Self> {
        let mut this = Self { fields, architecture, tensors, config: json!({}), layers: 0 };
        for key in UNSUPPORTED {
            fields.only(&this.key(key), 0)?;
        }
        if architecture != "mistral3" {
            fields.only(&this.key("attention.temperature_scale"), 0)?;
        }
        fields.only(&this.key("attention.causal"), true)?;
        let blocks = this.size("block_count")?;
        if blocks > MAX_LAYERS {
            return Err(fields.error(&this.key("block_count"), format!("is above {MAX_LAYERS}")));
        }
        this.layers = blocks.saturating_sub(this.optional("nextn_predict_layers")?.unwrap_or(0));
        let has_head = blocks > this.layers && MTP_ARCHITECTURES.contains(&architecture);
        for layer in this.layers + usize::from(has_head)..blocks {
            let prefix = format!("blk.{layer}.");
            this.tensors.0.retain(|name, _| !name.starts_with(&prefix));
        }

        let (width, heads) =
            (this.size("embedding_length")?, this.largest("attention.head_count")?);
        let key_heads = this.by_layer("attention.head_count_kv")?.into_iter().max();
        let head_width = this.optional("attention.key_length")?.or(width.checked_div(heads));
        this.config = json!({
            "hidden_size": width,
            "num_hidden_layers": this.layers,
            "intermediate_size": this.by_layer("feed_forward_length")?.first(),
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads.unwrap_or(heads),
            "head_dim": head_width,
            "rms_norm_eps": fields.positive(&this.key("attention.layer_norm_rms_epsilon"))?,
            "max_position_embeddings": this.get::<usize>("context_length")?,
            "rope_theta": this.optional("rope.freq_base")?.unwrap_or(10_000.0),
            "rope_scaling": this.rope_scaling()?,
            "vocab_size": this.tensors.get("token_embd.weight")?.matrix.rows(),
            "tie_word_embeddings": !this.tensors.has("output.weight"),
        });
        if has_head {
            this.set(json!({"num_nextn_predict_layers": 1}));
        }
        Ok(this)
    }

    pub fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get<T: Setting>(&self, key: &str) -> Result<T> {
        self.fields.get(&self.key(key))
    }

    pub fn optional<T: Setting>(&self, key: &str) -> Result<Option<T>> {
        self.fields.optional(&self.key(key))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.fields.size(&self.key(key))
    }

    /// A key that has one number, or one for each layer. It has none if it is absent.
    pub fn by_layer(&self, key: &str) -> Result<Vec<usize>> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    fn largest(&self, key: &str) -> Result<usize> {
        Ok(self.get::<Vec<usize>>(key)?.into_iter().max().unwrap_or(0))
    }

    /// A size that is already in the config.
    pub fn known(&self, field: &str) -> Result<usize> {
        Config::from_value(self.fields.file(), &self.config).size(field)
    }

    /// Adds the fields of a JSON object to the config.
    pub fn set(&mut self, fields: Value) {
        for (key, value) in fields.as_object().into_iter().flatten() {
            self.config[key] = value.clone();
        }
    }

    /// The start of each layer's tensor names.
    pub fn prefixes(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.layers).map(|layer| format!("blk.{layer}."))
    }

    /// As [`Conversion::prefixes`], and then that of any MTP head's layer.
    pub fn prefixes_with_head(&self) -> impl Iterator<Item = String> + use<> {
        (0..=self.layers).map(|layer| format!("blk.{layer}."))
    }

    /// Says how much of each head is rotated.
    pub fn partial_rope(&mut self) -> Result<()> {
        self.set(json!({"partial_rotary_factor": self.rotated_share("rope.dimension_count")?}));
        Ok(())
    }

    pub fn rotated_share(&self, key: &str) -> Result<f64> {
        let width = self.known("head_dim")?;
        Ok(share(self.optional(key)?.unwrap_or(width), width))
    }

    /// The settings of a RoPE that turns only its fastest pairs. The converter divides the others'
    /// frequencies by 1e30.
    pub fn proportional_rope(&mut self) -> Result<Value> {
        let divisors = self.tensors.get("rope_freqs.weight")?.numbers()?;
        self.tensors.0.remove("rope_freqs.weight");
        let turned = divisors.iter().filter(|&&divisor| divisor < 1e20).count();
        Ok(
            json!({"rope_type": "proportional", "partial_rotary_factor": share(turned, divisors.len())}),
        )
    }

    /// The converter keeps one of YaRN's two strengths, divided by `factor`. They are equal in
    /// every published model.
    pub fn set_yarn_strength(&mut self, factor: f64) -> Result<()> {
        if let Some(stored) = self.optional::<f64>("rope.scaling.yarn_log_multiplier")? {
            for key in ["mscale", "mscale_all_dim"] {
                self.config["rope_scaling"][key] = (factor * stored).into();
            }
        }
        Ok(())
    }

    fn rope_scaling(&self) -> Result<Value> {
        let number = |key: &str| self.optional::<f64>(&format!("rope.scaling.{key}"));
        let factor =
            number("factor")?.or(self.optional("rope.scale_linear")?).filter(|&n| n != 0.0);
        let mut scaling = match self.optional::<String>("rope.scaling.type")?.as_deref() {
            None | Some("linear") if factor.is_some() => {
                json!({"rope_type": "linear", "factor": factor})
            }
            None | Some("none" | "linear" | "longrope") => json!({"rope_type": "default"}),
            Some("yarn") => json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": number("original_context_length")?,
                "beta_fast": number("yarn_beta_fast")?,
                "beta_slow": number("yarn_beta_slow")?,
                "attention_factor": number("yarn_attn_factor")?,
                "truncate": self.optional::<bool>("rope.scaling.yarn_truncate")?,
            }),
            Some(_) => {
                let key = self.key("rope.scaling.type");
                return Err(self.fields.unsupported(&key, "none, linear, yarn and longrope"));
            }
        };
        if let Some(sections) = self.optional::<Vec<usize>>("rope.dimension_sections")? {
            scaling["mrope_section"] = sections.into_iter().take(3).collect();
        }
        Ok(scaling)
    }
}

/// The half keeps the product with `whole` from being rounded down.
fn share(part: usize, whole: usize) -> f64 {
    if part == whole { 1.0 } else { (part as f64 + 0.5) / whole as f64 }
}
