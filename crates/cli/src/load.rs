//! The flags of every command that loads a model.

use crate::progress::Reporter;
use kiln::{Device, KvCache, LoadOptions, Model, Speculation};

#[derive(clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadArgs {
    /// auto (a hardware GPU, else the CPU), gpu, cpu or reference
    #[arg(long, default_value = "auto")]
    device: Device,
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
    /// f16, or kNvM for keys of N bits (4, 5, 8) and values of M (2, 3, 4, 8)
    #[arg(long, value_name = "FORMAT", default_value = "f16")]
    kv_cache: KvCache,
    /// ngram, off, or a small draft model with the same vocabulary
    #[arg(long, value_name = "DRAFTER", default_value = "ngram")]
    speculate: String,
    /// Leave out the vision tower
    #[arg(long)]
    text_only: bool,
    /// Do without an optional GPU kernel; `kiln doctor` lists them
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    disable_kernel: Vec<String>,
}

impl LoadArgs {
    /// For one sequence at a time.
    pub fn options(self) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.device = self.device;
        options.threads = self.threads;
        options.max_context = self.max_model_len;
        options.max_sequences = 1;
        options.prefill_tokens = self.prefill_tokens;
        options.max_memory = self.max_memory;
        options.kv_cache = self.kv_cache;
        options.speculation = match self.speculate.as_str() {
            "off" => Speculation::Off,
            "ngram" => Speculation::Ngram,
            _ => Speculation::Model(self.speculate),
        };
        options.text_only = self.text_only;
        options.disabled_kernels = self.disable_kernel;
        options
    }
}

pub fn model(name: &str, options: &LoadOptions) -> kiln::Result<Model> {
    let reporter = Reporter::default();
    let model = Model::load_with_progress(name, options, &|at| reporter.loading(at))?;
    drop(reporter);
    tracing::info!("loaded {name} on {}", model.info().device);
    Ok(model)
}

pub fn count<const LEAST: usize, const MOST: usize>(text: &str) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| (LEAST..=MOST).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {LEAST} to {MOST}"))
}

fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.trim().to_ascii_lowercase().as_str() {
        "b" => Some(1e0),
        "k" | "kb" => Some(1e3),
        "m" | "mb" => Some(1e6),
        "g" | "gb" => Some(1e9),
        "t" | "tb" => Some(1e12),
        "kib" => Some(1024f64),
        "mib" => Some(1024f64.powi(2)),
        "gib" => Some(1024f64.powi(3)),
        "tib" => Some(1024f64.powi(4)),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit);
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "expected a size with a unit, such as 800MB or 12GB".into())
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_need_a_unit() {
        for (text, bytes) in [("800MB", 800_000_000), ("1.5 gb", 1_500_000_000), ("2GiB", 1 << 31)]
        {
            assert_eq!(size(text), Ok(bytes));
        }
        for text in ["12", "GB", "-1GB", "0MB", "1,5GB", "infGB", "12 cows"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
