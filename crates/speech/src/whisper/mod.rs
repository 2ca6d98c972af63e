//! Whisper writes each window's text between timestamps. No window sees the text of the one before,
//! which is what lets one mistake run on through a recording.

mod phrases;
mod rules;
mod tokens;
mod words;

pub use rules::Rules;
pub use tokens::{Tokens, original};

use super::repetition::{collapse_loops, compression_ratio};
use super::session::{Reply, Session, sampled_at};
use super::window::{self, WINDOW, Window};
use super::{Decoder, Language, Segment, Timestamps, TranscribeOptions, Word, prompt_tokens};
use crate::{Error, Result, Setting};
use kiln_chat::Tokenizer;
use kiln_engine::ScoredToken;
use kiln_engine::{EncoderJob, Prompt, Request, Source};
use kiln_media::audio::{FRAME, HeadAttention, MelBank, RATE, align};
use kiln_models::speech::Whisper;
use kiln_program::TokenId;
use phrases::Phrase;
use rules::Opening;
use std::sync::{Arc, OnceLock};

/// The samples from one timestamp to the next, and from one row of the encoder to the next.
const TICK: usize = 2 * FRAME;

/// The original release's thresholds for silence.
const NO_SPEECH: f32 = 0.6;
const DOUBTFUL_LOGPROB: f32 = -1.0;

/// Text is a loop if it compresses this well and does not end by itself.
const REPETITIVE: f32 = 2.4;
/// People repeat themselves too, but not this much.
const LOOPING: f32 = 6.0;
/// How many tokens pass between two looks for a loop.
const LOOP_CHECK_TOKENS: usize = 32;
const TEMPERATURE_STEP: f32 = 0.2;

pub(super) struct Recognizer {
    model: Arc<Whisper>,
    mel: MelBank,
    tokens: Arc<Tokens>,
    tokenizer: Tokenizer,
    context: usize,
}

pub(super) struct Decoding {
    recognizer: Arc<Recognizer>,
    options: TranscribeOptions,
    /// Up to and with the start token.
    prompt: Vec<TokenId>,
    language: Option<Language>,
}

/// One reading of a window.
struct Attempt {
    opening: Vec<TokenId>,
    /// Without the opening.
    reply: Reply,
    temperature: f32,
    compression_ratio: f32,
    no_speech_probability: f32,
}

/// What the decoder attends to for a window of audio.
pub fn source(model: &Arc<Whisper>, mel: &MelBank, samples: &[f32]) -> Source {
    let (model, features) = (model.clone(), mel.features(samples, WINDOW));
    let job =
        EncoderJob { program: model.encoder, step: Arc::new(move || model.step(features.clone())) };
    Source { hash: window::hash(samples), job, keep: false }
}

impl Recognizer {
    pub fn new(model: Arc<Whisper>, tokens: Tokens, tokenizer: &Tokenizer, context: usize) -> Self {
        let (mel, tokenizer) = (MelBank::new(model.mel_bands), tokenizer.clone());
        Self { model, mel, tokens: Arc::new(tokens), tokenizer, context }
    }

    pub fn decoder(self: &Arc<Self>, options: &TranscribeOptions) -> Result<Decoding> {
        let tokens = &self.tokens;
        if options.timestamps == Timestamps::Words && self.model.alignment_heads == 0 {
            let reason = "this checkpoint cannot time words, as it names no `alignment_heads`";
            return Err(Error::invalid(Setting::Timestamps, reason));
        }
        let only_english = Language::find("en").filter(|_| tokens.languages.is_empty());
        if options.translate && only_english.is_some() {
            return Err(Error::invalid(
                Setting::Translate,
                "it knows only English, so it cannot translate",
            ));
        }
        let known = tokens.languages.iter().map(|(language, _)| *language).chain(only_english);
        let asked = options.language.as_deref().map(|text| Language::among(text, known));
        let language = asked.transpose()?.or(only_english);

        let mut prompt = Vec::new();
        if let Some(text) = options.prompt.as_deref().map(str::trim).filter(|t| !t.is_empty()) {
            prompt = prompt_tokens(&self.tokenizer, &format!(" {text}"), self.context / 2 - 1)?;
            prompt.retain(|token| tokens.is_text(token.0));
            prompt.insert(0, tokens.previous);
        }
        prompt.push(tokens.start);
        Ok(Decoding { recognizer: self.clone(), options: options.clone(), prompt, language })
    }

