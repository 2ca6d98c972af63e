//! Turns a conversation into a prompt, through the model's own template.

mod abilities;
mod checks;
mod effort;
mod escape;
mod jinja;
mod reshape;
mod simplify;
mod tool_text;
mod values;
mod variant;

pub(crate) use escape::Escaper;
use kiln_checkpoint::{Document, Templates};
pub use variant::Prompt;
use variant::Variant;

use crate::{ChatOptions, Error, Message, Result, Tokenizer, ToolChoice};

/// A model's chat template, with what we have learnt about it.
#[derive(Debug)]
pub struct ChatTemplate {
    default: Variant,
    /// Some models have a second template for requests with tools.
    tool_use: Option<Variant>,
}

/// Whether a model's template knows of thinking.
pub fn can_think(templates: &Templates) -> bool {
    templates
        .default
        .as_ref()
        .is_some_and(|it| crate::syntax::ThinkingMarkers::find(&it.text).is_some())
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
        self.prompt_with(messages, options, true)
    }

    /// The same, with [`Prompt::snapshots`] only if they are wanted: they take further renderings.
    pub fn prompt_with(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        wants_snapshots: bool,
    ) -> Result<Prompt> {
        checks::tools(options)?;
        checks::continuation(messages, options)?;
        let tools = if options.tool_choice == ToolChoice::None { &[][..] } else { &options.tools };
        let variant = self.tool_use.as_ref().filter(|_| !tools.is_empty());
        variant.unwrap_or(&self.default).prompt(messages, tools, options, wants_snapshots)
    }
}
