//! Compiles grammars against a model's vocabulary, within a time limit.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::lark;
use crate::tokenizer::Marker;
use crate::{Error, ReplyPlan, Result, Tokenizer};

const TIME_LIMIT: Duration = Duration::from_millis(1500);
/// The compiler cannot be interrupted, so one past its time limit runs on until its own limits
/// stop it. Past this many, new grammars are refused.
const MAX_OVERDUE: usize = 4;
/// The compiler recurses over a grammar's nesting. Only the pages that it touches are used.
const STACK_BYTES: usize = 256 << 20;
const MAX_REASON_CHARACTERS: usize = 400;

/// A model's tokens, as grammars see them.
pub(super) struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The model's count, which may differ from the tokenizer's.
    pub size: usize,
    pub end_tokens: Vec<u32>,
    factory: OnceLock<std::result::Result<ParserFactory, String>>,
    overdue: AtomicUsize,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, size: usize, end_tokens: &[u32]) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|&id| (id as usize) < size).collect();
        let (factory, overdue) = (OnceLock::new(), AtomicUsize::new(0));
        Self { tokenizer: tokenizer.clone(), size, end_tokens, factory, overdue }
    }

    /// The token past the model's last, which stands for all of its thinking.
    pub fn thought_token(&self) -> u32 {
        self.size as u32
    }

    /// The marker that `text` starts with, if the model can produce it.
    pub fn leading_marker(&self, text: &str) -> Option<&Marker> {
        self.tokenizer.leading_marker(text).filter(|marker| (marker.id as usize) < self.size)
    }

    fn factory(&self) -> std::result::Result<&ParserFactory, String> {
        self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(String::clone)
    }

    fn build_factory(&self) -> std::result::Result<ParserFactory, String> {
        let &first_end = self.end_tokens.first().ok_or("this model has no end token")?;
        // A leading 0xFF, which UTF-8 never has, marks the tokens that no text can match.
        let control = |text: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], text].concat();
        let mut words: Vec<Vec<u8>> = (0..self.thought_token())
            .map(|id| self.tokenizer.token_bytes(id))
            .map(|bytes| {
                if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) { &[] } else { bytes }.to_vec()
            })
            .collect();
        let markers = self.tokenizer.markers().iter().map(|marker| marker.id);
        for id in markers.chain(self.end_tokens.iter().copied()) {
            if let Some(word) = words.get_mut(id as usize) {
                *word = control(self.tokenizer.token_bytes(id));
            }
        }
        words.push(control(b"<thought>"));

        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }

    /// The matcher for a constrained reply.
    pub fn compile(self: &Arc<Self>, plan: &ReplyPlan) -> Result<Matcher> {
        let field = lark::field(&plan.0);
        let refuse = |reason: String| Error::request(field, reason);
        self.factory().map_err(refuse)?;
        if self.overdue.load(Ordering::Relaxed) >= MAX_OVERDUE {
            return Err(refuse("too many slow grammars are being compiled; try again".into()));
        }
        // With no buffer, a send fails exactly when the request has stopped waiting.
        let (sender, receiver) = mpsc::sync_channel(0);
        let (vocabulary, plan) = (self.clone(), plan.clone());
        let work = move || {
            if sender.send(vocabulary.compile_now(&plan)).is_err() {
                vocabulary.overdue.fetch_sub(1, Ordering::Relaxed);
            }
        };
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        thread.spawn(work).map_err(|error| refuse(error.to_string()))?;
        match receiver.recv_timeout(TIME_LIMIT) {
            Ok(compiled) => compiled,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                self.overdue.fetch_add(1, Ordering::Relaxed);
                Err(refuse(format!("it takes over {TIME_LIMIT:?} to compile; make it simpler")))
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                Err(refuse("it cannot be compiled".into()))
            }
        }
    }

    fn compile_now(&self, plan: &ReplyPlan) -> Result<Matcher> {
        let field = lark::field(&plan.0);
        let grammar = lark::grammar(&plan.0, self)?;
        let factory = self.factory().map_err(|reason| grammar_error(field, reason))?;
        let matcher = Matcher::new(factory.create_parser(grammar));
        // A grammar that nothing can meet shows in the answer's first mask: find that out now.
        let mut trial = matcher.clone();
        if plan.starts_in_thinking() {
            trial
                .consume_token(self.thought_token())
                .map_err(|error| grammar_error(field, error))?;
        }
        trial.compute_mask_or_eos().map_err(|error| grammar_error(field, error))?;
        Ok(matcher)
    }
}

/// llguidance follows its reason with the grammar's text, which the request did not write.
pub(super) fn grammar_error(field: &'static str, error: impl ToString) -> Error {
    let text = error.to_string();
    let text = text.split_once("failed to compile JSON schema: ").map_or(&*text, |(_, why)| why);
    let is_listing = |line: &&str| {
        line.split_once('|').is_some_and(|(number, _)| {
            number.chars().all(|character| character == ' ' || character.is_ascii_digit())
        })
    };
    let lines: Vec<&str> =
        text.lines().take_while(|line| !is_listing(line)).map(str::trim).collect();
    let reason: String = lines.join(" ").chars().take(MAX_REASON_CHARACTERS).collect();
    Error::request(field, format!("it cannot be enforced: {}", reason.trim_end()))
}
