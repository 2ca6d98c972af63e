//! Finds the audio packets in a file, whatever its container.

use super::codec::Codec;
use super::edits::Edit;
use super::source::{Readable, Soundtrack, Source};
use super::{Error, MAX_HOURS, Result};
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3, CODEC_ID_OPUS,
};
use symphonia::core::errors::Error as Cause;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{FORMAT_ID_ISOMP4, FORMAT_ID_MKV};
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::{Duration, TimeBase};

/// The packets may end this many seconds before the header says, as encoders round and pad.
const SLACK: f64 = 0.25;

pub(super) struct Container<'a> {
    reader: Box<dyn FormatReader + 'a>,
    track: Track,
    folded_channels: usize,
    soundtrack: Option<Soundtrack>,
    pub has_signature: bool,
}

pub(super) enum Item {
    Packet(Packet),
    /// Another stream is chained on, with a codec of its own.
    NewStream,
}

/// What a pass over all packets shows, without decoding any.
pub(super) struct Survey {
    /// From `start` to the end of the audio.
    pub seconds: f64,
    /// The time at which the earliest track starts, if a packet's time says when it plays.
    pub start: Option<f64>,
    /// Whether the header's length is right, so that what lies past it is padding.
    pub ends_as_declared: bool,
}

impl<'a> Container<'a> {
    pub fn open(file: impl Readable + 'a) -> Result<Self> {
        let mut source = Source::new(file)?;
        let soundtrack = source.soundtrack.take();
        let Source { has_signature, folded_channels, .. } = source;
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let probe = symphonia::default::get_probe();
        let reader = probe.probe(&Hint::new(), stream, Default::default(), Default::default());
        let reader = reader.map_err(|cause| match cause {
            _ if !has_signature => Error::UnknownFormat,
            // The probe ran into the end of the file.
            Cause::Unsupported(cause) if cause.contains("probe") => Error::CutShort,
            cause => cause.into(),
        })?;
        let track = match &soundtrack {
            Some(Soundtrack { id, .. }) => reader.tracks().iter().find(|track| track.id == *id),
            None => reader.default_track(TrackType::Audio),
        };
        let track = track.cloned().ok_or(Error::NoAudio)?;
        Ok(Self { track, reader, folded_channels, soundtrack, has_signature })
    }

    pub fn edits(&self) -> &[Edit] {
        self.soundtrack.as_ref().map_or(&[], |soundtrack| &soundtrack.edits)
    }

    /// When a packet of the audio track starts, in seconds.
    pub fn time(&self, packet: &Packet) -> f64 {
        packet.pts.get() as f64 * self.track.time_base.map_or(0.0, tick_seconds)
    }

    pub fn codec(&self) -> Result<Codec> {
        let parameters = self.parameters()?;
        let is_known =
            symphonia::default::get_codecs().get_audio_decoder(parameters.codec).is_some();
        if !is_known && parameters.codec != CODEC_ID_OPUS && self.soundtrack.is_some() {
            return Err(self.unknown_codec());
        }
        let mut codec = Codec::new(parameters, self.folded_channels)?;
        if self.edits().iter().any(|edit| matches!(edit, Edit::Media(span) if span.start > 0.0)) {
            codec.keep_warm_up();
        }
        Ok(codec)
    }

    fn parameters(&self) -> Result<&AudioCodecParameters> {
        self.track
            .codec_params
            .as_ref()
            .and_then(|codec| codec.audio())
            .ok_or_else(|| self.unknown_codec())
    }

    fn unknown_codec(&self) -> Error {
        match &self.soundtrack {
            Some(Soundtrack { codec, .. }) => Error::Unsupported(format!("the codec {codec}")),
            None => Error::NoAudio,
        }
    }

    /// The next item of the audio track.
    pub fn next(&mut self) -> Result<Option<Item>> {
        loop {
            match self.next_of_any_track()? {
                Some(Item::Packet(packet)) if packet.track_id != self.track.id => {}
                item => return Ok(item),
            }
        }
    }

