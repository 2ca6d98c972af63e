//! Writes a text completion.

use std::sync::Arc;

use std::time::Instant;

use axum::response::Response;
use kiln::{Event, GenerateOptions, Model, ScoredToken, Usage};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::api::envelope::{Envelope, Names};
use crate::api::finish_reason;
use crate::api::logprobs::finite;
use crate::error::Result;
use crate::job::Reply;
use crate::json::Object;
use crate::served::Served;
use crate::sse::Frames;

const NAMES: Names =
    Names { id_prefix: "cmpl-", whole: "text_completion", chunk: "text_completion" };

pub struct CompletionReply {
    envelope: Envelope,
    model: Model,
    choices: Vec<Choice>,
}

struct Choice {
    /// The prompt, if it is echoed.
    echo: Arc<str>,
    /// Where the next token starts in the choice's text, in characters.
    offset: usize,
    unsent: WireChoice,
}

#[derive(Serialize)]
struct WireChoice {
    index: usize,
    text: String,
    logprobs: Option<WireLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct WireLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Alternatives>>,
    text_offset: Vec<usize>,
}

/// The likeliest tokens, and the one that occurred. They are spelled only as they are written,
/// because a scored prompt has very many.
struct Alternatives(Model, Vec<(u32, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, mut written) = (serializer.serialize_map(None)?, Vec::new());
        for &(id, logprob) in &self.1 {
            // Parts of characters all read alike. The likeliest one keeps the key.
            let text = self.0.token_text(id);
            if !written.contains(&text) {
                map.serialize_entry(&text, &finite(logprob))?;
                written.push(text);
            }
        }
        map.end()
    }
}

impl CompletionReply {
    /// `echoed` has the text that starts each prompt's choices.
    pub fn new(
        served: &Served,
        request: &Object,
        options: &GenerateOptions,
        echoed: Vec<String>,
    ) -> Result<Self> {
        let echoes = echoed.into_iter().flat_map(|echo| vec![Arc::from(echo); options.choices]);
        let choice = |(index, echo): (usize, Arc<str>)| {
            let logprobs = options.logprobs.map(|_| WireLogprobs::default());
            let unsent = WireChoice { index, text: String::new(), logprobs, finish_reason: None };
            Choice { offset: echo.chars().count(), echo, unsent }
        };
        let choices = echoes.enumerate().map(choice).collect();
        Ok(Self {
            envelope: Envelope::new(served, request, NAMES)?,
            model: served.model.clone(),
            choices,
        })
    }
}

impl Reply for CompletionReply {
    fn event(&mut self, index: usize, event: Event, stream: Option<&mut Frames>) {
        let Choice { echo, offset, unsent } = &mut self.choices[index];
        match event {
            Event::Started(_) => return unsent.text += echo,
            Event::PromptLogprobs(tokens) => {
                let spellings = tokens.iter().map(|token| self.model.token_bytes(token.id));
                for (offset, token) in prompt_offsets(echo, spellings).into_iter().zip(tokens) {
                    unsent.score(&self.model, token, offset);
                }
                return;
            }
            Event::Logprobs(token) => {
                let length = characters_begun(self.model.token_bytes(token.id));
                unsent.score(&self.model, token, *offset);
                return *offset += length;
            }
            Event::Text(text) => unsent.text += &text,
            Event::Finished(reason, _) => unsent.finish_reason = Some(finish_reason(&reason)),
            _ => return,
        }
        if let Some(stream) = stream {
            self.envelope.chunk(&*unsent, stream);
            unsent.text.clear();
            unsent.logprobs.as_mut().map(std::mem::take);
        }
    }

    fn first_token(&mut self, at: Instant) {
        self.envelope.first_token = Some(at);
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames) {
        self.envelope.end(usage, stream);
    }

    fn whole(self: Box<Self>, usage: Usage) -> Response {
        let choices: Vec<_> = self.choices.iter().map(|choice| &choice.unsent).collect();
        self.envelope.whole(&choices, usage)
    }
}

impl WireChoice {
    fn score(&mut self, model: &Model, token: ScoredToken, offset: usize) {
        let Some(logprobs) = &mut self.logprobs else { return };
        let ScoredToken { id, logprob, mut top, .. } = token;
        logprobs.tokens.push(model.token_text(id));
        logprobs.token_logprobs.push(logprob.map(finite));
        logprobs.top_logprobs.push(logprob.map(|logprob| {
            top.reserve_exact(1);
            top.push((id, logprob));
            Alternatives(model.clone(), top)
        }));
        logprobs.text_offset.push(offset);
    }
}

fn characters_begun(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count()
}

/// Where each token starts in `text`, in characters. What the tokenizer added, such as a first
/// token or a leading space, takes no room.
fn prompt_offsets<'a>(text: &str, tokens: impl Iterator<Item = &'a [u8]>) -> Vec<usize> {
    let (mut rest, mut offset) = (text.as_bytes(), 0);
    let place = |token: &[u8]| {
        let start = offset;
        let spellings = [token, token.strip_prefix(b" ").unwrap_or(token)];
        // Normalization can respell the text, and then the token's own length is the best guess.
        let guess = if start == 0 { &[] } else { &rest[..token.len().min(rest.len())] };
        let taken = spellings.into_iter().find(|it| rest.starts_with(it)).unwrap_or(guess);
        offset += characters_begun(taken);
        rest = &rest[taken.len()..];
        start
    };
    tokens.map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_count_characters_of_the_prompt_as_it_was_sent() {
        let tokens: [&[u8]; 6] = [b"<s>", b" caf", b"\xC3", b"\xA9", b" au", b" lait"];
        assert_eq!(prompt_offsets("café au lait", tokens.into_iter()), [0, 0, 3, 4, 4, 7]);
    }
}
