use super::*;
use kiln_checkpoint::Package;
use kiln_program::KvFormat;
use kiln_program::reference::ReferenceDevice;

const GB: u64 = 1_000_000_000;

fn plan(shape: &str, ceiling: u64, chosen: bool) -> Result<MemoryPlan> {
    plan_with(shape, ceiling, chosen, 0, |_| 0)
}

/// Plans a benchmark shape for the reference backend, whose cache is f32.
fn plan_with(
    shape: &str,
    ceiling: u64,
    chosen: bool,
    two_way_rows: usize,
    allowances: fn(u64) -> u64,
) -> Result<MemoryPlan> {
    let path = format!("{}/../../shapes/{shape}.json", env!("CARGO_MANIFEST_DIR"));
    let package = Package::random(path.as_ref()).unwrap();
    let built = crate::load::build(&package, &crate::LoadOptions::default()).unwrap();
    let demand = Demand {
        device: &ReferenceDevice,
        network: &built.network,
        draft: None,
        limits: Limits {
            step_rows: 512,
            output_rows: 40,
            sequences: 32,
            context: built.context_length,
            kv_format: KvFormat::F16,
            drafts: true,
        },
        engine: kiln_engine::Options::default(),
        context_was_chosen: false,
        span_rows: 0,
        two_way_rows,
        sequence_bytes: 0,
        has_tower: false,
        allowances: &allowances,
    };
    let process = GB / 10 + allowances(ceiling);
    let budget = Budget { ceiling, reason: "is allowed", chosen, device_ceiling: None, process };
    Ok(demand.fit(&budget)?.plan)
}

#[test]
fn a_chosen_ceiling_is_used_and_never_passed() {
    let mut context = 0;
    for ceiling in [5, 6, 8, 16, 32].map(|gigabytes| gigabytes * GB) {
        let plan = plan("dense-8b", ceiling, true).unwrap();
        assert!((ceiling - GB / 100..=ceiling).contains(&plan.total_bytes), "{plan}");
        assert!(
            plan.cache_tokens >= plan.context_length && plan.context_length >= context,
            "{plan}"
        );
        assert_eq!(plan.shortfall().is_some(), plan.context_length < 40_960);
        context = plan.context_length;
    }
    assert_eq!(context, 40_960);
}

#[test]
fn by_default_the_machine_keeps_a_share() {
    let tight = plan("dense-8b", 16 * GB, false).unwrap();
    assert!(tight.total_bytes < 11 * GB && tight.context_length >= USEFUL_CONTEXT, "{tight}");
    let roomy = plan("dense-0.6b", 500 * GB, false).unwrap();
    assert_eq!((roomy.context_length, roomy.cache_tokens), (40_960, 2 * 40_960));
    assert_eq!(roomy.kv_bytes_per_token, 28 * 2 * 8 * 128 * 4);
}

#[test]
fn no_sequences_are_given_up_for_memory_that_every_step_needs() {
    let plan = |ceiling| plan_with("dense-0.6b", ceiling, true, 32_768, |_| 0).unwrap();
    let roomy = plan(500 * GB);
    let tight = plan(roomy.weight_bytes + roomy.activation_bytes * 3 / 2);
    assert_eq!(tight.sequences, 32, "{tight}");
}

#[test]
fn weights_that_do_not_fit_are_refused_with_the_sizes() {
    let Err(FitError::TooLarge(advice)) = plan("dense-8b", 4 * GB, true) else { panic!("it fits") };
    for part in ["weights take 4.6 GB", "4.0 GB that is allowed", "--max-memory"] {
        assert!(advice.contains(part), "{advice}");
    }
}

#[test]
fn a_refusal_names_a_ceiling_that_is_just_enough() {
    for (shape, unit, step) in [("dense-0.6b", " MB in all", 1e6), ("dense-8b", " GB in all", 1e9)]
    {
        let plan = |ceiling| plan_with(shape, ceiling, true, 0, |ceiling| ceiling / 12);
        let Err(FitError::TooLarge(advice)) = plan(1) else { panic!("it fits") };
        let number = advice.split(unit).next().unwrap().rsplit(' ').next().unwrap();
        let named = (number.parse::<f64>().unwrap() * step).round() as u64;
        assert!(plan(named).is_ok(), "{advice}");
        assert!(plan(named / 100 * 97).is_err(), "{advice}");
    }
}
