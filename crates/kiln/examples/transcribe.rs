//! Prints what is said in a recording, as it is heard.
//!
//! `cargo run --release --example transcribe -- openai/whisper-tiny talk.mp3`

use kiln::{LoadOptions, Model, SpeechEvent, TranscribeOptions};
use std::error::Error;
use std::fs::File;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: transcribe MODEL FILE".into());
    };

    let model = Model::load(name, &LoadOptions::default())?;
    for event in model.transcribe(File::open(path)?, &TranscribeOptions::default())? {
        if let SpeechEvent::Segment(segment) = event? {
            println!("[{:7.2} to {:7.2}]{}", segment.start, segment.end, segment.text);
        }
    }
    Ok(())
}
