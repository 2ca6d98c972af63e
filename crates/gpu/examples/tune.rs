//! Times a model's shape under tuning tables of your choice.
//!
//! `cargo run --release -p kiln-gpu --example tune -- SHAPE CACHE STEPS [whole] < tables` reads one
//! JSON object of tuning fields a line, such as `{"threads": 128}`. STEPS are `SEQUENCESxROWS@DEPTH`,
//! joined by commas. It prints microseconds for the first layers, or the whole model, and for each
//! kernel's calls together.

use kiln_checkpoint::Package;
use kiln_gpu::tune::{Stopwatch, Work, excerpt};
use kiln_gpu::{Adapters, GpuDevice, GpuOptions};
use std::error::Error;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, shape, cache, steps, whole @ ..] = &arguments[..] else {
        return Err("it takes a shape, a cache format and steps".into());
    };
    let options = kiln_models::Options { text_only: true, ..Default::default() };
    let network = kiln_models::build(&Package::random(shape.as_ref())?, &options)?.network;
    let network = if whole.is_empty() { excerpt(&network) } else { network };
    let works: Vec<_> = steps.split(',').map(work).collect::<Result<_>>()?;
    let adapters = Adapters::AlsoSoftware;
    let device = GpuDevice::open(&GpuOptions { adapters, ..GpuOptions::default() })?;
    let mut stopwatch = Stopwatch::new(&device, &network, cache.parse()?, &works);
    for line in std::io::stdin().lines() {
        let line = line?;
        println!("{line}");
        if let Err(error) = trial(&mut stopwatch, &line, &works) {
            println!("  failed: {error}");
        }
    }
    Ok(())
}

fn trial(stopwatch: &mut Stopwatch, table: &str, works: &[Work]) -> Result<()> {
    let mut contender = [stopwatch.load_overridden(table)?];
    for &work in works {
        let Work { sequences, rows, depth } = work;
        let seconds = stopwatch.race(&mut contender, work, 2)?[0];
        print!("  {sequences}x{rows}@{depth}: {:.1} |", 1e6 * seconds);
        for kernel in stopwatch.profile(&mut contender[0], work)? {
            print!(" {} {}:{:.0},", kernel.name, kernel.calls, 1e6 * kernel.seconds);
        }
        println!();
    }
    Ok(())
}

fn work(name: &str) -> Result<Work> {
    let sizes: std::result::Result<Vec<_>, _> = name.split(['x', '@']).map(str::parse).collect();
    let [sequences, rows, depth] = sizes?.try_into().map_err(|_| format!("{name} is no step"))?;
    Ok(Work { sequences, rows, depth })
}
