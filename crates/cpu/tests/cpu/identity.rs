//! A row's result is the same to the bit, however it comes to be computed.

use crate::network::{self, AFFINE4, Span, TOKENS, WIDTH, span, step};
use kiln_cpu::CpuDevice;
use kiln_program::{
    Backend, Device, FloatType, Format, KvFormat, Network, ProgramId, Random, Step,
};

struct Runner<'a> {
    network: &'a Network,
    backend: Box<dyn Backend>,
    /// The outputs of sequence 0 so far.
    bits: Vec<u32>,
}

impl<'a> Runner<'a> {
    fn new(device: &CpuDevice, network: &'a Network, kv_format: KvFormat) -> Self {
        let (limits, capacity) = (network::limits(kv_format), network::capacity());
        let backend = device.load(network, &limits, &capacity, &|_| {}).unwrap();
        Self { network, backend, bits: Vec::new() }
    }

    fn forward(&mut self, step: &Step) -> Vec<f32> {
        self.backend.forward(ProgramId::DECODER, step).unwrap();
        self.backend.read(ProgramId::DECODER, self.network.programs[0].kept[0]).unwrap()
    }

    fn run(&mut self, spans: &[Span]) {
        let step = step(spans);
        let output = self.forward(&step);
        for (span, sequence) in spans.iter().zip(&step.sequences) {
            let rows =
                &output[sequence.rows.start * WIDTH..(sequence.rows.end - span.wrong) * WIDTH];
            assert!(rows.iter().all(|x| x.is_finite()) && rows.iter().any(|&x| x != 0.0));
            self.bits.extend(rows.iter().filter(|_| span.sequence == 0).map(|x| x.to_bits()));
        }
    }
}

/// Compares what `schedule` computes on that many threads with one whole step on one thread.
fn assert_identical(threads: usize, schedule: impl Fn(&mut Runner)) {
    let (alone, together) = (Some(1), Some(threads));
    let devices = [alone, together].map(CpuDevice::for_each_instruction_set);
    for (alone, together) in devices[0].iter().zip(&devices[1]) {
        for (format, kv_format) in [(Format::Float(FloatType::Bf16), "f16"), (AFFINE4, "k5v3")] {
            let network = network::build(format).unwrap();
            let runner = |device| Runner::new(device, &network, kv_format.parse().unwrap());
            let (mut whole, mut scheduled) = (runner(alone), runner(together));
            whole.run(&[span(0, 0..TOKENS)]);
            schedule(&mut scheduled);
            assert_eq!(scheduled.bits.len(), whole.bits.len());
            let differs = whole.bits.iter().zip(&scheduled.bits).position(|(a, b)| a != b);
            let row = differs.map(|index| index / WIDTH);
            assert_eq!(row, None, "{format} and {kv_format} on {}", together.description());
        }
    }
}

#[test]
fn token_by_token_over_pages_that_held_no_numbers() {
    assert_identical(5, |runner| {
        let mut poisoned = step(&[span(0, 0..TOKENS)]);
        let poisons = [f32::NAN, f32::INFINITY, -1e30].into_iter().cycle();
        poisoned.inputs[0].chunks_mut(WIDTH).zip(poisons).for_each(|(row, x)| row.fill(x));
        runner.forward(&poisoned);
        (0..TOKENS).for_each(|token| runner.run(&[span(0, token..token + 1)]));
    });
}

#[test]
fn in_chunks_of_any_size_and_in_a_crowd() {
    assert_identical(2, |runner| {
        let mut start = 0;
        for (other, size) in (1..14).chain([49, 60, 70, 10]).enumerate() {
            let tokens = start..start + size;
            runner.run(&[span(1, other..other + 1), span(0, tokens), span(2, 0..1 + other % 5)]);
            start += size;
        }
    });
}

#[test]
fn as_drafts_that_are_accepted_in_full_in_part_or_not_at_all() {
    assert_identical(3, |runner| {
        let (mut random, mut start, mut replay) = (Random::new(5), 0, 0);
        while start < TOKENS {
            let tentative = random.below(9).min(TOKENS - start - 1);
            let accepted = random.below(tentative + 1);
            let (tokens, wrong) = (start..start + 1 + tentative, tentative - accepted);
            runner.run(&[Span { sequence: 0, tokens, replay, tentative, wrong }]);
            (start, replay) = (start + 1 + accepted, accepted);
        }
    });
}
