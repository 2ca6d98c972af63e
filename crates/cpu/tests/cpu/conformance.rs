use crate::network::{self, AFFINE4};
use kiln_conformance::{Arithmetic, Size, assert_conforms, assert_each_conforms};
use kiln_cpu::CpuDevice;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{
    Device, FloatType, Format, GgmlType, KvFormat, Matrix, NetworkBuilder, ProgramId, Random, Space,
};

#[test]
fn every_instruction_set_matches_the_reference() {
    let devices = CpuDevice::for_each_instruction_set(Some(3));
    let devices = Vec::from_iter(devices.iter().map(|device| device as &dyn Device));
    assert_each_conforms(&devices, Arithmetic::Int8, Size::Small);
}

/// Too slow for emulation: there, pass `--skip real_sizes`.
#[test]
fn the_fastest_instruction_set_matches_it_at_real_sizes() {
    assert_conforms(&CpuDevice::new(None), Arithmetic::Int8, Size::Real);
}

/// Multiplies unit inputs, among which each row has one `outlier`, to outputs of about 1.
fn assert_linear_within(limit: f32, format: Format, outlier: f32) {
    const WIDTH: usize = 384;
    const OUTPUTS: usize = 24;
    const ROWS: usize = 51;
    let mut inputs = Random::new(1).vector(ROWS * WIDTH, 0.0, 1.0).to_vec();
    inputs.iter_mut().step_by(WIDTH + 7).for_each(|input| *input = outlier);
    let mut builder = NetworkBuilder::default();
    let p = &mut builder.decoder();
    let input = p.input(Space::Step, WIDTH);
    let weight = Matrix::random("weight", [OUTPUTS, WIDTH], format, 0.05).unwrap();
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
        let all = run(&device, ROWS);
        let errors = all.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        assert!(worst < limit, "{format}, {}: {worst}", device.description());
        // Few rows have kernels of their own.
        for rows in [1, 2, 3, 4, 5, 47] {
            let fewer = run(&device, rows);
            assert!(fewer == all[..rows * OUTPUTS], "{format}, {rows} on {}", device.description());
        }
    }
}

/// One int8 would round the outlier's 15 or 31 neighbours to zero, and the outputs would be off by
/// 0.2 or more. What remains is the usual 0.004.
#[test]
fn an_outlier_leaves_its_neighbours_their_precision() {
    let affine = |group, scale_type| Format::Affine { bits: 4, group, scale_type };
    let affines = [AFFINE4, affine(32, FloatType::F32), affine(128, FloatType::F16)];
    for format in affines.into_iter().chain([Format::Ggml(GgmlType::Q4_0), Format::Nvfp4]) {
        assert_linear_within(0.04, format, 1000.0);
    }
}

#[test]
fn weights_of_two_bits_meet_finer_activations() {
    let format = Format::Affine { bits: 2, group: 64, scale_type: FloatType::Bf16 };
    assert_linear_within(0.0004, format, 1.0);
}