    fn text(&self, tokens: &[ScoredToken]) -> String {
        let ids = tokens.iter().map(|token| token.id).filter(|&id| self.tokens.is_text(id));
        self.tokenizer.decode(&ids.collect::<Vec<_>>())
    }
}

impl Decoder for Decoding {
    fn decode_window(&mut self, window: &Window, session: &mut Session) -> Result<usize> {
        let Recognizer { model, mel, tokens, .. } = &*self.recognizer;
        let keep = self.options.timestamps == Timestamps::Words;
        let source = Source { keep, ..source(model, mel, window.samples) };
        // Timestamps are also what shows that a window of a long recording was heard to its end.
        let timed = self.options.timestamps != Timestamps::Coarse || !window.is_whole;
        let mut attempt = self.attempt(&source, timed, self.options.temperature, session)?;
        if attempt.is_silence(window) {
            return Ok(window.samples.len());
        }
        let detected = tokens.languages.iter().find(|(_, id)| attempt.opening.first() == Some(id));
        self.language = self.language.or(detected.map(|(language, _)| *language));
        while attempt.is_loop() && attempt.temperature < 1.0 {
            let temperature = (attempt.temperature + TEMPERATURE_STEP).min(1.0);
            attempt = self.attempt(&source, timed, temperature, session)?;
        }

        let ids: Vec<_> = attempt.reply.tokens.iter().map(|token| token.id).collect();
        let (phrases, done) = phrases::split(&ids, tokens, window);
        let ends = if keep { self.token_ends(source, &attempt, window, session)? } else { vec![] };
        for phrase in phrases {
            session.report(self.segment(phrase, &attempt, &ends, window))?;
        }
        Ok(done)
    }

    fn language(&self) -> Option<Language> {
        self.language
    }
}

impl Decoding {
    fn attempt(
        &self,
        source: &Source,
        timed: bool,
        temperature: f32,
        session: &mut Session,
    ) -> Result<Attempt> {
        let (recognizer, opening) = (&*self.recognizer, self.opening(timed));
        let (opened, no_speech) = (opening.len(), Arc::new(OnceLock::new()));
        let (tokens, no_speech_probability) = (recognizer.tokens.clone(), no_speech.clone());
        let request = Request {
            prompt: Prompt { source: Some(source.clone()), ..self.prompt.clone().into() },
            max_tokens: self.options.max_tokens.unwrap_or(usize::MAX).saturating_add(opened),
            end_tokens: vec![tokens.end],
            processor: Some(Box::new(Rules { tokens, opening, timed, no_speech_probability })),
            ..sampled_at(temperature)
        };
        let ratio = |tokens: &[ScoredToken]| compression_ratio(&recognizer.text(tokens));
        let mut reply = session.ask(request, |tokens| {
            tokens.len().is_multiple_of(LOOP_CHECK_TOKENS) && ratio(tokens) > LOOPING
        })?;
        let opening = reply.tokens.drain(..opened.min(reply.tokens.len()));
        Ok(Attempt {
            opening: opening.map(|token| TokenId(token.id)).collect(),
            temperature,
            compression_ratio: ratio(&reply.tokens),
            no_speech_probability: no_speech.get().copied().unwrap_or(0.0),
            reply,
        })
    }

