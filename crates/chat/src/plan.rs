//! What a prompt implies for its reply.

use std::sync::Arc;

use crate::syntax::{Hermes, Syntax, ThinkingMarkers};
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
    pub syntax: Syntax,
    /// The tools that may be called; with none, everything is text.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub single_call: bool,
    /// Whether calls that the model chooses to make are held only if their tool is strict.
    pub free_calls: bool,
    pub format: Option<OutputFormat>,
}

impl ReplyPlan {
    /// The plain text that continues `prompt`.
    pub fn completion(tokenizer: &Tokenizer, prompt: &[u32], format: Option<OutputFormat>) -> Self {
        Self(Arc::new(Plan::text(tokenizer, Detokenizer::after(tokenizer, prompt), format)))
    }

    /// Whether the prompt ends inside the model's thinking.
    pub fn starts_in_thinking(&self) -> bool {
        self.0.starts_in_thinking()
    }
}

impl Plan {
    pub fn chat(
        tokenizer: &Tokenizer,
        syntax: Syntax,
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
            free_calls: options.free_tool_calls,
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
            syntax: &Hermes,
            tools: Vec::new(),
            must_call: false,
            single_call: false,
            free_calls: false,
            format,
        }
    }

    pub fn starts_in_thinking(&self) -> bool {
        matches!(self.start, Start::Thinking | Start::MidThinking)
    }

    /// Whether one compiled grammar serves both plans.
    pub fn has_grammar_of(&self, other: &Self) -> bool {
        let frame = |plan: &Self| {
            let whole = (plan.start, plan.thinking, plan.must_call, plan.single_call);
            (format!("{:?}", plan.syntax), plan.is_enforced().then_some(whole))
        };
        // Schemas that differ only in the order of their properties are equal as JSON values.
        let order = |plan: &Self| match &plan.format {
            Some(OutputFormat::JsonSchema(it) | OutputFormat::LenientJsonSchema(it)) => {
                it.to_string()
            }
            _ => String::new(),
        };
        let are_alike = |(ours, theirs): (&Tool, &Tool)| {
            let text = |tool: &Tool| tool.parameters.to_string();
            (&ours.name, ours.strict) == (&theirs.name, theirs.strict) && text(ours) == text(theirs)
        };
        (frame(self), &self.format, self.tools.len())
            == (frame(other), &other.format, other.tools.len())
            && order(self) == order(other)
            && self.tools.iter().zip(&other.tools).all(are_alike)
    }

    /// Whether a grammar holds the whole answer.
    pub fn is_enforced(&self) -> bool {
        self.must_call || self.format.is_some()
    }

    /// Whether the answer is free, and a grammar holds each call that opens in it.
    pub fn holds_open_calls(&self) -> bool {
        !self.is_enforced() && self.tools.iter().any(|tool| tool.strict || !self.free_calls)
    }

    /// Whether the parser has to see this special token, which decoding would hide.
    pub fn reads_marker(&self, text: &str) -> bool {
        let reads_calls = !self.tools.is_empty() || self.syntax.has_channels();
        (reads_calls && self.syntax.markers().contains(&text))
            || self.thinking.is_some_and(|tags| tags.open.starts_with(text) || tags.close == text)
    }
}
