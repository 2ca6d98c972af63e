//! A file's bytes, with the mends and checks that a demuxer does not make.

use super::edits::Edit;
use super::{Error, Result};
use std::io::{self, Read, Seek, SeekFrom};
use symphonia::core::io::MediaSource;

/// Programs that write WAV to a pipe cannot know its length, and claim none or at least this much.
const STREAMED_LENGTH: u32 = 0x7ff0_0000;

/// An Ogg page's header, up to the count of its segments.
const OGG_HEADER: usize = 27;
const LONGEST_OGG_PAGE: u64 = 65_307;

/// A file, or bytes in a cursor.
pub trait Readable: Read + Seek + Send + Sync {}

impl<T: Read + Seek + Send + Sync> Readable for T {}

/// The audio track that a player would take.
pub(super) struct Soundtrack {
    pub id: u32,
    /// The container's name for its codec.
    pub codec: String,
    /// Empty if it plays whole, from the start.
    pub edits: Vec<Edit>,
}

pub(super) struct Source<R> {
    reader: R,
    pub length: u64,
    position: u64,
    /// Bytes to show in place of those at an offset.
    pub mends: Vec<(u64, [u8; 4])>,
    /// Whether it starts as one of the containers does, and so is audio even if it cannot be read.
    pub has_signature: bool,
    /// So many channels are shown as one, at as many times the rate.
    pub folded_channels: usize,
    /// Of a container that may hold several.
    pub soundtrack: Option<Soundtrack>,
}

impl<R: Readable> Source<R> {
    pub fn new(mut reader: R) -> Result<Self> {
        let length = reader.seek(SeekFrom::End(0))?;
        if length == 0 {
            return Err(Error::Empty);
        }
        let mut source = Self {
            reader,
            length,
            position: 0,
            mends: Vec::new(),
            has_signature: true,
            folded_channels: 1,
            soundtrack: None,
        };
        match &source.bytes_at(0, 12)?[..] {
            [b'R', b'I', b'F', b'F', .., b'W', b'A', b'V', b'E']
            | [b'R', b'F', b'6', b'4', .., b'W', b'A', b'V', b'E'] => source.mend_wav()?,
            [b'O', b'g', b'g', b'S', ..] => source.check_last_ogg_page()?,
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => {
                source.soundtrack = Some(source.choose_mp4_track()?)
            }
            [0x1a, 0x45, 0xdf, 0xa3, ..] => source.soundtrack = source.choose_matroska_track()?,
            // ffmpeg writes this by default. The standard forbids it, and the demuxer sees no frames.
            [0xff, 0xfc | 0xfd, 0xb0..=0xef, 0xc0..=0xff, ..] => {
                return Err(Error::Unsupported("mono MP2 above 192 kbit/s".into()));
            }
            [b'f', b'L', b'a', b'C', ..] | [b'I', b'D', b'3', ..] | [0xff, 0xe0..=0xfe, ..] => {}
            _ => source.has_signature = false,
        }
        source.rewind()?;
        Ok(source)
    }

    pub fn bytes_at(&mut self, offset: u64, most: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader.seek(SeekFrom::Start(offset))?;
        (&mut self.reader).take(most).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Gives a streamed header the true lengths.
    fn mend_wav(&mut self) -> Result<()> {
        const MOST_CHUNKS: usize = 256;
        let mut start = 12;
        for _ in 0..MOST_CHUNKS {
            let header = self.bytes_at(start, 8)?;
            let [name, claimed] = header.as_chunks::<4>().0 else { return Err(Error::CutShort) };
            let claimed = u32::from_le_bytes(*claimed);
            start += 8;
            if name == b"fmt " {
                self.fold_channels(start)?;
            }
            if name != b"data" {
                start += u64::from(claimed).next_multiple_of(2);
                continue;
            }
            let present = u32::try_from(self.length - start).map_err(|_| Error::TooLong)?;
            let length = match claimed {
                0 => present,
                _ if claimed <= present => claimed,
                STREAMED_LENGTH.. => present,
                _ => return Err(Error::CutShort),
            };
            let unknown = u32::MAX.to_le_bytes();
            self.mends.extend([(0, *b"RIFF"), (4, unknown), (start - 4, length.to_le_bytes())]);
            return Ok(());
        }
        Err(Error::NoAudio)
    }

    /// The demuxer takes only as many channels as it has names of loudspeakers for.
    fn fold_channels(&mut self, start: u64) -> Result<()> {
        const NAMED_CHANNELS: u32 = 18;
        let format = self.bytes_at(start, 16)?;
        let words: Vec<_> = format.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        // The low halves are the encoding and a frame's bytes, the high ones channels and bits.
        let [kind, rate, _, frame] = words[..] else { return Err(Error::CutShort) };
        let channels = kind >> 16;
        if channels > NAMED_CHANNELS {
            let frame = frame & 0xffff_0000 | ((frame & 0xffff) / channels);
            let mends =
                [(0, kind & 0xffff | 1 << 16), (4, rate.saturating_mul(channels)), (12, frame)];
            self.mends.extend(mends.map(|(offset, word)| (start + offset, word.to_le_bytes())));
            self.folded_channels = channels as usize;
        }
        Ok(())
    }

    /// Recorders often leave out the flag on the last page, so a cut shows only within a page.
    fn check_last_ogg_page(&mut self) -> Result<()> {
        let tail = self.bytes_at(self.length.saturating_sub(LONGEST_OGG_PAGE), LONGEST_OGG_PAGE)?;
        let ends_the_stream = |page: &[u8]| {
            let (header, rest) = page.split_at_checked(OGG_HEADER)?;
            let (segments, body) = rest.split_at_checked(header[OGG_HEADER - 1].into())?;
            let length: usize = segments.iter().map(|&bytes| usize::from(bytes)).sum();
            let is_flagged = header[5] & 4 != 0;
            Some(body.len() == length || is_flagged && body.len() > length)
        };
        let mut pages = (0..tail.len()).map(|at| &tail[at..]).filter(|at| at.starts_with(b"OggS"));
        if pages.any(|page| ends_the_stream(page) == Some(true)) {
            return Ok(());
        }
        Err(Error::CutShort)
    }
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(out)?;
        let read = self.position..self.position + count as u64;
        for (offset, byte) in self.mends.iter().flat_map(|&(start, bytes)| (start..).zip(bytes)) {
            if read.contains(&offset) {
                out[(offset - read.start) as usize] = byte;
            }
        }
        self.position = read.end;
        Ok(count)
    }
}

impl<R: Seek> Seek for Source<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = self.reader.seek(to)?;
        Ok(self.position)
    }
}

impl<R: Readable> MediaSource for Source<R> {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.length)
    }
}
