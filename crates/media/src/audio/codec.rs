//! Decodes packets, and mixes their channels down to one.

use super::{Error, Result};
use opus_rs::multistream::{ChannelMappingTable, MultistreamDecoder};
use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::packet::Packet;

const OPUS_RATE: usize = 48_000;

/// 120 ms.
const LONGEST_OPUS_PACKET: usize = 5760;

pub(super) struct Codec {
    decoder: Decoder,
    /// So many samples of what the decoder takes for one channel are a frame.
    folded_channels: usize,
    interleaved: Vec<f32>,
    /// The start of a frame that the next packet completes.
    unmixed: Vec<f32>,
    /// The recent energy of the sum of a stereo pair, and of its difference.
    pair_energy: [f64; 2],
}

enum Decoder {
    Opus(Box<Opus>),
    Other(Box<dyn AudioDecoder>),
}

struct Opus {
    streams: MultistreamDecoder,
    channels: usize,
    gain: f32,
    /// The encoder's warm-up, of which so many frames are still to be dropped.
    warm_up: usize,
}

impl Codec {
    pub fn new(parameters: &AudioCodecParameters, folded_channels: usize) -> Result<Self> {
        let decoder = if parameters.codec == CODEC_ID_OPUS {
            let head = parameters.extra_data.as_deref().unwrap_or_default();
            Decoder::Opus(Box::new(Opus::new(head)?))
        } else {
            let channels = parameters.channels.as_ref().map_or(0, |channels| channels.count());
            if parameters.codec == CODEC_ID_AAC && channels > 2 {
                return Err(Error::Unsupported(format!("AAC with {channels} channels")));
            }
            let codecs = symphonia::default::get_codecs();
            let parameters = aac_core(parameters).unwrap_or_else(|| parameters.clone());
            Decoder::Other(codecs.make_audio_decoder(&parameters, &Default::default())?)
        };
        Ok(Self {
            decoder,
            folded_channels,
            interleaved: Vec::new(),
            unmixed: Vec::new(),
            pair_energy: [0.0; 2],
        })
    }

    /// For a track whose edit list skips the encoder's warm-up.
    pub fn keep_warm_up(&mut self) {
        if let Decoder::Opus(opus) = &mut self.decoder {
            opus.warm_up = 0;
        }
    }

    /// Replaces `mono` with the packet's samples, and returns their rate.
    pub fn decode(&mut self, packet: &Packet, mono: &mut Vec<f32>) -> Result<usize> {
        let (rate, channels) = match &mut self.decoder {
            Decoder::Opus(opus) => {
                opus.decode(&packet.data, &mut self.interleaved)?;
                (OPUS_RATE, opus.channels)
            }
            Decoder::Other(decoder) => {
                let audio = decoder.decode(packet)?;
                audio.copy_to_vec_interleaved(&mut self.interleaved);
                (audio.spec().rate() as usize, audio.spec().channels().count().max(1))
            }
        };
        if !self.interleaved.iter().all(|sample| sample.is_finite()) {
            return Err(Error::Damaged("its samples are not numbers".into()));
        }
        let channels = channels * self.folded_channels;
        if channels == 2 {
            self.right_the_polarity();
        }
        // Some programs write floats on the scale of integers. Beyond that, a square overflows.
        let mix = |frame: &[f32]| (frame.iter().sum::<f32>() / channels as f32).clamp(-1e10, 1e10);
        mono.clear();
        self.unmixed.append(&mut self.interleaved);
        mono.extend(self.unmixed.chunks_exact(channels).map(mix));
        self.unmixed.drain(..mono.len() * channels);
        Ok(rate / self.folded_channels)
    }

    /// A miswired cable inverts one channel of a pair, and their average is then silence.
    fn right_the_polarity(&mut self) {
        /// What is left of the energies after each frame: they span about a second.
        const MEMORY: f64 = 1.0 - 1.0 / 48_000.0;
        /// Unrelated channels give 1, and even a wide recording stays far below this.
        const INVERTED: f64 = 25.0;
        let ([sum, difference], frames) =
            (&mut self.pair_energy, self.interleaved.as_chunks_mut().0);
        for &mut [left, right] in &mut *frames {
            *sum = *sum * MEMORY + f64::from(left + right).powi(2);
            *difference = *difference * MEMORY + f64::from(left - right).powi(2);
        }
        if *difference > INVERTED * *sum {
            frames.iter_mut().for_each(|[_, right]| *right = -*right);
        }
    }
}

/// HE-AAC is plain AAC with hints for the top octave, which speech models do not hear anyway.
fn aac_core(parameters: &AudioCodecParameters) -> Option<AudioCodecParameters> {
    const PLAIN: u8 = 2;
    // Five bits of profile, four of rate and four of channels. What follows depends on the profile.
    let [first, second] = *parameters.extra_data.as_deref()?.first_chunk()?;
    let (rate_is_listed, channels) = (first & 7 != 7, second >> 3 & 15);
    let config = match first >> 3 {
        _ if parameters.codec != CODEC_ID_AAC || !rate_is_listed || channels == 0 => return None,
        PLAIN => [first, second],
        5 | 29 => [PLAIN << 3 | first & 7, second & !7],
        _ => return None,
    };
    Some(parameters.clone().with_extra_data(config.into()).clone())
}

impl Opus {
    /// From the identification header of RFC 7845.
    fn new(head: &[u8]) -> Result<Self> {
        let bad_head = || Error::Damaged("its Opus header is invalid".into());
        let (fixed, mapping) = head.split_at_checked(19).ok_or_else(bad_head)?;
        // MP4 has the same fields, but as version 0 and with the high byte first.
        let number = |at: usize| match fixed[8] {
            0 => u16::from_be_bytes([fixed[at], fixed[at + 1]]),
            _ => u16::from_le_bytes([fixed[at], fixed[at + 1]]),
        };
        let table = match (fixed[18], fixed[9]) {
            (_, 0) => None,
            (0, 1) => ChannelMappingTable::parse(1, 1, &[1, 0, 0]),
            (0, _) => ChannelMappingTable::parse(1, 2, &[1, 1, 0, 1]),
            (family, channels) => ChannelMappingTable::parse(family, channels, mapping),
        };
        let table = table.ok_or_else(bad_head)?;
        let decibels = f32::from(number(16).cast_signed()) / 256.0;
        Ok(Self {
            channels: table.channels.into(),
            streams: MultistreamDecoder::new(OPUS_RATE as i32, table).map_err(|_| bad_head())?,
            gain: 10f32.powf(decibels / 20.0),
            warm_up: number(10).into(),
        })
    }

    fn decode(&mut self, packet: &[u8], interleaved: &mut Vec<f32>) -> Result<()> {
        interleaved.resize(LONGEST_OPUS_PACKET * self.channels, 0.0);
        let frames = self.streams.decode(packet, LONGEST_OPUS_PACKET, interleaved);
        let frames = frames.map_err(|cause| Error::Damaged(format!("Opus: {cause}")))?;
        let dropped = self.warm_up.min(frames);
        self.warm_up -= dropped;
        interleaved.truncate(frames * self.channels);
        interleaved.drain(..dropped * self.channels);
        interleaved.iter_mut().for_each(|sample| *sample *= self.gain);
        Ok(())
    }
}
