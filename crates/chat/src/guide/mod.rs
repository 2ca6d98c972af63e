//! Says which tokens may come next: output formats, required calls and thinking budgets.

mod calls;
mod compiler;
mod lark;
mod schema;

use std::sync::Arc;

use compiler::{Vocabulary, grammar_error};
use llguidance::Matcher;

use crate::reply::Start;
use crate::syntax::{CallSyntax, harmony};
use crate::{Error, ReplyPlan, Result, Tokenizer};

/// Makes the guides for one model. Clones share the vocabulary's trie, built on first use.
#[derive(Clone)]
pub struct Guides(Arc<Vocabulary>);

impl Guides {
    /// For a model with `vocab_size` logits, whose replies end with one of `end_tokens`.
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, end_tokens: &[u32]) -> Self {
        Self(Arc::new(Vocabulary::new(tokenizer, vocab_size, end_tokens)))
    }

    /// The guide for a reply; `None` if any tokens will do. This may block for over a second.
    pub fn guide(&self, plan: &ReplyPlan) -> Result<Option<Guide>> {
        let phase = match plan.0.start {
            Start::Turn if plan.0.thinking.is_some() => Phase::Opening,
            Start::Thinking | Start::MidThinking => Phase::Thinking { tokens: 0 },
            _ => Phase::Answer,
        };
        let has_budget = plan.0.thinking_budget.is_some() && phase != Phase::Answer;
        if !has_budget && !plan.0.is_constrained() {
            return Ok(None);
        }
        let mut closing = plan.0.thinking.map_or("", |markers| markers.close).to_owned();
        if plan.0.syntax == CallSyntax::Harmony && !plan.0.is_constrained() {
            // Left to itself, gpt-oss would open another analysis.
            let channel =
                if plan.0.tools.is_empty() { harmony::ANSWER } else { "<|channel|>commentary" };
            closing = closing + harmony::NEXT_MESSAGE + channel;
        }
        Ok(Some(Guide {
            matcher: plan
                .0
                .is_constrained()
                .then(|| self.0.compile(plan))
                .transpose()?
                .map(Grammar),
            closing: self.0.tokenizer.encode_bare(&closing)?,
            vocabulary: self.0.clone(),
            plan: plan.clone(),
            text: Vec::new(),
            phase,
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The tokens so far may yet become the marker that opens thinking.
    Opening,
    Thinking {
        tokens: usize,
    },
    /// The budget is spent, and this many of the closing tokens are out.
    Closing {
        tokens: usize,
    },
    Answer,
    Ended,
}

struct Grammar(Matcher);

impl Clone for Grammar {
    /// A plain clone would share its lexer, and the lock around it.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

/// Follows one reply token by token. Clone it for each further choice.
#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    plan: ReplyPlan,
    matcher: Option<Grammar>,
    /// What ends thinking when its budget is spent.
    closing: Vec<u32>,
    /// The reply's bytes before its answer.
    text: Vec<u8>,
    phase: Phase,
}

impl Guide {
    /// The tokens that may come next, with token `t` at bit `t % 32` of word `t / 32`;
    /// `None` allows all.
    pub fn mask(&mut self) -> Result<Option<Vec<u32>>> {
        let size = self.vocabulary.size;
        let mut mask = vec![0; size.div_ceil(32)];
        let allow = |mask: &mut [u32], token: u32| mask[token as usize / 32] |= 1 << (token % 32);
        match (self.phase_within_budget(), &mut self.matcher) {
            (Phase::Ended, _) => {
                self.vocabulary.end_tokens.iter().for_each(|&token| allow(&mut mask, token));
            }
            (Phase::Closing { tokens }, _) => {
                let token = self.closing[tokens];
                if token as usize >= size {
                    return Err(Error::request(
                        "thinking_budget",
                        "the model cannot end its thinking",
                    ));
                }
                allow(&mut mask, token);
            }
            (_, None) => return Ok(None),
            (Phase::Thinking { .. }, Some(_)) => {
                mask.fill(u32::MAX);
                for token in self.tokens_that_skip_the_answer() {
                    mask[token as usize / 32] &= !(1 << (token % 32));
                }
            }
            (Phase::Opening | Phase::Answer, Some(Grammar(matcher))) => {
                let allowed = matcher.compute_mask_or_eos();
                let allowed =
                    allowed.map_err(|error| grammar_error(lark::field(&self.plan.0), error))?;
                mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
            }
        }
        if let Some(last) = mask.last_mut() {
            *last &= u32::MAX >> (size.next_multiple_of(32) - size);
        }
        Ok(Some(mask))
    }

    /// Takes a token that the mask allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        let earlier_bytes = self.text.len();
        let (open, close) = self.plan.0.thinking.map_or(("", ""), |tags| (tags.open, tags.close));
        let phase = self.phase_within_budget();
        if !matches!(phase, Phase::Answer | Phase::Ended) {
            self.text.extend_from_slice(self.vocabulary.tokenizer.token_bytes(token));
        }
        self.phase = match phase {
            // Without a grammar, a reply may go on past an end token that its request ignores.
            _ if self.matcher.is_some() && self.vocabulary.end_tokens.contains(&token) => {
                Phase::Ended
            }
            Phase::Opening => {
                self.feed(token)?;
                match self.text.trim_ascii_start() {
                    text if text.starts_with(open.as_bytes()) => Phase::Thinking { tokens: 0 },
                    text if open.as_bytes().starts_with(text) => Phase::Opening,
                    _ => Phase::Answer,
                }
            }
            Phase::Thinking { tokens } => {
                let recent = &self.text[earlier_bytes.saturating_sub(close.len())..];
                if recent.windows(close.len()).any(|window| window == close.as_bytes()) {
                    self.end_thinking()?
                } else {
                    Phase::Thinking { tokens: tokens + 1 }
                }
            }
            Phase::Closing { tokens } if tokens + 1 == self.closing.len() => self.end_thinking()?,
            Phase::Closing { tokens } => Phase::Closing { tokens: tokens + 1 },
            Phase::Answer => self.feed(token).map(|()| Phase::Answer)?,
            Phase::Ended => Phase::Ended,
        };
        Ok(())
    }

    /// Whether only an end token may follow.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Ended
            || self.matcher.as_ref().is_some_and(|grammar| grammar.0.is_stopped())
    }

    fn phase_within_budget(&self) -> Phase {
        match (self.phase, self.plan.0.thinking_budget) {
            (Phase::Thinking { tokens }, Some(budget)) if tokens >= budget => {
                Phase::Closing { tokens: 0 }
            }
            (phase, _) => phase,
        }
    }

    fn feed(&mut self, token: u32) -> Result<()> {
        if let Some(Grammar(matcher)) = &mut self.matcher {
            let consumed = matcher.consume_token(token);
            consumed.map_err(|error| grammar_error(lark::field(&self.plan.0), error))?;
        }
        Ok(())
    }

    fn end_thinking(&mut self) -> Result<Phase> {
        self.feed(self.vocabulary.thought_token()).map(|()| Phase::Answer)
    }

    /// The end tokens, and tokens that would close thinking and run on past the grammar.
    fn tokens_that_skip_the_answer(&self) -> Vec<u32> {
        let close = self.plan.0.thinking.map_or("", |markers| markers.close).as_bytes();
        let mut tokens = self.vocabulary.end_tokens.clone();
        for (written, missing) in (1..close.len()).map(|length| close.split_at(length)) {
            if self.text.ends_with(written) {
                tokens.extend((0..self.vocabulary.thought_token()).filter(|&token| {
                    let after = self.vocabulary.tokenizer.token_bytes(token).strip_prefix(missing);
                    after.is_some_and(|after| after.iter().any(|&byte| byte != b'\n'))
                }));
            }
        }
        tokens
    }
}
