use super::*;
use kiln_checkpoint::Package;
use kiln_program::KvFormat;
use kiln_program::reference::ReferenceDevice;

const GB: u64 = 1_000_000_000;

fn plan(shape: &str, ceiling: u64, sizing: Sizing) -> Result<Fit> {
    plan_with(shape, ceiling, sizing, 0, |_| 0)
}

fn total(fit: &Fit) -> u64 {
    fit.breakdown.footprint.bytes + fit.breakdown.process_bytes
}

/// Plans a benchmark shape for the reference backend, whose cache is f32.
fn plan_with(
    shape: &str,
    ceiling: u64,
    sizing: Sizing,
    two_way_rows: usize,
    allowances: fn(u64) -> u64,
) -> Result<Fit> {
    let path = format!("{}/../../shapes/{shape}.json", env!("CARGO_MANIFEST_DIR"));
    let package = Package::random(path.as_ref()).unwrap();
    let built = kiln_models::build(&package, &kiln_models::Options::default()).unwrap();
    let demand = Demand {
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
        host_bytes: &|_| 0,
    };
    let process = GB / 10 + allowances(ceiling);
    let ceiling = Ceiling { bytes: ceiling, limit: Limit::Chosen };
    let budget = Budget { ceiling, sizing, device_ceiling: None, process, beside: 0 };
    demand.fit(&ReferenceDevice, &budget, &allowances)
}

#[test]
fn a_chosen_ceiling_is_used_and_never_passed() {
    let mut context = 0;
    for ceiling in [5, 6, 8, 16, 32].map(|gigabytes| gigabytes * GB) {
        let fit = plan("dense-8b", ceiling, Sizing::Fill).unwrap();
        assert!((ceiling - GB / 100..=ceiling).contains(&total(&fit)), "{:?}", fit.breakdown);
        assert!((context..=fit.breakdown.cache_tokens).contains(&fit.limits.context));
        context = fit.limits.context;
    }
    assert_eq!(context, 40_960);
}

#[test]
fn by_default_the_machine_keeps_a_share() {
    let tight = plan("dense-8b", 16 * GB, Sizing::Typical).unwrap();
    assert!(total(&tight) < 11 * GB && tight.limits.context >= USEFUL_CONTEXT);
    let roomy = plan("dense-0.6b", 500 * GB, Sizing::Typical).unwrap();
    assert_eq!((roomy.limits.context, roomy.breakdown.cache_tokens), (40_960, 2 * 40_960));
    assert_eq!(roomy.breakdown.kv_bytes_per_token, 28 * 2 * 8 * 128 * 4);
}

#[test]
fn a_model_that_shares_a_host_keeps_its_context_and_gives_up_spare_cache() {
    let [alone, shared] = [Sizing::Typical, Sizing::Shared]
        .map(|sizing| plan("dense-0.6b", 40 * GB, sizing).unwrap());
    assert_eq!(shared.limits, alone.limits);
    assert!(total(&shared) + 4 * GB < total(&alone));
}

#[test]
fn no_sequences_are_given_up_for_memory_that_every_step_needs() {
    let plan = |ceiling| plan_with("dense-0.6b", ceiling, Sizing::Fill, 32_768, |_| 0).unwrap();
    let roomy = plan(500 * GB).breakdown;
    let tight = plan(roomy.weight_bytes + roomy.activation_bytes * 3 / 2).breakdown;
    assert_eq!(tight.sequences, 32, "{tight:?}");
}

#[test]
fn a_refusal_names_a_ceiling_that_is_just_enough() {
    for shape in ["dense-0.6b", "dense-8b"] {
        let plan = |ceiling| plan_with(shape, ceiling, Sizing::Fill, 0, |ceiling| ceiling / 12);
        let Err(FitError::TooLarge(excess)) = plan(1) else { panic!("it fits") };
        assert!(plan(excess.needed).is_ok(), "{excess:?}");
        assert!(plan(excess.needed / 100 * 97).is_err(), "{excess:?}");
    }
}
