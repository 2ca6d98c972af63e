//! Models that read a whole text at once, and give a vector or a score for it.
//!
//! Their network has no decoder. Its one encoder takes many texts a step, with no padding.

mod bert;
mod pipeline;

pub(crate) use bert::build;

use kiln_checkpoint::Config;
use kiln_program::{PAGE_TOKENS, PageId, ProgramId, Sequence, Step, Token, TokenId};
use pipeline::Pipeline;

/// Each token's id and type.
pub type Text = Vec<(u32, u32)>;

#[derive(Clone, Debug)]
pub struct Embedder {
    pub family: &'static str,
    pub program: ProgramId,
    pub output: Output,
    /// The numbers that a text gives.
    pub width: usize,
    pub vocabulary: usize,
    /// The most tokens in a text.
    pub context: usize,
    pub lowercases: bool,
    pub step_rows: usize,
    first_position: u32,
    last_token_type: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Vector(Pooling),
    /// One logit for a query and a document together.
    Score,
}

/// How the rows of a text become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    First,
    Mean,
    Max,
    Last,
}

pub(crate) fn is_embedder(config: &Config) -> bool {
    config.get::<String>("model_type").is_ok_and(|name| name == "bert" || name == "xlm-roberta")
}

impl Embedder {
    /// How many of the first texts go into one step. Each has scratch pages of its own.
    pub fn texts_in_step(&self, texts: &[Text]) -> usize {
        let mut rows = 0;
        let fits = |text: &&Text| {
            rows += text.len().next_multiple_of(PAGE_TOKENS);
            rows <= self.step_rows
        };
        texts.iter().take_while(fits).count()
    }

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
        if self.output == Output::Score {
            step.extra_rows = vec![texts.len()];
            step.tables = vec![step.sequences.iter().map(|it| it.rows.start as u32).collect()];
        }
        step
    }

    /// Each text's numbers, from what its step kept.
    pub fn pool(&self, texts: &[Text], kept: &[f32]) -> Vec<Vec<f32>> {
        let mut rows = kept.chunks(self.width);
        let pooled = |text: &Text| {
            let (pooling, count) = match self.output {
                Output::Vector(pooling) => (pooling, text.len()),
                Output::Score => (Pooling::First, 1),
            };
            let mut own = rows.by_ref().take(count);
            let mut vector = own.next().unwrap_or_default().to_vec();
            for (row, seen) in own.zip(2u32..) {
                for (pooled, &number) in vector.iter_mut().zip(row) {
                    *pooled = match pooling {
                        Pooling::First => *pooled,
                        Pooling::Mean => *pooled + (number - *pooled) / seen as f32,
                        Pooling::Max => pooled.max(number),
                        Pooling::Last => number,
                    };
                }
            }
            vector
        };
        texts.iter().map(pooled).collect()
    }
}
