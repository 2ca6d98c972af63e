//! Drafts change how many steps a reply takes, and nothing else.

use crate::constraints::{Counting, sampled};
use crate::support::fake::fake;
use crate::support::networks::{self, DENSE, HYBRID, TEXT_KINDS, VOCABULARY, WINDOWED};
use crate::support::prompts::{greedy, tokens};
use crate::support::spy::Call;
use crate::support::{Setup, overlapped_rows, reference, rows, run, run_all};
use kiln_engine::{
    BreakEven, Draft, Drafter, Engine, ModelDrafter, NgramDrafter, Progress, Request, RequestId,
    StartError,
};
use kiln_program::pick::Edit;
use kiln_program::{Backend, MAX_TENTATIVE, Result, Token, TokenId};

/// Drafts whatever a function of the history says comes next.
pub struct Scripted<F>(pub F);

impl<F: FnMut(RequestId, usize) -> TokenId + Send> Drafter for Scripted<F> {
    fn confidence(&mut self, _: RequestId, _: &[TokenId]) -> f32 {
        0.9
    }

    fn draft(&mut self, _: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        for Draft { request, history, wanted, tokens, .. } in drafts {
            tokens.extend((history.len()..).take(*wanted).map(|index| self.0(*request, index)));
        }
        Ok(())
    }

    fn forget(&mut self, _: RequestId) {}
}

/// Knows the reply to a prompt of 20 tokens, but is wrong at every index that `period` divides.
fn knowing(reply: Vec<TokenId>, period: usize) -> Option<Box<dyn Drafter>> {
    Some(Box::new(Scripted(move |_, index: usize| {
        let error = u32::from(index.is_multiple_of(period));
        TokenId((reply.get(index - 20).map_or(0, |token| token.0) + error) % VOCABULARY as u32)
    })))
}

pub fn model(draft: &Setup, target: &Setup) -> Result<Box<dyn Drafter>, StartError> {
    let (Setup { network, limits, .. }, needs) = (draft, draft.needs());
    // The least has no room for a snapshot to write.
    let capacity = if draft.disk.is_some() { needs.most } else { needs.least };
    let backend = reference(network, limits, &capacity);
    Ok(Box::new(ModelDrafter::new(
        backend,
        network,
        *limits,
        &capacity,
        &target.network,
        draft.disk.clone(),
    )?))
}

fn acceptance(engine: &Engine) -> (u64, u64) {
    (engine.stats().accepted_tokens, engine.stats().drafted_tokens)
}

#[test]
fn greedy_replies_are_the_same_with_drafts_that_are_right_mixed_or_wrong() {
    for setup in Setup::each(&TEXT_KINDS) {
        let reply = setup.answer(&tokens(1, 20).into(), 100).tokens;
        let [right, mixed, wrong] = [1000, 4, 1].map(|period| {
            let (engine, _) = setup.start_logged(knowing(reply.clone(), period));
            setup.check(&engine, &[tokens(1, 20).into()], 100);
            let counts = acceptance(&engine);
            // What the drafts left in the cache is as good as computed alone.
            let next_turn = [tokens(1, 20), reply.clone(), tokens(2, 9)].concat().into();
            assert_eq!(setup.check(&engine, &[next_turn], 1)[0].cached, Some(112));
            counts
        });
        assert!(right.0 == right.1 && right.0 > 80, "{right:?}");
        assert!(0 < mixed.0 && mixed.0 < mixed.1, "{mixed:?}");
        assert!(wrong.0 == 0 && wrong.1 > 0, "{wrong:?}");
    }
}

