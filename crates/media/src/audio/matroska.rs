//! Reads from a WebM or Matroska file what the demuxer does not: whether it is whole, and which
//! track a player takes. The demuxer overlooks that a track with no flag is a default one.

use super::mp4::number;
use super::source::{Readable, Soundtrack, Source};
use super::{Error, Result};

const SEGMENT: u64 = 0x1853_8067;
const TRACKS: u64 = 0x1654_ae6b;
const TRACK_ENTRY: u64 = 0xae;
const TRACK_NUMBER: u64 = 0xd7;
const TRACK_TYPE: u64 = 0x83;
const FLAG_DEFAULT: u64 = 0x88;
const CODEC_ID: u64 = 0x86;
const AUDIO: u64 = 2;

const MOST_TRACKS: usize = 256;

#[derive(Default)]
struct Track {
    id: u32,
    codec: String,
    is_audio: bool,
    is_optional: bool,
}

impl<R: Readable> Source<R> {
    /// Browsers give no length for the whole or for its clusters, but each block has one.
    pub(super) fn choose_matroska_track(&mut self) -> Result<Option<Soundtrack>> {
        let (mut start, mut end, mut tracks) = (0, self.length, Vec::<Track>::new());
        while start < end {
            let header = self.bytes_at(start, 16)?;
            let Some(id) = leading_number(&header) else { break };
            let Some(size) = leading_number(&header[id.len()..]) else { break };
            start += (id.len() + size.len()) as u64;
            let unknown = (1 << (7 * size.len())) - 1;
            let (id, length) = (number(id), number(size) & unknown);
            // What has no length is entered, and not skipped.
            if length == unknown {
                continue;
            }
            if start + length > self.length {
                return Err(Error::CutShort);
            }
            let mut value = || self.bytes_at(start, length.min(32));
            match (id, tracks.last_mut()) {
                (SEGMENT, _) => end = start + length,
                (TRACK_NUMBER, Some(track)) => track.id = number(&value()?) as u32,
                (TRACK_TYPE, Some(track)) => track.is_audio = number(&value()?) == AUDIO,
                (FLAG_DEFAULT, Some(track)) => track.is_optional = number(&value()?) == 0,
                (CODEC_ID, Some(track)) => track.codec = value()?.escape_ascii().to_string(),
                (TRACK_ENTRY, _) => tracks.push(Track::default()),
                _ => {}
            }
            if tracks.len() > MOST_TRACKS {
                return Err(Error::Unsupported(format!("more than {MOST_TRACKS} tracks")));
            }
            start += if [SEGMENT, TRACKS, TRACK_ENTRY].contains(&id) { 0 } else { length };
        }
        let audio = tracks.into_iter().filter(|track| track.is_audio);
        let chosen = audio.min_by_key(|track| track.is_optional);
        Ok(chosen.map(|Track { id, codec, .. }| Soundtrack { id, codec, edits: Vec::new() }))
    }
}

/// A number has one more byte than it has leading zero bits.
fn leading_number(bytes: &[u8]) -> Option<&[u8]> {
    let width = bytes.first()?.leading_zeros() as usize + 1;
    bytes.get(..width).filter(|_| width <= 8)
}
