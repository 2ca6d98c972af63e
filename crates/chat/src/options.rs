//! What a request asks of the prompt and of the reply.

use serde_json::{Map, Value};

use crate::Tool;

/// Whether the model has to call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is shown no tools, and its reply is text.
    None,
    /// The reply is one call or more.
    Required,
    /// The reply is one call of this tool.
    Named(String),
}

/// The shape that an answer must have.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OutputFormat {
    /// Any JSON object.
    JsonObject,
    /// JSON that follows this schema.
    JsonSchema(Value),
    /// JSON that follows this schema as far as a grammar can enforce it. The keywords that none
    /// can, for which [`Self::JsonSchema`] is refused, are left free.
    LenientJsonSchema(Value),
    /// Text that this regular expression matches in full.
    Regex(String),
    /// One of these strings.
    Choice(Vec<String>),
    /// Text of this grammar, in llguidance's dialect of Lark.
    Lark(String),
    /// Text of this grammar, in llama.cpp's GBNF.
    Gbnf(String),
}

/// Where a prompt stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromptEnd {
    /// At the start of a new assistant turn.
    #[default]
    NewTurn,
    /// Inside the last message, an assistant's, which the reply continues.
    Continue,
    /// After the last message, with no new turn opened.
    Closed,
}

/// Everything in a chat request, apart from its messages and its sampling.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The tools that the model may call.
    pub tools: Vec<Tool>,
    /// Whether it has to call one.
    pub tool_choice: ToolChoice,
    /// Ends the reply after its first call.
    pub single_tool_call: bool,
    /// Leaves unconstrained the calls that the model chooses to make, except those of strict
    /// tools. Otherwise a grammar holds each call to the offered names and their schemas.
    pub free_tool_calls: bool,
    /// The shape of the answer, which begins after any thinking.
    pub format: Option<OutputFormat>,
    /// Turns thinking on or off; unset leaves it to the template.
    pub thinking: Option<bool>,
    /// `none`, `minimal`, `low`, `medium`, `high` or the like. `none` turns thinking off.
    pub reasoning_effort: Option<String>,
    /// The number of tokens after which thinking is brought to an end.
    pub thinking_budget: Option<usize>,
    /// Further variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    /// Where the prompt stops.
    pub prompt_end: PromptEnd,
}

impl ChatOptions {
    /// Whether the request asks for thinking or against it, apart from the template's variables.
    pub(crate) fn wants_thinking(&self) -> Option<bool> {
        self.thinking.or(self.reasoning_effort.as_ref().map(|effort| effort != "none"))
    }
}
