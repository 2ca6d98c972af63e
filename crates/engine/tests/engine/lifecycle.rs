//! Refusals, failures, rest and shutdown.

use crate::support::networks::{DENSE, Layer, VOCABULARY};
use crate::support::prompts::{greedy, picture, recording, tokens};
use crate::support::spy::Call;
use crate::support::{Outcome, PATIENCE, Setup, channel, reference, run, run_all};
use kiln_engine::{Engine, Positions, Refusal, Request, StartError, Stopped};
use kiln_program::{Error, TokenId};
use std::sync::mpsc;

/// An engine whose steps wait until the sender is dropped.
fn gated(setup: &Setup) -> (Engine, mpsc::Sender<()>) {
    let (gate, opened) = mpsc::channel();
    let engine = setup.start_with(setup.needs().most, None, move |call| {
        if let Call::Forward(..) = call {
            opened.recv().ok();
        }
        Ok(())
    });
    (engine, gate)
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let engine = Setup::new(&[Layer::Media, Layer::Full], false).start();
    let refusal = |change: fn(&mut Request)| {
        let mut request = greedy(tokens(1, 100), 5);
        change(&mut request);
        engine.submit(request, channel().0).err().unwrap()
    };
    let too_long = Refusal::TooLong { tokens: 256, context: 256 };
    assert_eq!(refusal(|r| r.prompt.tokens = tokens(1, 256)), too_long);
    let unknown = |field| Refusal::BadToken { field, token: 70, vocabulary: VOCABULARY };
    assert_eq!(refusal(|r| r.prompt.tokens[9] = TokenId(70)), unknown("prompt"));
    assert_eq!(refusal(|r| r.sampling.logit_bias = vec![(70, 1.0)]), unknown("logit_bias"));
    assert_eq!(refusal(|r| r.sampling.top_p = f32::NAN).to_string(), "top_p must be from 0 to 1");
    let bad_prompts: [fn(&mut Request); 7] = [
        |r| r.prompt.tokens.clear(),
        |r| r.prompt.snapshot_points = vec![101],
        |r| r.prompt.media = vec![picture(1, 90..101, false)],
        |r| r.prompt.media = vec![picture(1, 0..10, false), picture(2, 9..20, false)],
        |r| r.prompt.media = vec![picture(1, 0..65, true)],
        |r| r.prompt.positions = Some(Positions { prompt: [].into(), next: 0 }),
        |r| r.prompt.source = Some(recording(1, false)),
    ];
    assert!(bad_prompts.map(refusal).iter().all(|r| matches!(r, Refusal::BadPrompt(_))));
    assert_eq!(run(&engine, greedy(tokens(1, 256), 0)).cached, Some(0));
}

#[test]
fn a_full_queue_refuses_until_there_is_room() {
    let mut setup = Setup::new(DENSE, false);
    (setup.limits.sequences, setup.options.queue_limit) = (1, 2);
    let (engine, gate) = gated(&setup);
    let submit = || {
        let (sink, events) = channel();
        engine.submit(greedy(tokens(1, 5), 2), sink).map(|ticket| (ticket, events))
    };
    let queued = [(); 3].map(|()| submit().unwrap());
    assert!(matches!(submit(), Err(Refusal::QueueFull { .. })));
    let stats = engine.stats();
    assert_eq!(stats.running + stats.waiting, 3);
    drop(gate);
    assert!(queued.iter().all(|(_, events)| Outcome::gather(events).reply.len() == 2));
    assert_eq!(run_all(&engine, (0..9).map(|_| greedy(tokens(1, 5), 2))).len(), 9);
}

