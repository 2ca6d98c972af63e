//! The messages and tools of a conversation.

use std::sync::Arc;

use serde_json::Value;

/// Who speaks in a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the model.
    System,
    /// OpenAI's newer name for instructions; the model sees a system message.
    Developer,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

/// One piece of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// Text.
    Text(String),
    /// The bytes of an image file.
    Image(Arc<[u8]>),
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What is said; empty for null content.
    pub parts: Vec<Part>,
    /// What the assistant thought before it answered.
    pub reasoning: Option<String>,
    /// The tools that the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    pub tool_call_id: Option<String>,
    /// The name of the speaker, or of the tool that answers.
    pub name: Option<String>,
}

impl Message {
    /// A message made of `parts`.
    pub fn new(role: Role, parts: Vec<Part>) -> Self {
        Self {
            role,
            parts,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
        }
    }

    /// Instructions for the model.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, vec![Part::Text(text.into())])
    }

    /// A question or request.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, vec![Part::Text(text.into())])
    }

    /// An earlier reply of the model.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, vec![Part::Text(text.into())])
    }

    /// The result of the call with the id `call_id`.
    pub fn tool_result(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        let message = Self::new(Role::Tool, vec![Part::Text(text.into())]);
        Self { tool_call_id: Some(call_id.into()), ..message }
    }

    /// Appends the bytes of an image file.
    #[must_use]
    pub fn with_image(mut self, file: impl Into<Arc<[u8]>>) -> Self {
        self.parts.push(Part::Image(file.into()));
        self
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// The name that calls use.
    pub name: String,
    /// What the tool does; may be empty.
    pub description: String,
    /// The JSON schema of its arguments; null for a tool that takes none.
    pub parameters: Value,
    /// Refuses a schema that a grammar cannot enforce in full, rather than leave a part free.
    pub strict: bool,
}

impl Tool {
    /// A tool whose arguments follow the JSON schema `parameters`.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: description.into(), parameters, strict: false }
    }
}

/// A call that the model made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that the result refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl ToolCall {
    /// A call of the tool `name`, with `arguments` as JSON text.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }
}
