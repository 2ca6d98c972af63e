//! Times a few layers of the `dense-8b` shape under many tuning tables.
//!
//! `cargo run --release -p kiln-gpu --example tune < trials` reads one trial a line: a cache format,
//! steps as `SEQUENCESxROWS@DEPTH` joined by commas, and a JSON object of tuning fields, such as
//! `f16 1x1@128,32x1@128 {"threads": 128}`. It prints microseconds for a layer, and for each kernel.

use kiln_gpu::{Adapters, GpuDevice, GpuOptions, SelfTest};
use kiln_program::op::{Attention, HeadNorm, Norm, Projection, Rope, Rotation, StoreKv};
use kiln_program::{
    Activation, Backend, Cache, CachedValue, Capacity, Device, FloatType, Format, Limits, Matrix,
    Network, NetworkBuilder, PAGE_TOKENS, PageId, Pool, ProgramId, Random, Sequence, Space, Step,
    Token, TokenId, Value,
};
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Their weights are several times the largest cache.
const LAYERS: usize = 4;
/// Layers run again and again, so that a step's own cost is small beside them.
const ROUNDS: usize = 6;
const WIDTH: usize = 4096;
const HIDDEN: usize = 12288;
const HEAD: usize = 128;
const CACHE_HEADS: usize = 8;

fn main() -> Result<()> {
    let network = network()?;
    for line in std::io::stdin().lines() {
        let line = line?;
        println!("{line}");
        if let Err(error) = trial(&network, &line) {
            println!("  failed: {error}");
        }
    }
    Ok(())
}

fn trial(network: &Network, line: &str) -> Result<()> {
    let [format, steps, tuning] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        return Err("a trial has three parts".into());
    };
    let steps: Vec<_> =
        steps.split(',').map(|name| Ok((name, step(name)?))).collect::<Result<_>>()?;
    let most = |size: fn(&Step) -> usize| steps.iter().map(|(_, s)| size(s)).max().unwrap_or(1);
    let limits = Limits {
        step_rows: most(|step| step.positions.len()),
        output_rows: 1,
        sequences: most(|step| step.sequences.len()),
        context: most(|step| step.sequences[0].length()),
        kv_format: format.parse()?,
        drafts: false,
    };
    let pages = vec![most(|step| step.sequences.len() * step.sequences[0].pages[0].len())];
    let device = GpuDevice::open(&GpuOptions {
        adapters: Adapters::AlsoSoftware,
        self_test: SelfTest::Skip,
        tuning: Some(tuning.into()),
        ..GpuOptions::default()
    })?;
    let capacity = Capacity { pages, ..Capacity::default() };
    let mut backend = device.load(network, &limits, &capacity, &|_| {})?;
    for (name, step) in &steps {
        seconds_a_step(&mut *backend, step)?;
        let seconds = seconds_a_step(&mut *backend, step)?;
        print!("  {name}: {:.1} |", 1e6 * seconds / (LAYERS * ROUNDS) as f64);
        backend.start_profile();
        backend.forward(ProgramId::DECODER, step)?;
        for kernel in backend.finish_profile().iter().filter(|kernel| kernel.calls > 1) {
            print!(" {} {:.1},", kernel.name, 1e6 * kernel.seconds / kernel.calls as f64);
        }
        println!();
    }
    Ok(())
}

fn seconds_a_step(backend: &mut dyn Backend, step: &Step) -> Result<f64> {
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(30) {
        backend.forward(ProgramId::DECODER, step)?;
        count += 1;
    }
    backend.read(ProgramId::DECODER, KEPT)?;
    Ok(start.elapsed().as_secs_f64() / f64::from(count))
}

/// The network's first buffer has no rows, so reading it only waits.
const KEPT: Value = Value { buffer: kiln_program::BufferId(0), start: 0, width: 1 };

fn step(name: &str) -> Result<Step> {
    let sizes =
        name.split(['x', '@']).map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
    let [sequences, rows, context]: [usize; 3] = sizes.try_into().map_err(|_| "a bad step")?;
    let pages = (context + rows).div_ceil(PAGE_TOKENS);
    let sequence = |index: usize| Sequence {
        rows: index * rows..(index + 1) * rows,
        context,
        pages: vec![(index * pages..).take(pages).map(|page| PageId(page as u32)).collect()],
        ..Sequence::default()
    };
    let all_rows = 0..sequences * rows;
    Ok(Step {
        tokens: all_rows.clone().map(|row| Token::Known(TokenId((row % WIDTH) as u32))).collect(),
        positions: all_rows.map(|row| [(context + row % rows) as u32; 3]).collect(),
        sequences: (0..sequences).map(sequence).collect(),
        inputs: vec![Vec::new()],
        ..Step::default()
    })
}

fn network() -> Result<Network> {
    let format = Format::Affine { bits: 4, group: 64, scale_type: FloatType::Bf16 };
    let matrix = |shape: [usize; 2]| Matrix::random(&format!("{shape:?}"), shape, format, 0.01);
    let weights = |width| Some(Random::new(0).vector(width, 1.0, 0.1));
    let turn = |first| Rotation { first, second: first + HEAD / 2, frequency: 0.01, axis: 0 };
    let rope = Some(Arc::new(Rope { rotations: (0..HEAD / 2).map(turn).collect(), scale: 1.0 }));
    let norm = Some(HeadNorm { width: HEAD, weight: weights(HEAD), eps: 1e-6 });
    let keys = CACHE_HEADS * HEAD;

    let mut network = NetworkBuilder::default();
    let mut p = network.decoder();
    let empty = p.input(Space::Outputs, 1);
    p.keep(empty);
    let pool = p.pool(Pool::Full);
    let shape = Cache { pool, heads: CACHE_HEADS, key_width: HEAD, value: CachedValue::Separate };
    let mut layers = Vec::new();
    for _ in 0..LAYERS {
        let shapes = [
            [WIDTH + 2 * keys, WIDTH],
            [WIDTH; 2],
            [HIDDEN, WIDTH],
            [HIDDEN, WIDTH],
            [WIDTH, HIDDEN],
        ];
        let [all, out, gate, up, down] = shapes.map(matrix);
        let (main, gate, activation) = (up?.into(), Some(gate?.into()), Activation::Silu);
        layers.push((p.cache(shape), all?, out?, Projection { main, gate, activation }, down?));
    }
    let (table, index) = (matrix([WIDTH; 2])?, kiln_program::op::EmbedIndex::Token);
    let mut x = p.push(kiln_program::op::Embed { table, index, scale: 100.0 })?;
    for (cache, all, out, up, down) in layers.into_iter().cycle().take(LAYERS * ROUNDS) {
        let h = p.push(Norm::rms(x, weights(WIDTH), 1e-6))?;
        let all = p.linear(h, all, None)?;
        let (key, value) = (all.columns(WIDTH, keys), Some(all.columns(WIDTH + keys, keys)));
        let (key_norm, query_norm) = (norm.clone(), norm.clone());
        p.store(StoreKv { cache, key, value, key_norm, value_norm: None, rope: rope.clone() })?;
        let plain = Attention::causal(cache, all.columns(0, WIDTH), 0.088);
        let mixed = p.push(Attention { query_norm, rope: rope.clone(), ..plain })?;
        x = p.linear(mixed, out, Some(x))?;
        let h = p.push(Norm::rms(x, weights(WIDTH), 1e-6))?;
        let h = p.linear(h, up, None)?;
        x = p.linear(h, down, Some(x))?;
    }
    Ok(network.finish())
}
