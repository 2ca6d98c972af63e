//! How to load a model, and how to generate with it.

use crate::{DiskCache, Error, InvalidSampling, LoadError, Result, Sampling};
use kiln_program::{KvFormat, MAX_TENTATIVE};
use kiln_runtime::{DeviceKind, DeviceOptions};
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// How to load a model. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where the model runs.
    pub device: Device,
    /// The CPU backend's threads. By default, the performance cores that the process may use.
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its reply. By default the model's own limit. It is
    /// shortened if it does not fit in memory.
    pub max_context: Option<usize>,
    /// The most sequences that run at once; 32 by default. Others wait.
    pub max_sequences: usize,
    /// The most prompt tokens in one step. Fewer hold up running replies less, and read a prompt
    /// more slowly. By default, what suits the device.
    pub prefill_tokens: Option<usize>,
    /// A ceiling in bytes on the whole process, its device memory included. What the process holds
    /// when the model loads counts, and so do models that were loaded before.
    pub max_memory: Option<u64>,
    /// Bytes under that ceiling that the caller needs for itself while requests run.
    pub reserved_memory: u64,
    /// What the caller would reserve under a given ceiling, if that is more under a higher one. A
    /// refusal then names a ceiling that is enough.
    // Frozen: it was released as a plain function pointer.
    pub reserved_under: fn(u64) -> u64,
    /// How keys and values are stored.
    pub kv_cache: KvCache,
    /// Keeps the prefix cache on disk too, so that it outlasts the model. None by default.
    pub disk_cache: Option<DiskCache>,
    /// What drafts tokens for the model to check.
    pub speculation: Speculation,
    /// The tokens in every draft, from 1 to 8. By default, whatever is measured to be fastest.
    pub draft_length: Option<usize>,
    /// Leaves out a multimodal checkpoint's vision tower.
    pub text_only: bool,
    /// Optional GPU kernels to do without, by the names that `kiln doctor` prints.
    pub disabled_kernels: Vec<String>,
    /// Refuses a model or a draft model that is not on disk, instead of downloading it.
    pub local_only: bool,
    /// Replaces the model's own recommendations in [`crate::Model::default_options`].
    pub sampling: SamplingDefaults,
}

/// Fields of [`Sampling`]. One that is unset keeps the value of `generation_config.json`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingDefaults {
    /// [`Sampling::temperature`].
    pub temperature: Option<f32>,
    /// [`Sampling::top_k`].
    pub top_k: Option<usize>,
    /// [`Sampling::top_p`].
    pub top_p: Option<f32>,
    /// [`Sampling::min_p`].
    pub min_p: Option<f32>,
    /// [`Sampling::repetition_penalty`].
    pub repetition_penalty: Option<f32>,
    /// [`Sampling::presence_penalty`].
    pub presence_penalty: Option<f32>,
    /// [`Sampling::frequency_penalty`].
    pub frequency_penalty: Option<f32>,
}

impl SamplingDefaults {
    /// Fails for the first field that is out of range.
    pub fn validate(&self) -> Result<(), InvalidSampling> {
        self.over(Sampling::default()).validate()
    }

    pub(crate) fn over(&self, mut sampling: Sampling) -> Sampling {
        for (field, default) in [
            (&mut sampling.temperature, self.temperature),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repetition_penalty, self.repetition_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
        ] {
            *field = default.unwrap_or(*field);
        }
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling
    }
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            device: Device::default(),
            threads: None,
            max_context: None,
            max_sequences: 32,
            prefill_tokens: None,
            max_memory: None,
            reserved_memory: 0,
            reserved_under: |_| 0,
            kv_cache: KvCache::default(),
            disk_cache: None,
            speculation: Speculation::default(),
            draft_length: None,
            text_only: false,
            disabled_kernels: Vec::new(),
            local_only: false,
            sampling: SamplingDefaults::default(),
        }
    }
}

impl LoadOptions {
    /// The upper limits are far above real use, and keep products of sizes from overflowing.
    pub(crate) fn check(&self) -> Result<(), LoadError> {
        self.sampling
            .validate()
            .map_err(|invalid| LoadError::InvalidOption(invalid.to_string()))?;
        within("max_context", self.max_context, 2..=1 << 30)?;
        within("draft_length", self.draft_length, 1..=MAX_TENTATIVE)?;
        within("max_sequences", Some(self.max_sequences), 1..=1 << 16)?;
        within("prefill_tokens", self.prefill_tokens, 1..=1 << 16)
    }
}

fn within(name: &str, count: Option<usize>, range: RangeInclusive<usize>) -> Result<(), LoadError> {
    let Some(count) = count.filter(|count| !range.contains(count)) else { return Ok(()) };
    let (least, most) = range.into_inner();
    Err(LoadError::InvalidOption(format!("{name} must be from {least} to {most}, not {count}")))
}

