//! Charges the memory that a request takes in the library to its caller's account.
//!
//! Each stage is charged before it starts, by an estimate that errs on the high side.

use crate::{ChatOptions, Error, GenerateOptions, Message, Model, Part, Result};
use kiln_chat::Holding;
use kiln_engine::Prompt;
use kiln_runtime::{Account, Charge, Shortage};
use serde_json::Value;
use std::cell::RefCell;
use std::rc::Rc;

/// A message's text is escaped, made a JSON value and then a template's, and joined to its tags.
const MESSAGE_COPIES: usize = 4;
/// A prompt is rendered, and copied without its guards.
const PROMPT_COPIES: usize = 2;
/// The same copies of a message or a part that has no text.
const PART_BYTES: usize = 1536;
/// A JSON value of a tool or a schema, in all its copies while it is rendered and compiled.
const VALUE_BYTES: usize = 768;
/// The same in the one copy that a reply keeps.
const KEPT_VALUE_BYTES: usize = 192;
/// A choice's records in the engine, and its parser.
const CHOICE_BYTES: usize = 3072;

/// A deposit that covers most requests with a JSON body of that size.
#[doc(hidden)]
pub fn request_bytes(body_bytes: usize, json_values: usize) -> usize {
    /// The tokenizer's need for each byte of the one piece that it works on.
    const TOKENIZER_BYTES: usize = 320;
    const PIECE_BYTES: usize = 7 << 10;
    /// About what a template adds.
    const TEMPLATE_BYTES: usize = 512;
    let tokenizing = TOKENIZER_BYTES * (body_bytes + TEMPLATE_BYTES).min(PIECE_BYTES);
    tokenizing + body_bytes * (MESSAGE_COPIES + PROMPT_COPIES + 4) + json_values * VALUE_BYTES
}

impl Model {
    /// The same model, whose requests hold their memory in that account and stop if it is abandoned.
    #[doc(hidden)]
    pub fn charged_to(&self, account: Account) -> Self {
        Self(self.0.clone(), account)
    }

    #[doc(hidden)]
    pub fn account(&self) -> &Account {
        &self.1
    }

    /// Renders or tokenizes, and returns the charge for the result with it.
    pub(crate) fn read_text<T>(
        &self,
        work: impl FnOnce() -> kiln_chat::Result<T>,
    ) -> Result<(T, Charge)> {
        struct Reading {
            charge: Charge,
            text: usize,
            tokens: usize,
            stop: Option<Error>,
        }
        let account = self.account().clone();
        let reading = Reading { charge: account.charge(0)?, text: 0, tokens: 0, stop: None };
        let reading = Rc::new(RefCell::new(reading));
        let shared = reading.clone();
        let goes_on = move |holding| {
            let Reading { charge, text, tokens, stop } = &mut *shared.borrow_mut();
            match holding {
                Holding::Text(bytes) => *text = (PROMPT_COPIES * bytes).max(*text),
                Holding::Tokens(bytes) => *tokens = bytes.max(*tokens),
            }
            if account.is_abandoned() {
                *stop = Some(Error::Failed("the request was cancelled".into()));
            } else if let Err(shortage) = charge.resize(*text + *tokens) {
                *stop = Some(shortage.into());
            }
            stop.is_none()
        };
        let outcome = kiln_chat::watched(goes_on, work);
        let Reading { charge, stop, .. } =
            Rc::into_inner(reading).expect("the work is over").into_inner();
        stop.map_or_else(|| Ok((outcome?, charge)), Err)
    }
}

/// What rendering a conversation takes, beside the prompt.
pub(crate) fn conversation_bytes(messages: &[Message], chat: &ChatOptions) -> usize {
    let message_bytes = |message: &Message| {
        let texts =
            message.parts.iter().map(|it| if let Part::Text(text) = it { text.len() } else { 0 });
        // A call's arguments are parsed for the template.
        let calls = message.tool_calls.iter().map(|call| {
            let values = call.arguments.bytes().filter(|byte| b",[{".contains(byte)).count();
            call.arguments.len() + values * KEPT_VALUE_BYTES / 2
        });
        let text: usize = texts.chain(calls).chain(message.reasoning.iter().map(String::len)).sum();
        MESSAGE_COPIES * text + PART_BYTES * (message.parts.len() + message.tool_calls.len()).max(1)
    };
    let (values, text) = tools_size(chat);
    messages.iter().map(message_bytes).sum::<usize>() + VALUE_BYTES * values + MESSAGE_COPIES * text
}

/// What the replies to a conversation keep of its tools.
pub(crate) fn kept_tool_bytes(chat: &ChatOptions) -> usize {
    let (values, text) = tools_size(chat);
    KEPT_VALUE_BYTES * values + text
}

/// What one choice holds from its submission to its end, beside any grammar.
pub(crate) fn choice_bytes(prompt: &Prompt, options: &GenerateOptions) -> usize {
    /// A scored token, and its list of alternatives with the allocator's header.
    const SCORED_BYTES: usize = 64;
    let scored = options.prompt_logprobs.map_or(0, |top| SCORED_BYTES + 8 * top.min(1 << 20));
    let stops: usize = options.stop.iter().map(|stop| stop.len() + size_of::<String>()).sum();
    let lists = size_of_val(&*options.sampling.logit_bias)
        + size_of_val(&*options.sampling.dry_sequence_breaker_ids)
        + size_of_val(&*options.stop_tokens);
    CHOICE_BYTES + prompt.tokens.len() * (size_of::<u32>() + scored) + stops + lists
}

/// The count of their JSON values, and the bytes of their text.
fn tools_size(chat: &ChatOptions) -> (usize, usize) {
    let (mut values, mut text) = (3 * chat.tools.len(), 0);
    let mut unvisited: Vec<&Value> = chat.tools.iter().map(|tool| &tool.parameters).collect();
    while let Some(value) = unvisited.pop() {
        values += 1;
        match value {
            Value::String(string) => text += string.len(),
            Value::Array(items) => unvisited.extend(items),
            Value::Object(members) => {
                text += members.keys().map(String::len).sum::<usize>();
                unvisited.extend(members.values());
            }
            _ => {}
        }
    }
    let descriptions = chat.tools.iter().map(|tool| &tool.description);
    (values, text + descriptions.map(String::len).sum::<usize>())
}

// This names an internal type, so it is no part of the public API.
#[doc(hidden)]
impl From<Shortage> for Error {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::InUse { .. } => Self::Busy,
            Shortage::OverCapacity { needed, capacity } => {
                Self::TooLarge { needed, limit: capacity }
            }
        }
    }
}
