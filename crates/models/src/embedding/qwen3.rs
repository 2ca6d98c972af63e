//! Qwen3-Embedding and Qwen3-Reranker. Both have a chat model's config, and so are known by
//! sentence-transformers' files or, in copies that lack those, by their names.

use super::pipeline::{Prompts, modules};
use super::{Body, Embedder, Output, Parts, Pooling, Reader};
use crate::Options;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Stream};
use crate::blocks::mlp::GatedMlp;
use crate::source::Source;
use kiln_checkpoint::{Error, Package, Result};
use kiln_program::NetworkBuilder;
use serde_json::json;

/// What the model's card embeds with. A cache for all of its positions would take gigabytes.
const USUAL_CONTEXT: usize = 8192;

const SYSTEM_LINE: &str = "Judge whether the Document meets the requirements based on the Query \
                           and the Instruct provided.";

/// The chat in which a reranker is asked whether a document answers a query.
#[derive(Clone, Copy, Debug)]
pub struct Verdict;

impl Verdict {
    /// The tokens for and against.
    pub const ANSWERS: [&str; 2] = ["yes", "no"];

    /// What comes before and after the query and the document.
    pub fn frame(self) -> [String; 2] {
        let answers = r#"Note that the answer can only be "yes" or "no"."#;
        [
            format!("<|im_start|>system\n{SYSTEM_LINE} {answers}<|im_end|>\n<|im_start|>user\n"),
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n".into(),
        ]
    }

    pub fn query(self, query: &str, instruction: Option<&str>) -> String {
        let search = "Given a web search query, retrieve relevant passages that answer the query";
        format!("<Instruct>: {}\n<Query>: {query}\n", instruction.unwrap_or(search))
    }

    pub fn document(self, document: &str) -> String {
        format!("<Document>: {document}")
    }
}

pub fn embeds(package: &Package) -> bool {
    has_module(package, "Pooling")
        || is_named(package, "qwen3-embedding")
        || package.weights().has("embed_tokens")
}

/// A reranker is also the chat model that its config describes, and needs no other network.
pub fn reranker(package: &Package, vocabulary: usize, context: usize) -> Option<Embedder> {
    let is_qwen3 = package.config().get::<String>("model_type").is_ok_and(|name| name == "qwen3");
    let asks_alike = || {
        let template = std::fs::read_to_string(package.path().join("chat_template.jinja"));
        has_module(package, "LogitScore") && template.is_ok_and(|text| text.contains(SYSTEM_LINE))
    };
    (is_qwen3 && (is_named(package, "qwen3-reranker") || asks_alike())).then(|| Embedder {
        family: "Qwen3",
        reader: Reader::Chat(Verdict),
        pooling: Pooling::Last,
        head: None,
        output: Output::Score,
        row_width: 1,
        vocabulary,
        context,
        lowercases: false,
        prompts: Prompts::default(),
    })
}

pub fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Body> {
    let Parts { config, root, package, .. } = parts;
    if package.is_gguf() {
        let problem = "is an embedder, and Kiln takes those only as safetensors".into();
        return Err(Error::File { path: package.path().into(), problem });
    }
    config.only("use_sliding_window", false)?;
    let mut context =
        parts.pipeline.context(config.size("max_position_embeddings")?, parts.options)?;
    if parts.options.max_context.is_none() {
        context = context.min(USUAL_CONTEXT);
    }
    // The engine needs a head to know the vocabulary by. No row reaches it, so it is tied.
    root.ignore("lm_head");
    let source = Source {
        body: root.at_any("", &["model"]),
        head: root.at("no_head"),
        tied_by_wrapper: true,
        ..Source::new(package, root, &Options { max_context: Some(context), ..*parts.options })
    };
    let mut d = Decoder::new(&source, network, json!({"head_dim": 128}))?;
    let attention = SelfAttention::read(&d)?.with_head_norms(d.norms);
    let mlp = GatedMlp::read(&d.config, "intermediate_size")?;
    let mut x = d.embed(1.0)?;
    for layer in d.layers()? {
        let normed = d.norm(x, &layer.at("input_layernorm"))?;
        x = attention.apply(&mut d.p, &layer.at("self_attn"), Stream { normed, residual: x })?;
        let normed = d.norm(x, &layer.at("post_attention_layernorm"))?;
        x = mlp.apply(&mut d.p, normed, &layer.at("mlp"), Some(x))?;
    }
    let rows = d.norm(x, &source.body.at("norm"))?;
    d.p.keep(rows);
    let output_rows = d.p.output_rows(rows)?;
    d.finish_normed(output_rows)?;
    let (reader, vocabulary) = (Reader::Decoder, config.size("vocab_size")?);
    Ok(Body {
        family: "Qwen3-Embedding",
        reader,
        width: x.width,
        vocabulary,
        context,
        classifier: None,
    })
}

fn has_module(package: &Package, kind: &str) -> bool {
    modules(package).is_ok_and(|modules| modules.iter().any(|module| module.0 == kind))
}

/// By its own folder or file, or by its repository's folder in Hugging Face's cache.
fn is_named(package: &Package, name: &str) -> bool {
    let steps = package.path().iter().rev().map(|step| step.to_string_lossy().to_lowercase());
    let mut own = steps.enumerate().filter(|(up, step)| *up == 0 || step.starts_with("models--"));
    own.any(|(_, step)| step.contains(name))
}
