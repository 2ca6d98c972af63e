//! Measures the disk cache on a shape with random weights: `disk_cache SHAPE.json [TOKENS]`.
//!
//! Three engines run in turn: one with no disk, one that writes, and one that restores.

use kiln::internal::{Blueprint, Workload, build};
use kiln::{Host, LoadOptions, Sampling};
use kiln_checkpoint::Package;
use kiln_engine::{DiskCache, DiskLimits, DiskModel, Engine, Event, Request};
use kiln_program::{Random, TokenId};
use kiln_runtime::Drafting;
use std::sync::mpsc;
use std::time::Instant;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const DECODED: usize = 256;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let shape = arguments.next().ok_or("usage: disk_cache SHAPE.json [TOKENS]")?;
    let tokens: usize = arguments.next().map_or(Ok(30_000), |count| count.parse())?;
    let folder = tempfile::tempdir()?;
    let disk = DiskCache::new(folder.path().into(), DiskLimits::default()).model(&shape, [0; 32]);

    let mut options = LoadOptions::default();
    (options.max_context, options.max_sequences) = (Some(tokens + 2 * DECODED), 4);
    // Only so that the plan has room for the buffers.
    options.disk_cache = Some(kiln::DiskCache::new(folder.path(), None));
    let built = build(&Package::random(shape.as_ref())?, &options)?;
    let (host, workload) = (Host::for_one_model(&options)?, Workload::serving(&options));
    let (host, blueprint) =
        (host.runtime(), Blueprint { built, drafting: Drafting::Off, options, workload });
    let start = |disk: Option<DiskModel>| -> Result<Engine> {
        let reserved = blueprint.reserve(host, blueprint.plan(host, host.loaded())?)?;
        Ok(blueprint.start(host, reserved, &[disk, None], &|_| {})?.0)
    };
    let stages = [("no disk", None), ("writing", Some(&disk)), ("restoring", Some(&disk))];
    for (stage, own) in stages {
        let engine = start(own.cloned())?;
        run(&engine, 1, 32, DECODED / 4)?;
        let (cached, first_token, _) = run(&engine, 2, tokens, 1)?;
        let before = disk.stats().written_bytes;
        let (_, _, decoding) = run(&engine, 3, 32, DECODED)?;
        let (pace, written) =
            ((DECODED - 1) as f64 / decoding, disk.stats().written_bytes - before);
        println!(
            "{stage}: first token after {first_token:.3} s, with {cached} of {tokens} cached; \
             then {pace:.1} tokens/s, while {} MB were written",
            written / 1_000_000
        );
    }
    Ok(())
}

/// The cached tokens, the seconds until the first token, and those from there to the last.
fn run(engine: &Engine, seed: u64, prompt: usize, reply: usize) -> Result<(usize, f64, f64)> {
    let mut random = Random::new(seed);
    let prompt: Vec<_> = (0..prompt).map(|_| TokenId(random.below(1000) as u32)).collect();
    let (prompt, sampling) = (prompt.into(), Sampling::greedy());
    let request = Request { prompt, max_tokens: reply, sampling, ..Request::default() };
    let ((sender, events), start) = (mpsc::channel(), Instant::now());
    let sink = move |event| drop(sender.send((event, start.elapsed().as_secs_f64())));
    let _ticket = engine.submit(request, Box::new(sink))?;
    let (mut cached, mut times) = (0, Vec::new());
    for (event, seconds) in events {
        match event {
            Event::Started { cached_tokens } => cached = cached_tokens,
            Event::Token(_) => times.push(seconds),
            Event::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
    }
    let (first, last) = times.first().zip(times.last()).ok_or("no token came")?;
    Ok((cached, *first, last - first))
}
