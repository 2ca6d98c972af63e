//! Starts engines, and gathers their events.

pub mod fake;
pub mod networks;
pub mod oracle;
pub mod prompts;
pub mod spy;

use kiln_engine::{
    DiskModel, Drafter, Engine, Event, Failure, Finish, Generated, Logprobs, Needs, Options,
    Prompt, Request, Sink, Ticket,
};
use kiln_program::pick::Pick;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{
    Backend, Capacity, Device, KvFormat, Limits, Network, ProgramId, Result, Step, Token, TokenId,
};
use networks::Layer;
use oracle::Answer;
use spy::{Call, Spy};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

/// Turns a deadlock into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub const LONGEST_SPAN: usize = 60;

pub type Load = fn(&Network, &Limits, &Capacity) -> Box<dyn Backend>;

pub fn reference(network: &Network, limits: &Limits, capacity: &Capacity) -> Box<dyn Backend> {
    ReferenceDevice.load(network, limits, capacity, &|_| ()).unwrap()
}

/// An engine's setup. Change the fields, then start it.
pub struct Setup {
    pub network: Network,
    pub load: Load,
    pub limits: Limits,
    pub options: Options,
    pub capacity: fn(Needs) -> Capacity,
    pub runs_ahead: bool,
    pub disk: Option<DiskModel>,
}

/// The decoder's steps so far, with their picks.
pub type Log = Arc<Mutex<Vec<(Step, Vec<Pick>)>>>;

impl Setup {
    pub fn new(layers: &[Layer], runs_ahead: bool) -> Self {
        Self {
            network: networks::network(layers),
            load: reference,
            limits: Limits {
                step_rows: 64,
                output_rows: 20,
                sequences: 8,
                context: 256,
                kv_format: KvFormat::default(),
                drafts: true,
            },
            options: Options {
                prefill_rows: 40,
                shared_prefill_rows: 20,
                mask_wait: PATIENCE,
                ..Options::default()
            },
            capacity: |needs| needs.most,
            runs_ahead,
            disk: None,
        }
    }

    /// Each of those networks, on a backend that runs ahead and on one that does not.
    pub fn each(kinds: &[&[Layer]]) -> impl Iterator<Item = Self> {
        kinds.iter().flat_map(|layers| [false, true].map(|ahead| Self::new(layers, ahead)))
    }

    pub fn needs(&self) -> Needs {
        Needs::new(&self.network, &self.limits, &self.options, LONGEST_SPAN)
    }

    pub fn start(&self) -> Engine {
        self.start_with((self.capacity)(self.needs()), None, |_| Ok(()))
    }

    pub fn start_logged(&self, drafter: Option<Box<dyn Drafter>>) -> (Engine, Log) {
        let log = Log::default();
        let steps = log.clone();
        let hook = move |call: Call| {
            let mut steps = steps.lock().unwrap();
            match call {
                Call::Forward(ProgramId::DECODER, step) => steps.push((step.clone(), Vec::new())),
                Call::Pick(picks) => steps.last_mut().unwrap().1 = picks.to_vec(),
                _ => {}
            }
            Ok(())
        };
        (self.start_with((self.capacity)(self.needs()), drafter, hook), log)
    }

    pub fn start_with(
        &self,
        capacity: Capacity,
        drafter: Option<Box<dyn Drafter>>,
        hook: impl FnMut(Call) -> Result<()> + Send + 'static,
    ) -> Engine {
        let inner = (self.load)(&self.network, &self.limits, &capacity);
        let spy = Spy { inner, runs_ahead: self.runs_ahead, hook: Box::new(hook), profiled: 0 };
        let Self { network, limits, options, disk, .. } = self;
        Engine::start(
            Box::new(spy),
            network,
            *limits,
            capacity,
            *options,
            Vec::from_iter(drafter),
            disk.clone(),
        )
        .unwrap()
    }

    pub fn answer(&self, prompt: &Prompt, count: usize) -> Answer {
        Answer::new(self.load, &self.network, prompt, count)
    }

