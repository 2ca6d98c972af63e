//! Keeps a grammar in step with a reply.
//!
//! The parser reads along. It says where a call opens in free text, from which point a grammar
//! holds it, and where the model has dropped a closing tag, which the grammar is then told of.

use llguidance::Matcher;

use super::compiler::Compiled;
use crate::grammar::Vocabulary;
use crate::parse::Repair;
use crate::{ReplyParser, ReplyPlan};

pub(super) struct Follower {
    plan: ReplyPlan,
    compiled: Compiled,
    /// Only where there are tools. It and the matcher are made on first use.
    parser: Option<ReplyParser>,
    matcher: Option<Matcher>,
    has_begun: bool,
    /// Where the call starts that the matcher was made for.
    open_call: Option<usize>,
    /// What the parser has read, from which a clone gets its own.
    tokens: Vec<u32>,
}

impl Clone for Follower {
    fn clone(&self) -> Self {
        let mut clone = Self::new(&self.plan, self.compiled.clone());
        self.tokens.iter().for_each(|&token| drop(clone.read(token)));
        let matcher = self.matcher.as_ref().map(Matcher::deep_clone);
        Self { matcher, has_begun: self.has_begun, open_call: self.open_call, ..clone }
    }
}

impl Follower {
    pub fn new(plan: &ReplyPlan, compiled: Compiled) -> Self {
        let (plan, tokens) = (plan.clone(), Vec::new());
        Self {
            plan,
            compiled,
            parser: None,
            matcher: None,
            has_begun: false,
            open_call: None,
            tokens,
        }
    }

    /// The grammar that holds the next token, if one does.
    pub fn matcher(&mut self) -> Option<&mut Matcher> {
        if !std::mem::replace(&mut self.has_begun, true) && self.plan.0.is_enforced() {
            self.matcher = Some(self.compiled.matcher());
        }
        self.matcher.as_mut()
    }

    /// Whether the next token has to show if the model has slipped.
    pub fn is_undecided(&self) -> bool {
        self.parser.as_ref().is_some_and(|parser| parser.reader().tape().is_undecided)
    }

    pub fn is_finished(&self) -> bool {
        self.plan.0.is_enforced() && self.matcher.as_ref().is_some_and(Matcher::is_stopped)
    }

    /// Shows the parser a token, and returns the slip that it has found, if any.
    pub fn read(&mut self, token: u32) -> Option<Repair> {
        if self.plan.0.tools.is_empty() {
            return None;
        }
        self.tokens.push(token);
        let parser = self.parser.get_or_insert_with(|| ReplyParser::new(&self.plan, &[]));
        parser.push(token);
        parser.reader().tape().repair.take()
    }

    /// Takes a token that the grammar has to see, if one holds the reply here.
    pub fn accept(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<(), String> {
        let (was_free, is_enforced) = (self.is_undecided(), self.plan.0.is_enforced());
        self.matcher();
        let repair = self.read(token);
        let open_call = self.parser.as_ref().and_then(|parser| parser.reader().tape().open_call);
        let since =
            |position| self.parser.as_ref().map(|it| it.bytes_from(position)).unwrap_or_default();
        let unseen =
            if !is_enforced && std::mem::replace(&mut self.open_call, open_call) != open_call {
                self.matcher = open_call.map(|_| self.compiled.matcher());
                open_call.map(since)
            } else if let Some(Repair { position, ending }) = repair {
                Some([ending.into_bytes(), since(position)].concat())
            } else {
                let is_tag = !is_enforced && vocabulary.tags().any(|tag| tag.id == token);
                (was_free || is_tag).then(|| vocabulary.tokenizer.token_bytes(token).to_vec())
            };
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        let follows = match unseen {
            Some(text) => feed(matcher, &text, vocabulary),
            None if is_enforced => {
                return matcher.consume_token(token).map_err(|it| it.to_string());
            }
            None => matcher.consume_token(token).is_ok(),
        };
        if !follows || (!is_enforced && matcher.is_accepting().unwrap_or(true)) {
            self.matcher = None;
        }
        Ok(())
    }

    /// The tags that may come next as text, such as `<think>` in a file that the call writes.
    pub fn tags_as_text(&mut self, vocabulary: &Vocabulary) -> Vec<u32> {
        let Some(matcher) = self.matcher.as_mut().filter(|_| !self.plan.0.is_enforced()) else {
            return Vec::new();
        };
        let Ok(tokens) = matcher.tok_env() else { return Vec::new() };
        let barred = self.plan.0.syntax.barred_in_values();
        let others = vocabulary.tags().filter(|tag| !barred.contains(&tag.text.as_str()));
        let allowed = others.filter(|tag| {
            let letters = tokens.tok_trie().greedy_tokenize(tag.text.as_bytes());
            matcher.validate_tokens(&letters).is_ok_and(|valid| valid == letters.len())
        });
        allowed.map(|tag| tag.id).collect()
    }

    /// Leaves the rest of the open call free.
    pub fn release(&mut self) {
        self.matcher = None;
    }
}

/// Shows a matcher text whose tokens it has not seen, and says whether the grammar allows it. A
/// marker in the text is that marker where the grammar can take one, and otherwise its letters.
fn feed(matcher: &mut Matcher, mut text: &[u8], vocabulary: &Vocabulary) -> bool {
    let Ok(tokens) = matcher.tok_env() else { return false };
    while !text.is_empty() {
        let marker = (vocabulary.leading_marker(text))
            .filter(|marker| matcher.validate_tokens(&[marker.id]).is_ok_and(|valid| valid == 1));
        let (token, length) = match marker {
            Some(marker) => (Some(marker.id), marker.text.len()),
            None => (tokens.tok_trie().token_id(&text[..1]), 1),
        };
        if token.is_none_or(|token| matcher.consume_token(token).is_err()) {
            return false;
        }
        text = &text[length..];
    }
    true
}
