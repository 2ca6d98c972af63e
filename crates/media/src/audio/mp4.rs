//! Reads from an MP4 or MOV what the demuxer does not: which track a player takes, and its edits.

use super::edits::Edit;
use super::source::{Readable, Soundtrack, Source};
use super::{Error, Result};
use std::ops::Range;

/// More boxes than this in one parent are not a recording. Four hours in fragments of one packet
/// are fewer.
const MOST_BOXES: usize = 1 << 21;
const MOST_EDITS: u64 = 1 << 16;

#[derive(Clone)]
struct Mp4Box {
    name: [u8; 4],
    name_at: u64,
    body: Range<u64>,
}

struct Track {
    whole: Mp4Box,
    id: u32,
    is_audio: bool,
    is_enabled: bool,
    ticks_per_second: f64,
    codec: Option<Mp4Box>,
}

impl<R: Readable> Source<R> {
    /// Also hides the other tracks, whose codecs the demuxer might stumble over.
    pub(super) fn choose_mp4_track(&mut self) -> Result<Soundtrack> {
        let top = self.boxes(0..self.length)?;
        let movie = top.iter().find(|it| &it.name == b"moov").ok_or(Error::CutShort)?;
        let parts = self.boxes(movie.body.clone())?;
        let is_fragmented = parts.iter().any(|part| &part.name == b"mvex");
        let tracks = parts.iter().filter(|part| &part.name == b"trak");
        let tracks = tracks.map(|track| self.track(track)).collect::<Result<Vec<_>>>()?;
        let audio = tracks.iter().filter(|track| track.is_audio);
        let chosen = audio.min_by_key(|track| !track.is_enabled).ok_or(Error::NoAudio)?;

        for other in tracks.iter().filter(|track| track.id != chosen.id) {
            // Fragments need every track to find their own samples, but not its codec.
            let hidden = if is_fragmented { other.codec.as_ref() } else { Some(&other.whole) };
            self.mends.extend(hidden.map(|hidden| (hidden.name_at, *b"free")));
        }
        let mut edits = self.edits(movie, chosen)?;
        if is_fragmented {
            // The list was written before the length was known.
            if let Some(Edit::Media(last)) = edits.last_mut() {
                last.end = f64::INFINITY;
            }
            let delay = self.fragment_delay(&top, &tracks, chosen)?;
            if edits.is_empty() && delay > 0.0 {
                edits = vec![Edit::Silence(delay), Edit::Media(0.0..f64::INFINITY)];
            }
        }
        let codec = chosen.codec.as_ref().map(|codec| codec.name.escape_ascii().to_string());
        Ok(Soundtrack { id: chosen.id, codec: codec.unwrap_or_default(), edits })
    }

    fn track(&mut self, whole: &Mp4Box) -> Result<Track> {
        let header = self.fields(whole, &[b"tkhd"])?;
        let codecs = self.find(whole, &[b"mdia", b"minf", b"stbl", b"stsd"])?;
        let codecs = codecs.map(|list| self.boxes(list.body.start + 8..list.body.end));
        Ok(Track {
            whole: whole.clone(),
            id: after_dates(&header),
            is_audio: &self.fields(whole, &[b"mdia", b"hdlr"])?[8..12] == b"soun",
            is_enabled: header[3] & 1 == 1,
            ticks_per_second: after_dates(&self.fields(whole, &[b"mdia", b"mdhd"])?).max(1).into(),
            codec: codecs.transpose()?.into_iter().flatten().next(),
        })
    }

