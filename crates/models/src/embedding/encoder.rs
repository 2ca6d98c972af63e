//! What the bidirectional families share: a program that takes many texts a step, with no padding.

use super::{Parts, Text};
use crate::blocks::encoder::Heads;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Embed, EmbedIndex};
use kiln_program::{
    Builder, NetworkBuilder, PAGE_TOKENS, PageId, ProgramId, Sequence, Step, Token, TokenId, Value,
};

/// The tables of an embedding, each with the field that counts its rows.
pub const WORDS: Table = ("word_embeddings", "vocab_size", EmbedIndex::Token);
pub const TYPES: Table = ("token_type_embeddings", "type_vocab_size", EmbedIndex::Position(1));
pub const POSITIONS: Table =
    ("position_embeddings", "max_position_embeddings", EmbedIndex::Position(0));

type Table = (&'static str, &'static str, EmbedIndex);

#[derive(Clone, Debug)]
pub struct Encoder {
    pub program: ProgramId,
    pub step_rows: usize,
    pub(super) first_position: u32,
    pub(super) last_token_type: u32,
}

impl Encoder {
    /// Enough for a step of short texts to be bound by arithmetic. Only a longer text has more.
    pub const SHARED_ROWS: usize = 1024;

    pub(super) fn new(network: &mut NetworkBuilder, context: usize) -> (Self, Builder<'_>) {
        let step_rows = context.max(Self::SHARED_ROWS).next_multiple_of(PAGE_TOKENS);
        let p = network.encoder(step_rows);
        (Self { program: p.id(), step_rows, first_position: 0, last_token_type: 0 }, p)
    }

    /// The scratch cache of a family whose heads divide its width.
    pub(super) fn heads(&self, p: &mut Builder, config: &Config) -> Result<Heads> {
        let (width, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        if width % heads != 0 {
            return Err(config.error("num_attention_heads", "must divide hidden_size"));
        }
        Ok(Heads::scratch(p, self.step_rows, heads, width / heads))
    }

    /// Each text has scratch pages of its own.
    pub fn step(&self, texts: &[Text]) -> Step {
        let (mut step, mut next_page) = (Step::default(), 0);
        for text in texts {
            let start = step.tokens.len();
            for (position, &(token, kind)) in (self.first_position..).zip(text) {
                step.tokens.push(Token::Known(TokenId(token)));
                step.positions.push([position, kind.min(self.last_token_type), 0]);
            }
            let pages = next_page..next_page + text.len().div_ceil(PAGE_TOKENS) as u32;
            next_page = pages.end;
            let (rows, pages) = (start..step.tokens.len(), vec![pages.map(PageId).collect()]);
            step.sequences.push(Sequence { rows, pages, ..Sequence::default() });
        }
        step
    }
}

/// The sum of a token's rows in those tables.
pub fn embed(
    p: &mut Builder,
    module: &Weights,
    config: &Config,
    tables: &[Table],
) -> Result<Value> {
    let (width, mut sum) = (config.size("hidden_size")?, None);
    for &(name, rows, index) in tables {
        let table = module.matrix(name, &[config.size(rows)?, width])?;
        let rows = p.push(Embed { table, index, scale: 1.0 })?;
        sum = Some(sum.map_or(Ok(rows), |sum| p.add(sum, rows))?);
    }
    Ok(sum.expect("a family has a table"))
}

impl Parts<'_> {
    /// Whether it is a cross-encoder, whose last layer is `classifier`.
    pub(super) fn classifies(&self, classifier: &Weights) -> Result<bool> {
        let names = self.config.fields().get("architectures").map(ToString::to_string);
        if !names.is_some_and(|names| names.contains("ForSequenceClassification")) {
            return Ok(false);
        }
        match classifier.shape("weight").and_then(<[_]>::first) {
            None | Some(1) => Ok(true),
            _ => {
                Err(self.config.unsupported("id2label", "classifiers with one label, which rerank"))
            }
        }
    }
}
