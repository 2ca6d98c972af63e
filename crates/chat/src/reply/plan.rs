//! What a prompt implies for its reply.

use std::sync::Arc;

use crate::syntax::{CallSyntax, ThinkingMarkers};
use crate::{ChatOptions, Detokenizer, OutputFormat, Tokenizer, Tool, ToolChoice};

/// Where in its turn the model stands when the reply begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// At the very start: it may open its thinking, or answer.
    Turn,
    /// Right after the marker that opens thinking.
    Thinking,
    /// Inside thinking that has begun.
    MidThinking,
    /// Right after the marker that closes thinking.
    AfterThinking,
    /// Inside text that has begun.
    MidAnswer,
}

/// How to parse and guide the reply to one prompt. Clones share it.
#[derive(Clone, Debug)]
pub struct ReplyPlan(pub(crate) Arc<Plan>);

#[derive(Debug)]
pub(crate) struct Plan {
    pub tokenizer: Tokenizer,
    pub detokenizer: Detokenizer,
    pub start: Start,
    pub thinking: Option<ThinkingMarkers>,
    pub thinking_budget: Option<usize>,
    pub syntax: CallSyntax,
    /// The tools that may be called; with none, everything is text.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub single_call: bool,
    pub format: Option<OutputFormat>,
}

impl ReplyPlan {
    /// The plain text that continues `prompt`.
    pub fn completion(tokenizer: &Tokenizer, prompt: &[u32], format: Option<OutputFormat>) -> Self {
        Self(Arc::new(Plan::text(tokenizer, Detokenizer::after(tokenizer, prompt), format)))
    }

    /// Whether the prompt ends inside the model's thinking.
    pub fn starts_in_thinking(&self) -> bool {
        matches!(self.0.start, Start::Thinking | Start::MidThinking)
    }
}

impl Plan {
    pub fn chat(
        tokenizer: &Tokenizer,
        syntax: CallSyntax,
        thinking: Option<ThinkingMarkers>,
        start: Start,
        tools: &[Tool],
        options: &ChatOptions,
    ) -> Self {
        let named = match &options.tool_choice {
            ToolChoice::Named(name) => Some(name),
            _ => None,
        };
        let callable = tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name));
        let mut detokenizer = Detokenizer::new(tokenizer);
        if matches!(start, Start::MidThinking | Start::MidAnswer) {
            detokenizer = detokenizer.keeping_first_space();
        }
        let must_call = named.is_some() || options.tool_choice == ToolChoice::Required;
        // Where a grammar can keep thinking from opening, a request against it is enforced.
        let is_constrained = must_call || options.format.is_some();
        let is_shut =
            is_constrained && start == Start::Turn && options.wants_thinking() == Some(false);
        let thinking = thinking.filter(|_| !is_shut);
        Self {
            start,
            thinking,
            thinking_budget: options.thinking_budget,
            syntax,
            tools: callable.cloned().collect(),
            must_call,
            single_call: named.is_some() || options.single_tool_call,
            ..Self::text(tokenizer, detokenizer, options.format.clone())
        }
    }

    fn text(tokenizer: &Tokenizer, detokenizer: Detokenizer, format: Option<OutputFormat>) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            // A grammar has judged every byte, a leading space too.
            detokenizer: if format.is_some() {
                detokenizer.keeping_first_space()
            } else {
                detokenizer
            },
            start: Start::MidAnswer,
            thinking: None,
            thinking_budget: None,
            syntax: CallSyntax::Hermes,
            tools: Vec::new(),
            must_call: false,
            single_call: false,
            format,
        }
    }

    /// Whether a grammar holds the answer.
    pub fn is_constrained(&self) -> bool {
        self.must_call || self.format.is_some() || self.tools.iter().any(|tool| tool.strict)
    }

    /// Whether the answer may be any text, and calls may follow that.
    pub fn has_free_text(&self) -> bool {
        !self.must_call && self.format.is_none()
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// Whether the parser has to see this special token, which decoding would hide.
    pub fn reads_marker(&self, text: &str) -> bool {
        let reads_calls = !self.tools.is_empty() || self.syntax == CallSyntax::Harmony;
        (reads_calls && self.syntax.markers().contains(&text))
            || self.thinking.is_some_and(|tags| tags.open.starts_with(text) || tags.close == text)
    }
}
