//! What a model is, known without reading its weights.

use crate::load::{self, Drafted, Target, Workload};
use crate::{Host, LoadError, LoadOptions, MemoryPlan, Sampling, Work};
use kiln_checkpoint::Package;
use kiln_models::Model as Built;
use kiln_runtime::Footprint;

/// What a model is, on any device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The architecture.
    pub family: String,
    /// What it is for.
    pub work: Work,
    /// Whether it has a vision tower.
    pub takes_images: bool,
    /// Whether its chat template knows of thinking.
    pub thinks: bool,
    /// Whether it has the tokens for fill-in-the-middle. Known only once it is downloaded.
    pub infills: bool,
    /// The number of weights in its matrices.
    pub parameters: u64,
    /// How its files store the weights: `safetensors`, `mlx` or `gguf`.
    pub format: String,
    /// The bits of most of its weights, without their scales.
    pub bits: usize,
    /// The weights' own size.
    pub weight_bytes: u64,
    /// Its own limit on the tokens in a prompt and its reply, or the one that the options set.
    pub context_length: usize,
    /// What it samples with by default.
    pub sampling: Sampling,
    /// Whether its weights are on disk. If not, the sizes are worked out from its config.
    pub is_downloaded: bool,
}

/// What a model is, and how it would fare on one host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// What it is.
    pub model: Summary,
    /// Its plan with no other model loaded, or why it cannot run there.
    pub memory: Result<MemoryPlan, LoadError>,
    /// The head or the model that would draft for it there.
    pub drafter: Option<String>,
}

impl Summary {
    /// Describes a folder or a hub name. It downloads no weights, and opens no device.
    pub fn of(name: &str, options: &LoadOptions) -> Result<Self, LoadError> {
        let package = load::preview(name, options)?;
        Self::new(name, &package, &load::build(&package, options)?, options)
    }

    fn new(
        name: &str,
        package: &Package,
        built: &Built,
        options: &LoadOptions,
    ) -> Result<Self, LoadError> {
        let matrices = built.network.matrices();
        let mut bytes_by_bits = std::collections::BTreeMap::<usize, u64>::new();
        for matrix in &matrices {
            *bytes_by_bits.entry(matrix.format().bits()).or_default() += matrix.bytes();
        }
        let commonest = bytes_by_bits.iter().max_by_key(|&(&bits, &bytes)| bytes / bits as u64);
        let format = match package {
            _ if package.is_gguf() => "gguf",
            _ if package.is_quantized() => "mlx",
            _ => "safetensors",
        };
        Ok(Self {
            family: built.family.into(),
            work: Work::of(built),
            takes_images: built.vision.is_ok(),
            thinks: package.templates().is_ok_and(|it| kiln_chat::can_think(&it)),
            infills: package.tokenizer().is_ok_and(|it| kiln_chat::can_infill(&it)),
            parameters: matrices.iter().map(|it| (it.rows() * it.columns()) as u64).sum(),
            format: format.into(),
            bits: commonest.map_or(0, |(&bits, _)| bits),
            weight_bytes: bytes_by_bits.values().sum(),
            context_length: built.context_length,
            sampling: load::default_sampling(package.generation(), options)?,
            is_downloaded: load::is_on_disk(name),
        })
    }
}

impl Host {
    /// Says whether a folder or a hub name is supported, and fits. It downloads no weights.
    pub fn describe(&self, name: &str, options: &LoadOptions) -> Result<Description, LoadError> {
        options.check()?;
        let package = load::preview(name, options)?;
        let built = load::build(&package, options)?;
        let model = Summary::new(name, &package, &built, options)?;
        let (host, workload) = (self.runtime(), Workload::serving(options));
        let (package, built, beside) = (&package, &built, &Footprint::default);
        let target = Target { name, package, built, options, workload, host, beside };
        let Drafted { plan, drafter, .. } = target.drafted(&|name| load::preview(name, options))?;
        let memory = plan.map(|plan| MemoryPlan::from(&plan));
        Ok(Description { model, memory, drafter: drafter.map(|drafter| drafter.name) })
    }

    /// Refuses a download whose config shows that it could never be loaded here. Any other fault
    /// is left to the load, which sees the files themselves.
    pub(crate) fn screen(&self, name: &str, options: &LoadOptions) -> Result<(), LoadError> {
        if load::is_on_disk(name) {
            return Ok(());
        }
        match self.describe(name, options).and_then(|description| description.memory) {
            Err(refusal @ LoadError::DoesNotFit { .. }) => Err(refusal),
            _ => Ok(()),
        }
    }
}
