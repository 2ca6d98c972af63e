//! One template's way from messages to tokens.

use std::sync::Arc;

mod stable;

use serde_json::Value;

use super::abilities::Abilities;
use super::escape::Escaper;
use super::jinja::{Inputs, Jinja};
use super::{checks, reshape, simplify, values};
use crate::plan::{Plan, Start};
use crate::tokenizer::GUARD;
use crate::{
    ChatOptions, Error, Message, Part, PromptEnd, ReplyPlan, Result, Role, Tokenizer, Tool,
};
use kiln_checkpoint::Document;

/// Marks where a continued message ends. Some templates know it from transformers and act on it.
const CONTINUE_TAG: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

#[derive(Debug)]
pub(super) struct Variant {
    tokenizer: Tokenizer,
    jinja: Jinja,
    abilities: Abilities,
    /// For text from outside: every token that could forge a turn.
    control_tokens: Escaper,
    /// For the model's own earlier text: only what would be taken for an image.
    image_tokens: Escaper,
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

/// A conversation in the shape that the template accepted.
struct Rendering {
    messages: Vec<Message>,
    inputs: Inputs,
    text: String,
}

impl Variant {
    pub fn new(source: &Document, tokenizer: &Tokenizer) -> Result<Self> {
        let jinja = Jinja::compile(&source.text, tokenizer)
            .map_err(|error| Error::file(&source.path, error))?;
        let abilities = Abilities::probe(&jinja, &source.text, tokenizer);
        // DeepSeek's `<｜User｜>` is not marked special, so the template's own tags count too.
        // Tags that only a reply uses cannot open a turn, and instructions often explain them.
        let is_reply_tag = |text: &str| {
            abilities.tools.syntax.markers().contains(&text)
                || abilities.thinking.is_some_and(|tags| [tags.open, tags.close].contains(&text))
        };
        let control = tokenizer.markers().iter().filter(|marker| {
            tokenizer.is_special(marker.id)
                || (source.text.contains(&marker.text) && !is_reply_tag(&marker.text))
        });
        Ok(Self {
            control_tokens: Escaper::new(control.map(|marker| marker.text.clone())),
            image_tokens: Escaper::new(abilities.image_tokens.clone().unwrap_or_default()),
            tokenizer: tokenizer.clone(),
            jinja,
            abilities,
        })
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.abilities.end_tokens
    }

    pub fn prompt(
        &self,
        messages: &[Message],
        tools: &[Tool],
        options: &ChatOptions,
        wants_snapshots: bool,
    ) -> Result<Prompt> {
        checks::messages(messages, &self.abilities)?;
        let mut messages: Vec<Message> = messages.iter().map(|each| self.escape(each)).collect();
        let mut end = options.prompt_end;
        if end == PromptEnd::Continue {
            match messages.last_mut() {
                Some(last) if reshape::has_content(last) => {
                    reshape::append_text(last, CONTINUE_TAG)
                }
                _ => (_, end) = (messages.pop(), PromptEnd::NewTurn),
            }
        }
        let inputs = Inputs {
            messages: Vec::new(),
            tools: tools.iter().map(|tool| self.control_tokens.json(&values::tool(tool))).collect(),
            variables: values::variables(options, &self.abilities)?,
            generation_prompt: end == PromptEnd::NewTurn,
        };
        let mut rendering = self.render(messages, inputs)?;
        let start = match end {
            PromptEnd::Continue => self.continue_last_message(&mut rendering)?,
            _ => self.open_turn(&mut rendering.text, options),
        };

        let encoded = self.tokenizer.encode_guarded(&rendering.text)?;
        let tokens_within = |bytes| encoded.ends.partition_point(|&end| end as usize <= bytes);
        let lengths = wants_snapshots.then(|| self.snapshot_lengths(&rendering));
        let mut snapshots = Vec::from_iter(lengths.into_iter().flatten().map(tokens_within));
        snapshots.retain(|&count| count > 0);
        snapshots.sort_unstable();
        snapshots.dedup();

        let parts = rendering.messages.into_iter().flat_map(|message| message.parts);
        let images =
            parts.filter_map(|part| if let Part::Image(file) = part { Some(file) } else { None });
        let (syntax, thinking) = (self.abilities.tools.syntax, self.abilities.thinking);
        let mut plan = Plan::chat(&self.tokenizer, syntax, thinking, start, tools, options);
        // A model that never learnt tools, once made to call one, tends to repeat it without end.
        let is_untrained = !self.abilities.tools.lists && self.abilities.tools.calls.is_none();
        plan.single_call |= plan.must_call && is_untrained;
        Ok(Prompt {
            text: rendering.text.replace(GUARD, ""),
            tokens: encoded.tokens,
            snapshots,
            images: images.collect(),
            plan: ReplyPlan(plan.into()),
        })
    }

