//! Rearranges a conversation so that all of it reaches the prompt through a given template.
//!
//! A conversation that the template can render as it is stays as it is.

use serde_json::Value;

use super::abilities::{Abilities, SystemMessages, ToolAbilities};
use super::tool_text;
use crate::{Message, Part, Role};

/// Stands for a turn that a strict template demands and the conversation lacks.
const MISSING_TURN: &str = "...";

pub(super) fn for_template(
    mut messages: Vec<Message>,
    tools: &[Value],
    abilities: &Abilities,
) -> Vec<Message> {
    if !tools.is_empty() && !abilities.tools.lists {
        let description = Message::system(tool_text::describe(tools, abilities.tools.syntax));
        match messages.first_mut() {
            Some(first) if first.role == Role::System => join(first, description),
            _ => messages.insert(0, description),
        }
    }
    if abilities.tools.calls.is_some_and(|form| !form.parallel) {
        messages = one_call_a_message(messages);
    }
    if abilities.tools.results && !abilities.stray_results {
        messages = hand_stray_results_to_user(messages);
    }
    for message in &mut messages {
        write_unrendered_calls(message, abilities.tools);
    }
    if !abilities.tools.results {
        let frame = tool_text::result_frame(abilities.tools);
        messages = hand_to_user(messages, frame, |message| message.role == Role::Tool);
    } else if !abilities.tools.images_in_results {
        messages = move_images_out_of_results(messages);
    }
    if !abilities.lone_system && messages.iter().all(|message| message.role == Role::System) {
        messages.push(Message::user(MISSING_TURN));
    }
    place_system_messages(messages, abilities.system)
}

/// A second try, for a template that has refused: the user speaks first, and turns alternate.
pub(super) fn for_strict_template(messages: Vec<Message>) -> Vec<Message> {
    let mut strict: Vec<Message> = Vec::new();
    for mut message in place_system_messages(messages, SystemMessages::First) {
        if message.role == Role::Assistant && !has_content(&message) {
            if message.tool_calls.is_empty() {
                continue;
            }
        } else if !message.tool_calls.is_empty() {
            // gpt-oss has one place for both.
            message.reasoning = None;
        }
        match (strict.last_mut(), message.role) {
            (Some(last), role) if last.role == role && role != Role::Tool => {
                join(last, message);
                continue;
            }
            (None | Some(Message { role: Role::System, .. }), Role::Assistant) => {
                strict.push(Message::user(MISSING_TURN));
            }
            (Some(Message { role: Role::Tool, .. }), Role::User) => {
                strict.push(Message::assistant(MISSING_TURN));
            }
            _ => {}
        }
        strict.push(message);
    }
    strict
}

pub(super) fn has_content(message: &Message) -> bool {
    message.parts.iter().any(|part| !matches!(part, Part::Text(text) if text.is_empty()))
}

/// Adds text to the message's last part, if that is text.
pub(super) fn append_text(message: &mut Message, text: &str) {
    match message.parts.last_mut() {
        Some(Part::Text(last)) => last.push_str(text),
        _ => message.parts.push(Part::Text(text.to_owned())),
    }
}

fn append_parts(message: &mut Message, parts: Vec<Part>) {
    for (index, part) in parts.into_iter().enumerate() {
        match part {
            Part::Text(text) if index == 0 => append_text(message, &text),
            part => message.parts.push(part),
        }
    }
}

fn join(first: &mut Message, second: Message) {
    if has_content(first) && has_content(&second) {
        append_text(first, "\n\n");
    }
    append_parts(first, second.parts);
    first.tool_calls.extend(second.tool_calls);
}

/// Turns the chosen messages into the user's, and joins them with the user's messages beside them.
/// A result is put between `open` and `close`.
fn hand_to_user(
    messages: Vec<Message>,
    [open, close]: [&str; 2],
    mut chosen: impl FnMut(&Message) -> bool,
) -> Vec<Message> {
    let mut result: Vec<Message> = Vec::new();
    let mut last_was_chosen = false;
    for mut message in messages {
        let is_chosen = chosen(&message);
        if is_chosen && message.role == Role::Tool {
            let parts = std::mem::replace(&mut message, Message::user(open)).parts;
            append_parts(&mut message, parts);
            append_text(&mut message, close);
        } else if is_chosen {
            message.role = Role::User;
        }
        let joins = message.role == Role::User && (is_chosen || last_was_chosen);
        match result.last_mut() {
            Some(last) if joins && last.role == Role::User => join(last, message),
            _ => result.push(message),
        }
        last_was_chosen = is_chosen;
    }
    result
}

fn hand_stray_results_to_user(messages: Vec<Message>) -> Vec<Message> {
    let mut follows_call = false;
    hand_to_user(messages, tool_text::RESULT_TAGS, |message| {
        let is_result = message.role == Role::Tool;
        follows_call = !message.tool_calls.is_empty() || (is_result && follows_call);
        is_result && !follows_call
    })
}

/// A late system message stays where it is: moving it to the top would change the start of the
/// prompt and lose the cache. It becomes the user's, except after a tool's result. There it joins
/// that result, since templates drop the thinking from before the user's last message.
fn place_system_messages(mut messages: Vec<Message>, allowed: SystemMessages) -> Vec<Message> {
    if allowed == SystemMessages::Anywhere {
        return messages;
    }
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut rest: Vec<Message> = Vec::new();
    for message in messages.split_off(if allowed == SystemMessages::First { leading } else { 0 }) {
        match rest.last_mut() {
            Some(last) if (last.role, message.role) == (Role::Tool, Role::System) => {
                join(last, message)
            }
            _ => rest.push(message),
        }
    }
    let first = messages.into_iter().reduce(|mut first, next| {
        join(&mut first, next);
        first
    });
    let rest = hand_to_user(rest, ["", ""], |message| message.role == Role::System);
    first.into_iter().chain(rest).collect()
}

/// Gives each call a message of its own, followed by its result.
fn one_call_a_message(messages: Vec<Message>) -> Vec<Message> {
    let mut result = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            result.push(message);
            continue;
        }
        let mut results: Vec<Message> =
            std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let answer = results
                .iter()
                .position(|result| result.tool_call_id.as_ref().is_none_or(|id| *id == call.id));
            message.tool_calls.push(call);
            result.push(std::mem::replace(&mut message, Message::new(Role::Assistant, Vec::new())));
            result.extend(answer.map(|index| results.remove(index)));
        }
        result.extend(results);
    }
    result
}

fn write_unrendered_calls(message: &mut Message, tools: ToolAbilities) {
    let is_rendered = tools.calls.is_some_and(|form| form.beside_text || !has_content(message));
    if !is_rendered && !message.tool_calls.is_empty() {
        let calls = std::mem::take(&mut message.tool_calls);
        join(message, Message::assistant(tool_text::write_calls(&calls, tools.syntax)));
    }
}

/// Shows the images of a run of results in a user message after it.
fn move_images_out_of_results(messages: Vec<Message>) -> Vec<Message> {
    let mut result = Vec::new();
    let mut images = Vec::new();
    for mut message in messages {
        if message.role == Role::Tool {
            images.extend(message.parts.extract_if(.., |part| matches!(part, Part::Image(_))));
        } else if message.role == Role::User {
            message.parts.splice(..0, images.drain(..));
        } else if !images.is_empty() {
            result.push(Message::new(Role::User, std::mem::take(&mut images)));
        }
        result.push(message);
    }
    result.extend((!images.is_empty()).then(|| Message::new(Role::User, images)));
    result
}