#[test]
fn drafts_work_with_samplers_constraints_and_end_tokens() {
    let requests: [fn() -> Request; 5] = [
        || sampled(1, |s| (s.temperature, s.top_p) = (0.7, 0.9)),
        || sampled(2, |s| (s.repetition_penalty, s.frequency_penalty) = (1.3, 0.5)),
        || sampled(3, |s| (s.mirostat_mode, s.dry_multiplier) = (2, 1.0)),
        || Request {
            constraint: Counting::until(21, || Ok(Progress::Complete)),
            ..sampled(4, |_| ())
        },
        || Request { end_tokens: tokens(9, 20), min_tokens: 13, ..sampled(5, |_| ()) },
    ];
    for setup in Setup::each(&[HYBRID]) {
        for request in requests {
            let plain = run(&setup.start(), request());
            let (engine, _) = setup.start_logged(knowing(plain.tokens(), 7));
            assert_eq!(run(&engine, request()), plain);
            assert!(acceptance(&engine).0 > 5);
        }
    }
}

/// Pearson's statistic for the second token of many sampled replies, against the model's own
/// probabilities. With `forced`, the backend agrees with every drafted token.
fn chi_squared(forced: bool) -> f32 {
    const REPLIES: u64 = 3000;
    let mut setup =
        Setup { network: networks::build(DENSE, 6).unwrap(), ..Setup::new(DENSE, false) };
    setup.limits.sequences = 1;
    let prompt = [1, 4, 2].map(TokenId).to_vec();
    let mut drafted = None;
    let hook = move |call: Call| {
        match (call, drafted) {
            (Call::Forward(_, step), _) => drafted = step.outputs.get(1).map(|_| step.tokens[1]),
            (Call::Pick(picks), Some(Token::Known(token))) if forced => {
                picks[0].edits = vec![Edit { token, penalty: 1.0, offset: 100.0 }];
            }
            _ => {}
        }
        Ok(())
    };
    let drafter = Scripted(|request: RequestId, _| TokenId(request.0 as u32 % 6));
    let engine = setup.start_with(setup.needs().most, Some(Box::new(drafter)), hook);
    let request =
        |seed| Request { prompt: prompt.clone().into(), max_tokens: 3, seed, ..Request::default() };
    let outcomes = run_all(&engine, (0..REPLIES).map(request));
    assert!(acceptance(&engine).0 > REPLIES / 10 && acceptance(&engine).1 == REPLIES);

    let term = |second: TokenId| {
        let joint = |first| {
            let answer = setup.answer(&[&prompt[..], &[first]].concat().into(), 1);
            (answer.logprob(3, first) + answer.logprob(4, second)).exp()
        };
        let expected = REPLIES as f32 * (0..6).map(TokenId).map(joint).sum::<f32>();
        let found = outcomes.iter().filter(|outcome| outcome.reply[1].token == second).count();
        (found as f32 - expected).powi(2) / expected
    };
    (0..6).map(TokenId).map(term).sum()
}

#[test]
fn the_sampled_distribution_is_unchanged_unless_drafts_are_always_accepted() {
    // One in a thousand exceeds this, with five degrees of freedom.
    const CRITICAL: f32 = 20.5;
    let [checked, forced] = [false, true].map(chi_squared);
    assert!(checked < CRITICAL && forced > CRITICAL, "{checked} and {forced}");
}

#[test]
fn drafts_shrink_with_misses_and_with_load() {
    let mut setup = Setup { load: fake, ..Setup::new(DENSE, false) };
    (setup.limits.sequences, setup.limits.output_rows, setup.limits.step_rows) = (32, 300, 300);
    let reply = setup.answer(&tokens(1, 20).into(), 200).tokens;
    let longest_span = |period, requests| {
        let (engine, log) = setup.start_logged(knowing(reply.clone(), period));
        run_all(&engine, (0..requests).map(|_| greedy(tokens(1, 20), 200)));
        let log = log.lock().unwrap();
        let full = log.iter().filter(|(step, _)| step.sequences.len() == requests).skip(5);
        let longest = full.flat_map(|(step, _)| &step.sequences).map(|s| s.rows.len()).max();
        (longest.unwrap(), acceptance(&engine).1)
    };
    assert_eq!(longest_span(1000, 1).0, 9);
    assert!(longest_span(1000, 32).0 < 4);
    assert!(longest_span(1, 1).1 < 50);
}

