//! Each sampler, against values worked out from its definition.

use super::filters::Candidates;
use super::{Sampler, Sampling};
use crate::{Logprobs, Request};
use kiln_program::pick::{BANNED, MAX_EDITS, noise_key};
use kiln_program::{Random, TokenId};

/// Its entropy is 1.41502 nats.
const MODEL: [f32; 5] = [0.4, 0.25, 0.2, 0.1, 0.05];

fn settings(change: impl FnOnce(&mut Sampling)) -> Sampling {
    let mut settings = Sampling::default();
    change(&mut settings);
    settings.validate().unwrap();
    settings
}

fn ids(tokens: &[u32]) -> Vec<TokenId> {
    tokens.iter().copied().map(TokenId).collect()
}

fn sampler(sampling: Sampling, prompt: &[TokenId], vocabulary: usize) -> Sampler {
    let mut request = Request { sampling, prompt: prompt.to_vec().into(), ..Request::default() };
    Sampler::new(&mut request, vocabulary)
}

fn filtered(model: [f32; 5], settings: &Sampling, position: u64) -> [f32; 5] {
    let mut candidates =
        Candidates::filtered(&model.map(f32::ln), settings, noise_key(0, position));
    let mut shares = [0.0; 5];
    candidates.distribution().for_each(|(token, share)| shares[token.index()] = share as f32);
    shares
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-5);
    assert!(close && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

/// Checks that the filters leave `MODEL` in proportion to those weights.
#[track_caller]
fn assert_leaves(change: impl FnOnce(&mut Sampling), weights: [f32; 5]) {
    let total: f32 = weights.iter().sum();
    assert_close(&filtered(MODEL, &settings(change), 0), &weights.map(|weight| weight / total));
}

/// Checks what becomes of the logits 2, -2, 1, 0, 4 after that prompt and reply.
#[track_caller]
fn assert_adjusts(change: impl FnOnce(&mut Sampling), prompt: &[u32], reply: &[u32], to: [f32; 5]) {
    let (logits, history) = ([2.0, -2.0, 1.0, 0.0, 4.0], ids(&[prompt, reply].concat()));
    let mut sampler = sampler(settings(change), &ids(prompt), 5);
    if let Some(pick) = sampler.pick(&history, 0) {
        let mut on_device = logits;
        pick.adjust(&mut on_device);
        assert_close(&on_device, &to);
    }
    assert_close(&sampler.adjusted(&history, &logits).unwrap(), &to);
}

#[test]
fn logit_bias_comes_before_the_repetition_penalty() {
    assert_adjusts(|s| s.logit_bias = vec![(1, 6.0)], &[1], &[], [2.0, 4.0, 1.0, 0.0, 4.0]);
    let both = |s: &mut Sampling| (s.logit_bias, s.repetition_penalty) = (vec![(1, 6.0)], 2.0);
    assert_adjusts(both, &[1], &[], [2.0, 2.0, 1.0, 0.0, 4.0]);
}

#[test]
fn the_repetition_penalty_covers_prompt_and_reply_once() {
    assert_adjusts(|s| s.repetition_penalty = 2.0, &[0, 0], &[1], [1.0, -4.0, 1.0, 0.0, 4.0]);
}

#[test]
fn frequency_and_presence_penalties_cover_the_reply() {
    let (prompt, reply) = (&[4, 0], &[0, 0, 0, 2]);
    assert_adjusts(|s| s.frequency_penalty = 0.5, prompt, reply, [0.5, -2.0, 0.5, 0.0, 4.0]);
    assert_adjusts(|s| s.presence_penalty = 0.5, prompt, reply, [1.5, -2.0, 0.5, 0.0, 4.0]);
    let both = |s: &mut Sampling| (s.repetition_penalty, s.presence_penalty) = (2.0, 0.5);
    assert_adjusts(both, prompt, reply, [0.5, -2.0, 0.0, 0.0, 2.0]);
}

#[test]
fn dry_grows_with_the_length_of_the_repeat() {
    // Token 3 would extend a repeat of 0 1 2, token 4 one of 1 2, and token 0 one of 2 alone.
    let (prompt, reply) = (&[0, 1, 2, 3, 1, 2, 4, 2], &[0, 1, 2]);
    let dry = |change: fn(&mut Sampling)| {
        move |s: &mut Sampling| {
            (s.dry_multiplier, s.dry_base) = (0.8, 3.0);
            change(s);
        }
    };
    assert_adjusts(dry(|_| ()), prompt, reply, [2.0, -2.0, 1.0, -2.4, 3.2]);
    assert_adjusts(dry(|s| s.dry_allowed_length = 1), prompt, reply, [1.2, -2.0, 1.0, -7.2, 1.6]);
    assert_adjusts(dry(|s| s.dry_range = 7), prompt, reply, [2.0, -2.0, 1.0, 0.0, 3.2]);
    let broken = dry(|s| s.dry_sequence_breaker_ids = vec![4, 0]);
    assert_adjusts(broken, prompt, reply, [2.0, -2.0, 1.0, -0.8, 4.0]);
    assert_adjusts(dry(|s| s.repetition_penalty = 2.0), prompt, reply, [1.0, -4.0, 0.5, -4.8, 1.6]);
}

#[test]
fn no_repeat_ngram_bans_what_would_complete_one() {
    let (prompt, reply) = (&[0, 1, 2, 3, 1, 4], &[0, 1]);
    assert_adjusts(|s| s.no_repeat_ngram_size = 3, prompt, reply, [2.0, -2.0, BANNED, 0.0, 4.0]);
    assert_adjusts(|s| s.no_repeat_ngram_size = 2, prompt, reply, [2.0, -2.0, BANNED, 0.0, BANNED]);
    assert_adjusts(|s| s.no_repeat_ngram_size = 9, prompt, reply, [2.0, -2.0, 1.0, 0.0, 4.0]);
}

#[test]
fn temperature_comes_first_or_last() {
    assert_leaves(|s| s.temperature = 0.5, MODEL.map(|p| p * p));
    assert_leaves(|s| (s.temperature, s.min_p) = (0.5, 0.45), [1.0, 0.0, 0.0, 0.0, 0.0]);
    let last = |s: &mut Sampling| (s.temperature, s.min_p, s.temperature_last) = (0.5, 0.45, true);
    assert_leaves(last, [0.16, 0.0625, 0.04, 0.0, 0.0]);
}

#[test]
fn dynamic_temperature_follows_the_entropy() {
    // 0.5 + (1.5 - 0.5) * (1.41502 / ln 5)² = 1.27300
    let dynamic =
        |s: &mut Sampling| (s.dynatemp_min, s.dynatemp_max, s.dynatemp_exponent) = (0.5, 1.5, 2.0);
    assert_leaves(dynamic, MODEL.map(|p| p.powf(1.0 / 1.273)));
}

#[test]
fn top_n_sigma_measures_from_the_highest_logit() {
    // The logits are 0, 0.47, 0.69, 1.39 and 2.08 below the highest, and their deviation is 0.816.
    assert_leaves(|s| s.nsigma = 1.0, [0.4, 0.25, 0.2, 0.0, 0.0]);
    assert_leaves(|s| s.nsigma = 1.8, [0.4, 0.25, 0.2, 0.1, 0.0]);
}

#[test]
fn top_k_comes_before_top_p() {
    assert_leaves(|s| s.top_k = 3, [0.4, 0.25, 0.2, 0.0, 0.0]);
    assert_leaves(|s| s.top_p = 0.7, [0.4, 0.25, 0.2, 0.0, 0.0]);
    assert_leaves(|s| s.top_p = 0.0, [0.4, 0.0, 0.0, 0.0, 0.0]);
    assert_leaves(|s| (s.top_k, s.top_p) = (3, 0.7), [0.4, 0.25, 0.0, 0.0, 0.0]);
}

#[test]
fn top_a_and_min_p_scale_with_the_best() {
    assert_leaves(|s| s.top_a = 0.55, [0.4, 0.25, 0.2, 0.1, 0.0]);
    assert_leaves(|s| s.top_a = 50.0, [0.4, 0.0, 0.0, 0.0, 0.0]);
    assert_leaves(|s| s.min_p = 0.55, [0.4, 0.25, 0.0, 0.0, 0.0]);
}

#[test]
fn tail_free_cuts_by_curvature() {
    // The second differences are 0.1, 0.05 and 0.05, so their shares add up to 0.5, 0.75 and 1.
    assert_leaves(|s| s.tfs = 0.4, [0.4, 0.0, 0.0, 0.0, 0.0]);
    assert_leaves(|s| s.tfs = 0.6, [0.4, 0.25, 0.0, 0.0, 0.0]);
    assert_leaves(|s| s.tfs = 0.8, [0.4, 0.25, 0.2, 0.0, 0.0]);
}

#[test]
fn eta_falls_below_epsilon_with_the_entropy() {
    // The entropy is 1.4205, so eta's floor is sqrt(0.1) * exp(-1.4205) = 0.076.
    let kept = |change: fn(&mut Sampling)| {
        filtered([0.4, 0.25, 0.2, 0.09, 0.06], &settings(change), 0).map(|share| share > 0.0)
    };
    assert_eq!(kept(|s| s.epsilon_cutoff = 1000.0), [true, true, true, false, false]);
    assert_eq!(kept(|s| s.eta_cutoff = 1000.0), [true, true, true, true, false]);
    assert_leaves(|s| s.eta_cutoff = 490.0, MODEL);
}

#[test]
fn typical_sampling_can_drop_the_best() {
    // The surprises are 0.50, 0.03, 0.19, 0.89 and 1.58 from the entropy.
    assert_leaves(|s| s.typical_p = 0.4, [0.0, 0.25, 0.2, 0.0, 0.0]);
    assert_leaves(|s| s.typical_p = 0.5, [0.4, 0.25, 0.2, 0.0, 0.0]);
}

#[test]
fn smoothing_is_quadratic_or_cubic() {
    let below = MODEL.map(|p| (0.4 / p).ln());
    assert_leaves(|s| s.smoothing_factor = 0.5, below.map(|d| (-0.5 * d * d).exp()));
    let cubic = |s: &mut Sampling| (s.smoothing_factor, s.smoothing_curve) = (0.5, 2.0);
    assert_leaves(cubic, below.map(|d| (-0.25 * (d * d + d * d * d)).exp()));
}

#[test]
fn xtc_keeps_the_least_of_the_top_choices_some_of_the_time() {
    assert_leaves(
        |s| (s.xtc_threshold, s.xtc_probability) = (0.15, 1.0),
        [0.0, 0.0, 0.2, 0.1, 0.05],
    );
    assert_leaves(|s| (s.xtc_threshold, s.xtc_probability) = (0.3, 1.0), MODEL);
    let sometimes = settings(|s| s.xtc_probability = 0.3);
    let applied = (0..2000).filter(|&position| filtered(MODEL, &sometimes, position)[0] == 0.0);
    // Three standard deviations.
    assert!(applied.count().abs_diff(600) < 62);
}

#[test]
fn skew_raises_the_cumulative_probabilities() {
    // 0.4, 0.65, 0.85, 0.95 and 1 become 0.16, 0.4225, 0.7225, 0.9025 and 1.
    assert_leaves(|s| s.skew = 2f32.ln(), [0.16, 0.2625, 0.3, 0.18, 0.0975]);
}

#[test]
fn mirostat_moves_its_limit_by_the_surprise() {
    let mirostat = settings(|s| (s.mirostat_mode, s.mirostat_tau, s.mirostat_eta) = (2, 1.1, 0.5));
    let limits = (1..40).map(|length| {
        let history = vec![TokenId(0); length];
        let mut sampler = sampler(mirostat.clone(), &history, 5);
        // A limit of 2.2 bits leaves 0.4 and 0.25, whose surprises are then 0.70044 and 1.37851.
        let token = sampler.choose(&history, &MODEL.map(f32::ln)).unwrap();
        assert_close(&[sampler.mirostat_limit], &[[2.39978, 2.06074][token.index()]]);
        token
    });
    assert_eq!(limits.max(), Some(TokenId(1)));
}

#[test]
fn the_host_samples_as_a_device() {
    let common = settings(|s| (s.temperature, s.top_k, s.top_p, s.min_p) = (1.3, 40, 0.9, 0.02));
    let mut random = Random::new(1);
    for length in 1..200 {
        let (history, logits) = (vec![TokenId(0); length], random.vector(300, 0.0, 2.0));
        let pick = sampler(common.clone(), &history, 300).pick(&history, 0).unwrap();
        let mut on_host = sampler(Sampling { top_a: 1e-9, ..common.clone() }, &history, 300);
        assert!(on_host.pick(&history, 0).is_none());
        assert_eq!(on_host.choose(&history, &logits), Ok(pick.choose(&mut logits.to_vec())));
    }
}

#[test]
fn too_many_edits_move_to_the_host() {
    let history: Vec<_> = (0..=MAX_EDITS as u32).map(TokenId).collect();
    let greedy = settings(|s| (s.temperature, s.repetition_penalty) = (0.0, 2.0));
    let mut sampler = sampler(greedy, &history[..MAX_EDITS], 5000);
    assert!(sampler.pick(&history[..MAX_EDITS], 0).is_some());
    assert!(sampler.pick(&history, 0).is_none());
    assert_eq!(sampler.choose(&history, &[1.0; 5000]), Ok(TokenId(MAX_EDITS as u32 + 1)));
}

#[test]
fn extreme_settings_and_logits_still_choose_a_token() {
    let extreme = settings(|s| {
        (s.dynatemp_max, s.nsigma, s.tfs, s.typical_p, s.top_p) = (100.0, 100.0, 0.9, 0.0, 0.99);
        (s.smoothing_factor, s.smoothing_curve, s.skew, s.mirostat_mode) = (100.0, 100.0, 10.0, 2);
        (s.dry_multiplier, s.dry_base, s.xtc_threshold, s.xtc_probability) =
            (100.0, 100.0, 0.0, 1.0);
    });
    let history = vec![TokenId(1); 100];
    let mut sampler = sampler(extreme, &history, 3);
    for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, 0.0] {
        for logits in [[odd; 3], [0.0, 1.0, odd]] {
            assert!(sampler.choose(&history, &logits).unwrap().index() < 3);
            assert!(sampler.mirostat_limit.is_finite());
        }
    }
}

