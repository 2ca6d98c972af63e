//! Media spans, and the sources of encoder-decoder models.

use crate::support::networks::Layer;
use crate::support::prompts::{greedy, picture, recording, tokens};
use crate::support::{Setup, rows, run, run_all};
use kiln_engine::{Failure, Positions, Prompt};
use kiln_program::Step;
use std::sync::Arc;

const VISION: [&[Layer]; 2] = [
    &[Layer::Media, Layer::Window(24), Layer::Full],
    &[Layer::Media, Layer::Recurrent, Layer::Full],
];
const SPEECH: &[Layer] = &[Layer::Full, Layer::Cross];

/// Two pictures of two and three encoder steps, which do not fit the least media store together.
fn album(seeds: [u8; 2], two_way: bool) -> Prompt {
    let media = vec![picture(seeds[0], 20..50, two_way), picture(seeds[1], 53..110, two_way)];
    let prompt = (0..120).map(|index| [index / 4, index % 7, index % 5]).collect();
    Prompt { media, positions: Some(Positions { prompt, next: 31 }), ..tokens(1, 120).into() }
}

fn speech(seed: u8, keep: bool) -> Prompt {
    Prompt { source: Some(recording(seed, keep)), ..tokens(1, 20).into() }
}

#[test]
fn pictures_are_right_in_a_crowd_with_small_chunks_and_little_room() {
    for (mut setup, two_way) in Setup::each(&VISION).zip([true, true, false, false]) {
        setup.capacity = |needs| kiln_program::Capacity { media_rows: 60, ..needs.most };
        setup.options.prefill_rows = 10;
        let prompts = [tokens(2, 9).into(), album([1, 2], two_way), album([3, 4], two_way)];
        setup.check(&setup.start(), &prompts, 30);
    }
}

#[test]
fn a_cached_picture_is_neither_encoded_nor_computed_again() {
    for setup in Setup::each(&VISION) {
        let engine = setup.start();
        let cached = |seeds| setup.check(&engine, &[album(seeds, true)], 4)[0].cached.unwrap();
        assert_eq!([cached([1, 2]), cached([1, 2])], [0, 112]);
        assert_eq!(engine.stats().encoder_steps, 5);
        // The last shared page ends inside the first picture, whose rows are still in the store.
        assert!(cached([1, 3]) <= 16);
        assert_eq!(engine.stats().encoder_steps, 8);
    }
}

#[test]
fn a_picture_that_ends_the_last_message_is_saved_with_the_generation_prompt() {
    for setup in Setup::each(&VISION) {
        let (engine, mut prompt) = (setup.start(), album([1, 2], true));
        (prompt.snapshot_points, prompt.positions) = (vec![111], None);
        setup.check(&engine, &[prompt.clone()], 80);
        prompt.tokens.extend(tokens(2, 30));
        assert_eq!(setup.check(&engine, &[prompt], 1)[0].cached, Some(112));
    }
}

#[test]
fn passes_over_one_recording_encode_it_once() {
    for setup in Setup::each(&[SPEECH]) {
        let engine = setup.start();
        let pass = |seed, keep| setup.check(&engine, &[speech(seed, keep)], 9).remove(0);
        let features = (recording(1, true).job.step)().inputs.remove(0);
        let passes = [pass(1, true), pass(2, false), pass(1, true)];
        assert_eq!(passes.each_ref().map(|pass| pass.cached.unwrap()), [0, 0, 16]);
        assert_eq!(passes.map(|pass| pass.kept_by_encoder), [features.clone(), vec![], features]);
        assert_eq!(engine.stats().encoder_steps, 2);
        assert!(!pass(2, true).kept_by_encoder.is_empty());
    }
}

#[test]
fn recordings_share_steps_and_wait_for_room() {
    for mut setup in Setup::each(&[SPEECH]) {
        let prompts = [1, 2, 3, 4].map(|seed| speech(seed, false));
        let (engine, log) = setup.start_logged(None);
        setup.check(&engine, &prompts, 9);
        assert!(log.lock().unwrap().iter().any(|(step, _)| step.sequences.len() == 4));
        assert!(rows(&log).len() < 2 * 9);
        setup.capacity = |needs| needs.least;
        setup.check(&setup.start(), &prompts, 9);
    }
}

#[test]
fn a_bad_job_fails_alone_and_leaves_nothing_behind() {
    let bad_steps: [fn() -> Step; 3] = [
        Step::default,
        || Step { tables: vec![vec![57]], ..Step::default() },
        || panic!("no pixels"),
    ];
    for (setup, step) in Setup::each(&VISION).zip(bad_steps) {
        let (engine, mut broken) = (setup.start(), album([1, 2], true));
        broken.media[1].jobs[1].step = Arc::new(step);
        let outcomes = run_all(&engine, [greedy(broken, 5), greedy(album([1, 2], true), 5)]);
        assert!(matches!(outcomes[0].end, Some(Err(Failure::Request(_)))));
        assert_eq!(outcomes[1].reply, run(&setup.start(), greedy(album([1, 2], true), 5)).reply);
    }
}
