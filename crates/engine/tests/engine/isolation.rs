//! One request's slow grammar, slow reader, many choices or broken logits leave the others alone.

use crate::constraints::{Counting, sampled};
use crate::speculation::Scripted;
use crate::support::networks::{DENSE, HYBRID, VOCABULARY, WIDTH, WINDOWED};
use crate::support::prompts::{greedy, picture, tokens};
use crate::support::{Outcome, PATIENCE, Setup, channel, networks::Layer, run};
use kiln_engine::{
    Constraint, ContentHash, Drafter, Event, Failure, Finish, Progress, Prompt, Request, Sink,
};
use kiln_program::{Step, TokenId};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

/// Makes each mask only once the test lets it.
struct Gated {
    inner: Box<dyn Constraint>,
    gate: mpsc::Receiver<()>,
}

impl Constraint for Gated {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.gate.recv_timeout(PATIENCE).unwrap();
        self.inner.mask()
    }

    fn accept(&mut self, token: TokenId) -> Result<Progress, String> {
        self.inner.accept(token)
    }
}

#[test]
fn a_slow_mask_holds_up_only_its_own_request_and_changes_no_token() {
    const LENGTH: usize = 12;
    for (index, mut setup) in Setup::each(&[DENSE, HYBRID, HYBRID]).enumerate() {
        let counting = || Counting::until(LENGTH, || Ok(Progress::Complete));
        let expected =
            run(&setup.start(), Request { constraint: counting(), ..sampled(1, |_| ()) });
        let right = expected.tokens();
        let guess = move |_, index: usize| right[(index - 20).min(LENGTH - 1)];
        let drafter = (index >= 4).then(|| Box::new(Scripted(guess)) as Box<dyn Drafter>);
        setup.options.mask_wait = Duration::from_micros(100);
        let (engine, _) = setup.start_logged(drafter);

        let ((open, gate), (sink, events)) = (mpsc::channel(), channel());
        let constraint = Some(Box::new(Gated { inner: counting().unwrap(), gate }) as _);
        let _ticket = engine.submit(Request { constraint, ..sampled(1, |_| ()) }, sink).unwrap();
        for seed in 0..LENGTH as u64 {
            setup.check(&engine, &[tokens(seed + 2, 20).into()], 5);
            open.send(()).unwrap();
        }
        assert_eq!(Outcome::gather(&events), expected);
    }
}

#[test]
fn a_constraint_decides_how_a_reply_of_the_full_length_ends() {
    let engine = Setup::new(DENSE, true).start();
    let end = |tokens, at_end| {
        let request = Request { constraint: Counting::until(tokens, at_end), ..sampled(1, |_| ()) };
        let outcome = run(&engine, request);
        (outcome.reply.len(), outcome.end.unwrap().unwrap())
    };
    assert_eq!(end(30, || Ok(Progress::Complete)), (30, Finish::Complete));
    assert_eq!(end(31, || Ok(Progress::Complete)), (30, Finish::Length));
    assert_eq!(end(7, || Ok(Progress::Exhausted)), (7, Finish::Length));
}

#[test]
fn a_reply_that_is_not_read_pauses_gives_up_its_seat_and_goes_on_unchanged() {
    for mut setup in Setup::each(&[DENSE, HYBRID, WINDOWED]) {
        setup.limits.sequences = 1;
        let (engine, (sink, events)) = (setup.start(), channel());
        let backlog = engine.backlog(2000);
        let request = Request { backlog: Some(backlog.clone()), ..greedy(tokens(1, 20), 200) };
        let _ticket = engine.submit(request, sink).unwrap();
        setup.check(&engine, &[tokens(2, 20).into()], 50);
        assert!((51..80).contains(&engine.stats().generated_tokens), "{:?}", engine.stats());

        let mut reply = Vec::new();
        while let Ok(event) = events.recv_timeout(PATIENCE) {
            backlog.read(&event);
            reply.extend(if let Event::Token(token) = event { Some(token) } else { None });
        }
        assert_eq!(reply.len(), 200);
        setup.answer(&tokens(1, 20).into(), 200).assert_starts_with(20, &reply);
    }
}

#[test]
fn a_newcomer_does_not_wait_for_the_many_choices_of_another() {
    const LENGTH: usize = 100;
    for (index, mut setup) in Setup::each(&[DENSE, HYBRID, DENSE]).enumerate() {
        // With one seat, it waits for the one choice that has it.
        let has_one_seat = index >= 4;
        setup.limits.sequences = if has_one_seat { 1 } else { 4 };
        let (engine, (sink, newcomer)) = (setup.start(), channel());
        let (tickets, seen) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(0)));
        let (mut late, mut sinks, mut replies) = (Some(sink), Vec::new(), Vec::new());
        for _ in 0..24 {
            let (mut forward, events) = channel();
            let (mut late, engine, tickets, seen) =
                (late.take(), engine.clone(), tickets.clone(), seen.clone());
            let sink: Sink = Box::new(move |event| {
                if let Some(mut late) = late.take_if(|_| matches!(event, Event::Token(_))) {
                    let (watched, seen) = (engine.clone(), seen.clone());
                    let sink = Box::new(move |event| {
                        *seen.lock().unwrap() = watched.stats().generated_tokens as usize;
                        late(event);
                    });
                    tickets.lock().unwrap().push(engine.submit(greedy(tokens(2, 9), 1), sink));
                }
                forward(event);
            });
            sinks.push((greedy(tokens(1, 20), LENGTH), sink));
            replies.push(events);
        }
        let _tickets = engine.submit_all(sinks).unwrap();
        assert_eq!(Outcome::gather(&newcomer).reply.len(), 1);
        let waited = *seen.lock().unwrap();
        assert!(waited <= if has_one_seat { LENGTH + 1 } else { 16 }, "{waited}");
        let answer = setup.answer(&tokens(1, 20).into(), LENGTH);
        for reply in replies.iter().map(|events| Outcome::gather(events).reply) {
            assert_eq!(reply.len(), LENGTH);
            answer.assert_starts_with(20, &reply);
        }
    }
}

#[test]
fn logits_that_are_not_finite_fail_their_request_alone() {
    for setup in Setup::each(&[&[Layer::Media, Layer::Full]]) {
        let mut span = picture(1, 2..6, false);
        let sound = span.jobs[0].step.clone();
        span.jobs[0].step =
            Arc::new(move || Step { inputs: vec![vec![f32::NAN; 4 * WIDTH]], ..sound() });
        let prompt = Prompt { media: vec![span], ..tokens(1, 20).into() };
        let engine = setup.start();
        let plain = || Request { logprobs: None, ..greedy(prompt.clone(), 5) };
        let scored = Request { prompt_logprobs: Some(VOCABULARY), max_tokens: 0, ..plain() };
        for request in [plain(), scored] {
            let outcome = run(&engine, request);
            let Some(Err(Failure::Request(cause))) = outcome.end else { panic!("{outcome:?}") };
            assert!(cause.contains("not finite") && outcome.reply.is_empty(), "{cause}");
        }
        setup.check(&engine, &[tokens(1, 40).into()], 5);
    }
}

#[test]
fn prompts_share_pages_only_under_the_same_salt() {
    for setup in Setup::each(&[DENSE, HYBRID]) {
        let engine = setup.start();
        let cached = |salt: Option<u8>| {
            let salt = salt.map(|byte| ContentHash([byte; 32]));
            run(&engine, greedy(Prompt { salt, ..tokens(1, 70).into() }, 1)).cached.unwrap()
        };
        assert_eq!([None, Some(1), Some(2), Some(1), None].map(cached), [0, 0, 0, 64, 64]);
    }
}
