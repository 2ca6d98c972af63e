//! Rotary positions: the frequencies of each RoPE type, and which numbers of a head they turn.

use kiln_checkpoint::{Config, Result};
use kiln_program::op::{Rope, Rotation};
use serde_json::json;
use std::f64::consts::TAU;
use std::sync::Arc;

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";

/// The RoPE settings of a config, in either spelling.
#[derive(Clone, Debug)]
pub struct RopeSettings {
    config: Config,
    kind: Kind,
    /// The length that the model was trained on before it was stretched.
    original_length: f64,
    max_length: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Plain,
    Linear,
    /// Turns only the fastest pairs of the whole head.
    Proportional,
    Llama3,
    Yarn,
    LongRope,
}

/// Which numbers of a head make a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// One from each half.
    Halves,
    Neighbours,
}

/// The part of a head that is rotated.
#[derive(Clone, Copy, Debug)]
pub struct RopeSpan {
    pub start: usize,
    pub width: usize,
    pub pairing: Pairing,
}

impl RopeSpan {
    pub fn first(width: usize) -> Self {
        Self { start: 0, width, pairing: Pairing::Halves }
    }
}

impl RopeSettings {
    pub fn read(model: &Config) -> Result<Self> {
        let scaling = model.section("rope_scaling")?;
        let parameters = model.section("rope_parameters")?;
        Self::from_section(model, if scaling.fields().is_empty() { parameters } else { scaling })
    }

