//! Fitting a capacity to a budget.

use crate::support::Setup;
use crate::support::networks::Layer;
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
