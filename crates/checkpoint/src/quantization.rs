//! MLX's quantization settings, and which of them a config gives each module.

use crate::{Config, Error, Result};
use kiln_program::{FloatType, Format};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Affine,
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Affine => "affine",
            Self::Mxfp4 => "mxfp4",
            Self::Mxfp8 => "mxfp8",
            Self::Nvfp4 => "nvfp4",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let modes = [Self::Affine, Self::Mxfp4, Self::Mxfp8, Self::Nvfp4];
        modes.into_iter().find(|mode| mode.to_string() == name).ok_or_else(|| {
            Error::Option(format!("the mode `{name}` is not affine, mxfp4, mxfp8 or nvfp4"))
        })
    }
}

/// A combination of mode, bits and group size that MLX has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    mode: Mode,
    bits: usize,
    group: usize,
}

impl Quantization {
    /// What MLX gives routers.
    pub(crate) const FINE: Self = Self { mode: Mode::Affine, bits: 8, group: 64 };

    /// The bits and the group size default to the mode's own: 4 and 64 for affine.
    pub fn new(mode: Mode, bits: Option<usize>, group: Option<usize>) -> Result<Self> {
        let (all_bits, groups): (&[usize], &[usize]) = match mode {
            Mode::Affine => (&[4, 2, 3, 5, 6, 8], &[64, 32, 128]),
            Mode::Mxfp4 => (&[4], &[32]),
            Mode::Mxfp8 => (&[8], &[32]),
            Mode::Nvfp4 => (&[4], &[16]),
        };
        let choose = |what: &str, given: Option<usize>, choices: &[usize]| match given {
            Some(given) if !choices.contains(&given) => {
                let mut choices = choices.to_vec();
                choices.sort_unstable();
                Err(Error::Option(format!(
                    "{what} must be one of {choices:?} for {mode}, not {given}"
                )))
            }
            _ => Ok(given.unwrap_or(choices[0])),
        };
        Ok(Self {
            mode,
            bits: choose("bits", bits, all_bits)?,
            group: choose("group size", group, groups)?,
        })
    }

    pub(crate) fn of(format: Format) -> Option<Self> {
        let mode = match format {
            Format::Float(_) | Format::Nvfp4F16 | Format::Ggml(_) => return None,
            Format::Affine { .. } => Mode::Affine,
            Format::Mxfp4 => Mode::Mxfp4,
            Format::Mxfp8 => Mode::Mxfp8,
            Format::Nvfp4 => Mode::Nvfp4,
        };
        Some(Self { mode, bits: format.bits(), group: format.group() })
    }

    /// Only affine scales are floats, and have that type.
    pub(crate) fn format(self, scale_type: FloatType) -> Format {
        match self.mode {
            Mode::Affine => Format::Affine { bits: self.bits, group: self.group, scale_type },
            Mode::Mxfp4 => Format::Mxfp4,
            Mode::Mxfp8 => Format::Mxfp8,
            Mode::Nvfp4 => Format::Nvfp4,
        }
    }

    /// As in mlx-lm, the widths of a module's tensors overrule a config that does not list it. The
    /// codes are words of 32 bits.
    pub(crate) fn as_shaped(
        self,
        codes: Option<&usize>,
        scales: Option<&usize>,
        columns: Option<&usize>,
    ) -> Self {
        let exactly = |whole: usize, part: usize| {
            whole.checked_div(part).filter(|count| count * part == whole)
        };
        let shaped = || {
            let (bits, group) =
                (exactly(codes?.checked_mul(32)?, *columns?)?, exactly(*columns?, *scales?)?);
            Self::new(self.mode, Some(bits), Some(group)).ok()
        };
        shaped().unwrap_or(self)
    }

    pub(crate) fn fits(self, columns: usize) -> bool {
        columns.is_multiple_of(self.group)
    }

    pub(crate) fn to_json(self) -> Value {
        json!({"group_size": self.group, "bits": self.bits, "mode": self.mode.to_string()})
    }

    /// Reads the settings that `parent` has under `key`.
    fn read(parent: &Config, key: &str) -> Result<Self> {
        let settings = parent.section(key)?;
        let mode = settings.optional::<String>("mode")?;
        let (bits, group) = (settings.optional("bits")?, settings.optional("group_size")?);
        let mode = mode.map_or(Ok(Mode::Affine), |mode| mode.parse());
        let quantization = mode.and_then(|mode| Self::new(mode, bits, group));
        quantization.map_err(|error| parent.error(key, format!("is not supported: {error}")))
    }
}

/// The quantization that config.json declares for each module.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    pub default: Option<Quantization>,
    overrides: HashMap<String, Quantization>,
    /// Whether the experts are as in gpt-oss, with tensor names of their own.
    pub mxfp4_blocks: bool,
}

impl Declared {
    pub fn read(config: &Config) -> Result<Self> {
        config.only("quantize_activations", false)?;
        // MLX's own key wins: a conversion may still carry the other one from its source.
        if config.has("quantization") {
            return Self::read_mlx(config, "quantization");
        }
        for config in [config, &config.section("text_config")?] {
            let settings = config.section("quantization_config")?;
            match settings.optional::<String>("quant_method")?.as_deref() {
                None if settings.has("bits") => {
                    return Self::read_mlx(config, "quantization_config");
                }
                None => {}
                Some("mxfp4") => return Ok(Self { mxfp4_blocks: true, ..Self::default() }),
                Some(_) => {
                    let supported = "unquantized checkpoints, MLX's formats and gpt-oss's mxfp4";
                    return Err(settings.unsupported("quant_method", supported));
                }
            }
        }
        Ok(Self::default())
    }

    pub fn read_mlx(config: &Config, key: &str) -> Result<Self> {
        let settings = config.section(key)?;
        let modules = settings.fields().iter().filter(|(_, value)| value.is_object());
        let read = |(module, _): (&String, _)| {
            Ok((module.clone(), Quantization::read(&settings, module)?))
        };
        let overrides = modules.map(read).collect::<Result<_>>()?;
        Ok(Self { default: Some(Quantization::read(config, key)?), overrides, mxfp4_blocks: false })
    }

    /// `paths` are the names of one module, in the checkpoint and in MLX.
    pub fn of_module<'a>(&self, paths: impl IntoIterator<Item = &'a str>) -> Option<Quantization> {
        paths.into_iter().find_map(|path| self.overrides.get(path).copied()).or(self.default)
    }
}
