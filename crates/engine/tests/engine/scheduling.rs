//! The same results alone, batched, chunked and after preemption, and how steps are shared.

use crate::support::networks::{DENSE, HYBRID, ONLY_WINDOWS, TEXT_KINDS, WIDTH};
use crate::support::oracle::assert_near;
use crate::support::prompts::{greedy, tokens};
use crate::support::{Setup, overlapped_rows, rows, run, run_all};
use kiln_engine::{Finish, Prompt, Request};
use kiln_program::Capacity;

fn crowd() -> Vec<Prompt> {
    [1, 15, 16, 17, 40, 90, 133, 64, 7, 48]
        .map(|length| tokens(length as u64, length).into())
        .into()
}

#[test]
fn a_crowd_gets_the_bits_that_each_gets_alone() {
    for setup in Setup::each(&TEXT_KINDS) {
        let together = setup.check(&setup.start(), &crowd(), 20);
        for (prompt, together) in crowd().into_iter().zip(together) {
            assert_eq!(run(&setup.start(), greedy(prompt, 20)), together);
        }
    }
}

#[test]
fn preemption_changes_no_result() {
    for mut setup in Setup::each(&TEXT_KINDS) {
        setup.capacity = |needs| Capacity { slots: 4 * needs.least.slots, ..needs.least };
        let engine = setup.start();
        let prompts: Vec<_> = (0..6).map(|seed| tokens(seed, 3).into()).collect();
        setup.check(&engine, &prompts, 110);
        let stats = engine.stats();
        assert!(stats.preemptions > 0);
        assert_eq!((stats.running, stats.pages.used, stats.slots.used), (0, 0, 0));
        assert_eq!((stats.prompt_tokens, stats.generated_tokens), (18, 660));
    }
}

#[test]
fn the_least_capacity_serves_a_full_context() {
    for mut setup in Setup::each(&TEXT_KINDS) {
        setup.capacity = |needs| needs.least;
        setup.options.prefill_rows = setup.limits.step_rows;
        let engine = setup.start();
        setup.check(&engine, &[tokens(1, 200).into(), tokens(1, 200).into()], 56);
        let clamped = run(&engine, greedy(tokens(1, 250), usize::MAX));
        assert_eq!((clamped.reply.len(), clamped.end), (6, Some(Ok(Finish::Length))));
    }
}

#[test]
fn windows_need_no_more_pages_in_a_longer_context() {
    let mut setup = Setup::new(ONLY_WINDOWS, false);
    let short = setup.needs().least;
    setup.limits.context *= 4;
    assert_eq!(setup.needs().least, short);
    setup.capacity = |needs| needs.least;
    setup.check(&setup.start(), &[tokens(1, 600).into()], 100);
}

#[test]
fn plain_decoding_overlaps_and_reads_nothing_back() {
    let (engine, log) = Setup::new(DENSE, true).start_logged(None);
    run(&engine, Request { logprobs: None, ..greedy(tokens(1, 10), 6) });
    assert_eq!((rows(&log), overlapped_rows(&log)), (vec![10, 1, 1, 1, 1, 1], 5));
    for pick in log.lock().unwrap().iter().flat_map(|(_, picks)| picks) {
        assert!(!pick.return_logits && pick.edits.is_empty() && pick.sampling.is_none());
    }
}

#[test]
fn a_short_prompt_passes_a_long_one_whose_chunks_then_shrink() {
    let (engine, log) = Setup::new(DENSE, false).start_logged(None);
    run_all(&engine, [greedy(tokens(1, 150), 1), greedy(tokens(2, 5), 3)]);
    assert_eq!(rows(&log), [35 + 5, 20 + 1, 20 + 1, 40, 35]);
}

#[test]
fn a_cached_prompt_is_still_scored_and_kept_in_full() {
    for setup in Setup::each(&[DENSE, HYBRID]) {
        let (engine, prompt) = (setup.start(), Prompt::from(tokens(1, 70)));
        let answer = setup.answer(&prompt, 2);
        setup.check(&engine, std::slice::from_ref(&prompt), 2);
        for count in [0, 2] {
            let request = greedy(prompt.clone(), count);
            let request = Request { prompt_logprobs: Some(3), keep_prompt: true, ..request };
            let outcome = run(&engine, request);
            assert_eq!(
                (outcome.scores.len(), outcome.tokens()),
                (69, answer.tokens[..count].into())
            );
            assert_eq!((answer.kept.len(), &outcome.kept_by_decoder), (70 * WIDTH, &answer.kept));
            for (index, score) in (1..).zip(&outcome.scores) {
                assert_near(score.logprob, answer.logprob(index, prompt.tokens[index]));
                let mut logits: Vec<_> = answer.logits[index - 1].iter().zip(0..).collect();
                logits.sort_by(|a, b| b.0.total_cmp(a.0));
                assert!(score.top.iter().map(|t| t.0.0).eq(logits[..3].iter().map(|l| l.1)));
                assert_near(score.top[2].1, answer.logprob(index, score.top[2].0));
            }
        }
    }
}