    /// Takes what `section` does not say from the model's top level.
    pub fn from_section(model: &Config, section: Config) -> Result<Self> {
        let config = section.with_defaults(json!({
            "rope_theta": model.get::<f64>("rope_theta")?,
            PARTIAL: model.optional::<f64>(PARTIAL)?.unwrap_or(1.0),
        }));
        let key = if config.has("type") && !config.has("rope_type") { "type" } else { "rope_type" };
        let kind = match config.optional::<String>(key)?.as_deref() {
            None | Some("default" | "mrope") => Kind::Plain,
            Some("linear") => Kind::Linear,
            Some("proportional") => Kind::Proportional,
            Some("llama3") => Kind::Llama3,
            Some("yarn") if !config.has("short_factor") => Kind::Yarn,
            // The first Phi-3 configs had two other names for it.
            Some("longrope" | "su" | "yarn") => Kind::LongRope,
            Some(_) => {
                let kinds =
                    "the RoPE types default, linear, llama3, yarn, longrope and proportional";
                return Err(config.unsupported(key, kinds));
            }
        };
        let max_length = model.positive("max_position_embeddings")?;
        let mut original_length = max_length;
        for level in [&config, model] {
            if level.optional::<f64>(ORIGINAL_LENGTH)?.is_some() {
                original_length = level.positive(ORIGINAL_LENGTH)?;
            }
        }
        Ok(Self { config, kind, original_length, max_length })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The context that the model runs with unless asked for another, and the most that it has.
    pub fn context_lengths(&self) -> Result<(f64, f64)> {
        let most = match self.kind {
            // Model cards say to add YaRN to a config, and leave its old length there.
            Kind::Yarn
                if self.original_length < self.max_length || self.config.has(ORIGINAL_LENGTH) =>
            {
                self.max_length.max(self.original_length * self.stretch()?)
            }
            _ => self.max_length,
        };
        Ok((if self.kind == Kind::LongRope { self.original_length.min(most) } else { most }, most))
    }

    /// The length that the model was trained on before it was stretched.
    pub fn original_length(&self) -> f64 {
        self.original_length
    }

    /// The span of a family that may rotate only the first part of each head.
    pub fn partial_span(&self, head_width: usize) -> Result<RopeSpan> {
        Ok(RopeSpan::first((head_width as f64 * self.share()?) as usize))
    }

    /// The span of a family that always pairs up the whole head.
    pub fn whole_span(&self, head_width: usize) -> Result<RopeSpan> {
        if self.kind != Kind::Proportional && self.share()? != 1.0 {
            return Err(self.config.error(PARTIAL, "is not supported in this family"));
        }
        Ok(RopeSpan::first(head_width))
    }

    /// DeepSeek's factor on the attention scores, which makes up for a stretched context.
    pub fn score_factor(&self) -> Result<f32> {
        let strength = self.config.optional("mscale_all_dim")?.filter(|_| self.kind != Kind::Plain);
        strength.map_or(Ok(1.0), |strength| Ok(yarn_gain(self.stretch()?, strength).powi(2) as f32))
    }

    /// The rotations for sequences of up to `context` tokens.
    pub fn build(&self, span: RopeSpan, context: usize) -> Result<Arc<Rope>> {
        let RopeSpan { start, width, pairing } = span;
        if !width.is_multiple_of(2) {
            let problem = format!("and head_dim leave {width} numbers to rotate, which is odd");
            return Err(self.config.error(PARTIAL, problem));
        }
        let base = self.config.positive("rope_theta")?;
        let exponents = (0..width / 2).map(|pair| 2.0 * pair as f64 / width as f64);
        let mut frequencies: Vec<_> = exponents.map(|exponent| base.powf(-exponent)).collect();
        let scale = match self.kind {
            Kind::Plain => 1.0,
            Kind::Linear | Kind::Proportional => self.slow_evenly(&mut frequencies)?,
            Kind::Llama3 => self.llama3(&mut frequencies)?,
            Kind::Yarn => self.yarn(&mut frequencies, base)?,
            Kind::LongRope => self.long_rope(&mut frequencies, context)?,
        };
        let axis_of = self.axes()?;
        let rotation = |(pair, frequency): (usize, f64)| {
            let (first, second) = match pairing {
                Pairing::Halves => (start + pair, start + pair + width / 2),
                Pairing::Neighbours => (start + 2 * pair, start + 2 * pair + 1),
            };
            Rotation { first, second, frequency: frequency as f32, axis: axis_of(pair) }
        };
        let rotations = frequencies.into_iter().enumerate().map(rotation).collect();
        Ok(Arc::new(Rope { rotations, scale: scale as f32 }))
    }

    /// Gives the position axes of M-RoPE a default.
    #[must_use]
    pub fn with_axes(self, sections: [usize; 3]) -> Self {
        Self { config: self.config.with_defaults(json!({"mrope_section": sections})), ..self }
    }

    /// M-RoPE deals the pairs out to time, height and width in turn, until the last two have
    /// their share. Text has one position on all three.
    fn axes(&self) -> Result<impl Fn(usize) -> usize> {
        let shares: Vec<usize> = self.config.optional("mrope_section")?.unwrap_or_default();
        Ok(
            move |pair| {
                if shares.get(pair % 3).is_some_and(|&share| pair / 3 < share) {
                    pair % 3
                } else {
                    0
                }
            },
        )
    }

    // Each of the next four changes the frequencies, and returns `Rope::scale`.

    fn slow_evenly(&self, frequencies: &mut Vec<f64>) -> Result<f64> {
        let mut config = self.config.clone();
        if self.kind == Kind::Proportional {
            frequencies.truncate((frequencies.len() as f64 * self.share()?) as usize);
            config = config.with_defaults(json!({"factor": 1}));
        }
        let factor = config.positive("factor")?;
        frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        Ok(1.0)
    }

    fn llama3(&self, frequencies: &mut [f64]) -> Result<f64> {
        let factor = self.config.positive("factor")?;
        let low = self.config.positive("low_freq_factor")?;
        let high = self.config.positive("high_freq_factor")?;
        for frequency in frequencies {
            let turns = self.original_length * *frequency / TAU;
            *frequency *= blend(factor, 1.0 - ramp(turns, low, high));
        }
        Ok(1.0)
    }

    fn yarn(&self, frequencies: &mut [f64], base: f64) -> Result<f64> {
        let setting = |key| {
            Ok::<_, kiln_checkpoint::Error>(self.config.optional::<f64>(key)?.filter(|&n| n != 0.0))
        };
        let (factor, pairs) = (self.stretch()?, frequencies.len() as f64);
        let pair_that_turns = |turns: f64| pairs * (self.original_length / (turns * TAU)).log(base);
        let mut low = pair_that_turns(setting("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_that_turns(setting("beta_slow")?.unwrap_or(1.0));
        if self.config.optional("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            *frequency *=
                blend(factor, ramp(pair as f64, low.max(0.0), high.min(2.0 * pairs - 1.0)));
        }
        let gain = match (setting("mscale")?, setting("mscale_all_dim")?) {
            (Some(own), Some(shared)) => yarn_gain(factor, own) / yarn_gain(factor, shared),
            _ => yarn_gain(factor, 1.0),
        };
        Ok(self.config.optional("attention_factor")?.unwrap_or(gain))
    }

    /// The factors are chosen once, so that a cache never has to be dropped in mid-sequence.
    fn long_rope(&self, frequencies: &mut [f64], context: usize) -> Result<f64> {
        let key =
            if context as f64 > self.original_length { "long_factor" } else { "short_factor" };
        let factors: Vec<f64> = self.config.get(key)?;
        if factors.len() != frequencies.len() || factors.iter().any(|&factor| factor <= 0.0) {
            return Err(self
                .config
                .error(key, format!("must list {} positive numbers", frequencies.len())));
        }
        frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
        let gain = (1.0 + self.stretch()?.max(1.0).log(self.original_length)).sqrt();
        Ok(self.config.optional("attention_factor")?.unwrap_or(gain))
    }

    fn stretch(&self) -> Result<f64> {
        let implied = json!({"factor": self.max_length / self.original_length});
        self.config.with_defaults(implied).positive("factor")
    }

    fn share(&self) -> Result<f64> {
        let share = self.config.positive(PARTIAL)?;
        if share <= 1.0 { Ok(share) } else { Err(self.config.error(PARTIAL, "is above 1")) }
    }
}

/// From 0 at `low` to 1 at `high`.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    let length = if high == low { 0.001 } else { high - low };
    ((x - low) / length).clamp(0.0, 1.0)
}

/// What a frequency is multiplied by when that share of it is slowed by `factor`.
fn blend(factor: f64, slowed: f64) -> f64 {
    1.0 - slowed + slowed / factor
}

fn yarn_gain(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}
