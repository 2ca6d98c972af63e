//! What was heard, and the formats that it is saved in.

use super::Language;
use kiln_engine::{ScoredToken, Usage};
use serde_json::{Value, json};

/// All that was said in a recording. Times are in seconds from its start.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// In order. Silence has none.
    pub segments: Vec<Segment>,
    /// The one that was asked for, or else detected in the first speech.
    pub language: Option<Language>,
    /// Whether the text is a translation into English.
    pub translated: bool,
    /// The length of the recording.
    pub seconds: f64,
    /// The tokens that it took, retries included.
    pub usage: Usage,
}

/// A stretch of speech.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// It starts with any space that parts it from the segment before.
    pub text: String,
    /// Filled with [`Timestamps::Words`](super::Timestamps::Words).
    pub words: Vec<Word>,
    /// The tokens of the text, with the model's own log-probabilities.
    pub tokens: Vec<ScoredToken>,
    /// When the window starts that the model heard it in. The next fields describe that window.
    pub window_start: f64,
    /// The temperature that gave the text.
    pub temperature: f32,
    /// The mean over the tokens. Below -1, the text is doubtful.
    pub average_logprob: f32,
    /// How much zlib shrinks the text. Above 2.4, it repeats itself.
    pub compression_ratio: f32,
    /// Whisper's belief that nobody speaks.
    pub no_speech_probability: f32,
}

/// A word, with the punctuation around it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Word {
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// With no space around it.
    pub text: String,
}

impl Transcript {
    /// The text alone.
    pub fn text(&self) -> String {
        let text: String = self.segments.iter().map(|segment| &*segment.text).collect();
        text.trim_start().into()
    }

    /// SubRip subtitles.
    pub fn to_srt(&self) -> String {
        let cue = |(number, segment): (usize, &Segment)| {
            format!("{number}\n{}\n{}\n\n", segment.times(','), segment.line())
        };
        (1..).zip(&self.segments).map(cue).collect()
    }

    /// WebVTT subtitles.
    pub fn to_vtt(&self) -> String {
        let cue = |segment: &Segment| {
            let line = segment.line().replace('&', "&amp;").replace('<', "&lt;");
            format!("{}\n{line}\n\n", segment.times('.'))
        };
        std::iter::once("WEBVTT\n\n".into()).chain(self.segments.iter().map(cue)).collect()
    }

    /// JSON in the shape of OpenAI's `verbose_json`.
    pub fn to_json(&self) -> String {
        let spoken = self.language.map_or("", |language| language.name);
        let mut json = json!({
            "task": if self.translated { "translate" } else { "transcribe" },
            "language": if self.translated { "english" } else { spoken },
            "duration": self.seconds,
            "text": self.text(),
            "segments": (0..).zip(&self.segments).map(segment_json).collect::<Value>(),
            "usage": {"type": "duration", "seconds": self.seconds.ceil() as u64},
        });
        let mut words = self.segments.iter().flat_map(|segment| &segment.words).peekable();
        if words.peek().is_some() {
            let word =
                |word: &Word| json!({"word": word.text, "start": word.start, "end": word.end});
            json["words"] = words.map(word).collect();
        }
        json.to_string()
    }
}

fn segment_json((id, segment): (usize, &Segment)) -> Value {
    json!({
        "id": id,
        // In frames of the spectrogram.
        "seek": (segment.window_start * 100.0).round() as u64,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.tokens.iter().map(|token| token.id).collect::<Value>(),
        "temperature": (f64::from(segment.temperature) * 1e4).round() / 1e4,
        "avg_logprob": segment.average_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_probability,
    })
}

impl Segment {
    fn times(&self, decimal_mark: char) -> String {
        let clock = |seconds: f64| {
            let milliseconds = (seconds * 1000.0).round() as u64;
            let (seconds, fraction) = (milliseconds / 1000, milliseconds % 1000);
            let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
            format!("{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{fraction:03}")
        };
        format!("{} --> {}", clock(self.start), clock(self.end))
    }

    /// An empty line would end a cue, and an arrow would start one.
    fn line(&self) -> String {
        let mut line = self.text.split_whitespace().collect::<Vec<_>>().join(" ");
        while line.contains("-->") {
            line = line.replace("-->", "->");
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtitles_keep_their_form_whatever_the_text() {
        let segment = |start, end, text: &str| Segment {
            start,
            end,
            text: text.into(),
            ..Segment::default()
        };
        let segments =
            vec![segment(0.0, 59.9996, " A\n\nB"), segment(3601.5, 3662.25, " x --> <y")];
        let transcript = Transcript { segments, ..Transcript::default() };
        assert_eq!(
            transcript.to_srt(),
            "1\n00:00:00,000 --> 00:01:00,000\nA B\n\n2\n01:00:01,500 --> 01:01:02,250\nx -> <y\n\n"
        );
        assert_eq!(
            transcript.to_vtt(),
            "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nA B\n\n\
             01:00:01.500 --> 01:01:02.250\nx -> &lt;y\n\n"
        );
    }
}
