//! What the disk tier keeps, and what a restart then costs.

use crate::speculation::model;
use crate::support::fake::fake;
use crate::support::networks::{DENSE, HYBRID, Layer, TEXT_KINDS};
use crate::support::prompts::{greedy, picture, tokens};
use crate::support::{PATIENCE, Setup, run};
use kiln_engine::{ContentHash, DiskCache, DiskLimits, DiskStats, Prompt};
use kiln_program::{KvFormat, PAGE_TOKENS, TokenId};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::tempdir;

pub fn limits() -> DiskLimits {
    DiskLimits { free_bytes: 0, ..DiskLimits::default() }
}

pub fn on_disk(mut setup: Setup, folder: &Path, limits: DiskLimits) -> Setup {
    setup.disk = Some(DiskCache::new(folder.into(), limits).model("tiny", [1; 32]));
    setup
}

pub fn stats(setup: &Setup) -> DiskStats {
    setup.disk.as_ref().unwrap().stats()
}

/// The files of every model in the folder, in order of name.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let within = |path: &Path| path.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = within(folder).flat_map(|model| within(&model)).collect();
    files.sort();
    files
}

/// A chat: its system prompt ends at 70, and its last message 3 tokens before its end.
pub fn chat(tokens: Vec<TokenId>) -> Prompt {
    Prompt { snapshot_points: vec![70, tokens.len() - 3], ..tokens.into() }
}

/// Starts an engine for this prompt alone, checks its reply, and says how much was cached.
#[track_caller]
pub fn cached_after_restart(setup: &Setup, prompt: &Prompt) -> usize {
    setup.check(&setup.start(), std::slice::from_ref(prompt), 9)[0].cached.unwrap()
}

#[test]
fn a_restart_costs_the_next_turn_less_than_two_pages_and_changes_no_bit() {
    const PICTURED: [&[Layer]; 2] =
        [&[Layer::Media, Layer::Full], &[Layer::Media, Layer::Window(24), Layer::Recurrent]];
    let formats = [KvFormat::F16, "k8v4".parse().unwrap()].into_iter().cycle();
    for (mut setup, format) in Setup::each(&TEXT_KINDS).chain(Setup::each(&PICTURED)).zip(formats) {
        setup.limits.kv_format = format;
        let mut first = chat(tokens(1, 150));
        if setup.network.media_width > 0 {
            first.media.push(picture(1, 80..120, true));
        }
        let mut next = chat([&first.tokens[..147], &tokens(2, 40)].concat());
        next.media.clone_from(&first.media);
        let cold = run(&setup.start(), greedy(next.clone(), 9));

        let folder = tempdir().unwrap();
        let setup = on_disk(setup, folder.path(), limits());
        run(&setup.start(), greedy(first, 9));
        let engine = setup.start();
        let warm = run(&engine, greedy(next.clone(), 9));
        assert_eq!((warm.cached, warm.reply), (Some(144), cold.reply));
        assert_eq!((engine.stats().encoder_steps, stats(&setup).hits), (0, 1));

        if let Some(span) = next.media.first_mut() {
            *span = picture(2, 80..120, true);
            assert!(run(&setup.start(), greedy(next, 1)).cached <= Some(80));
        }
    }
}

#[test]
fn a_long_conversation_writes_each_page_once_and_two_snapshots() {
    let folder = tempdir().unwrap();
    let mut setup =
        on_disk(Setup { load: fake, ..Setup::new(HYBRID, true) }, folder.path(), limits());
    setup.limits.context = 4096;
    let (engine, mut history) = (setup.start(), tokens(0, 100));
    let mut last = Prompt::default();
    for turn in 0..50 {
        last = chat(history.clone());
        let reply = run(&engine, greedy(last.clone(), 20)).tokens();
        // Every other reply is rewritten, as a template does that drops thinking.
        history.extend(if turn % 2 == 0 { reply } else { tokens(100 + turn, 12) });
        history.extend(tokens(1 + turn, 30));
    }
    drop(engine);
    let usage = DiskCache::new(folder.path().into(), limits()).usage().unwrap().remove(0);
    let pages = (last.tokens.len() / PAGE_TOKENS) as u64;
    assert_eq!((&*usage.model, usage.pages, usage.snapshots), ("tiny", pages, 2));
    let entries = files(folder.path()).into_iter().filter(|file| file.extension().is_some());
    let bytes: u64 = entries.map(|file| file.metadata().unwrap().len()).sum();
    assert_eq!(stats(&setup).written_bytes, bytes);
    assert!(cached_after_restart(&setup, &last) + 32 > last.tokens.len());
}

