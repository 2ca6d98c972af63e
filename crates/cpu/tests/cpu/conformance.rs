use crate::network::{self, AFFINE4};
use kiln_conformance::{Arithmetic, Size, assert_conforms};
use kiln_cpu::CpuDevice;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Device, Format, KvFormat, Matrix, NetworkBuilder, ProgramId, Random, Space};

#[test]
fn every_instruction_set_matches_the_reference() {
    for device in CpuDevice::for_each_instruction_set(Some(3)) {
        assert_conforms(&device, Arithmetic::Int8, Size::Small);
    }
}

/// Too slow for emulation: there, pass `--skip real_sizes`.
#[test]
fn the_fastest_instruction_set_matches_it_at_real_sizes() {
    assert_conforms(&CpuDevice::new(None), Arithmetic::Int8, Size::Real);
}

/// Beside a number of 1,000, one int8 would round its 15 or 31 unit neighbours to zero, and the
/// unit outputs would be off by 0.2 or more. What remains is the usual 0.004.
#[test]
fn an_outlier_leaves_its_neighbours_their_precision() {
    const WIDTH: usize = 384;
    const ROWS: usize = 51;
    let mut inputs = Random::new(1).vector(ROWS * WIDTH, 0.0, 1.0).to_vec();
    inputs.iter_mut().step_by(WIDTH + 7).for_each(|input| *input = 1000.0);
    for format in [AFFINE4, Format::Nvfp4] {
        let mut builder = NetworkBuilder::default();
        let p = &mut builder.decoder();
        let input = p.input(Space::Step, WIDTH);
        let weight = Matrix::random("weight", [24, WIDTH], format, 0.05).unwrap();
        let output = p.linear(input, weight, None).unwrap();
        p.keep(output);
        let (linear, limits) = (builder.finish(), network::limits(KvFormat::F16));
        let run = |device: &dyn Device, rows: usize| {
            let mut backend = device.load(&linear, &limits, &network::capacity(), &|_| {}).unwrap();
            let mut step = network::step(&[network::span(0, 0..rows)]);
            step.inputs[0] = inputs[..rows * WIDTH].to_vec();
            backend.forward(ProgramId::DECODER, &step).unwrap();
            backend.read(ProgramId::DECODER, output).unwrap()
        };
        let expected = run(&ReferenceDevice, ROWS);
        for device in CpuDevice::for_each_instruction_set(Some(2)) {
            for rows in [1, 2, 47, ROWS] {
                let errors =
                    run(&device, rows).into_iter().zip(&expected).map(|(a, b)| (a - b).abs());
                let worst = errors.max_by(f32::total_cmp).unwrap();
                assert!(worst < 0.04, "{format}, {rows} rows, {}: {worst}", device.description());
            }
        }
    }
}