    /// Refuses a recording that is cut short or too long.
    pub fn survey(mut self) -> Result<Survey> {
        let declared = self.declared_seconds()?;
        // Of the chained streams before this one, of its audio, and of its longest track.
        let (mut earlier, mut audio, mut longest) = (0.0, 0.0, 0.0f64);
        let (mut first, mut packets, mut held) = (None, 0u64, 0.0);
        let mut earliest = f64::INFINITY;
        while let Some(item) = self.next_of_any_track()? {
            let Item::Packet(packet) = item else {
                (earlier, audio, first) = (earlier + audio, 0.0, None);
                continue;
            };
            let track = self.reader.tracks().iter().find(|track| track.id == packet.track_id);
            let tick = track.and_then(|track| track.time_base).map_or(0.0, tick_seconds);
            let start = packet.pts.get() as f64 * tick;
            let end = start + packet.block_dur().get() as f64 * tick;
            (earliest, longest) = (earliest.min(start), longest.max(end));
            if packet.track_id == self.track.id {
                // A piece of a broadcast does not start at zero.
                (audio, packets) = (end - *first.get_or_insert(start), packets + 1);
                held += end - start;
            }
            if earlier + audio > (MAX_HOURS * 3600) as f64 + SLACK {
                return Err(Error::TooLong);
            }
        }
        if declared.is_some_and(|declared| earlier + longest < declared - SLACK) {
            return Err(Error::CutShort);
        }
        if packets == 0 {
            return Err(Error::NoAudio);
        }
        // The demuxer passes over frames that fail their checksum.
        if self.reader.format_info().short_name == "flac" && held < audio - SLACK {
            return Err(Error::Damaged(format!("{:.1} seconds are lost", audio - held)));
        }
        let ends_as_declared = declared.is_some_and(|declared| audio < declared + SLACK);
        let has_clock =
            [FORMAT_ID_ISOMP4, FORMAT_ID_MKV].contains(&self.reader.format_info().format);
        let start = has_clock.then_some(earliest);
        let delay = start.zip(first).map_or(0.0, |(start, first)| first - start);
        Ok(Survey { seconds: earlier + delay + audio, start, ends_as_declared })
    }

    fn declared_seconds(&self) -> Result<Option<f64>> {
        // Without an encoder's tag, the length of an MP3 is only a guess from its first frames.
        let is_mpeg =
            [CODEC_ID_MP1, CODEC_ID_MP2, CODEC_ID_MP3].contains(&self.parameters()?.codec);
        let is_guess =
            is_mpeg && self.track.delay.is_none() || self.reader.format_info().short_name == "aac";
        let seconds = |base: Option<TimeBase>, ticks: Option<Duration>| {
            Some(tick_seconds(base?) * ticks?.get() as f64)
        };
        let whole = self.reader.media_info();
        let declared = seconds(self.track.time_base, self.track.duration)
            .or(seconds(whole.time_base, whole.duration));
        Ok(declared.filter(|&seconds| seconds > 0.0 && !is_guess))
    }

    fn next_of_any_track(&mut self) -> Result<Option<Item>> {
        match self.reader.next_packet().map_err(|cause| match cause {
            Cause::ResetRequired => None,
            cause => Some(Error::from(cause)),
        }) {
            Ok(packet) => Ok(packet.map(Item::Packet)),
            // A live recording just stops. The survey tells that from a cut.
            Err(Some(Error::CutShort)) => Ok(None),
            Err(Some(error)) => Err(error),
            Err(None) => {
                let track = self.reader.default_track(TrackType::Audio);
                self.track = track.cloned().ok_or(Error::NoAudio)?;
                Ok(Some(Item::NewStream))
            }
        }
    }
}

fn tick_seconds(base: TimeBase) -> f64 {
    f64::from(base.numer.get()) / f64::from(base.denom.get())
}
