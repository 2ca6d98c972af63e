//! What loading reports, and what a step may take.

use crate::network::{self, AFFINE4, TOKENS, WIDTH, span, step};
use kiln_cpu::CpuDevice;
use kiln_program::{
    Backend, Device, Error, KvFormat, LoadProgress, Matrix, Network, NetworkBuilder, ProgramId,
    Result, Space,
};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce() -> Result<()>) -> usize {
    let before = ALLOCATIONS.get();
    work().unwrap();
    ALLOCATIONS.get() - before
}

fn load(network: &Network, progress: &(dyn Fn(LoadProgress) + Sync)) -> Result<Box<dyn Backend>> {
    let limits = network::limits(KvFormat::F16);
    CpuDevice::new(Some(2)).load(network, &limits, &network::capacity(), progress)
}

/// One linear that is read in several pieces, with a source that fails at some row.
fn large_linear(bad_row: Option<usize>) -> Network {
    let read = move |_, rows: Range<usize>, _: &mut [u8]| match bad_row {
        Some(row) if rows.contains(&row) => {
            Err(Error::Weight { name: "large".into(), cause: "cut".into() })
        }
        _ => Ok(()),
    };
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, WIDTH);
    p.linear(input, Matrix::new("large", [50_001, WIDTH], AFFINE4, read).unwrap(), None).unwrap();
    network.finish()
}

#[test]
fn the_largest_step_allocates_nothing_beyond_its_validation() {
    let network = network::build(AFFINE4).unwrap();
    let (limits, capacity) = (network::limits(KvFormat::F16), network::capacity());
    let mut backend = load(&network, &|_| {}).unwrap();
    let step = step(&[span(0, 0..TOKENS), span(1, 0..63), span(2, 0..1)]);
    assert_eq!(step.positions.len(), limits.step_rows);
    let validation =
        allocations(|| step.validate(&network, ProgramId::DECODER, &limits, &capacity, 0));
    assert_eq!(allocations(|| backend.forward(ProgramId::DECODER, &step)), validation);
}

#[test]
fn weights_keep_their_stored_size_and_progress_rises_to_it() {
    let (network, reports) = (large_linear(None), Mutex::new(Vec::new()));
    let stored = network.matrices()[0].bytes();
    let costs = CpuDevice::new(None).costs(&network, &network::limits(KvFormat::F16)).unwrap();
    assert!((stored..stored + 1024).contains(&costs.weights), "{costs:?}");

    let report = |progress| match progress {
        LoadProgress::WeightBytes { done, total } if total == stored => {
            reports.lock().unwrap().push(done)
        }
        other => panic!("{other:?}"),
    };
    load(&network, &report).unwrap();
    let reports = reports.into_inner().unwrap();
    assert!(
        reports.len() > 1 && reports.is_sorted() && reports.ends_with(&[stored]),
        "{reports:?}"
    );
}

#[test]
fn a_weight_that_cannot_be_read_fails_the_load() {
    let error = load(&large_linear(Some(30_000)), &|_| {}).err().unwrap();
    assert_eq!(error.to_string(), "cannot read large: cut");
}

#[test]
fn compressed_pages_take_their_bits_and_a_scale_for_every_32_numbers() {
    let network = network::build(AFFINE4).unwrap();
    for (name, bits) in [("k8v3", 11), ("k4v3", 7), ("k5v2", 7)] {
        let costs = CpuDevice::new(None).costs(&network, &network::limits(name.parse().unwrap()));
        // The windowed pool has one head, padded to 64, for each of a page's 16 tokens.
        assert_eq!(costs.unwrap().page[1], 16 * (64 * bits / 8 + 2 * 4), "{name}");
    }
}
