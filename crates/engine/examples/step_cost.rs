//! Measures the engine's own time for a decode step, on a backend that computes nothing.
//!
//! `cargo run --release -p kiln-engine --example step_cost`

use kiln_engine::{Engine, Event, Needs, NgramDrafter, Options, Request, Sampling, Sink};
use kiln_program::pick::{HostPicks, Pick, Picked};
use kiln_program::{
    Backend, Buffer, BufferId, KvFormat, Limits, Network, Pool, Program, ProgramId, Random, Result,
    Space, State, Step, TokenId, Value,
};
use std::sync::mpsc;
use std::time::Instant;

const VOCABULARY: usize = 150_000;
const DEPTH: usize = 16_384;
const REPLY: usize = 4096;

/// Picks tokens at random.
struct Idle(HostPicks, Random);

impl Backend for Idle {
    fn runs_ahead(&self) -> bool {
        true
    }

    fn forward(&mut self, _: ProgramId, _: &Step) -> Result<()> {
        Ok(())
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        self.0.start()?.0.extend(picks.iter().map(|_| random_token(&mut self.1)));
        Ok(())
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.0.wait()
    }

    fn read(&mut self, _: ProgramId, _: Value) -> Result<Vec<f32>> {
        Ok(Vec::new())
    }
}

fn random_token(random: &mut Random) -> TokenId {
    TokenId(random.below(VOCABULARY) as u32)
}

/// Full attention, a window and recurrent state at once, which is the most to keep track of.
fn network() -> Network {
    let decoder = Program {
        buffers: vec![Buffer { space: Space::Outputs, width: VOCABULARY }],
        logits: Some(Value { buffer: BufferId(0), start: 0, width: VOCABULARY }),
        ..Program::default()
    };
    Network {
        programs: vec![decoder],
        pools: vec![Pool::Full, Pool::Window(1024)],
        states: vec![State::Convolution { channels: 1, taps: 4 }],
        ..Network::default()
    }
}

fn microseconds_a_step(streams: usize) -> Result<f64, Box<dyn std::error::Error>> {
    let (network, options) = (network(), Options::default());
    let limits = Limits {
        step_rows: 512,
        output_rows: streams + 8,
        sequences: streams,
        context: DEPTH + REPLY,
        kv_format: KvFormat::F16,
        drafts: true,
    };
    let capacity = Needs::new(&network, &limits, &options, 0).most;
    let backend = Box::new(Idle(HostPicks::default(), Random::new(0)));
    let drafter = Box::new(NgramDrafter::default());
    let engine =
        Engine::start(backend, &network, limits, capacity, options, vec![drafter as _], None)?;

    // The same prompt for all, so that they start decoding together.
    let random = &mut Random::new(1);
    let prompt: Vec<_> = (0..DEPTH).map(|_| random_token(random)).collect();
    let (sender, times) = mpsc::channel();
    let request = |stream| {
        let (prompt, sampling) = (prompt.clone().into(), Sampling::greedy());
        let (sender, mut tokens) = (sender.clone(), 0);
        let sink: Sink = Box::new(move |event| {
            tokens += usize::from(matches!(event, Event::Token(_)));
            if stream == 0 && [REPLY / 4, 3 * REPLY / 4].contains(&tokens) {
                sender.send(Instant::now()).ok();
            }
        });
        (Request { prompt, sampling, max_tokens: REPLY, ..Request::default() }, sink)
    };
    let _tickets = engine.submit_all((0..streams).map(request).collect())?;
    let start = times.recv()?;
    Ok((times.recv()? - start).as_secs_f64() * 1e6 / (REPLY / 2) as f64)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for streams in [1, 8, 32] {
        println!("{streams} streams, {DEPTH} deep: {:.1} µs a step", microseconds_a_step(streams)?);
    }
    Ok(())
}
