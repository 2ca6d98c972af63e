//! What models launch: kernels that the op cases and the self-test run too, and none for long.

use super::networks;
use crate::plan::{Job, Plan};
use crate::registry::Registry;
use crate::schedule::Schedule;
use crate::selftest;
use crate::shader::Variant;
use crate::tune::Work;
use kiln_program::{Capacity, KvFormat, Limits, PAGE_TOKENS, ProgramId};
use std::collections::{BTreeSet, HashSet};

/// The variants that some step of some case launches.
fn launched_by_cases(registry: &Registry) -> HashSet<Variant> {
    let mut launched = HashSet::new();
    for case in kiln_conformance::cases() {
        let trial = case.trial().unwrap();
        let plan = Plan::new(Job::new(&trial.network, &trial.limits, registry)).unwrap();
        for (id, step, _) in &trial.steps {
            let program = &plan.programs[id.index()];
            let shape = program.tables.write(step, &mut Vec::new());
            let dispatches = program.dispatches.iter().chain(&program.pick);
            let run = dispatches.filter(|dispatch| (dispatch.launcher)(&shape).is_some());
            launched.extend(run.map(|dispatch| plan.variants[dispatch.variant].clone()));
        }
    }
    launched
}

#[test]
fn the_cases_launch_every_kernel_that_is_timed_on_nvidia() {
    let registry = Registry::nvidia();
    let launched = launched_by_cases(&registry);
    let compressed = KvFormat::Turbo { key_bits: 8, value_bits: 3 };
    let mut missing = BTreeSet::new();
    for (shape, kv_format, sequences) in [
        ("dense-8b", KvFormat::F16, 32),
        ("dense-8b", compressed, 8),
        ("hybrid-35b-a3b", KvFormat::F16, 1),
    ] {
        let network = networks::shape(shape);
        let limits = Limits {
            step_rows: 2048,
            output_rows: sequences,
            sequences,
            context: 32768,
            kv_format,
            drafts: true,
        };
        let plan = Plan::new(Job::new(&network, &limits, &registry)).unwrap();
        for dispatch in plan.programs[0].dispatches.iter().chain(&plan.programs[0].pick) {
            let variant = &plan.variants[dispatch.variant];
            if !launched.contains(variant) {
                missing.insert(format!("{shape}: {} ({})", dispatch.label, variant.summary()));
            }
        }
    }
    assert!(missing.is_empty(), "no case runs:\n{}", Vec::from_iter(missing).join("\n"));
}

#[test]
fn the_self_test_launches_each_variant_of_every_model_on_a_mac() {
    let (registry, mut idle) = (Registry::metal(), BTreeSet::new());
    for (name, network) in networks::shapes().into_iter().chain(networks::families()) {
        let job = Job::new(&network, &networks::SERVING, &registry);
        let plan = Plan::new(job).unwrap();
        let launched = selftest::launched(job, &plan).unwrap();
        let left = plan.variants.iter().filter(|v| v.kernel != "tally" && !launched.contains(v));
        idle.extend(left.map(|left| format!("{name}: {} ({})", left.kernel, left.summary())));
    }
    assert!(idle.is_empty(), "it does not launch:\n{}", Vec::from_iter(idle).join("\n"));
}

/// macOS kills a command buffer that runs for seconds.
#[test]
fn no_dispatch_grows_with_the_context() {
    let (network, registry) = (networks::shape("dense-8b"), Registry::metal());
    let limits = Limits { context: 1 << 20, ..networks::SERVING };
    let (job, pages) = (Job::new(&network, &limits, &registry), limits.context / PAGE_TOKENS);
    let plan = Plan::new(job).unwrap();
    let capacity = Capacity { pages: vec![pages], ..Capacity::default() };
    let mut schedule = Schedule::new(job, plan.programs, &capacity);
    for depth in [1 << 17, limits.context - 512] {
        let step = Work { sequences: 1, rows: 512, depth }.step(&network);
        schedule.select(ProgramId::DECODER, &step, 0).unwrap();
        let flops = schedule.selected.iter().map(|(_, launch)| launch.flops);
        assert!(flops.clone().sum::<usize>() > 36 * 2 * schedule.submit_flops);
        assert!(flops.max().unwrap() < schedule.submit_flops * 5 / 4);
    }
}

/// Only then can a step that waits for the host be encoded ahead.
#[test]
fn the_launches_of_a_draft_seldom_change_as_the_context_grows() {
    let network = networks::shape("dense-8b");
    for registry in [Registry::metal(), Registry::nvidia()] {
        let job = Job::new(&network, &networks::SERVING, &registry);
        let capacity = Capacity { pages: vec![256], ..Capacity::default() };
        let mut schedule = Schedule::new(job, Plan::new(job).unwrap().programs, &capacity);
        let launches = |depth| {
            let step = Work { sequences: 1, rows: 4, depth }.step(&network);
            schedule.select(ProgramId::DECODER, &step, 0).unwrap();
            Vec::from_iter(schedule.selected.iter().map(|&(at, it)| (at, it.without_costs())))
        };
        let mut steps: Vec<_> = (0..1000).map(|round| 3 * round).map(launches).collect();
        steps.dedup();
        assert!(steps.len() < 60, "{}", steps.len());
    }
}
