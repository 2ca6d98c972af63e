//! Fitting a capacity to a budget.

use crate::support::networks::{DENSE, Layer, WINDOWED};
use crate::support::prompts::{greedy, tokens};
use crate::support::{Setup, run_all};
use kiln_program::Device;
use kiln_program::reference::ReferenceDevice;

#[test]
fn a_budget_is_used_up_but_never_passed() {
    let mut setup = Setup::new(&[Layer::Full, Layer::Window(24), Layer::Recurrent], false);
    setup.limits.context = 100_000;
    let (needs, mut costs) =
        (setup.needs(), ReferenceDevice.costs(&setup.network, &setup.limits).unwrap());
    let [least, most] = [&needs.least, &needs.most].map(|capacity| needs.bytes(capacity, &costs));
    assert_eq!(needs.within(&costs, least - 1), None);
    assert_eq!(needs.within(&costs, u64::MAX).as_ref(), Some(&needs.most));
    for budget in (least..most).step_by((most - least) as usize / 50) {
        let bytes = needs.bytes(&needs.within(&costs, budget).unwrap(), &costs);
        assert!(bytes <= budget && budget - bytes < costs.slot + 2 * costs.page[0]);
    }
    // Slots come before a full context for everyone.
    assert_eq!(needs.within(&costs, least + (most - least) / 50).unwrap().slots, needs.most.slots);

    costs.max.slots = 3;
    assert_eq!(needs.within(&costs, u64::MAX).unwrap().slots, 3);
    costs.max.slots = 0;
    assert_eq!(needs.within(&costs, u64::MAX), None);
}

#[test]
fn as_many_long_sequences_run_together_as_their_windows_are_said_to_allow() {
    let dense = Setup::new(DENSE, false).needs();
    assert_eq!(dense.full_windows(&dense.least), None);

    let mut setup = Setup::new(WINDOWED, false);
    setup.capacity = |mut needs| {
        // A window of 24 tokens can touch three pages.
        needs.most.pages[0] = needs.least.pages[0] + 2 * 3;
        needs.most
    };
    assert_eq!(setup.needs().full_windows(&(setup.capacity)(setup.needs())), Some(3));
    let most_at_once = |count| {
        let (engine, log) = setup.start_logged(None);
        run_all(&engine, (0..count).map(|seed| greedy(tokens(seed, 60), 190)));
        let most = log.lock().unwrap().iter().map(|(step, _)| step.sequences.len()).max();
        (most.unwrap(), engine.stats().preemptions)
    };
    assert_eq!(most_at_once(3), (3, 0));
    assert!(most_at_once(8).0 < 8);
}
