//! Seeded storms of requests, cancellations and drafts, on the backend that tracks every entry.
//!
//! Everything happens on the engine's thread, between its calls, so without a disk a seed repeats
//! exactly.

use crate::speculation::Scripted;
use crate::support::fake::fake;
use crate::support::networks::{Layer, VOCABULARY};
use crate::support::oracle::{Answer, assert_near};
use crate::support::prompts::{greedy, picture, recording, tokens};
use crate::support::spy::Call;
use crate::support::{LONGEST_SPAN, Outcome, PATIENCE, Setup, channel};
use kiln_engine::{
    DiskCache, DiskLimits, DiskModel, Drafter, Engine, Event, Finish, Prompt, Request, RequestId,
    Stats, Ticket,
};
use kiln_program::{Capacity, Random, TokenId};
use std::collections::VecDeque;
use std::mem::take;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

const SEEDS: u64 = 400;
const REQUESTS: usize = 24;

struct Case {
    prompt: Prompt,
    count: usize,
    answer: Answer,
    end_token: Option<TokenId>,
    observed: bool,
}

/// Submits and cancels at random, whenever the engine calls the backend.
struct Clients {
    random: Random,
    engine: Option<Engine>,
    unsent: VecDeque<Request>,
    tickets: Vec<Option<Ticket>>,
    events: Vec<mpsc::Receiver<Event>>,
    done: mpsc::Sender<()>,
}

impl Clients {
    fn act(&mut self, idle: bool) {
        let Some(engine) = &self.engine else { return };
        let arrivals =
            if idle || self.random.below(12) == 0 { 1 + self.random.below(5) } else { 0 };
        if idle && self.unsent.is_empty() {
            self.done.send(()).ok();
        }
        for request in self.unsent.drain(..arrivals.min(self.unsent.len())) {
            let (sink, events) = channel();
            self.tickets.push(Some(engine.submit(request, sink).unwrap()));
            self.events.push(events);
        }
        if self.random.below(60) == 0 {
            let victim = self.random.below(self.tickets.len());
            self.tickets[victim] = None;
        }
    }
}

fn random_setup(random: &mut Random) -> (Setup, Vec<Layer>) {
    let encoder = [Layer::Media, Layer::Cross, Layer::Window(3)][random.below(3)];
    let optional = [encoder, Layer::Window(1 + random.below(70)), Layer::Recurrent, Layer::Full];
    let layers: Vec<_> = optional.into_iter().filter(|_| random.below(3) > 0).collect();
    let mut setup = Setup { load: fake, ..Setup::new(&layers, random.below(2) == 0) };
    setup.limits.context = 100 + random.below(100);
    setup.limits.step_rows = 1 + random.below(70);
    setup.limits.output_rows = 1 + random.below(24);
    setup.limits.sequences = 1 + random.below(8);
    setup.options.prefill_rows = 1 + random.below(70);
    setup.options.shared_prefill_rows = 1 + random.below(40);
    setup.options.prefix_cache = random.below(8) > 0;
    (setup, layers)
}

/// Mostly near the least, where things are evicted and preempted.
fn random_capacity(setup: &Setup, random: &mut Random) -> Capacity {
    let needs = setup.needs();
    let mut between = |least: usize, most: usize, tightness| {
        least + (random.unit().powi(tightness) * (most - least + 1) as f32) as usize
    };
    let pages = needs.least.pages.iter().zip(&needs.most.pages);
    Capacity {
        pages: pages.map(|(&least, &most)| between(least, most, 8)).collect(),
        slots: between(needs.least.slots, needs.most.slots, 2),
        media_rows: between(needs.least.media_rows, needs.most.media_rows, 2),
    }
}

/// Most prompts start with part of an earlier prompt and its reply.
fn random_case(setup: &Setup, layers: &[Layer], earlier: &[Case], random: &mut Random) -> Case {
    let context = setup.limits.context;
    let mut prompt = Prompt::default();
    if let Some(case) = earlier.get(random.below(earlier.len() + 2)) {
        prompt = case.prompt.clone();
        prompt.tokens.extend(&case.answer.tokens);
        prompt.tokens.truncate(random.below(2 * prompt.tokens.len()).min(context - 2));
        prompt.media.retain(|span| span.tokens.end <= prompt.tokens.len());
    }
    let shared = prompt.tokens.len();
    // Short prompts never reach a disk.
    let most = if setup.disk.is_some() { context } else { 70 };
    let added = random.below((context - 1 - shared).min(most)).max(usize::from(shared == 0));
    prompt.tokens.extend(tokens(random.below(3) as u64, added));
    let length = prompt.tokens.len();
    prompt.snapshot_points = (0..random.below(3)).map(|_| random.below(length + 1)).collect();
    if layers.contains(&Layer::Media) && added > 0 {
        let start = shared + random.below(added);
        let rows = 1 + random.below((length - start).min(LONGEST_SPAN));
        let two_way = rows <= setup.limits.step_rows && random.below(2) == 0;
        prompt.media.push(picture(random.below(3) as u8, start..start + rows, two_way));
    }
    if layers.contains(&Layer::Cross) {
        prompt.source = Some(recording(random.below(3) as u8, random.below(2) == 0));
    }
    let count = random.below(context - length + 1);
    let end_token = (random.below(3) == 0).then(|| TokenId(random.below(VOCABULARY) as u32));
    let observed = random.below(6) == 0 && prompt.media.iter().all(|span| !span.two_way);
    Case { answer: setup.answer(&prompt, count), prompt, count, end_token, observed }
}

impl Case {
    fn request(&self) -> Request {
        Request {
            end_tokens: self.end_token.into_iter().collect(),
            prompt_logprobs: self.observed.then_some(0),
            keep_prompt: self.observed,
            ..greedy(self.prompt.clone(), self.count)
        }
    }