    fn edits(&mut self, movie: &Mp4Box, track: &Track) -> Result<Vec<Edit>> {
        let Some(list) = self.find(&track.whole, &[b"edts", b"elst"])? else {
            return Ok(Vec::new());
        };
        let movie_ticks = f64::from(after_dates(&self.fields(movie, &[b"mvhd"])?).max(1));
        let length = list.body.end - list.body.start;
        if length > 20 * MOST_EDITS {
            return Err(Error::Unsupported(format!("more than {MOST_EDITS} edits")));
        }
        let bytes = self.bytes_at(list.body.start, length)?;
        let Some((head, entries)) = bytes.split_at_checked(8) else { return Ok(Vec::new()) };
        let width = if head[0] == 1 { 8 } else { 4 };
        let edit = |entry: &[u8]| {
            let seconds = number(&entry[..width]) as f64 / movie_ticks;
            let (start, speed) = entry[width..].split_at(width);
            if start.iter().all(|&byte| byte == 0xff) {
                return Ok(Edit::Silence(seconds));
            }
            if number(speed) != 1 << 16 {
                return Err(Error::Unsupported("edits that change its speed".into()));
            }
            let start = number(start) as f64 / track.ticks_per_second;
            Ok(Edit::Media(start..if seconds == 0.0 { f64::INFINITY } else { start + seconds }))
        };
        entries.chunks_exact(2 * width + 4).take(number(&head[4..]) as usize).map(edit).collect()
    }

    /// How long after the earliest track's first fragment this track's starts.
    fn fragment_delay(&mut self, top: &[Mp4Box], tracks: &[Track], own: &Track) -> Result<f64> {
        let mut earliest = f64::INFINITY;
        for fragment in top.iter().filter(|it| &it.name == b"moof") {
            let mut own_start = None;
            for run in self.boxes(fragment.body.clone())?.iter().filter(|it| &it.name == b"traf") {
                let id = number(&self.fields(run, &[b"tfhd"])?[4..8]) as u32;
                let Some(track) = tracks.iter().find(|track| track.id == id) else { continue };
                let time = self.fields(run, &[b"tfdt"])?;
                let ticks = number(&time[4..if time[0] == 1 { 12 } else { 8 }]);
                let start = ticks as f64 / track.ticks_per_second;
                earliest = earliest.min(start);
                own_start = own_start.or((id == own.id).then_some(start));
            }
            if let Some(start) = own_start {
                return Ok(start - earliest);
            }
        }
        Ok(0.0)
    }

    /// The first bytes of a box, with zeros for what is not there.
    fn fields(&mut self, parent: &Mp4Box, path: &[&[u8; 4]]) -> Result<[u8; 24]> {
        let mut fields = [0; 24];
        if let Some(Mp4Box { body, .. }) = self.find(parent, path)? {
            let bytes = self.bytes_at(body.start, (body.end - body.start).min(24))?;
            fields[..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(fields)
    }

    fn find(&mut self, parent: &Mp4Box, path: &[&[u8; 4]]) -> Result<Option<Mp4Box>> {
        let Some((&name, rest)) = path.split_first() else { return Ok(Some(parent.clone())) };
        let child = self.boxes(parent.body.clone())?.into_iter().find(|it| it.name == *name);
        child.map_or(Ok(None), |child| self.find(&child, rest))
    }

    /// The index and the samples must be whole. Anything else that follows them does not matter.
    fn boxes(&mut self, Range { mut start, end }: Range<u64>) -> Result<Vec<Mp4Box>> {
        let mut boxes = Vec::new();
        for _ in 0..MOST_BOXES {
            let header = self.bytes_at(start, end.saturating_sub(start).min(16))?;
            let [size, name, rest @ ..] = header.as_chunks::<4>().0 else { return Ok(boxes) };
            let (header, size) = match number(size) {
                0 => (8, end - start),
                1 => (16, number(rest.as_flattened())),
                size => (8, size),
            };
            if !(header..=end - start).contains(&size) {
                let is_needed = matches!(name, b"moov" | b"moof" | b"mdat");
                return if is_needed { Err(Error::CutShort) } else { Ok(boxes) };
            }
            // Only the first fragments are ever looked into.
            if boxes.len() < MOST_EDITS as usize || name == b"moov" {
                let body = start + header..start + size;
                boxes.push(Mp4Box { name: *name, name_at: start + 4, body });
            }
            start += size;
        }
        Err(Error::Damaged("it has too many boxes".into()))
    }
}

pub(super) fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// The field of a header that follows its two dates, whose width depends on its version.
fn after_dates(fields: &[u8; 24]) -> u32 {
    number(&fields[if fields[0] == 1 { 20 } else { 12 }..][..4]) as u32
}
