//! Every variant that a Mac may be asked to compile.

use crate::parallel::{self, lock};
use crate::plan::{Job, Plan};
use crate::registry::{Optional, Registry, Tuning};
use crate::shader::{Templates, Variant};
use crate::tests::networks::{self, SERVING};
use kiln_program::{KvFormat, Limits, Network};
use std::collections::HashSet;
use std::sync::{Mutex, OnceLock};

pub struct Built {
    pub variant: Variant,
    pub wgsl: String,
    pub metal: String,
}

fn variants() -> HashSet<Variant> {
    let mut variants = HashSet::new();
    let mut add = |network: &Network, limits: &Limits, registry: &Registry| {
        let mut planned = Plan::new(Job::new(network, limits, registry)).unwrap().variants;
        planned.extend(crate::peak::calls(registry, 0).map(|call| call.variant));
        for mut variant in planned {
            // Nothing else that a variant relies on changes its source.
            variant.relies_on.retain(|&optional| optional == Optional::UnzeroedMemory);
            variants.insert(variant);
        }
    };
    let metal = Registry::metal();
    for case in kiln_conformance::cases() {
        let trial = case.trial().unwrap();
        add(&trial.network, &trial.limits, &metal);
    }
    let compressed = |key_bits, value_bits| Limits {
        kv_format: KvFormat::Turbo { key_bits, value_bits },
        ..SERVING
    };
    for (_, network) in networks::families() {
        add(&network, &SERVING, &metal);
    }
    for (_, network) in networks::shapes() {
        for limits in [SERVING, compressed(8, 4), Limits { drafts: false, ..SERVING }] {
            add(&network, &limits, &metal);
        }
    }

    // Cache formats and fallbacks change kernels that the sample has, and alike for every model.
    let (sample, _) = crate::sample::sample().unwrap();
    for key_bits in [4, 5, 8] {
        for value_bits in [2, 3, 4, 8] {
            add(&sample, &compressed(key_bits, value_bits), &metal);
        }
    }
    let plainest = Optional::ALL.into_iter().filter(|&optional| optional != Optional::Matmul);
    let alone = Optional::ALL.map(|optional| [optional].into());
    for disabled in alone.into_iter().chain([plainest.collect()]) {
        let registry = Registry { disabled, ..Registry::metal() };
        [SERVING, compressed(8, 3)].iter().for_each(|limits| add(&sample, limits, &registry));
    }
    let tuning = Tuning { half_matvec: Tuning::nvidia().half_matvec, ..Tuning::apple() };
    add(&sample, &SERVING, &Registry { tuning, ..metal });
    variants
}

pub fn built() -> &'static [Built] {
    static BUILT: OnceLock<Vec<Built>> = OnceLock::new();
    BUILT.get_or_init(|| {
        let (templates, built) = (Templates::default(), Mutex::new(Vec::new()));
        let build = |(): &mut (), variant: &Variant| {
            let wgsl = templates.render(variant)?;
            let parsed = crate::metal::parse(&wgsl)?;
            let metal = crate::metal::translate(&parsed, variant, crate::metal::LANGUAGE_VERSION)?;
            lock(&built).push(Built { variant: variant.clone(), wgsl, metal });
            Ok::<_, String>(())
        };
        let outcome = parallel::each(&Vec::from_iter(variants()), usize::MAX, || Ok(()), build);
        outcome.unwrap_or_else(|error| panic!("{error}"));
        built.into_inner().unwrap()
    })
}