#[test]
fn logprobs_are_normalised_and_ranked() {
    let logits = [0.1f32, 0.4, 0.1, 0.25, 0.15].map(|p| p.ln() + 30.0);
    let Logprobs { logprob, top } = Logprobs::new(&logits, TokenId(2), 4);
    let (tokens, logprobs): (Vec<_>, Vec<_>) = top.into_iter().unzip();
    assert_eq!(tokens, ids(&[1, 3, 4, 0]));
    assert_close(&[&logprobs[..], &[logprob]].concat(), &[0.4, 0.25, 0.15, 0.1, 0.1].map(f32::ln));
}

#[test]
fn a_setting_out_of_range_is_named() {
    let field = |change: fn(&mut Sampling)| {
        let mut settings = Sampling::default();
        change(&mut settings);
        settings.validate().unwrap_err().field
    };
    assert_eq!(field(|s| s.temperature = -0.1), "temperature");
    assert_eq!(field(|s| s.repetition_penalty = 0.0), "repetition_penalty");
    assert_eq!(field(|s| s.dynatemp_min = 0.5), "dynatemp_min");
    assert_eq!(field(|s| s.logit_bias = vec![(0, f32::INFINITY)]), "logit_bias");
    assert_eq!(field(|s| s.no_repeat_ngram_size = usize::MAX), "no_repeat_ngram_size");
    assert_eq!(field(|s| s.mirostat_mode = 1), "mirostat_mode");
}

#[test]
fn the_search_for_repeated_runs_finds_what_comparing_every_run_finds() {
    let mut random = kiln_program::Random::new(1);
    for length in (1..60).cycle().take(600) {
        let history: Vec<_> = (0..length).map(|_| TokenId(random.below(2) as u32)).collect();
        let size = 1 + random.below(9);
        let repeats = history.windows(size).filter(|run| history.ends_with(&run[..size - 1]));
        let expected: Vec<_> = repeats.map(|run| run[size - 1]).collect();
        assert_eq!(super::history::repeating_tokens(size, &history), expected);
    }
}
