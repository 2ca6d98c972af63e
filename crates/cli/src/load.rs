//! The flags of every command that loads a model.

use crate::config::Config;
use crate::names;
use crate::progress::Reporter;
pub use crate::values::count;
use crate::values::{size, speculation};
use kiln::{Device, Host, KvCache, LoadOptions, Model, Speculation};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadArgs {
    /// auto (a hardware GPU, else the CPU), gpu, cpu or reference [default: auto]
    #[arg(long)]
    device: Option<Device>,
    /// CPU threads [default: the performance cores]
    #[arg(long, value_name = "N", value_parser = count::<1, 1024>)]
    threads: Option<usize>,
    /// The most tokens in a prompt and its reply [default: the model's limit, if it fits]
    #[arg(long, value_name = "TOKENS", value_parser = count::<2, { 1 << 30 }>)]
    max_model_len: Option<usize>,
    /// The most prompt tokens in one step [default: what suits the device]
    #[arg(long, value_name = "TOKENS", value_parser = count::<1, 16384>)]
    prefill_tokens: Option<usize>,
    /// A ceiling on the whole process, such as 800MB or 12GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_memory: Option<u64>,
    /// f16, or kNvM for keys of N bits (4, 5, 8) and values of M (2, 3, 4, 8) [default: f16]
    #[arg(long, value_name = "FORMAT")]
    kv_cache: Option<KvCache>,
    /// auto (the model's own drafter and ngram), mtp, ngram, off, or the name of a drafter or of a
    /// small model with the same vocabulary [default: auto]
    #[arg(long, value_name = "DRAFTER", value_parser = speculation)]
    speculate: Option<Speculation>,
    /// The tokens in every draft [default: whatever is measured to be fastest]
    #[arg(long, value_name = "N", value_parser = count::<1, { kiln_tools::MOST_DRAFTED }>)]
    draft_length: Option<usize>,
    /// Leave out the vision tower
    #[arg(long)]
    text_only: bool,
    /// Do without an optional GPU kernel; `kiln doctor` lists them
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    disable_kernel: Vec<String>,
}

impl LoadArgs {
    /// The full name of a model, and its options for one sequence at a time.
    pub fn resolve(&self, model: &str) -> anyhow::Result<(String, LoadOptions)> {
        let config = Config::read()?;
        let name = names::resolve(model, &config)?;
        let options = self.options(Some(&name), &config)?;
        Ok((name, options))
    }

    /// The flags, and behind them the settings, for one sequence at a time.
    pub fn options(&self, model: Option<&str>, config: &Config) -> anyhow::Result<LoadOptions> {
        let mut options = config.load_options(model);
        options.device = self.device.unwrap_or(options.device);
        options.threads = self.threads.or(options.threads);
        options.max_context = self.max_model_len.or(options.max_context);
        options.max_sequences = 1;
        options.prefill_tokens = self.prefill_tokens.or(options.prefill_tokens);
        options.max_memory = self.max_memory.or(options.max_memory);
        options.kv_cache = self.kv_cache.unwrap_or(options.kv_cache);
        options.speculation = match self.speculate.clone().unwrap_or(options.speculation) {
            Speculation::Model(draft) => Speculation::Model(names::resolve(&draft, config)?),
            other => other,
        };
        options.draft_length = self.draft_length;
        options.text_only |= self.text_only;
        options.disabled_kernels = self.disable_kernel.clone();
        Ok(options)
    }
}

/// Loads the only model of this process.
pub fn model(name: &str, options: &LoadOptions) -> anyhow::Result<Model> {
    let (host, reporter) = (Host::for_one_model(options)?, Reporter::default());
    let model = host.load_with_progress(name, options, &|at| reporter.loading(at));
    drop(reporter);
    let model = model.map_err(|error| names::explain(name, error))?;
    tracing::info!("loaded {name} on {}", model.info().device);
    Ok(model)
}
