//! `kiln transcribe`.

use crate::load::LoadArgs;
use crate::progress::{Reporter, Unit};
use anyhow::{Context, anyhow};
use kiln::{Model, SpeechEvent, Timestamps, TranscribeOptions};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "\
Examples:
  kiln transcribe openai/whisper-base memo.m4a
  kiln transcribe openai/whisper-large-v3-turbo talk.mp4 --format srt > talk.srt";

/// What a pipe may fill the temporary folder with.
const LONGEST_PIPE: u64 = 4 << 30;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A Whisper or Qwen3-ASR model: a hub name or a folder
    model: String,
    /// WAV, FLAC, MP3, Ogg, WebM, M4A or MP4, of up to four hours; - reads standard input
    file: PathBuf,
    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// What is spoken, such as de or German; by default it is detected
    #[arg(long)]
    language: Option<String>,
    /// Write English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Text that sets the style and spells rare words
    #[arg(long)]
    prompt: Option<String>,
    /// Time each word too; needs --format json
    #[arg(long)]
    word_timestamps: bool,
    /// From 0, which takes the most likely words, to 1
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Srt,
    Vtt,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let mut options = TranscribeOptions::default();
    (options.language, options.prompt) = (args.language, args.prompt);
    (options.translate, options.temperature) = (args.translate, args.temperature);
    options.timestamps = match (args.format, args.word_timestamps) {
        (Format::Json, true) => Timestamps::Words,
        (_, true) => anyhow::bail!("--word-timestamps needs --format json"),
        (Format::Text | Format::Json, false) => Timestamps::Coarse,
        (_, false) => Timestamps::Segments,
    };
    let name = args.file.display();
    let audio = open(&args.file).with_context(|| format!("cannot read {name}"))?;
    let explain = |error| match error {
        kiln::Error::InvalidRequest { field: "file", reason, .. } => {
            anyhow!("cannot transcribe {name}: {reason}")
        }
        error => error.into(),
    };

    let reporter = Reporter::default();
    let (name, load) = args.load.resolve(&args.model)?;
    let model = Model::load_with_progress(&name, &load, &|at| reporter.loading(at))?;
    let transcription = model.transcribe(audio, &options).map_err(explain)?;
    let total = transcription.seconds().ceil() as u64;
    let show =
        |done: f64| reporter.show("transcribing", Unit::Seconds, total.min(done as u64), total);
    show(0.0);
    let mut output = String::new();
    for event in transcription {
        match event.map_err(explain)? {
            SpeechEvent::Progress(seconds) => show(seconds),
            SpeechEvent::Finished(transcript) => {
                if transcript.segments.is_empty() {
                    tracing::warn!("heard no speech in {name}");
                }
                output = match args.format {
                    Format::Text => transcript.text() + "\n",
                    Format::Json => transcript.to_json() + "\n",
                    Format::Srt => transcript.to_srt(),
                    Format::Vtt => transcript.to_vtt(),
                };
            }
            _ => {}
        }
    }
    drop(reporter);
    Ok(io::stdout().write_all(output.as_bytes())?)
}

/// Audio is read twice, and an MP4 may have its index at the end, so a pipe is saved first.
fn open(path: &Path) -> io::Result<File> {
    let mut file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut saved = tempfile::tempfile()?;
    if io::copy(&mut io::Read::take(&mut file, LONGEST_PIPE), &mut saved)? == LONGEST_PIPE {
        return Err(io::Error::other("it is longer than 4 GiB"));
    }
    saved.rewind()?;
    Ok(saved)
}
