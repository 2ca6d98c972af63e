//! Qwen3-ASR hears a window as the user's turn of a chat, and answers
//! `language English<asr_text>` and the text.

use super::repetition::{collapse_loops, compression_ratio};
use super::session::{Session, sampled_at};
use super::window::{self, Window};
use super::{Decoder, Language, Segment, Timestamps, TranscribeOptions, prompt_tokens};
use crate::{Error, Result, Setting};
use kiln_chat::Tokenizer;
use kiln_checkpoint::Package;
use kiln_engine::{EncoderJob, MediaSpan, Prompt, Request};
use kiln_media::audio::{MelBank, RATE};
use kiln_models::speech::{Qwen3Asr, WINDOW_FRAMES};
use kiln_program::TokenId;
use std::sync::Arc;

const LANGUAGES: [&str; 30] = [
    "ar", "cs", "da", "de", "el", "en", "es", "fa", "fi", "fil", "fr", "hi", "hu", "id", "it",
    "ja", "ko", "mk", "ms", "nl", "pl", "pt", "ro", "ru", "sv", "th", "tr", "vi", "yue", "zh",
];

const BEFORE_PROMPT: &str = "<|im_start|>system\n";
const BEFORE_AUDIO: &str = "<|im_end|>\n<|im_start|>user\n<|audio_start|>";
const AFTER_AUDIO: &str = "<|audio_end|><|im_end|>\n<|im_start|>assistant\n";
const TEXT_MARK: &str = "<asr_text>";

/// Shorter audio is padded with silence, as it was in training.
const LEAST_SAMPLES: usize = RATE / 2;

/// More than 30 seconds of any speech take, and what the chat's markup does.
const REPLY_TOKENS: usize = 512;
const MARKUP_TOKENS: usize = 64;

pub(super) struct Recognizer {
    model: Arc<Qwen3Asr>,
    mel: MelBank,
    tokenizer: Tokenizer,
    end_tokens: Vec<TokenId>,
    prompt_room: usize,
}

pub(super) struct Decoding {
    recognizer: Arc<Recognizer>,
    options: TranscribeOptions,
    /// The tokens before the audio, and those after.
    frame: [Vec<TokenId>; 2],
    language: Option<Language>,
}

impl Recognizer {
    pub fn new(
        model: Arc<Qwen3Asr>,
        package: &Package,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Self {
        let mut end_tokens = package.generation().end_tokens.clone();
        let by_name = ["<|im_end|>", "<|endoftext|>"].map(|name| tokenizer.token_id(name));
        end_tokens.extend(by_name.into_iter().flatten().map(TokenId));
        let needed = model.tokens(WINDOW_FRAMES) + REPLY_TOKENS + MARKUP_TOKENS;
        Self {
            mel: MelBank::new(model.mel_bands),
            prompt_room: context.saturating_sub(needed).max(MARKUP_TOKENS),
            tokenizer: tokenizer.clone(),
            model,
            end_tokens,
        }
    }

    pub fn decoder(self: &Arc<Self>, options: &TranscribeOptions) -> Result<Decoding> {
        if options.translate {
            return Err(Error::invalid(
                Setting::Translate,
                "Qwen3-ASR does not translate; Whisper does",
            ));
        }
        if options.timestamps == Timestamps::Words {
            let reason = "Qwen3-ASR does not time words; Whisper does";
            return Err(Error::invalid(Setting::Timestamps, reason));
        }
        let known = LANGUAGES.into_iter().filter_map(Language::find);
        let language = options.language.as_deref().map(|text| Language::among(text, known));
        let language = language.transpose()?;
        let opening = language.map_or(String::new(), |Language { name, .. }| {
            format!("language {}{}{TEXT_MARK}", name[..1].to_uppercase(), &name[1..])
        });
        let encode = |text: &str| -> Result<Vec<_>> {
            Ok(self.tokenizer.encode_bare(text)?.into_iter().map(TokenId).collect())
        };
        let prompt = options.prompt.as_deref().unwrap_or_default();
        let prompt = prompt_tokens(&self.tokenizer, prompt, self.prompt_room)?;
        let before = [encode(BEFORE_PROMPT)?, prompt, encode(BEFORE_AUDIO)?].concat();
        let frame = [before, encode(&format!("{AFTER_AUDIO}{opening}"))?];
        Ok(Decoding { recognizer: self.clone(), options: options.clone(), frame, language })
    }
}

impl Decoding {
    fn prompt(&self, samples: &[f32]) -> Prompt {
        let (Recognizer { model, mel, .. }, [before, after]) = (&*self.recognizer, &self.frame);
        let features = Arc::new(mel.features(samples, LEAST_SAMPLES));
        let frames = features.len() / model.mel_bands;
        let job = |first_frame| {
            let (model, features) = (model.clone(), features.clone());
            EncoderJob {
                program: model.encoder,
                step: Arc::new(move || model.step(&features, first_frame)),
            }
        };
        let audio = vec![model.placeholder; model.tokens(frames)];
        let span = MediaSpan {
            tokens: before.len()..before.len() + audio.len(),
            hash: window::hash(samples),
            two_way: false,
            jobs: (0..frames).step_by(model.block_frames).map(job).collect(),
        };
        Prompt { media: vec![span], ..[&before[..], &audio, after].concat().into() }
    }
}

impl Decoder for Decoding {
    fn decode_window(&mut self, window: &Window, session: &mut Session) -> Result<usize> {
        let Recognizer { tokenizer, end_tokens, .. } = &*self.recognizer;
        let TranscribeOptions { temperature, max_tokens, .. } = self.options;
        let request = Request {
            prompt: self.prompt(window.samples),
            max_tokens: max_tokens.unwrap_or(REPLY_TOKENS),
            end_tokens: end_tokens.clone(),
            ..sampled_at(temperature)
        };
        let reply = session.ask(request, |_| false)?;

        let ids: Vec<_> = reply.tokens.iter().map(|token| token.id).collect();
        let mark = tokenizer.token_id(TEXT_MARK).filter(|_| self.options.language.is_none());
        let mark = ids.iter().position(|&id| Some(id) == mark);
        let opening = tokenizer.decode(&ids[..mark.unwrap_or(0)]);
        let named = opening.trim().strip_prefix("language ").and_then(Language::find);
        self.language = self.language.or(named);
        let first = mark.map_or(0, |mark| mark + 1);
        let text = collapse_loops(tokenizer.decode(&ids[first..]).trim());
        let space = if named.or(self.language).is_none_or(Language::has_spaces) { " " } else { "" };
        let heard = window.tighten(0..window.samples.len());
        session.report(Segment {
            start: window.time(heard.start),
            end: window.time(heard.end),
            text: format!("{space}{text}"),
            tokens: reply.tokens[first..].to_vec(),
            window_start: window.time(0),
            temperature,
            average_logprob: reply.average_logprob(),
            compression_ratio: compression_ratio(&text),
            ..Segment::default()
        })?;
        Ok(window.samples.len())
    }

    fn language(&self) -> Option<Language> {
        self.language
    }
}
