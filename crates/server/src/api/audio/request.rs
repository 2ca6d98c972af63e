//! The fields of a transcription or a translation.

use std::ops::Range;

use kiln::{Timestamps, TranscribeOptions};

use super::form::Form;
use crate::error::{ApiError, Result, excerpt};

const NO_SPEAKERS: &str = "speakers are not told apart";

/// Fields of OpenAI's other models, and why they are refused.
const UNSUPPORTED: [(&str, &str); 4] = [
    ("known_speaker_names", NO_SPEAKERS),
    ("known_speaker_references", NO_SPEAKERS),
    ("keywords", "put them in `prompt`"),
    ("languages", "give one `language`, or none to have it detected"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Text,
    Srt,
    Vtt,
    VerboseJson,
}

pub struct Asked {
    /// Where the audio is in the body.
    pub file: Range<usize>,
    pub options: TranscribeOptions,
    pub format: Format,
    pub streams: bool,
    pub logprobs: bool,
}

impl Asked {
    pub fn read(form: &Form) -> Result<Self> {
        refuse_unsupported(form)?;
        let [file] = &form.places("file").collect::<Vec<_>>()[..] else {
            return Err(ApiError::invalid("file", "exactly one audio file is needed"));
        };
        let format = format(form)?;
        let streams = form.value("stream", "true or false")?.unwrap_or(false);
        if streams && !matches!(format, Format::Json | Format::Text) {
            return Err(ApiError::invalid("stream", "needs the response_format json or text"));
        }
        let logprobs = !choices(form, "include", &["logprobs"])?.is_empty();
        if logprobs && format != Format::Json {
            return Err(ApiError::invalid("include", "needs the response_format json"));
        }
        let mut options = TranscribeOptions::default();
        options.language = form.text("language")?.filter(|name| *name != "auto").map(String::from);
        options.prompt = form.text("prompt")?.map(String::from);
        options.temperature = form.value("temperature", "a number from 0 to 1")?.unwrap_or(0.0);
        options.max_tokens = form.value("max_completion_tokens", "a whole number")?;
        options.timestamps = timestamps(form, format)?;
        Ok(Self { file: file.clone(), options, format, streams, logprobs })
    }
}

fn refuse_unsupported(form: &Form) -> Result<()> {
    if let Some((name, reason)) = UNSUPPORTED.iter().find(|(name, _)| form.has(name)) {
        return Err(ApiError::invalid(*name, format!("is not supported; {reason}")));
    }
    if form.has("chunking_strategy") && form.text("chunking_strategy")? != Some("auto") {
        return Err(ApiError::invalid("chunking_strategy", "only auto is supported"));
    }
    Ok(())
}

fn format(form: &Form) -> Result<Format> {
    match form.text("response_format")?.unwrap_or("json") {
        "json" => Ok(Format::Json),
        "text" => Ok(Format::Text),
        "srt" => Ok(Format::Srt),
        "vtt" => Ok(Format::Vtt),
        "verbose_json" => Ok(Format::VerboseJson),
        other => Err(not_among("response_format", other, "json, text, srt, vtt or verbose_json")),
    }
}

fn timestamps(form: &Form, format: Format) -> Result<Timestamps> {
    const NAME: &str = "timestamp_granularities";
    let asked = choices(form, NAME, &["segment", "word"])?;
    match format {
        Format::VerboseJson if asked.contains(&"word") => Ok(Timestamps::Words),
        Format::VerboseJson => Ok(Timestamps::Segments),
        _ if !asked.is_empty() => {
            Err(ApiError::invalid(NAME, "needs the response_format verbose_json"))
        }
        Format::Srt | Format::Vtt => Ok(Timestamps::Segments),
        Format::Json | Format::Text => Ok(Timestamps::Coarse),
    }
}

fn choices<'a>(form: &Form<'a>, name: &str, known: &[&str]) -> Result<Vec<&'a str>> {
    let chosen = form.texts(name)?;
    match chosen.iter().find(|choice| !known.contains(choice)) {
        Some(other) => Err(not_among(name, other, &known.join(" or "))),
        None => Ok(chosen),
    }
}

fn not_among(name: &str, value: &str, known: &str) -> ApiError {
    ApiError::invalid(name, format!("'{}' is not supported; use {known}", excerpt(value)))
}