#[test]
fn a_lookup_with_no_match_keeps_the_overlap() {
    let setup = Setup { load: fake, ..Setup::new(DENSE, true) };
    let (engine, log) = setup.start_logged(Some(Box::new(NgramDrafter::default())));
    setup.check(&engine, &[tokens(1, 20).into()], 30);
    assert_eq!((overlapped_rows(&log), acceptance(&engine)), (29, (0, 0)));
}

#[test]
fn a_lookup_speeds_through_a_repeat() {
    for setup in Setup::each(&[HYBRID]) {
        let (engine, log) = setup.start_logged(Some(Box::new(NgramDrafter::default())));
        let cycle = || Request {
            constraint: Counting::until(0, || Ok(Progress::Open)),
            max_tokens: 200,
            ..sampled(1, |s| s.logit_bias = (0..4).map(|token| (token, 100.0)).collect())
        };
        assert_eq!(run(&engine, cycle()), run(&setup.start(), cycle()));
        assert!(rows(&log).len() < 40, "{:?}", rows(&log));
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right() {
    for setup in Setup::each(&[DENSE, WINDOWED, HYBRID]) {
        let (engine, _) = setup.start_logged(model(&setup, &setup).ok());
        setup.check(&engine, &[tokens(2, 150).into()], 60);
        let requests = || [1, 2].map(|seed| sampled(seed, |_| ()));
        assert_eq!(run_all(&engine, requests()), run_all(&setup.start(), requests()));
        let (accepted, drafted) = acceptance(&engine);
        assert!(accepted == drafted && drafted > 50, "{accepted} of {drafted}");
    }
}

#[test]
fn a_draft_model_stops_before_a_row_that_cannot_pay() {
    /// Makes two rows free, and the third dearer than a token that is sure to pass.
    struct Priced(Box<dyn Drafter>);
    impl Drafter for Priced {
        fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32 {
            self.0.confidence(request, history)
        }

        fn draft(&mut self, target: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
            let rows = std::array::from_fn(|position| if position == 2 { 1.5 } else { 0.0 });
            for draft in &mut *drafts {
                (draft.wanted, draft.break_even) =
                    (MAX_TENTATIVE, Some(BreakEven { rows, pass: 0.0 }));
            }
            self.0.draft(target, drafts)
        }

        fn forget(&mut self, request: RequestId) {
            self.0.forget(request);
        }
    }
    for setup in Setup::each(&[DENSE]) {
        let drafter = Priced(model(&setup, &setup).unwrap());
        let (engine, _) = setup.start_logged(Some(Box::new(drafter)));
        setup.check(&engine, &[tokens(2, 20).into()], 31);
        // After the first token, each step makes three.
        assert_eq!(acceptance(&engine), (20, 20));
    }
}

#[test]
fn a_draft_cache_too_small_for_all_serves_some() {
    for setup in Setup::each(&[WINDOWED, HYBRID]) {
        let (engine, _) = setup.start_logged(model(&setup, &setup).ok());
        setup.check(&engine, &[1, 2].map(|seed| tokens(seed, 80).into()), 176);
        let (accepted, drafted) = acceptance(&engine);
        assert!(accepted == drafted && drafted > 100, "{accepted} of {drafted}");
    }
}

#[test]
fn an_unrelated_draft_model_changes_nothing() {
    let (target, draft) = (Setup::new(WINDOWED, true), Setup::new(HYBRID, false));
    let (engine, _) = target.start_logged(model(&draft, &target).ok());
    target.check(&engine, &[tokens(1, 100).into()], 156);
    let (accepted, drafted) = acceptance(&engine);
    assert!(accepted < drafted, "{accepted} of {drafted}");
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused() {
    let draft = Setup { network: networks::build(DENSE, 64).unwrap(), ..Setup::new(DENSE, false) };
    let refusal = model(&draft, &Setup::new(DENSE, false));
    assert!(matches!(refusal, Err(StartError::DraftVocabulary { draft: 64, target: 70 })));
}
