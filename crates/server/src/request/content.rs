//! The content of a message: a string, or parts in any of the three APIs' spellings.

use axum::http::StatusCode;
use kiln::{Message, Part};
use serde_json::Value;

use super::attachment::{file_in, openai_file};
use super::reader::Reader;
use super::skipped::note_skipped;
use crate::error::Result;
use crate::json::{Field, Object};
use crate::limits;

/// Claude Code puts this line first in its system prompt, with a value that changes every time.
const BILLING_HEADER: &str = "x-anthropic-billing-header";
/// And between these tags it says how many tokens are left.
const TOKEN_COUNT: [&str; 2] = ["<total_tokens>", "</total_tokens>"];
const MAX_TOKEN_COUNT_BYTES: usize = 64;

/// Where content stands, which decides what becomes of a part that the model cannot take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The user's newest message, which they can still change: the request is refused.
    Newest,
    /// An earlier message of theirs, or a tool's result: the part becomes a note.
    History,
    /// The same, in a message of a role that has no images.
    TextOnly,
}

impl Place {
    /// The index of the user's newest message, if no turn of the assistant's has answered it.
    pub fn newest(items: &[Object]) -> Option<usize> {
        let has = |item: &Object, key, value| item.map.get(key).is_some_and(|found| found == value);
        let newest = items.iter().rposition(|item| has(item, "role", "user"))?;
        // A last message of the assistant's is only the start of its answer.
        let is_answered = items[newest + 1..]
            .iter()
            .rev()
            .skip(1)
            .any(|item| !has(item, "role", "system") && !has(item, "role", "developer"));
        (!is_answered).then_some(newest)
    }

    pub fn of_user(is_newest: bool) -> Self {
        if is_newest { Self::Newest } else { Self::History }
    }
}

/// Stands in the prompt for what the model is not shown.
pub fn note(what: &str) -> Part {
    Part::Text(format!("[{what} was here, which the model cannot read.]"))
}

impl Reader<'_> {
    pub fn content(&mut self, content: Option<Field>, place: Place) -> Result<Vec<Part>> {
        let Some(content) = content else { return Ok(Vec::new()) };
        let mut parts = Vec::new();
        match content.value {
            Value::String(text) => parts.push(Part::Text(text.clone())),
            Value::Array(_) => {
                for item in content.read::<Vec<Field>>()? {
                    match item.value.as_str() {
                        Some(text) => parts.push(Part::Text(text.into())),
                        None => parts.extend(self.block(&item.read()?, place)?),
                    }
                }
            }
            _ => return Err(content.expected("a string or an array of parts")),
        }
        Ok(parts)
    }

    /// A block of an unknown type gives no parts.
    pub fn block(&mut self, block: &Object, place: Place) -> Result<Vec<Part>> {
        let text = |key| Ok(vec![Part::Text(block.required(key)?)]);
        let unsupported =
            |kind| block.invalid("type", format!("{kind} is not supported; send text or images"));
        let (what, attachment) = match block.required("type")? {
            "text" | "input_text" | "output_text" => return text("text"),
            "refusal" => return text("refusal"),
            "tool_reference" => return text("tool_name"),
            "search_result" => return self.titled(block, block.field("content"), place),
            "document" => {
                let source: Object = block.required("source")?;
                let file =
                    match source.required("type")? {
                        "text" => return self.titled(block, source.field("data"), place),
                        "content" => return self.titled(block, source.field("content"), place),
                        "base64" => file_in(&source.required("data")?, block.optional("title")?),
                        _ => Err(block
                            .invalid("source", "a document must be text; PDF is not supported")),
                    };
                ("A document", file)
            }
            "file" | "input_file" => ("A file", openai_file(block)),
            "image_url" | "input_image" => ("An image", self.openai_image(block)),
            "image" => ("An image", self.anthropic_image(&block.required("source")?)),
            kind @ ("input_audio" | "audio_url") => ("A recording", Err(unsupported(kind))),
            kind @ "video_url" => ("A video", Err(unsupported(kind))),
            kind => {
                note_skipped("content block", kind);
                return Ok(Vec::new());
            }
        };
        Ok(vec![self.or_note(what, attachment, place)?])
    }

    /// What is already in a conversation's history never fails its next turn.
    pub fn or_note(&self, what: &str, attachment: Result<Part>, place: Place) -> Result<Part> {
        let model = &self.served.model;
        let is_readable = |image: &Part| {
            let alone = Message::new(kiln::Role::User, vec![image.clone()]);
            place == Place::History && model.chat_tokens(&[alone], &Default::default()).is_ok()
        };
        match attachment {
            attachment if place == Place::Newest => attachment,
            Ok(image @ Part::Image(_)) if !is_readable(&image) => Ok(note(what)),
            Err(error) if error.status == StatusCode::BAD_REQUEST => Ok(note(what)),
            attachment => attachment,
        }
    }

    fn titled(
        &mut self,
        block: &Object,
        content: Option<Field>,
        place: Place,
    ) -> Result<Vec<Part>> {
        let title = block.optional::<&str>("title")?.map(|title| Part::Text(format!("{title}\n")));
        Ok(title.into_iter().chain(self.content(content, place)?).collect())
    }
}

/// Drops what changes with each request, and would keep every prompt from matching the cache.
pub fn system_parts(parts: Vec<Part>) -> Vec<Part> {
    let keep = |part| {
        let Part::Text(sent) = part else { return Some(part) };
        let mut text = sent.as_str();
        if text.trim_start().starts_with(BILLING_HEADER) {
            text = text.trim_start().split_once('\n')?.1.trim_start();
        }
        let text = without_token_count(text);
        (text == sent || !text.trim().is_empty()).then_some(Part::Text(text))
    };
    parts.into_iter().filter_map(keep).collect()
}

fn without_token_count(text: &str) -> String {
    let [open, close] = TOKEN_COUNT;
    let mut pieces = text.split(open);
    let mut kept = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.split_once(close).filter(|(count, _)| count.len() <= MAX_TOKEN_COUNT_BYTES) {
            Some((_, rest)) => kept.push_str(rest),
            None => kept.extend([open, piece]),
        }
    }
    kept
}

/// The `text` of each of a list's items, as paragraphs.
pub fn text_of(items: &[Object]) -> Result<String> {
    let texts = items.iter().filter_map(|item| item.optional::<&str>("text").transpose());
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n\n"))
}

/// The messages or items of a conversation.
pub fn non_empty_list<'a>(field: &Field<'a>) -> Result<Vec<Object<'a>>> {
    let items = field.list(limits::MESSAGES)?;
    if items.is_empty() { Err(field.invalid("must not be empty")) } else { Ok(items) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_changes_with_each_request_goes_and_the_text_around_it_stays() {
        let parts = |texts: &[&str]| texts.iter().map(|&text| Part::Text(text.into())).collect();
        let sent = [
            "x-anthropic-billing-header: a;",
            "On<total_tokens>12 tokens left</total_tokens>e.",
            "<total_tokens>8 tokens left</total_tokens>\n",
            "x-anthropic-billing-header: b\nTwo.",
        ];
        let kept: Vec<Part> = parts(&["One.", "Two."]);
        assert_eq!(system_parts(parts(&sent)), kept);
    }
}
