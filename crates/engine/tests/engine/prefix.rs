//! Prefix reuse, on every kind of cache.

use crate::support::fake::fake;
use crate::support::networks::{DENSE, HYBRID, TEXT_KINDS, WINDOWED};
use crate::support::prompts::{greedy, tokens};
use crate::support::{Setup, rows, run_until};
use kiln_engine::{Engine, Event, Prompt};
use kiln_program::{Capacity, TokenId};

/// A system prompt of 50 tokens, those turns, and a generation prompt of 5.
fn chat(turns: &[&[TokenId]]) -> Prompt {
    let messages = [tokens(0, 50), turns.concat()].concat();
    let snapshot_points = vec![50, messages.len()];
    Prompt { snapshot_points, ..[messages, tokens(1, 5)].concat().into() }
}

/// How many tokens were cached, and the reply, which equals that of a cold start.
#[track_caller]
fn ask(setup: &Setup, engine: &Engine, prompt: Prompt, count: usize) -> (usize, Vec<TokenId>) {
    let outcome = setup.check(engine, &[prompt], count).remove(0);
    (outcome.cached.unwrap(), outcome.tokens())
}

#[test]
fn later_turns_and_conversations_resume_at_the_last_shared_page() {
    for setup in Setup::each(&TEXT_KINDS) {
        let (engine, question) = (setup.start(), tokens(2, 40));
        let (cached, reply) = ask(&setup, &engine, chat(&[&question]), 40);
        assert_eq!(cached, 0);
        let kept = chat(&[&question, &tokens(1, 5), &reply, &tokens(3, 20)]);
        assert_eq!(ask(&setup, &engine, kept, 5).0, 128);
        // A template that rewrites the reply parts from the first turn after the last message.
        let rewritten = chat(&[&question, &tokens(4, 30)]);
        assert_eq!(ask(&setup, &engine, rewritten, 5).0, 80);
        assert_eq!(ask(&setup, &engine, chat(&[&tokens(5, 30)]), 5).0, 48);
        assert_eq!(engine.stats().cached_tokens, 128 + 80 + 48);
    }
}

#[test]
fn a_repeated_prompt_computes_its_last_page() {
    for setup in Setup::each(&TEXT_KINDS) {
        let engine = setup.start();
        let cached = [0; 2].map(|_| ask(&setup, &engine, tokens(1, 96).into(), 40).0);
        assert_eq!(cached, [0, 80]);
    }
}

#[test]
fn a_snapshot_is_left_where_prompts_part() {
    for setup in Setup::each(&[HYBRID, WINDOWED]) {
        let engine = setup.start();
        let prompt = |seed| [tokens(0, 20), tokens(seed, 150)].concat().into();
        assert_eq!([1, 2, 3].map(|seed| ask(&setup, &engine, prompt(seed), 20).0), [0, 0, 16]);
    }
}

#[test]
fn a_long_prompt_leaves_snapshots_on_the_way() {
    let mut setup = Setup { load: fake, ..Setup::new(HYBRID, false) };
    (setup.limits.context, setup.limits.step_rows, setup.options.prefill_rows) = (4500, 64, 64);
    let engine = setup.start();
    ask(&setup, &engine, tokens(0, 4400).into(), 1);
    assert_eq!(ask(&setup, &engine, [tokens(0, 4200), tokens(1, 9)].concat().into(), 1).0, 4096);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    for setup in Setup::each(&TEXT_KINDS) {
        let (engine, log) = setup.start_logged(None);
        let prompt = |seed| [tokens(0, 100), tokens(seed, 30)].concat().into();
        setup.check(&engine, &[1, 2, 3, 1].map(prompt), 1);
        assert_eq!(rows(&log).iter().sum::<usize>(), 130 + 2 * (130 - 96) + (130 - 128));
    }
}

#[test]
fn a_cancelled_prefill_carries_on() {
    for setup in Setup::each(&TEXT_KINDS) {
        let engine = setup.start();
        let cancelled = run_until(&engine, greedy(tokens(1, 200), 5), |_| true);
        assert_eq!((cancelled.reply.len(), cancelled.end), (0, None));
        assert_eq!(ask(&setup, &engine, tokens(1, 200).into(), 5).0, 32);
    }
}

#[test]
fn a_reply_that_is_cancelled_past_a_stop_string_stays_cached() {
    for setup in Setup::each(&TEXT_KINDS) {
        let (engine, mut events) = (setup.start(), 0);
        let outcome = run_until(&engine, greedy(tokens(1, 20), 200), move |event| {
            events += usize::from(matches!(event, Event::Token(_)));
            events == 62
        });
        let next_turn = [&tokens(1, 20), &outcome.tokens()[..58], &tokens(2, 20)].concat();
        assert_eq!(ask(&setup, &engine, next_turn.into(), 5).0, 64);
    }
}

#[test]
fn the_system_prompt_outlives_older_turns_when_slots_are_few() {
    let mut setup = Setup::new(HYBRID, false);
    setup.capacity = |needs| Capacity { slots: 5, ..needs.most };
    let engine = setup.start();
    for turn in 1..8 {
        ask(&setup, &engine, chat(&[&tokens(2, 24 * turn)]), 20);
    }
    assert_eq!(ask(&setup, &engine, chat(&[&tokens(3, 9)]), 1).0, 48);
}

#[test]
fn the_least_recently_used_pages_go_first() {
    let mut setup = Setup::new(DENSE, false);
    setup.capacity = |needs| needs.least;
    let engine = setup.start();
    let cached = [1, 2, 1, 3, 1, 2].map(|seed| ask(&setup, &engine, tokens(seed, 113).into(), 1).0);
    assert_eq!(cached, [0, 0, 112, 0, 112, 16]);
}

#[test]
fn nothing_is_shared_with_the_cache_off() {
    for mut setup in Setup::each(&[DENSE, HYBRID]) {
        setup.options.prefix_cache = false;
        let engine = setup.start();
        for _ in 0..2 {
            setup.check(&engine, &[tokens(1, 60).into(), tokens(1, 60).into()], 3);
        }
        let stats = engine.stats();
        assert_eq!((stats.cached_tokens, stats.pages.cached, stats.slots.cached), (0, 0, 0));
    }
}
