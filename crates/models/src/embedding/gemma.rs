//! EmbeddingGemma: Gemma 3's layers, which see both ways. Its window reaches half of it to each side.

use super::encoder::Encoder;
use super::{Body, Parts, Reader};
use crate::blocks::attention::{Heads, SelfAttention};
use crate::blocks::layer_types::{FULL, SLIDING, layer_types};
use crate::blocks::linear::Bias;
use crate::blocks::mlp::{GatedMlp, activation};
use crate::blocks::norm::{RmsNorms, StoredGain};
use crate::families::gemma3;
use kiln_checkpoint::{Error, Result};
use kiln_program::op::{Embed, EmbedIndex, Norm, Visibility};
use kiln_program::{NetworkBuilder, PAGE_TOKENS, Pool};
use serde_json::json;

pub fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Body> {
    let config = &parts.config.with_defaults(json!({
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "head_dim": 256,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "rope_theta": 1e6, "rope_local_base_freq": 10000,
    }));
    let path = parts.package.path().join("modules.json");
    if !path.exists() && !parts.root.is_random() {
        let problem =
            "is missing, and the vectors would be wrong without the dense layers that it lists";
        return Err(Error::File { path, problem: problem.into() });
    }
    let body = parts.root.at_any("", &["model"]);
    let context = parts.pipeline.context(config.size("max_position_embeddings")?, parts.options)?;
    let (encoder, mut builder) = Encoder::new(network, context);
    let p = &mut builder;
    let norms =
        RmsNorms { eps: config.positive("rms_norm_eps")? as f32, stored: StoredGain::LessOne };
    let (heads, bias) = (Heads::read(config)?, Bias::from_flag(config, "attention_bias")?);
    let attention = |kind, visibility| -> Result<_> {
        let rope = gemma3::rope(config, kind)?;
        Ok(SelfAttention {
            heads,
            scale: config.positive("query_pre_attn_scalar")?.sqrt().recip() as f32,
            soft_cap: None,
            rope: rope.build(rope.whole_span(heads.width)?, context)?,
            pool: Pool::Scratch { pages: encoder.step_rows / PAGE_TOKENS },
            visibility,
            input_bias: bias,
            output_bias: bias,
            output_name: "o_proj",
            head_norms: Some((norms, ["q_norm", "k_norm"])),
        })
    };
    let global = attention(FULL, Visibility::Whole)?;
    let local = attention(SLIDING, Visibility::Within(config.size("sliding_window")? / 2))?;
    let pattern = config.size("sliding_window_pattern")?;
    let kinds = layer_types(config, SLIDING, |layer| (layer + 1) % pattern == 0)?;
    let mlp =
        GatedMlp::new(config.size("intermediate_size")?, activation(config, "hidden_activation")?);
    let (vocabulary, width) = (config.size("vocab_size")?, config.size("hidden_size")?);

    let table = body.matrix("embed_tokens", &[vocabulary, width])?;
    let mut x = p.push(Embed { table, index: EmbedIndex::Token, scale: (width as f32).sqrt() })?;
    for (index, kind) in kinds.into_iter().enumerate() {
        let layer = body.at("layers").at(index);
        let norm = |input, name, residual| -> Result<_> {
            Ok(Norm { residual, ..norms.of(input, &layer.at(name))? })
        };
        let (attention, module) =
            (if kind == FULL { &global } else { &local }, layer.at("self_attn"));
        let h = p.push(norm(x, "input_layernorm", None)?)?;
        let projected = attention.project(p, &module, h)?;
        let h = attention.output(p, &module, projected, width, None)?;
        x = p.push(norm(h, "post_attention_layernorm", Some(x))?)?;
        let h = p.push(norm(x, "pre_feedforward_layernorm", None)?)?;
        let h = mlp.apply(p, h, &layer.at("mlp"), None)?;
        x = p.push(norm(h, "post_feedforward_layernorm", Some(x))?)?;
    }
    let rows = p.push(norms.of(x, &body.at("norm"))?)?;
    p.keep(rows);
    let reader = Reader::Encoder(encoder);
    Ok(Body { family: "EmbeddingGemma", reader, width, vocabulary, context, classifier: None })
}
