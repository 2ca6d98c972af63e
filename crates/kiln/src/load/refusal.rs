//! Says what would help a model that the host refused.

use crate::LoadError;
use crate::memory_plan::describe_ceiling;
use kiln_runtime::{Excess, Limit, format_bytes};

/// What a model could do without.
#[derive(Clone, Copy, Default)]
pub(crate) struct Savings {
    pub float_weights: bool,
    pub tower: bool,
}

impl LoadError {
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
    use kiln_runtime::Ceiling;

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