    /// Runs greedy requests together, and checks each reply against a cold start alone.
    #[track_caller]
    pub fn check(&self, engine: &Engine, prompts: &[Prompt], count: usize) -> Vec<Outcome> {
        let outcomes = run_all(engine, prompts.iter().map(|p| prompts::greedy(p.clone(), count)));
        for (prompt, outcome) in prompts.iter().zip(&outcomes) {
            assert_eq!((outcome.reply.len(), &outcome.end), (count, &Some(Ok(Finish::Length))));
            self.answer(prompt, count).assert_starts_with(prompt.tokens.len(), &outcome.reply);
        }
        outcomes
    }
}

/// A request's events, gathered.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub cached: Option<usize>,
    pub scores: Vec<Logprobs>,
    pub kept_by_decoder: Vec<f32>,
    pub kept_by_encoder: Vec<f32>,
    pub reply: Vec<Generated>,
    pub end: Option<Result<Finish, Failure>>,
}

impl Outcome {
    /// Also checks the order of the events.
    pub fn gather(events: &mpsc::Receiver<Event>) -> Self {
        let mut outcome = Self::default();
        loop {
            let event = match events.recv_timeout(PATIENCE) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return outcome,
                event => event.unwrap(),
            };
            assert_eq!(outcome.end, None, "an event follows the last");
            let starts = matches!(event, Event::Started { .. });
            assert!(starts == outcome.cached.is_none() || matches!(event, Event::Failed(_)));
            match event {
                Event::Started { cached_tokens } => outcome.cached = Some(cached_tokens),
                Event::PromptLogprobs(scores) => outcome.scores.extend(scores),
                Event::Kept { program: ProgramId::DECODER, values } => {
                    outcome.kept_by_decoder.extend(&values[0]);
                }
                Event::Kept { values, .. } => outcome.kept_by_encoder.extend(&values[0]),
                Event::Token(generated) => outcome.reply.push(generated),
                Event::Finished(finish) => outcome.end = Some(Ok(finish)),
                Event::Failed(failure) => outcome.end = Some(Err(failure)),
            }
        }
    }

    pub fn tokens(&self) -> Vec<TokenId> {
        self.reply.iter().map(|generated| generated.token).collect()
    }
}

pub fn channel() -> (Sink, mpsc::Receiver<Event>) {
    let (sender, receiver) = mpsc::channel();
    (Box::new(move |event| drop(sender.send(event))), receiver)
}

pub fn run(engine: &Engine, request: Request) -> Outcome {
    run_all(engine, [request]).remove(0)
}

pub fn run_all(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Outcome> {
    let with_sink = |request| {
        let (sink, events) = channel();
        ((request, sink), events)
    };
    let (requests, events): (Vec<_>, Vec<_>) = requests.into_iter().map(with_sink).unzip();
    let _tickets = engine.submit_all(requests).unwrap();
    events.iter().map(Outcome::gather).collect()
}

/// Cancels the request on the engine's own thread, at the first event that passes the test.
pub fn run_until(
    engine: &Engine,
    request: Request,
    mut test: impl FnMut(&Event) -> bool + Send + 'static,
) -> Outcome {
    let ticket = Arc::new(Mutex::new(None::<Ticket>));
    let ((mut forward, events), held) = (channel(), ticket.clone());
    let sink = move |event| {
        held.lock().unwrap().take_if(|_| test(&event));
        forward(event);
    };
    let mut place = ticket.lock().unwrap();
    *place = Some(engine.submit(request, Box::new(sink)).unwrap());
    drop(place);
    Outcome::gather(&events)
}

pub fn rows(log: &Log) -> Vec<usize> {
    log.lock().unwrap().iter().map(|(step, _)| step.tokens.len()).collect()
}

/// How many rows took a token that the host had not seen.
pub fn overlapped_rows(log: &Log) -> usize {
    let log = log.lock().unwrap();
    let tokens = log.iter().flat_map(|(step, _)| &step.tokens);
    tokens.filter(|token| matches!(token, Token::Picked(_))).count()
}
