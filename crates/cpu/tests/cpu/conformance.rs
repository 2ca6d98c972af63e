use kiln_conformance::{Arithmetic, Size, assert_conforms};
use kiln_cpu::CpuDevice;

#[test]
fn every_instruction_set_matches_the_reference() {
    for device in CpuDevice::for_each_instruction_set(Some(3)) {
        assert_conforms(&device, Arithmetic::Int8, Size::Small);
    }
}

/// Under emulation the reference would take an hour over these: pass `--skip real_sizes`.
#[test]
fn the_fastest_instruction_set_matches_it_at_real_sizes() {
    assert_conforms(&CpuDevice::new(None), Arithmetic::Int8, Size::Real);
}
