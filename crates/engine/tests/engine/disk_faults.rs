//! Damaged files and killed writers, on the backend that shows any wrong byte in every later logit.

use crate::disk::{cached_after_restart, chat, files, limits, on_disk};
use crate::support::Setup;
use crate::support::fake::fake;
use crate::support::networks::Layer::{self, Full, Recurrent, Window};
use crate::support::prompts::tokens;
use kiln_engine::{DiskLimits, Prompt};
use kiln_program::Random;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::tempdir;

const KINDS: [&[Layer]; 3] = [&[Full], &[Window(24), Full], &[Recurrent, Window(40), Full]];

fn setup(kind: usize, folder: &Path) -> Setup {
    let at_once = DiskLimits { idle: Duration::ZERO, ..limits() };
    on_disk(Setup { load: fake, ..Setup::new(KINDS[kind % 3], true) }, folder, at_once)
}

fn prompt(seed: u64) -> Prompt {
    chat(tokens(seed, 150))
}

fn damage(files: &[PathBuf], random: &mut Random) {
    let [file, other] = [(); 2].map(|()| &files[random.below(files.len())]);
    let (mut bytes, foreign) = (fs::read(file).unwrap(), fs::read(other).unwrap());
    // Heads and the last bytes hold all that matters on this backend.
    let near = random.below(bytes.len().min(100));
    let at = [near, bytes.len() - 1 - near, random.below(bytes.len())][random.below(3)];
    match random.below(7) {
        0 => bytes.truncate(at),
        1 => bytes[at..].fill(0),
        2 => bytes = foreign,
        3 => bytes.extend(foreign),
        // The version.
        4 => bytes[4] = 0,
        _ => bytes[at] ^= 1 << random.below(8),
    }
    fs::write(file, bytes).unwrap();
}

#[test]
fn a_damaged_file_is_a_miss_and_is_written_anew() {
    const POINTS: usize = 150;
    for kind in 0..KINDS.len() {
        let (folder, mut random) = (tempdir().unwrap(), Random::new(kind as u64));
        let (setup, mut misses) = (setup(kind, folder.path()), 0);
        cached_after_restart(&setup, &prompt(1));
        for _ in 0..POINTS {
            let mut entries = files(folder.path());
            entries.retain(|file| file.extension().is_some());
            damage(&entries, &mut random);
            misses += usize::from(cached_after_restart(&setup, &prompt(1)) < 144);
            assert_eq!(cached_after_restart(&setup, &prompt(1)), 144);
            // An unread snapshot may stay damaged, or be cut to nothing.
            entries.iter().filter(|it| it.metadata().is_ok_and(|it| it.len() < 8)).for_each(|it| {
                fs::remove_file(it).unwrap();
            });
        }
        assert!(misses > POINTS / 2, "only {misses} faults were met");
    }
}

#[test]
fn a_folder_that_cannot_be_written_stops_nothing() {
    let folder = tempdir().unwrap();
    let blocked = folder.path().join("a file");
    fs::write(&blocked, "").unwrap();
    let setup = setup(2, &blocked.join("cache"));
    assert_eq!([(); 2].map(|()| cached_after_restart(&setup, &prompt(1))), [0, 0]);
}

const FOLDER_VARIABLE: &str = "KILN_TEST_WRITER_FOLDER";
const PROMPTS: u64 = 4;

#[test]
#[ignore = "the process that the next test kills"]
fn writer() {
    let Some(folder) = std::env::var_os(FOLDER_VARIABLE) else { return };
    let setup = setup(2, Path::new(&folder));
    let engine = setup.start();
    println!("writing");
    for seed in 0..PROMPTS {
        setup.check(&engine, &[prompt(seed)], 2);
    }
}

#[test]
fn a_writer_that_is_killed_at_any_moment_leaves_nothing_wrong() {
    const KILLS: usize = 200;
    let (mut random, mut outcomes) = (Random::new(1), std::collections::BTreeSet::new());
    let mut latest_micros = 20_000;
    for _ in 0..KILLS {
        let folder = tempdir().unwrap();
        let mut writer = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "disk_faults::writer", "--ignored", "--nocapture"])
            .env(FOLDER_VARIABLE, folder.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("writing")));
        std::thread::sleep(Duration::from_micros(random.below(latest_micros) as u64));
        writer.kill().unwrap();
        writer.wait().unwrap();

        let (setup, prompts) = (setup(2, folder.path()), Vec::from_iter((0..PROMPTS).map(prompt)));
        let replies = setup.check(&setup.start(), &prompts, 9);
        let cached: usize = replies.iter().filter_map(|reply| reply.cached).sum();
        outcomes.insert(cached);
        // The kills follow the pace of the machine.
        let was_done = cached == 144 * PROMPTS as usize;
        latest_micros = if was_done { latest_micros * 3 / 4 } else { latest_micros * 33 / 32 + 1 };
    }
    assert!(outcomes.len() > 3, "the kills fell at too few points: {outcomes:?}");
}
