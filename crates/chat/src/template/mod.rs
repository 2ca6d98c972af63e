//! Turns a conversation into a prompt, through the model's own template.

mod abilities;
mod checks;
mod clock;
mod dumps;
mod escape;
mod jinja;
mod reshape;
mod tool_text;
mod values;
mod variant;

use std::sync::Arc;

use kiln_checkpoint::{Document, Templates};
use variant::Variant;

use crate::{ChatOptions, Error, Message, ReplyPlan, Result, Tokenizer, ToolChoice};

/// A model's chat template, with what we have learnt about it.
#[derive(Debug)]
pub struct ChatTemplate {
    default: Variant,
    /// Some models have a second template for requests with tools.
    tool_use: Option<Variant>,
}

/// A conversation, ready for the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// What the template rendered.
    pub text: String,
    /// Its tokens, with the template's own placeholder for each image.
    pub tokens: Vec<u32>,
    /// Rising token counts up to which later requests are likely to repeat this prompt.
    pub snapshots: Vec<usize>,
    /// The image files, in the order of their placeholders.
    pub images: Vec<Arc<[u8]>>,
    /// How to read and guide the reply.
    pub plan: ReplyPlan,
}

impl ChatTemplate {
    /// Compiles a package's templates, and finds out what they can do.
    pub fn new(templates: &Templates, tokenizer: &Tokenizer) -> Result<Self> {
        let compile = |source: &Option<Document>| {
            source.as_ref().map(|source| Variant::new(source, tokenizer)).transpose()
        };
        Ok(Self {
            default: compile(&templates.default)?.ok_or(Error::NoTemplate)?,
            tool_use: compile(&templates.tool_use)?,
        })
    }

    /// The tokens that end a turn in this template, which a model's config may not list.
    pub fn end_tokens(&self) -> &[u32] {
        self.default.end_tokens()
    }

    /// Renders and tokenizes a conversation.
    pub fn prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        checks::tools(options)?;
        checks::continuation(messages, options)?;
        let tools = if options.tool_choice == ToolChoice::None { &[][..] } else { &options.tools };
        let variant = self.tool_use.as_ref().filter(|_| !tools.is_empty());
        variant.unwrap_or(&self.default).prompt(messages, tools, options)
    }
}