    fn escape(&self, message: &Message) -> Message {
        let mut message = message.clone();
        if message.role == Role::Developer {
            message.role = Role::System;
        }
        let escaper = match message.role {
            Role::Assistant => &self.image_tokens,
            _ => &self.control_tokens,
        };
        let texts = (message.parts.iter_mut())
            .filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None });
        let arguments = message.tool_calls.iter_mut().map(|call| &mut call.arguments);
        for text in texts.chain(arguments).chain(&mut message.reasoning) {
            *text = escaper.text(text);
        }
        let ids = message.tool_calls.iter_mut().map(|call| &mut call.id);
        for label in ids.chain(&mut message.tool_call_id).chain(&mut message.name) {
            *label = self.control_tokens.text(label);
        }
        message
    }

    fn render(&self, messages: Vec<Message>, mut inputs: Inputs) -> Result<Rendering> {
        let mut messages = reshape::for_template(messages, &inputs.tools, &self.abilities);
        if !self.abilities.tools.lists {
            inputs.tools.clear();
        }
        inputs.messages = self.values(&messages);
        let mut text = self.jinja.render(&inputs);
        if text.is_err() && self.simplify_tools(&mut inputs) {
            text = self.jinja.render(&inputs);
        }
        let text = text.or_else(|_| {
            messages = reshape::for_strict_template(std::mem::take(&mut messages));
            inputs.messages = self.values(&messages);
            self.jinja.render(&inputs)
        });
        let text = text.map_err(|error| {
            Error::request("messages", format!("the model's chat template refuses them: {error}"))
        })?;
        Ok(Rendering { messages, inputs, text })
    }

    /// Makes each tool that the template trips on plainer, and says whether there was one.
    fn simplify_tools(&self, inputs: &mut Inputs) -> bool {
        let messages = self.values(&[Message::user("?")]);
        let mut alone =
            Inputs { messages, variables: inputs.variables.clone(), ..Inputs::default() };
        let mut has_changed = false;
        for tool in &mut inputs.tools {
            for step in simplify::STEPS {
                alone.tools = vec![tool.clone()];
                if self.jinja.render(&alone).is_ok() {
                    break;
                }
                step(tool);
                has_changed = true;
            }
        }
        has_changed
    }

    fn values(&self, messages: &[Message]) -> Vec<Value> {
        messages.iter().map(|message| values::message(message, &self.abilities)).collect()
    }

    /// Finds where in its turn the template has left the model.
    fn open_turn(&self, text: &mut String, options: &ChatOptions) -> Start {
        let Some(markers) = self.abilities.thinking else { return Start::Turn };
        if self.abilities.tools.syntax.has_channels() {
            Start::Turn
        } else if text.trim_end().ends_with(markers.close) {
            Start::AfterThinking
        } else if !text.trim_end().ends_with(markers.open) {
            Start::Turn
        } else if options.wants_thinking() == Some(false) && !self.abilities.efforts.always_thinks {
            // This template has no switch, so thinking is turned off by closing it.
            text.push_str(markers.close);
            Start::AfterThinking
        } else {
            Start::Thinking
        }
    }

    /// Cuts off what the template put after the last message's text.
    fn continue_last_message(&self, rendering: &mut Rendering) -> Result<Start> {
        let text = &mut rendering.text;
        let end = text.rfind(CONTINUE_TAG.trim_end()).ok_or_else(|| {
            Error::request("continue_final_message", "the chat template leaves out that message")
        })?;
        let template_trims = !text[end..].starts_with(CONTINUE_TAG);
        text.truncate(if template_trims { text[..end].trim_end().len() } else { end });

        let last = rendering.messages.last().and_then(|message| message.parts.last());
        Ok(match (last, self.abilities.thinking) {
            (Some(Part::Text(begun)), Some(tags))
                if begun.rfind(tags.open) > begun.rfind(tags.close) =>
            {
                Start::MidThinking
            }
            _ => Start::MidAnswer,
        })
    }
}