    fn opening(&self, timed: bool) -> Vec<Opening> {
        let (tokens, mut opening) = (&self.recognizer.tokens, Vec::new());
        if !tokens.languages.is_empty() {
            let known = tokens.languages.iter().find(|(known, _)| Some(*known) == self.language);
            let task = if self.options.translate { tokens.translate } else { tokens.transcribe };
            opening.push(known.map_or(Opening::LikeliestLanguage, |(_, id)| Opening::Fixed(*id)));
            opening.push(Opening::Fixed(task));
        }
        opening.extend((!timed).then_some(Opening::Fixed(tokens.no_timestamps)));
        opening
    }

    /// Where each token of the reply ends, from one more pass of the decoder over all of them.
    fn token_ends(
        &self,
        source: Source,
        attempt: &Attempt,
        window: &Window,
        session: &mut Session,
    ) -> Result<Vec<usize>> {
        let mut tokens = [&self.prompt[..], &attempt.opening].concat();
        let (before, width) = (tokens.len(), self.recognizer.model.head_width);
        tokens.extend(attempt.reply.tokens.iter().map(|token| TokenId(token.id)));
        let prompt = Prompt { source: Some(source), ..tokens.into() };
        let request = Request { prompt, keep_prompt: true, ..Request::default() };
        let Reply { encoder_values, decoder_values, .. } = session.ask(request, |_| false)?;
        let heads = decoder_values.iter().zip(encoder_values.iter().flat_map(|all| all.iter()));
        let heads: Vec<_> = heads
            .map(|(queries, keys)| HeadAttention {
                queries: &queries[before * width..],
                keys,
                width,
            })
            .collect();
        // A token's row looks at what comes next, so it starts where the token itself ends.
        Ok(align(&heads, window.samples.len() / TICK).into_iter().map(|row| row * TICK).collect())
    }

    fn segment(
        &self,
        phrase: Phrase,
        attempt: &Attempt,
        ends: &[usize],
        window: &Window,
    ) -> Segment {
        let tokens = &attempt.reply.tokens[phrase.tokens.clone()];
        let (heard, text) = (window.tighten(phrase.samples), self.recognizer.text(tokens));
        let mut words = Vec::new();
        // A timestamp comes before the first token of a timed phrase.
        if let Some(ends) = ends.get(phrase.tokens.start.saturating_sub(1)..phrase.tokens.end) {
            let tokenizer = &self.recognizer.tokenizer;
            let pieces: Vec<_> =
                tokens.iter().map(|token| tokenizer.token_bytes(token.id)).collect();
            let has_spaces =
                self.options.translate || self.language.is_none_or(Language::has_spaces);
            words.extend(words::group(&pieces, has_spaces).into_iter().map(|(text, run)| {
                let spoken = window.tighten(ends[run.start]..ends[run.end]);
                let (start, end) = (window.time(spoken.start), window.time(spoken.end));
                Word { start, end, text: text.trim().into() }
            }));
        }
        Segment {
            start: window.time(heard.start),
            end: window.time(heard.end),
            text: if attempt.is_loop() { collapse_loops(&text) } else { text },
            words,
            tokens: tokens.to_vec(),
            window_start: window.time(0),
            temperature: attempt.temperature,
            average_logprob: attempt.reply.average_logprob(),
            compression_ratio: attempt.compression_ratio,
            no_speech_probability: attempt.no_speech_probability,
        }
    }
}

impl Attempt {
    /// Real speech often shows one of the signs, but hardly ever two.
    fn is_silence(&self, window: &Window) -> bool {
        let length = window.samples.len();
        let signs = [
            self.no_speech_probability > NO_SPEECH,
            self.reply.average_logprob() < DOUBTFUL_LOGPROB || self.is_loop(),
            // A single word can fill a short clip at one level.
            length >= RATE && window.loudness.is_steady(0..length),
        ];
        signs.into_iter().filter(|&sign| sign).count() >= 2
    }

    fn is_loop(&self) -> bool {
        self.compression_ratio > if self.reply.end.is_some() { LOOPING } else { REPETITIVE }
    }
}
