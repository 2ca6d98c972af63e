use super::emulator::Emulator;
use kiln_conformance::{Arithmetic, Size, assert_conforms};

#[test]
fn all_cases_conform_as_metal_source() {
    let Some(device) = Emulator::new() else { return };
    assert_conforms(&device, Arithmetic::Half, Size::Small);
}