#[test]
fn callers_with_many_choices_leave_room_for_those_with_one() {
    let mut setup = Setup::new(DENSE, false);
    (setup.limits.sequences, setup.options.queue_limit) = (1, 17);
    let (engine, gate) = gated(&setup);
    let submit = |choices| {
        let choice = |_| (greedy(tokens(1, 5), 2), channel().0);
        engine.submit_all((0..choices).map(choice).collect())
    };
    let outcomes = [9, 9, 7, 2, 1, 1, 1].map(submit);
    let taken = outcomes.each_ref().map(Result::is_ok);
    drop(gate);
    assert_eq!(taken, [true, false, true, false, true, true, false]);
}

#[test]
fn a_device_failure_or_a_panic_ends_every_request_with_its_cause() {
    let causes = [Stopped::Device("lost".into()), Stopped::Panic("lost".into())];
    for (mut setup, cause) in Setup::each(&[DENSE]).zip(causes) {
        setup.limits.sequences = 1;
        let (mut steps, panics) = (0, matches!(cause, Stopped::Panic(_)));
        let engine = setup.start_with(setup.needs().most, None, move |call| {
            steps += usize::from(matches!(call, Call::Forward(..)));
            assert!(steps < 4 || !panics, "lost");
            if steps < 4 { Ok(()) } else { Err(Error::Device("lost".into())) }
        });
        assert_eq!(engine.health(), Ok(()));
        for outcome in run_all(&engine, [1, 2].map(|seed| greedy(tokens(seed, 5), 9))) {
            assert_eq!(outcome.end, Some(Err(cause.clone().into())));
        }
        assert_eq!(engine.health(), Err(cause.clone()));
        assert_eq!(engine.finish_profile(), Err(cause.clone()));
        assert_eq!(engine.submit(greedy(tokens(1, 5), 1), channel().0).err(), Some(cause.into()));
    }
}

#[test]
fn a_sink_that_panics_is_cancelled() {
    let setup = Setup::new(DENSE, true);
    let engine = setup.start();
    let _ticket = engine.submit(greedy(tokens(1, 5), 200), Box::new(|_| panic!("gone"))).unwrap();
    setup.check(&engine, &[tokens(2, 5).into()], 5);
    assert_eq!((engine.stats().running, engine.stats().generated_tokens), (0, 5));
}

#[test]
fn shutdown_fails_what_is_unfinished() {
    let engine = Setup::new(DENSE, true).start();
    let (handle, (mut forward, events)) = (engine.clone(), channel());
    let sink = move |event| {
        handle.shutdown();
        forward(event);
    };
    let _ticket = engine.submit(greedy(tokens(1, 5), 200), Box::new(sink)).unwrap();
    assert_eq!(Outcome::gather(&events).end, Some(Err(Stopped::Shutdown.into())));
    assert_eq!(engine.health(), Err(Stopped::Shutdown));
}

#[test]
fn an_idle_engine_rests_and_a_dropped_one_frees_its_backend() {
    let (setup, (sender, calls)) = (Setup::new(DENSE, true), mpsc::channel());
    let engine = setup.start_with(setup.needs().most, None, move |call| {
        sender.send(matches!(call, Call::Rest)).unwrap();
        Ok(())
    });
    assert_eq!(calls.recv_timeout(PATIENCE), Ok(true));
    drop(engine);
    assert_eq!(calls.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_profile_covers_the_steps_between_its_calls() {
    let engine = Setup::new(DENSE, true).start();
    run(&engine, greedy(tokens(1, 5), 3));
    engine.start_profile();
    run(&engine, greedy(tokens(2, 5), 7));
    assert_eq!(engine.finish_profile().unwrap()[0].calls, 7);
}

#[test]
fn a_cache_below_the_least_is_refused() {
    let Setup { network, limits, options, .. } = &Setup::new(DENSE, false);
    let capacity = kiln_program::Capacity { pages: vec![15], ..Default::default() };
    let backend = reference(network, limits, &capacity);
    let started = Engine::start(backend, network, *limits, capacity, *options, Vec::new(), None);
    assert!(matches!(started, Err(StartError::Capacity { least, .. }) if least.pages == [16]));
}