#[test]
fn snapshots_are_written_for_a_system_prompt_a_shared_prefix_and_an_idle_conversation() {
    let written = |setup: &Setup, count| {
        let deadline = Instant::now() + PATIENCE;
        while stats(setup).written_snapshots < count {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(2));
        }
    };
    let folder = tempdir().unwrap();
    let setup = on_disk(Setup::new(HYBRID, false), folder.path(), limits());
    let engine = setup.start();
    let question = |seed| chat([tokens(1, 130), tokens(seed, 40)].concat());
    run(&engine, greedy(question(2), 1));
    written(&setup, 1);
    // Other servers see what the first has written while it runs.
    let elsewhere = on_disk(Setup::new(HYBRID, false), folder.path(), limits());
    assert_eq!(
        cached_after_restart(&elsewhere, &chat([tokens(1, 70), tokens(9, 40)].concat())),
        64
    );
    (3..7).for_each(|seed| drop(run(&engine, greedy(question(seed), 1))));
    written(&setup, 2);
    assert_eq!(cached_after_restart(&elsewhere, &question(8)), 128);

    let folder = tempdir().unwrap();
    let soon = DiskLimits { idle: Duration::from_millis(20), ..limits() };
    let setup = on_disk(Setup::new(HYBRID, false), folder.path(), soon);
    let engine = setup.start();
    run(&engine, greedy(question(2), 1));
    written(&setup, 2);
    assert_eq!(cached_after_restart(&setup, &question(2)), 160);
}

#[test]
fn other_weights_another_format_or_another_salt_are_a_miss() {
    let (folder, prompt) = (tempdir().unwrap(), chat(tokens(1, 150)));
    let mut setup = on_disk(Setup::new(DENSE, false), folder.path(), limits());
    assert_eq!([(); 2].map(|()| cached_after_restart(&setup, &prompt)), [0, 144]);
    let salted = Prompt { salt: Some(ContentHash([7; 32])), ..prompt.clone() };
    assert_eq!([(); 2].map(|()| cached_after_restart(&setup, &salted)), [0, 144]);

    setup.limits.kv_format = "k8v4".parse().unwrap();
    assert_eq!(run(&setup.start(), greedy(prompt.clone(), 1)).cached, Some(0));
    setup.limits.kv_format = KvFormat::F16;
    setup.disk = Some(DiskCache::new(folder.path().into(), limits()).model("tiny", [2; 32]));
    assert_eq!(cached_after_restart(&setup, &prompt), 0);
}

#[test]
fn the_least_recently_used_goes_first_and_from_its_end() {
    const PAGE_FILE: u64 = 4096;
    let folder = tempdir().unwrap();
    let small = DiskLimits { bytes: 24 * PAGE_FILE, ..limits() };
    let setup = on_disk(Setup::new(DENSE, false), folder.path(), small);
    let cached = |seed| cached_after_restart(&setup, &tokens(seed, 130).into());
    assert_eq!([1, 2, 1, 3, 1, 3].map(cached), [0, 0, 128, 0, 128, 128]);
    assert!((64..128).contains(&cached(2)));
    let cache = DiskCache::new(folder.path().into(), small);
    assert!(cache.usage().unwrap()[0].bytes <= small.bytes);

    for file in files(folder.path()) {
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&file), mode(file.parent().unwrap())), (0o600, 0o700));
    }
    std::fs::write(folder.path().join("notes.page"), "not Kiln's").unwrap();
    assert!(cache.clear().unwrap() > 0);
    assert_eq!((cache.usage().unwrap(), folder.path().read_dir().unwrap().count()), (vec![], 1));
}

#[test]
fn nothing_is_written_past_the_budget_or_into_the_space_that_stays_free() {
    let spent = DiskLimits { hourly_bytes: 5 * 4096, ..limits() };
    for (limits, cached) in [(spent, 80), (DiskLimits { free_bytes: u64::MAX / 2, ..limits() }, 0)]
    {
        let folder = tempdir().unwrap();
        let setup = on_disk(Setup::new(DENSE, false), folder.path(), limits);
        assert_eq!(
            [(); 2].map(|()| cached_after_restart(&setup, &tokens(1, 200).into())),
            [0, cached]
        );
    }
}

#[test]
fn a_draft_model_restores_its_own_cache() {
    for layers in [DENSE, HYBRID] {
        let (folder, prompt) = (tempdir().unwrap(), chat(tokens(1, 150)));
        let target = Setup::new(layers, false);
        let draft = on_disk(Setup::new(layers, false), folder.path(), limits());
        for restored in [0, 144] {
            let (engine, _) = target.start_logged(Some(model(&draft, &target).unwrap()));
            target.check(&engine, std::slice::from_ref(&prompt), 100);
            assert!(stats(&draft).restored_tokens >= restored);
            // It is the model itself, so a draft is wrong only if its cache is.
            let totals = engine.stats();
            assert!(totals.drafted_tokens > 0 && totals.accepted_tokens == totals.drafted_tokens);
        }
    }
}
