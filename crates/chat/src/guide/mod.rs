//! Says which tokens may come next: output formats, tool calls and thinking budgets.

mod answer;
mod compiler;
mod follower;

use std::sync::Arc;

use compiler::{Compiler, grammar_error};
use follower::Follower;

use crate::grammar::Vocabulary;
use crate::plan::Start;
use crate::syntax::{self, harmony};
use crate::{Error, ReplyPlan, Result, Tokenizer};

/// Makes the guides for one model. Clones share the vocabulary's trie and the latest grammars.
#[derive(Clone)]
pub struct Guides(Arc<Compiler>);

impl Guides {
    /// For a model with `vocab_size` logits, whose replies end with one of `end_tokens`.
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, end_tokens: &[u32]) -> Self {
        let vocabulary = Vocabulary::new(tokenizer, vocab_size, end_tokens, syntax::is_reply_tag);
        Self(Arc::new(Compiler::new(vocabulary)))
    }

    /// The guide for a reply; `None` if any tokens will do. This may block for over a second.
    pub fn guide(&self, plan: &ReplyPlan) -> Result<Option<Guide>> {
        let phase = match plan.0.start {
            Start::Turn if plan.0.thinking.is_some() => Phase::Opening,
            Start::Thinking | Start::MidThinking => Phase::Thinking { tokens: 0 },
            _ => Phase::Answer,
        };
        let has_budget = plan.0.thinking_budget.is_some() && phase != Phase::Answer;
        let has_grammar = plan.0.is_enforced() || plan.0.holds_open_calls();
        let compiled = if has_grammar { self.0.compile(plan)? } else { None };
        if !has_budget && compiled.is_none() {
            return Ok(None);
        }
        let mut closing = plan.0.thinking.map_or("", |markers| markers.close).to_owned();
        if plan.0.syntax.has_channels() && !plan.0.is_enforced() {
            // Left to itself, gpt-oss would open another analysis.
            let channel =
                if plan.0.tools.is_empty() { harmony::ANSWER } else { harmony::COMMENTARY };
            closing = closing + harmony::NEXT_MESSAGE + channel;
        }
        Ok(Some(Guide {
            follower: compiled.map(|compiled| Follower::new(plan, compiled)),
            closing: self.0.vocabulary.tokenizer.encode_bare(&closing)?,
            compiler: self.0.clone(),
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

/// Follows one reply token by token. Clone it for each further choice.
#[derive(Clone)]
pub struct Guide {
    compiler: Arc<Compiler>,
    plan: ReplyPlan,
    follower: Option<Follower>,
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
        let size = self.compiler.vocabulary.size;
        let mut mask = vec![0; size.div_ceil(32)];
        let allow = |mask: &mut [u32], token: u32| mask[token as usize / 32] |= 1 << (token % 32);
        match (self.phase_within_budget(), &mut self.follower) {
            (Phase::Ended, _) => {
                self.compiler
                    .vocabulary
                    .end_tokens
                    .iter()
                    .for_each(|&token| allow(&mut mask, token));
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
            (Phase::Thinking { .. }, Some(_)) if self.plan.0.is_enforced() => {
                mask.fill(u32::MAX);
                for token in self.tokens_that_skip_the_answer() {
                    mask[token as usize / 32] &= !(1 << (token % 32));
                }
            }
            (_, Some(follower)) if follower.is_undecided() => return Ok(None),
            (_, Some(follower)) => {
                let Some(matcher) = follower.matcher() else { return Ok(None) };
                let allowed = match matcher.compute_mask_or_eos() {
                    Ok(allowed) => allowed,
                    Err(error) if self.plan.0.is_enforced() => {
                        return Err(grammar_error(answer::field(&self.plan.0), error));
                    }
                    Err(_) => {
                        tracing::info!("left free: the rest of a call, past its grammar's limits");
                        follower.release();
                        return Ok(None);
                    }
                };
                mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
                for token in follower.tags_as_text(&self.compiler.vocabulary) {
                    allow(&mut mask, token);
                }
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
            self.text.extend_from_slice(self.compiler.vocabulary.tokenizer.token_bytes(token));
        }
        // A free reply may go on past an end token that its request ignores.
        let is_end =
            self.plan.0.is_enforced() && self.compiler.vocabulary.end_tokens.contains(&token);
        if is_end || phase == Phase::Ended {
            self.phase = Phase::Ended;
            return Ok(());
        }
        self.follow(token, phase)?;
        self.phase = match phase {
            Phase::Opening => match self.text.trim_ascii_start() {
                text if text.starts_with(open.as_bytes()) => Phase::Thinking { tokens: 0 },
                text if open.as_bytes().starts_with(text) => Phase::Opening,
                _ => Phase::Answer,
            },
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
            Phase::Answer | Phase::Ended => phase,
        };
        Ok(())
    }

    /// Whether only an end token may follow.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Ended || self.follower.as_ref().is_some_and(Follower::is_finished)
    }

    fn phase_within_budget(&self) -> Phase {
        match (self.phase, self.plan.0.thinking_budget) {
            (Phase::Thinking { tokens }, Some(budget)) if tokens >= budget => {
                Phase::Closing { tokens: 0 }
            }
            (phase, _) => phase,
        }
    }

    /// A grammar of the whole reply sees none of its thinking.
    fn follow(&mut self, token: u32, phase: Phase) -> Result<()> {
        let Some(follower) = &mut self.follower else { return Ok(()) };
        match phase {
            Phase::Thinking { .. } | Phase::Closing { .. } if self.plan.0.is_enforced() => {
                follower.read(token);
                return Ok(());
            }
            Phase::Closing { .. } => follower.release(),
            _ => {}
        }
        let followed = follower.accept(token, &self.compiler.vocabulary);
        followed.map_err(|error| grammar_error(answer::field(&self.plan.0), error))
    }

    fn end_thinking(&mut self) -> Result<Phase> {
        let follower = self.follower.as_mut().filter(|_| self.plan.0.is_enforced());
        if let Some(matcher) = follower.and_then(Follower::matcher) {
            let consumed = matcher.consume_token(self.compiler.vocabulary.thought_token());
            consumed.map_err(|error| grammar_error(answer::field(&self.plan.0), error))?;
        }
        Ok(Phase::Answer)
    }

    /// The end tokens, and tokens that would close thinking and run on past the grammar.
    fn tokens_that_skip_the_answer(&self) -> Vec<u32> {
        let close = self.plan.0.thinking.map_or("", |markers| markers.close).as_bytes();
        let mut tokens = self.compiler.vocabulary.end_tokens.clone();
        for (written, missing) in (1..close.len()).map(|length| close.split_at(length)) {
            if self.text.ends_with(written) {
                tokens.extend((0..self.compiler.vocabulary.thought_token()).filter(|&token| {
                    let after =
                        self.compiler.vocabulary.tokenizer.token_bytes(token).strip_prefix(missing);
                    after.is_some_and(|after| after.iter().any(|&byte| byte != b'\n'))
                }));
            }
        }
        tokens
    }
}
