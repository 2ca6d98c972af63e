//! A transcript in each of OpenAI's formats, whole or as a stream.

use std::sync::Arc;

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use kiln::{Segment, SpeechEvent, Transcript, Transcription};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::request::Format;
use crate::error::{ApiError, Result};
use crate::exchange::Exchange;
use crate::served::Served;
use crate::sse::{self, Frames};

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// Dropping it cancels the work.
pub struct Reply {
    pub served: Served,
    pub exchange: Arc<Exchange>,
    pub transcription: Transcription,
    pub logprobs: bool,
}

impl Reply {
    pub async fn whole(mut self, format: Format) -> Result<Response> {
        let transcript = loop {
            if let SpeechEvent::Finished(transcript) = self.next().await? {
                break transcript;
            }
        };
        let (kind, body) = match format {
            Format::Json => {
                let usage =
                    json!({"type": "duration", "seconds": transcript.seconds.ceil() as u64});
                let body = json!({"text": transcript.text(), "usage": usage});
                return Ok(Json(self.with_logprobs(body, &transcript.segments)).into_response());
            }
            Format::Text => (PLAIN_TEXT, transcript.text() + "\n"),
            Format::Srt => (PLAIN_TEXT, transcript.to_srt()),
            Format::Vtt => ("text/vtt; charset=utf-8", transcript.to_vtt()),
            Format::VerboseJson => ("application/json", transcript.to_json()),
        };
        Ok(([(CONTENT_TYPE, kind)], body).into_response())
    }

    /// One delta for each segment: until its window is done, a retry could still change the text.
    pub fn stream(self) -> Response {
        sse::response(stream::unfold(Some((self, true)), |state| async {
            let ((mut reply, mut at_start), mut frames) = (state?, Frames::default());
            let mut goes_on = true;
            match timeout(sse::KEEP_ALIVE, reply.next()).await {
                Ok(Ok(SpeechEvent::Segment(segment))) => {
                    let text = if at_start { segment.text.trim_start() } else { &segment.text };
                    let delta = json!({"type": "transcript.text.delta", "delta": text});
                    frames.data(&reply.with_logprobs(delta, &[segment]));
                    at_start = false;
                }
                Ok(Ok(SpeechEvent::Finished(transcript))) => {
                    frames.data(&reply.with_logprobs(done(&transcript), &transcript.segments));
                    frames.done();
                    goes_on = false;
                }
                Ok(Err(error)) => {
                    frames.data(&error.openai_body());
                    goes_on = false;
                }
                Ok(Ok(_)) | Err(_) => frames.keep_alive(),
            }
            Some((frames, goes_on.then_some((reply, at_start))))
        }))
    }

    async fn next(&mut self) -> Result<SpeechEvent> {
        let ended = || Err(kiln::Error::Failed("the transcription ended early".into()));
        let event = self.transcription.next_event().await.unwrap_or_else(ended);
        let mut record = self.exchange.record();
        match &event {
            Ok(SpeechEvent::Finished(transcript)) => {
                (record.ending, record.usage) = (Some("stop"), Some(transcript.usage));
            }
            Ok(_) => {}
            Err(_) => record.ending = Some("failed"),
        }
        event.map_err(ApiError::from)
    }

    fn with_logprobs(&self, mut body: Value, segments: &[Segment]) -> Value {
        if self.logprobs {
            let model = &self.served.model;
            let tokens = segments.iter().flat_map(|segment| &segment.tokens).map(|token| {
                let (text, bytes) = (model.token_text(token.id), model.token_bytes(token.id));
                json!({"token": text, "bytes": bytes, "logprob": token.logprob})
            });
            body["logprobs"] = tokens.collect();
        }
        body
    }
}

fn done(transcript: &Transcript) -> Value {
    let (input, output) = (transcript.usage.prompt_tokens, transcript.usage.output_tokens);
    json!({
        "type": "transcript.text.done",
        "text": transcript.text(),
        "usage": {
            "type": "tokens",
            "input_tokens": input,
            "output_tokens": output,
            "total_tokens": input + output,
        },
    })
}
