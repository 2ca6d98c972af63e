#[test]
fn pages_and_slots_move_between_backends() {
    kiln_conformance::assert_transfers(&kiln_cpu::CpuDevice::new(Some(2)), 1);
}
