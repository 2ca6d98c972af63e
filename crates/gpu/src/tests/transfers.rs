use super::{is_software, open, options};

#[test]
fn pages_and_slots_move_between_backends() {
    let Some(device) = open(&options()) else { return };
    // A software adapter needs seconds to compile each case's kernels.
    kiln_conformance::assert_transfers(&device, if is_software(&device) { 7 } else { 1 });
}
