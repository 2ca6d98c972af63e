//! Models that read a whole text, and give a vector or a score for it.
//!
//! A body turns each token into a row. The host pools a text's rows into one, and a head, which is
//! a small program of its own, may take that further.

mod bert;
mod encoder;
mod gemma;
mod head;
mod modernbert;
mod nomic;
mod pipeline;
mod pooling;
mod qwen3;

pub use encoder::Encoder;
pub use head::Head;
pub use pipeline::Prompts;
pub use pooling::{Pooled, Pooling};
pub use qwen3::Verdict;
pub(crate) use qwen3::reranker;

use crate::Options;
use kiln_checkpoint::{Config, Package, Result, Weights};
use kiln_program::NetworkBuilder;
use pipeline::Pipeline;

/// Each token's id and type.
pub type Text = Vec<(u32, u32)>;

#[derive(Clone, Debug)]
pub struct Embedder {
    pub family: &'static str,
    pub reader: Reader,
    pub pooling: Pooling,
    pub head: Option<Head>,
    pub output: Output,
    /// The numbers in a token's row.
    pub row_width: usize,
    pub vocabulary: usize,
    /// The most tokens in a text.
    pub context: usize,
    pub lowercases: bool,
    pub prompts: Prompts,
}

/// How a text goes through the network.
#[derive(Clone, Debug)]
pub enum Reader {
    /// Bidirectional, and so in one step. The network has no decoder.
    Encoder(Encoder),
    /// Causal, as a prompt whose rows the decoder keeps.
    Decoder,
    /// As a chat, whose one row is the lead of one answer's logit over another's.
    Chat(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Vector,
    /// One logit for a query and a document together.
    Score,
}

impl Embedder {
    /// The numbers that a text gives.
    pub fn width(&self) -> usize {
        self.head.as_ref().map_or(self.row_width, |head| head.width)
    }
}

/// What a family is built from.
struct Parts<'a> {
    config: &'a Config,
    root: &'a Weights<'a>,
    pipeline: &'a Pipeline,
    package: &'a Package,
    options: &'a Options,
}

/// What a family reports back.
struct Body {
    family: &'static str,
    reader: Reader,
    width: usize,
    vocabulary: usize,
    context: usize,
    /// A cross-encoder's own pooling and head, in place of sentence-transformers' modules.
    classifier: Option<(Pooling, Head)>,
}

type Build = fn(&Parts, &mut NetworkBuilder) -> Result<Body>;

fn family(package: &Package) -> Option<Build> {
    let config = package.config();
    match config.get::<String>("model_type").ok()?.as_str() {
        "bert" | "xlm-roberta" => Some(bert::build),
        "nomic_bert" => Some(nomic::build),
        "modernbert" => Some(modernbert::build),
        "gemma3_text" if config.flag("use_bidirectional_attention").ok()? => Some(gemma::build),
        "qwen3" if qwen3::embeds(package) => Some(qwen3::build),
        _ => None,
    }
}

pub(crate) fn is_embedder(package: &Package) -> bool {
    family(package).is_some()
}

/// Builds nothing for a model that generates text.
pub(crate) fn build(
    package: &Package,
    root: &Weights,
    options: &Options,
    network: &mut NetworkBuilder,
) -> Result<Option<Embedder>> {
    let Some(build) = family(package) else { return Ok(None) };
    let (config, pipeline) = (package.config(), Pipeline::read(package)?);
    let body = build(&Parts { config, root, pipeline: &pipeline, package, options }, network)?;
    let (output, pooling, head) = match body.classifier {
        Some((pooling, head)) => (Output::Score, pooling, Some(head)),
        None => {
            let is_causal = matches!(body.reader, Reader::Decoder);
            let head = head::dense(network, body.width, &pipeline.stages)?;
            (Output::Vector, pipeline.pooling(is_causal)?, head)
        }
    };
    Ok(Some(Embedder {
        family: body.family,
        reader: body.reader,
        pooling,
        head,
        output,
        row_width: body.width,
        vocabulary: body.vocabulary,
        context: body.context,
        lowercases: pipeline.lowercases,
        prompts: pipeline.prompts,
    }))
}
