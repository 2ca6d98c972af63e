//! Times a model's shape under tuning tables of your choice.
//!
//! `cargo run --release -p kiln-gpu --example tune -- SHAPE CACHE STEPS [whole] < tables` reads one
//! JSON object of tuning fields a line, such as `{"threads": 128}`. STEPS are `SEQUENCESxROWS@DEPTH`,
//! joined by commas. It prints microseconds for the first layers, or the whole model, and for each
//! kernel's calls together. The line `apple` stands for Apple's table, and `tuned` for what tuning
//! makes of it.

use kiln_checkpoint::Package;
use kiln_gpu::tune::{Order, Stopwatch, Work, apple_table, excerpt};
use kiln_gpu::{Adapters, GpuDevice, GpuOptions};
use kiln_program::{KvFormat, Limits, Network};
use std::error::Error;
use std::time::Duration;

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
        let line = match line?.as_str() {
            "apple" => apple_table(),
            "tuned" => tuned_from_apple(&network, cache.parse()?)?,
            fields => fields.into(),
        };
        println!("{line}");
        if let Err(error) = trial(&mut stopwatch, &line, &works) {
            println!("  failed: {error}");
        }
    }
    Ok(())
}

fn tuned_from_apple(network: &Network, kv_format: KvFormat) -> Result<String> {
    let device =
        GpuDevice::open(&GpuOptions { tuning: Some(apple_table()), ..Default::default() })?;
    let (step_rows, output_rows, sequences, context) = (2048, 40, 32, 32768);
    let limits = &Limits { step_rows, output_rows, sequences, context, kv_format, drafts: true };
    let (folder, patience) = (tempfile::tempdir()?, Duration::from_secs(110));
    let order = Order { network, limits, folder: folder.path(), patience, free_bytes: u64::MAX };
    Ok(device.tune(&order, &|_, _, _| {})?.table)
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