/// How to open a [`Host`](crate::Host). Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HostOptions {
    /// Where its models run.
    pub device: Device,
    /// The CPU backend's threads. By default, the performance cores that the process may use.
    pub threads: Option<usize>,
    /// A ceiling in bytes on the whole process, its device memory included.
    pub max_memory: Option<u64>,
    /// Bytes under that ceiling that no model gets, for the caller's requests.
    pub reserved_memory: u64,
    /// Optional GPU kernels to do without, by the names that `kiln doctor` prints.
    pub disabled_kernels: Vec<String>,
}

impl HostOptions {
    pub(crate) fn check(&self) -> Result<(), LoadError> {
        within("threads", self.threads, 1..=1024)
    }
}

impl From<&LoadOptions> for HostOptions {
    fn from(options: &LoadOptions) -> Self {
        let &LoadOptions { device, threads, max_memory, reserved_memory, .. } = options;
        let disabled_kernels = options.disabled_kernels.clone();
        Self { device, threads, max_memory, reserved_memory, disabled_kernels }
    }
}

#[doc(hidden)]
impl From<&HostOptions> for DeviceOptions {
    fn from(options: &HostOptions) -> Self {
        let kind = match options.device {
            Device::Auto => DeviceKind::Auto,
            Device::Gpu => DeviceKind::Gpu,
            Device::Cpu => DeviceKind::Cpu,
            Device::Reference => DeviceKind::Reference,
        };
        Self { kind, threads: options.threads, disabled_kernels: options.disabled_kernels.clone() }
    }
}

/// Where a model runs. Parse it from `auto`, `gpu`, `cpu` or `reference`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A hardware GPU whose kernels pass their self-test, or else the CPU.
    #[default]
    Auto,
    /// Metal or Vulkan, even if the adapter is a software one.
    Gpu,
    /// The tuned CPU kernels.
    Cpu,
    /// Plain f32 code, slow and exact, for checking the other two.
    Reference,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "gpu" => Ok(Self::Gpu),
            "cpu" => Ok(Self::Cpu),
            "reference" => Ok(Self::Reference),
            _ => {
                Err(Error::Load(format!("`{name}` is no device: use auto, gpu, cpu or reference")))
            }
        }
    }
}

/// How keys and values are stored. Parse it from `f16`, the default, or from `kNvM`: keys of 4, 5
/// or 8 bits and values of 2, 3, 4 or 8, compressed with TurboQuant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvCache(pub(crate) KvFormat);

impl FromStr for KvCache {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.parse().map(Self).map_err(Error::Load)
    }
}

impl fmt::Display for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What drafts tokens for the model to check. None of these changes what the model says on the
/// CPU. On a GPU, rounding can turn a near tie.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// Nothing does.
    Off,
    /// Text that followed the same few tokens earlier in the prompt or reply.
    Ngram,
    /// A hub name or a folder: a small model with the same vocabulary, or a drafter that was made
    /// for this model, such as an MTP head, a Gemma assistant or DFlash.
    Model(String),
    /// The MTP head in the model's own checkpoint, which must have one.
    Mtp,
    /// [`Speculation::Ngram`], together with the model's own drafter if that is on disk and fits.
    #[default]
    Auto,
}

/// What to continue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// Text, in which control tokens count as such.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
}

/// How to generate. Start from [`crate::Model::default_options`] and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// How each token is chosen.
    pub sampling: Sampling,
    /// Makes sampling repeatable. On the CPU that holds whatever else runs beside it. On a GPU,
    /// rounding depends on the batch and can turn a near tie.
    pub seed: Option<u64>,
    /// How many replies each prompt gets; 1 by default.
    pub choices: usize,
    /// The most tokens in a reply, which also ends with the context. 0 only reads the prompt.
    pub max_tokens: Option<usize>,
    /// No end token is chosen until the reply has this many tokens.
    pub min_tokens: usize,
    /// Strings that end a reply, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end a reply, beside the model's own.
    pub stop_tokens: Vec<u32>,
    /// Carries on past the model's own end tokens.
    pub ignore_end_tokens: bool,
    /// Reports each new token's log-probability, and this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the tokens of the prompt.
    pub prompt_logprobs: Option<usize>,
    /// Requests share cached prefixes, in memory and on disk, only if their salts are equal.
    pub cache_salt: Option<String>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            seed: None,
            choices: 1,
            max_tokens: None,
            min_tokens: 0,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_end_tokens: false,
            logprobs: None,
            prompt_logprobs: None,
            cache_salt: None,
        }
    }
}
