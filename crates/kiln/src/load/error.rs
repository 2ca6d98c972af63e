//! Why a model was not loaded, and what would help.

use crate::Error;
use kiln_runtime::{Ceiling, Excess, Limit, format_bytes};

/// Why a [`Host`](crate::Host) did not describe, plan or load a model. The message names the
/// cause, in words that may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// An option is out of range, or does not suit this model.
    #[error("{0}")]
    InvalidOption(String),
    /// There is no such model on disk, and the hub did not give it.
    #[error("{0}")]
    Unavailable(String),
    /// Its config names an architecture or a setting that Kiln does not run, or lacks one that
    /// Kiln needs, or the device cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// A file is missing, damaged or not what its name says.
    #[error("{0}")]
    Unreadable(String),
    /// Even its smallest plan needs more memory than there is. No weight was read.
    #[error("{message}")]
    #[non_exhaustive]
    DoesNotFit {
        /// A ceiling, in bytes, that would be enough.
        needed: u64,
        /// The one that there is.
        available: u64,
        /// The sizes, and what would help.
        message: String,
    },
    /// The device could not be opened, or failed.
    #[error("{0}")]
    Device(String),
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::Load(error.to_string())
    }
}

#[doc(hidden)]
impl From<kiln_checkpoint::Error> for LoadError {
    fn from(error: kiln_checkpoint::Error) -> Self {
        use kiln_checkpoint::Error as Cause;
        let kind = match error {
            Cause::Hub { .. } => Self::Unavailable,
            Cause::Config { .. } => Self::Unsupported,
            Cause::Option(_) => Self::InvalidOption,
            _ => Self::Unreadable,
        };
        kind(error.to_string())
    }
}

#[doc(hidden)]
impl From<kiln_program::Error> for LoadError {
    fn from(error: kiln_program::Error) -> Self {
        let kind = match error {
            kiln_program::Error::Device(_) => Self::Device,
            kiln_program::Error::Unsupported(_) => Self::Unsupported,
            _ => Self::Unreadable,
        };
        kind(error.to_string())
    }
}

/// What a model could do without.
#[derive(Clone, Copy, Default)]
pub(crate) struct Savings {
    pub float_weights: bool,
    pub tower: bool,
}

impl LoadError {
    pub(crate) fn unreadable(cause: impl ToString) -> Self {
        Self::Unreadable(cause.to_string())
    }

    pub(crate) fn of_runtime(error: kiln_runtime::Error, savings: Savings) -> Self {
        match error {
            kiln_runtime::Error::Device(error) => error.into(),
            kiln_runtime::Error::Engine(error) => Self::InvalidOption(error.to_string()),
            kiln_runtime::Error::TooLarge(excess) => Self::DoesNotFit {
                needed: excess.needed,
                available: excess.ceiling.bytes,
                message: advice(&excess, savings),
            },
        }
    }
}

/// A ceiling and what sets it, as in "the 8.0 GB that this machine has available".
pub fn describe_ceiling(Ceiling { bytes, limit }: Ceiling) -> String {
    let reason = match limit {
        Limit::Chosen => "--max-memory allows",
        Limit::Cgroup => "the cgroup's limit leaves",
        Limit::WorkingSet => "Metal recommends for this Mac's GPU",
        Limit::Available => "this machine has available",
        Limit::Device => "the GPU has free",
        Limit::AddressSpace => "can be addressed",
    };
    format!("the {} that {reason}", format_bytes(bytes))
}

fn advice(excess: &Excess, savings: Savings) -> String {
    let Excess { needed, ceiling, beside_bytes, weight_bytes } = excess;
    let mut sizes = format!("its weights take {}", format_bytes(weight_bytes[0]));
    let mut remedies = Vec::new();
    if let Some(&draft) = weight_bytes.get(1) {
        sizes += &format!(", the draft model's take {}", format_bytes(draft));
        remedies.push("a smaller draft model or --speculate ngram");
    }
    if *beside_bytes > 0 {
        sizes += &format!(", other models hold {}", format_bytes(*beside_bytes));
        remedies.push("unloading or unpinning another model");
    }
    remedies.extend(savings.float_weights.then_some("a 4-bit copy from `kiln quantize`"));
    remedies.extend(savings.tower.then_some("--text-only"));
    remedies.push("a smaller model");
    let raise_limit = format!(
        "raising Metal's limit with `sudo sysctl iogpu.wired_limit_mb={}`, if that leaves macOS a \
         few gigabytes",
        needed.div_ceil(1 << 20)
    );
    remedies.push(match ceiling.limit {
        Limit::Chosen => "a larger --max-memory",
        Limit::Cgroup => "a higher limit on the cgroup",
        Limit::WorkingSet => &raise_limit,
        Limit::Available | Limit::Device | Limit::AddressSpace => "closing other programs",
    });
    format!(
        "the model does not fit in memory: {sizes}, and it needs {} in all, more than {}. What \
         would help: {}",
        format_bytes(*needed),
        describe_ceiling(*ceiling),
        remedies.join(", or "),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(limit: Limit) -> String {
        let ceiling = Ceiling { bytes: 4_000_000_000, limit };
        let weight_bytes = vec![4_600_000_000];
        let excess = Excess { needed: 5_000_000_000, ceiling, beside_bytes: 0, weight_bytes };
        advice(&excess, Savings::default())
    }

    #[test]
    fn a_refusal_gives_the_sizes_and_the_remedy_for_its_limit() {
        let chosen = refusal(Limit::Chosen);
        for part in ["weights take 4.6 GB", "needs 5.0 GB", "4.0 GB that", "larger --max-memory"] {
            assert!(chosen.contains(part), "{chosen}");
        }
        // The setting counts in MiB.
        let metal = refusal(Limit::WorkingSet);
        assert!(metal.contains("`sudo sysctl iogpu.wired_limit_mb=4769`"), "{metal}");
        assert!(!metal.contains("--max-memory") && !chosen.contains("sysctl"));
    }
}
