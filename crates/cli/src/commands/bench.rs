//! `kiln bench`.

use crate::load::{LoadArgs, count};
use crate::progress::Reporter;
use kiln::Sampling;
use kiln_tools::{self as tools, Bench, Measurement, OpProfile, Peak, Workloads};
use serde_json::{Value, json};
use std::io::{self, Write};

const EXAMPLES: &str = "\
Examples:
  kiln bench HuggingFaceTB/SmolLM2-135M-Instruct
  kiln bench shapes/dense-8b.json --prefill 0 --depth 16384 --profile";

const MOST_TOKENS: usize = 1 << 30;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name, a folder, or a config.json for that shape with random weights
    model: String,
    /// The tokens of the prompt that is timed; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count::<0, MOST_TOKENS>)]
    prefill: usize,
    /// The tokens that each stream generates, with Whisper for 30 s of audio; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count::<0, MOST_TOKENS>)]
    decode: usize,
    /// The tokens in each stream's cache when decoding starts
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count::<0, MOST_TOKENS>)]
    depth: usize,
    /// The sequences that decode together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1, 1024>)]
    streams: usize,
    /// Time speculation that gains nothing: check N wrong tokens a step, or with 0 find no match
    #[arg(long, value_name = "N", value_parser = count::<0, { tools::MOST_DRAFTED }>)]
    wrong_drafts: Option<usize>,
    /// Run the model's MTP head, and pretend that so many of its tokens in a hundred are right
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
    #[arg(conflicts_with = "wrong_drafts")]
    acceptance: Option<u8>,
    /// The timed runs, of which the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count::<1, 1000>)]
    repetitions: usize,
    /// Sample instead of decoding greedily
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// With --temperature; 0 is off
    #[arg(long, default_value_t = 0)]
    top_k: usize,
    /// With --temperature; 1 is off
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// Also time each kernel, against the device's bandwidth and compute limits
    #[arg(long)]
    profile: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let Args { prefill, decode, depth, streams, wrong_drafts, repetitions, profile, .. } = args;
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k, sampling.top_p) =
        (args.temperature, args.top_k, args.top_p);
    sampling.validate()?;
    let acceptance = args.acceptance;
    let work = Workloads {
        prefill,
        decode,
        depth,
        streams,
        wrong_drafts,
        acceptance,
        sampling,
        repetitions,
        profile,
    };
    let (name, load) = args.load.resolve(&args.model)?;
    let reporter = Reporter::default();
    let mut bench = Bench::load(&name, &load, work, &|at| reporter.loading(at))?;
    drop(reporter);
    let (real_time_factor, transcribed) = bench.transcribe()?.unzip();
    let mut parts = vec![
        ("prefill", format!("{prefill} tokens"), bench.prefill()?),
        ("decode", format!("{streams} x {decode} tokens, {depth} deep"), bench.decode()?),
    ];
    if transcribed.is_some() {
        let work = format!("{streams} x 30 s of audio, {decode} tokens each");
        parts = vec![("transcribe", work, transcribed)];
    }
    let peak = if profile { bench.peak() } else { None };
    let weights = if tools::is_shape(&args.model) { "random" } else { "real" };

    let out = &mut io::stdout();
    if args.json {
        let mut report =
            json!({ "model": args.model, "weights": weights, "device": bench.device() });
        for (part, _, measured) in &parts {
            report[format!("{part}_tokens_per_second")] =
                json!(measured.as_ref().map(|m| m.tokens_per_second));
            if let Some(measured) = measured.as_ref().filter(|_| profile) {
                report[format!("{part}_profile")] =
                    measured.profile.iter().map(|op| op_json(op, peak)).collect();
            }
        }
        if acceptance.is_some() {
            (report["drafted_tokens"], report["accepted_tokens"], report["steps"]) =
                bench.drafts().map(Value::from).into();
        }
        if let Some(factor) = real_time_factor {
            report["real_time_factor"] = json!(factor);
        }
        if let Some(peak) = peak {
            report["peak_bytes_per_second"] = json!(peak.bytes_per_second);
            report["peak_flops_per_second"] = json!(peak.flops_per_second);
        }
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "{} ({weights} weights) on {}", args.model, bench.device())?;
    if let Some(Peak { bytes_per_second, flops_per_second }) = peak {
        writeln!(
            out,
            "limits: {:.0} GB/s, {:.0} GFLOP/s",
            bytes_per_second / 1e9,
            flops_per_second / 1e9
        )?;
    }
    for (part, work, measured) in parts {
        if let Some(Measurement { tokens_per_second, profile }) = measured {
            writeln!(out, "{part} ({work}): {tokens_per_second:.1} tokens/s")?;
            write_profile(out, profile, peak)?;
        }
    }
    if acceptance.is_some() {
        let [drafted, accepted, steps] = bench.drafts();
        writeln!(
            out,
            "simulated acceptance: {accepted} of {drafted} drafted tokens in {steps} steps"
        )?;
    }
    if let Some(factor) = real_time_factor {
        writeln!(out, "{factor:.1} times faster than real time")?;
    }
    Ok(())
}

/// The op's shares of the bandwidth limit and of the compute limit.
fn shares(op: &OpProfile, peak: Option<Peak>) -> Option<(f64, f64)> {
    let rate = |amount: u64| amount as f64 / op.seconds.max(1e-12);
    peak.map(|peak| {
        (rate(op.bytes) / peak.bytes_per_second, rate(op.flops) / peak.flops_per_second)
    })
}

fn op_json(op: &OpProfile, peak: Option<Peak>) -> Value {
    let (bandwidth, compute) = shares(op, peak).unzip();
    json!({
        "kernel": op.name,
        "calls": op.calls,
        "seconds": op.seconds,
        "bytes": op.bytes,
        "flops": op.flops,
        "bandwidth_share": bandwidth,
        "compute_share": compute,
    })
}

fn write_profile(
    out: &mut impl Write,
    mut ops: Vec<OpProfile>,
    peak: Option<Peak>,
) -> io::Result<()> {
    let Some(width) = ops.iter().map(|op| op.name.len()).max() else { return Ok(()) };
    let total: f64 = ops.iter().map(|op| op.seconds).sum();
    ops.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    writeln!(out, "  {:width$}   calls    µs each   time  bandwidth  compute", "kernel")?;
    for op in ops {
        let (each, time) = (1e6 * op.seconds / op.calls as f64, 100.0 * op.seconds / total);
        write!(out, "  {:width$} {:7} {each:10.1} {time:5.1}%", op.name, op.calls)?;
        if let Some((bandwidth, compute)) = shares(&op, peak) {
            write!(out, " {:9.0}% {:7.0}%", 100.0 * bandwidth, 100.0 * compute)?;
        }
        writeln!(out)?;
    }
    Ok(())
}