    fn check(&self, outcome: &Outcome, cancelled: bool) {
        let Self { prompt, answer, .. } = self;
        answer.assert_starts_with(prompt.tokens.len(), &outcome.reply);
        for (index, score) in (1..).zip(&outcome.scores) {
            assert_near(score.logprob, answer.logprob(index, prompt.tokens[index]));
        }
        let Some(end) = &outcome.end else { return assert!(cancelled, "a request was lost") };
        let ended_at = answer.tokens.iter().position(|&token| Some(token) == self.end_token);
        assert_eq!(matches!(end.as_ref().unwrap(), Finish::EndToken(_)), ended_at.is_some());
        assert_eq!(outcome.reply.len(), ended_at.unwrap_or(self.count));
        if self.observed {
            assert_eq!(outcome.scores.len(), prompt.tokens.len() - 1);
            assert_eq!(outcome.kept_by_decoder, answer.kept);
        }
        let keeps = prompt.source.as_ref().is_some_and(|source| source.keep);
        assert_eq!(outcome.kept_by_encoder.is_empty(), !keeps);
    }
}

/// Right five times in six.
fn random_drafter(cases: Arc<Vec<Case>>, mut random: Random) -> Box<dyn Drafter> {
    Box::new(Scripted(move |request: RequestId, index: usize| {
        let Some(Case { prompt, answer, .. }) = cases.get(request.0 as usize) else {
            return TokenId(0);
        };
        let right = answer.tokens[index - prompt.tokens.len()];
        if random.below(6) > 0 { right } else { TokenId(random.below(VOCABULARY + 1) as u32) }
    }))
}

fn storm(seed: u64, disk: Option<DiskModel>, is_roomy: bool) -> Stats {
    let mut random = Random::new(seed);
    let (mut setup, layers) = random_setup(&mut random);
    setup.limits.context += if disk.is_some() { 100 } else { 0 };
    setup.disk = disk;
    let tight = random_capacity(&setup, &mut random);
    let capacity = if is_roomy { setup.needs().most } else { tight };
    println!("seed {seed}: {layers:?}, {:?}, {:?}, {capacity:?}", setup.limits, setup.options);
    let mut cases = Vec::new();
    for _ in 0..REQUESTS {
        cases.push(random_case(&setup, &layers, &cases, &mut random));
    }
    let cases = Arc::new(cases);
    let drafter = seed.is_multiple_of(2).then(|| random_drafter(cases.clone(), random.clone()));
    let (done, finished) = mpsc::channel();
    let unsent = cases.iter().map(Case::request).collect();
    let (engine, tickets, events) = Default::default();
    let clients = Arc::new(Mutex::new(Clients { random, engine, unsent, tickets, events, done }));

    let (mut starting, shared) = (clients.lock().unwrap(), clients.clone());
    let engine = setup.start_with(capacity, drafter, move |call| {
        shared.lock().unwrap().act(matches!(call, Call::Rest));
        Ok(())
    });
    starting.engine = Some(engine.clone());
    drop(starting);
    let polls = 0..PATIENCE.as_secs();
    let second = PATIENCE / PATIENCE.as_secs() as u32;
    let over = polls
        .into_iter()
        .any(|_| finished.recv_timeout(second).is_ok() || engine.health().is_err());
    assert_eq!((over, engine.health()), (true, Ok(())));

    // The engine also rests while requests wait for the disk.
    let mut clients = clients.lock().unwrap();
    clients.engine = None;
    let (all_events, tickets) = (take(&mut clients.events), take(&mut clients.tickets));
    drop(clients);
    for ((case, events), ticket) in cases.iter().zip(&all_events).zip(&tickets) {
        case.check(&Outcome::gather(events), ticket.is_none());
    }
    let stats = engine.stats();
    assert_eq!([stats.running, stats.waiting, stats.pages.used, stats.slots.used], [0; 4]);
    // Every entry that counts as cached can be had back.
    let whole = Prompt { source: cases[0].prompt.source.clone(), ..tokens(9, 50).into() };
    setup.check(&engine, &[whole], setup.limits.context - 50);
    stats
}

#[test]
fn no_leak_stale_read_or_deadlock() {
    let stats: Vec<_> = (0..SEEDS).map(|seed| storm(seed, None, false)).collect();
    let seeds_with =
        |count: fn(&Stats) -> u64| stats.iter().filter(|s| count(s) > 0).count() as u64;
    let counts: [fn(&Stats) -> u64; 4] =
        [|s| s.preemptions, |s| s.cached_tokens, |s| s.accepted_tokens, |s| s.encoder_steps];
    let seeds = counts.map(seeds_with);
    assert!(seeds.iter().all(|&seeds| seeds > SEEDS / 5), "the storms are too mild: {seeds:?}");
}

/// Each storm runs twice, first with room to keep things until they are written.
#[test]
fn nor_with_a_disk_under_the_cache() {
    const SEEDS: u64 = 120;
    let restored = (0..SEEDS).filter(|&seed| {
        let folder = tempfile::tempdir().unwrap();
        let bytes = if seed.is_multiple_of(3) { 500_000 } else { 50_000_000 };
        let limits = DiskLimits { bytes, free_bytes: 0, idle: Duration::ZERO, ..<_>::default() };
        let disk = DiskCache::new(folder.path().into(), limits).model("model", [0; 32]);
        for is_roomy in [true, false] {
            storm(seed, Some(disk.clone()), is_roomy);
        }
        disk.stats().hits > 0
    });
    let restored = restored.count() as u64;
    assert!(restored > SEEDS / 3, "the storms are too mild: {restored}");
}
