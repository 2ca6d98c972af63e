//! End tokens, constraints, processors and samplers, through the whole engine.

use crate::support::networks::{DENSE, VOCABULARY};
use crate::support::prompts::{greedy, tokens};
use crate::support::{Setup, overlapped_rows, run, run_all};
use kiln_engine::{Constraint, Failure, Finish, LogitsProcessor, Progress, Request, Sampling};
use kiln_program::TokenId;
use std::sync::Arc;

/// Allows only tokens with a remainder that counts up, and does `at_end` after so many.
pub struct Counting {
    pub count: usize,
    pub end: usize,
    pub at_end: fn() -> Result<Progress, String>,
}

impl Counting {
    pub fn until(
        end: usize,
        at_end: fn() -> Result<Progress, String>,
    ) -> Option<Box<dyn Constraint>> {
        Some(Box::new(Self { count: 0, end, at_end }))
    }
}

impl Constraint for Counting {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        Ok(Some(Arc::new([0x1111_1111 << (self.count % 4)])))
    }

    fn accept(&mut self, token: TokenId) -> Result<Progress, String> {
        assert!(token.index() < 32 && token.index() % 4 == self.count % 4);
        self.count += 1;
        if self.count == self.end { (self.at_end)() } else { Ok(Progress::Open) }
    }
}

/// Leaves only the token whose id is the length of the reply.
struct Numbering;

impl LogitsProcessor for Numbering {
    fn process(&mut self, generated: &[TokenId], logits: &mut [f32]) {
        logits.fill(f32::NEG_INFINITY);
        logits[generated.len()] = 0.0;
    }
}

pub fn sampled(seed: u64, change: impl Fn(&mut Sampling)) -> Request {
    let mut sampling = Sampling::default();
    change(&mut sampling);
    Request { sampling, seed, ..greedy(tokens(1, 20), 30) }
}

#[test]
fn an_end_token_ends_the_reply_but_not_before_min_tokens() {
    for setup in Setup::each(&[DENSE]) {
        let engine = setup.start();
        let request = |min_tokens| {
            let request = sampled(0, |sampling| sampling.logit_bias = vec![(7, 100.0)]);
            Request { min_tokens, end_tokens: vec![TokenId(3), TokenId(7)], ..request }
        };
        for (outcome, length) in run_all(&engine, [request(0), request(5)]).into_iter().zip([0, 5])
        {
            assert_eq!(outcome.reply.len(), length);
            assert!(matches!(outcome.end, Some(Ok(Finish::EndToken(end))) if end.token.0 == 7));
        }
        assert_eq!(engine.stats().generated_tokens, 1 + 6);
    }
}

#[test]
fn a_mask_applies_on_the_device_and_keeps_the_overlap() {
    let (engine, log) = Setup::new(DENSE, true).start_logged(None);
    let constraint = Counting::until(12, || Ok(Progress::Complete));
    let outcome = run(&engine, Request { constraint, logprobs: None, ..sampled(1, |_| ()) });
    assert_eq!((outcome.reply.len(), outcome.end), (12, Some(Ok(Finish::Complete))));
    assert_eq!(overlapped_rows(&log), 12);
    assert!(log.lock().unwrap().iter().flat_map(|(_, picks)| picks).all(|p| !p.return_logits));
}

#[test]
fn min_tokens_gives_way_to_a_mask_that_allows_only_the_end() {
    let end_tokens = (0..VOCABULARY as u32).filter(|t| t % 4 == 1).map(TokenId).collect();
    let constraint = Counting::until(9, || Ok(Progress::Open));
    let request = Request { constraint, end_tokens, min_tokens: 5, ..sampled(1, |_| ()) };
    let outcome = run(&Setup::new(DENSE, true).start(), request);
    assert!(outcome.reply.len() == 1 && matches!(outcome.end, Some(Ok(Finish::EndToken(_)))));
}

#[test]
fn a_constraint_that_fails_or_panics_ends_only_its_request() {
    for setup in Setup::each(&[DENSE]) {
        let engine = setup.start();
        let broken =
            |at_end| Request { constraint: Counting::until(3, at_end), ..sampled(1, |_| ()) };
        let requests =
            [broken(|| Err("stuck".into())), broken(|| panic!("stuck")), sampled(1, |_| ())];
        let outcomes = run_all(&engine, requests);
        for outcome in &outcomes[..2] {
            assert_eq!(outcome.end, Some(Err(Failure::Request("stuck".into()))));
        }
        assert_eq!(outcomes[2].reply, run(&engine, sampled(1, |_| ())).reply);
    }
}

#[test]
fn a_processor_sees_the_reply_and_leaves_logprobs_raw() {
    for setup in Setup::each(&[DENSE]) {
        let request = Request { processor: Some(Box::new(Numbering)), ..sampled(1, |_| ()) };
        let outcome = run(&setup.start(), request);
        assert!(outcome.tokens().into_iter().eq((0..30).map(TokenId)));
        let expected = setup.answer(&tokens(1, 20).into(), 1).logprob(20, TokenId(0));
        crate::support::oracle::assert_near(
            outcome.reply[0].logprobs.as_ref().unwrap().logprob,
            expected,
        );
    }
}

#[test]
fn a_seed_gives_one_reply_whatever_the_company_or_backend() {
    let requests = || {
        [
            sampled(1, |_| ()),
            sampled(2, |_| ()),
            sampled(1, |s| (s.top_k, s.repetition_penalty) = (9, 1.5)),
            sampled(1, |s| (s.mirostat_mode, s.mirostat_tau) = (2, 2.0)),
            sampled(1, |s| (s.xtc_probability, s.dry_multiplier) = (0.5, 1.0)),
        ]
    };
    let alone = requests().map(|request| run(&Setup::new(DENSE, false).start(), request).reply);
    let together = run_all(&Setup::new(DENSE, true).start(), requests());
    assert!(together.iter().map(|outcome| &outcome.reply).eq(&alone));
    assert!(alone[1..].iter().all(|reply| *reply != alone[0]));
}
