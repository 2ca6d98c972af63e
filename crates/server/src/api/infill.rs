//! llama.cpp's `/infill`, as its editor plugins use it.

use std::time::{Duration, Instant};

use axum::Json;
use axum::response::{IntoResponse, Response};
use kiln::{Event, FinishReason, Infill, Prompt, Usage};
use serde_json::{Value, json};

use crate::error::Result;
use crate::job::{Input, Job, Reply};
use crate::json::Object;
use crate::limits;
use crate::request::{Reader, limit};
use crate::sse::Frames;

pub fn read(reader: &mut Reader, request: &Object) -> Result<Job> {
    let model = &reader.served.model;
    let max_tokens = limit(request.any_field(&["n_predict", "max_tokens"]), 0)?;
    let mut options = reader.generate_options(request, max_tokens)?;
    if options.choices > 1 {
        return Err(request.invalid("n", "a gap gets one text"));
    }
    let mut infill = Infill::default();
    infill.prefix =
        [request.required("input_prefix")?, request.or_default::<&str>("prompt")?].concat();
    infill.suffix = request.required("input_suffix")?;
    let files = request.field("input_extra").map(|it| it.list::<Object>(limits::MESSAGES));
    for file in files.transpose()?.unwrap_or_default() {
        infill.files.push((file.or_default("filename")?, file.required("text")?));
    }
    // The other files give way, the first ones first.
    let context = model.info().context_length;
    let room = context - max_tokens.unwrap_or(usize::MAX).min(context / 4);
    reader.spellings.note("suffix", "input_suffix");
    let prompt_of =
        |infill: &Infill| model.infill_prompt(infill).map_err(|it| reader.spellings.explain(it));
    let (mut prompt, sent) = (prompt_of(&infill)?, infill.files.len());
    while prompt.tokens.len() >= room && !infill.files.is_empty() {
        infill.files.drain(..infill.files.len().div_ceil(2));
        prompt = prompt_of(&infill)?;
    }
    options.stop_tokens.extend(prompt.stop_tokens);
    let milliseconds = limit(request.field("t_max_predict_ms"), 0)?.filter(|&it| it > 0);
    let reply = InfillReply {
        model: reader.served.name.clone(),
        fields: request.or_default("response_fields")?,
        least_indent: request.or_default("n_indent")?,
        time_limit: milliseconds.map(|it| Duration::from_millis(it as u64)),
        is_truncated: infill.files.len() < sent,
        began: Instant::now(),
        first_token: None,
        text: String::new(),
        indent: None,
        stop_type: None,
    };
    let input = Input::Prompts(vec![Prompt::Tokens(prompt.tokens)], reader.format(request, None)?);
    Ok(Job { input, options, reply: Box::new(reply) })
}

struct InfillReply {
    model: String,
    /// The paths of the only fields that the client wants.
    fields: Vec<String>,
    /// The reply ends before a new line with less indentation.
    least_indent: usize,
    /// And after this long, at the end of a line.
    time_limit: Option<Duration>,
    is_truncated: bool,
    began: Instant,
    first_token: Option<Instant>,
    /// What has not been sent.
    text: String,
    /// The start of a new line, while it is only white space.
    indent: Option<String>,
    stop_type: Option<&'static str>,
}

impl InfillReply {
    fn push(&mut self, character: char) {
        if let Some(indent) = self.indent.as_mut().filter(|_| " \t\r".contains(character)) {
            return indent.push(character);
        }
        if let Some(indent) = self.indent.take() {
            if character != '\n' && indent.len() < self.least_indent {
                return self.stop_type = Some("limit");
            }
            self.text += &indent;
        }
        self.text.push(character);
        if character == '\n' {
            self.indent = Some(String::new());
            if self.time_limit.zip(self.first_token).is_some_and(|(most, at)| at.elapsed() > most) {
                self.stop_type = Some("limit");
            }
        }
    }

    fn last(&self, usage: Usage) -> Value {
        let first_token = self.first_token.unwrap_or_else(Instant::now);
        let mut timings = json!({"cache_n": usage.cached_tokens});
        for (name, tokens, time) in [
            ("prompt", usage.prompt_tokens - usage.cached_tokens, first_token - self.began),
            ("predicted", usage.output_tokens, first_token.elapsed()),
        ] {
            timings[format!("{name}_n")] = tokens.into();
            timings[format!("{name}_ms")] = (time.as_secs_f64() * 1e3).into();
            timings[format!("{name}_per_second")] =
                (tokens as f64 / time.as_secs_f64().max(1e-6)).into();
        }
        let whole = json!({
            "content": self.text,
            "model": self.model,
            "stop": true,
            "stop_type": self.stop_type,
            "tokens_cached": usage.cached_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.output_tokens,
            "truncated": self.is_truncated,
            "timings": timings,
        });
        if self.fields.is_empty() {
            return whole;
        }
        let field =
            |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        self.fields.iter().filter_map(field).collect()
    }
}

impl Reply for InfillReply {
    fn event(&mut self, _: usize, event: Event, stream: Option<&mut Frames>) {
        match event {
            _ if self.stop_type.is_some() => return,
            Event::Text(text) => {
                for character in text.chars() {
                    if self.stop_type.is_none() {
                        self.push(character);
                    }
                }
            }
            Event::Finished(reason, _) => {
                self.text.extend(self.indent.take());
                self.stop_type = Some(match reason {
                    FinishReason::Length => "limit",
                    FinishReason::StopString(_) => "word",
                    _ => "eos",
                });
            }
            _ => return,
        }
        if let Some(stream) = stream.filter(|_| !self.text.is_empty()) {
            stream.data(&json!({"content": std::mem::take(&mut self.text), "stop": false}));
        }
    }

    fn is_over(&self) -> bool {
        self.stop_type.is_some()
    }

    fn first_token(&mut self, at: Instant) {
        self.first_token = Some(at);
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames) {
        stream.data(&self.last(usage));
    }

    fn whole(self: Box<Self>, usage: Usage) -> Response {
        Json(self.last(usage)).into_response()
    }
}
