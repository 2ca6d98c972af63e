//! Finds what the disk has of a prompt, and brings it into the units that the cache set aside.

use super::FEWEST_PAGES;
use super::block::{Block, Entry, Head, Kind};
use super::reader::{self, Found, Lookup, Order, Read, Report};
use super::shelf::Shelf;
use crate::cache::{Cache, Landing, Restored, Stored};
use crate::{Prompt, RequestId};
use kiln_program::transfer::{Transfers, Unit};
use kiln_program::{PAGE_TOKENS, Result};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

pub(super) const READ_BUFFERS: usize = 3;

/// A disk that is silent for this long is passed over, until it answers.
const PATIENCE: Duration = Duration::from_secs(5);

/// A restore this quick is taken without comparing, since nobody could tell if it lost.
const MOMENT_SECONDS: f64 = 0.05;

/// An import that takes longer has waited for a step, which costs that step nothing.
const LONGEST_IMPORT: Duration = Duration::from_millis(2);

pub(crate) enum Outcome {
    /// For each request that was looked up.
    Found(RequestId, Option<Stored>),
    /// For each restore that was started and not dropped.
    Restored(RequestId, Restored),
}

pub(crate) struct Restorer {
    shelf: Arc<Shelf>,
    orders: Sender<Order>,
    reports: Receiver<Report>,
    /// For each lookup, the requests that have its prompt, and how many pages memory can give them.
    lookups: BTreeMap<RequestId, (Vec<RequestId>, usize)>,
    /// They take turns with the buffers.
    restores: VecDeque<Restore>,
    started: u64,
    buffers: Vec<Vec<u8>>,
    buffer_bytes: usize,
    unanswered: usize,
    /// When the readers were last heard from, or given work after having none.
    heard: Instant,
    /// Seconds for each byte that is read, and for each token that is computed.
    reading: Pace,
    computing: Pace,
}

struct Restore {
    serial: u64,
    request: RequestId,
    landing: Landing,
    /// Each with the index of its page in the landing; the snapshot's is past the last.
    entries: Vec<(Entry, usize)>,
    /// The next entry to ask for, and its next block.
    next: (usize, usize),
    reads: usize,
    /// The first entry that failed, or their count.
    sound: usize,
    /// Of the entries that have several blocks, and of the snapshot.
    heads: BTreeMap<usize, Head>,
    began: Instant,
}

/// A ratio of sums in which older terms fade.
#[derive(Default)]
struct Pace {
    seconds: f64,
    units: f64,
}

impl Pace {
    fn record(&mut self, time: Duration, units: usize) {
        const FADE: f64 = 0.95;
        self.seconds = FADE * self.seconds + time.as_secs_f64();
        self.units = FADE * self.units + units as f64;
    }

    fn seconds_for(&self, units: usize) -> Option<f64> {
        (self.units > 0.0).then(|| self.seconds / self.units * units as f64)
    }
}

impl Restorer {
    pub(super) fn start(shelf: Arc<Shelf>, buffer_bytes: usize) -> std::io::Result<Self> {
        let (orders, reports) = reader::start(&shelf)?;
        Ok(Self {
            shelf,
            orders,
            reports,
            lookups: BTreeMap::new(),
            restores: VecDeque::new(),
            started: 0,
            buffers: (0..READ_BUFFERS).map(|_| Vec::with_capacity(buffer_bytes)).collect(),
            buffer_bytes,
            unanswered: 0,
            heard: Instant::now(),
            reading: Pace::default(),
            computing: Pace::default(),
        })
    }

    /// Says how long a step of so many rows of prompts took.
    pub fn record_prefill(&mut self, time: Duration, rows: usize) {
        self.computing.record(time, rows);
    }

    /// Starts a lookup for requests with one prompt, of which `most` tokens may come from a cache.
    /// Says whether it did, and they should wait for their outcomes.
    pub fn look_up(
        &mut self,
        requests: Vec<RequestId>,
        cache: &Cache,
        content: &Prompt,
        most: usize,
    ) -> bool {
        let (cached, resumable) = cache.depths(content, most);
        let wanted = FEWEST_PAGES.max(resumable + 2)..most / PAGE_TOKENS + 1;
        let is_worth_it = !wanted.is_empty() && !self.is_stalled();
        let Some(&request) = requests.first().filter(|_| is_worth_it) else { return false };
        self.lookups.insert(request, (requests, resumable));
        self.order(Order::LookUp(Lookup { request, content: content.clone(), cached, wanted }));
        true
    }

    pub fn restore(&mut self, request: RequestId, landing: Landing) {
        let names = &landing.stored.0;
        let pages = names[names.len() - landing.pages.len()..].iter();
        let snapshot = names.last().and_then(|&name| self.shelf.snapshot(name, names.len()));
        let entries = pages.map(|&name| self.shelf.page(name)).chain([snapshot]).zip(0..);
        let entries: Vec<_> = entries.filter_map(|(entry, page)| Some((entry?, page))).collect();
        self.started += 1;
        self.retain(|other| other != request);
        self.restores.push_back(Restore {
            serial: self.started,
            request,
            landing,
            sound: entries.len(),
            entries,
            next: (0, 0),
            reads: 0,
            heads: BTreeMap::new(),
            began: Instant::now(),
        });
    }

    /// Drops the restores whose units are no longer theirs.
    pub fn retain(&mut self, is_wanted: impl Fn(RequestId) -> bool) {
        self.restores.retain(|restore| is_wanted(restore.request));
    }

    pub fn is_reading(&self) -> bool {
        !self.lookups.is_empty() || !self.restores.is_empty()
    }

    /// Works, or waits for the disk, for about that long, or until there is an outcome.
    pub fn advance(
        &mut self,
        transfers: &mut dyn Transfers,
        mut time_left: Duration,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        loop {
            self.ask_for_blocks();
            self.conclude(&mut outcomes);
            if !self.is_reading() || !outcomes.is_empty() {
                time_left = Duration::ZERO;
            }
            let waited = Instant::now();
            let Ok(report) = self.reports.recv_timeout(time_left) else {
                if self.is_reading() && self.is_stalled() {
                    self.give_up(&mut outcomes);
                }
                return Ok(outcomes);
            };
            (self.unanswered, self.heard) = (self.unanswered - 1, Instant::now());
            match report {
                Report::Found(request, found) => self.take_found(request, found, &mut outcomes),
                Report::Read(read, heads, time) => {
                    self.reading.record(time, read.buffer.len());
                    self.import(&read, &heads, transfers)?;
                    self.buffers.push(read.buffer);
                }
            }
            let spent = self.heard - waited + self.heard.elapsed().min(LONGEST_IMPORT);
            if time_left <= spent && !self.restores.is_empty() {
                self.ask_for_blocks();
                self.conclude(&mut outcomes);
                return Ok(outcomes);
            }
            time_left = time_left.saturating_sub(spent);
        }
    }

    fn is_stalled(&self) -> bool {
        self.unanswered > 0 && self.heard.elapsed() > PATIENCE
    }

    fn order(&mut self, order: Order) {
        if self.unanswered == 0 {
            self.heard = Instant::now();
        }
        self.unanswered += 1;
        // Threads that have gone look like a disk that has stalled.
        self.orders.send(order).ok();
    }

    fn take_found(&mut self, lookup: RequestId, found: Option<Found>, outcomes: &mut Vec<Outcome>) {
        let Some((requests, resumable)) = self.lookups.remove(&lookup) else { return };
        let is_quicker = |Found { stored, bytes }: &Found| {
            let computing = self.computing.seconds_for((stored.0.len() - resumable) * PAGE_TOKENS);
            let times = self.reading.seconds_for(*bytes).zip(computing);
            times.is_none_or(|(reading, computing)| reading < computing.max(MOMENT_SECONDS))
        };
        let stored = found.filter(is_quicker).map(|found| found.stored);
        self.shelf.model.totals().misses += u64::from(stored.is_none());
        outcomes.extend(requests.into_iter().map(|id| Outcome::Found(id, stored.clone())));
    }

    fn ask_for_blocks(&mut self) {
        while let Some(index) = self.restores.iter().position(|it| it.next.0 < it.sound)
            && let Some(buffer) = self.buffers.pop()
            && let Some(mut restore) = self.restores.remove(index)
        {
            let blocks = restore.next_blocks(self.buffer_bytes);
            self.order(Order::Read(Read { restore: restore.serial, blocks, buffer }));
            self.restores.push_back(restore);
        }
    }

    fn import(&mut self, read: &Read, heads: &[Head], transfers: &mut dyn Transfers) -> Result<()> {
        let restore = self.restores.iter_mut().find(|restore| restore.serial == read.restore);
        let Some(restore) = restore else { return Ok(()) };
        restore.reads -= 1;
        let mut extents = Vec::new();
        for (index, &(entry, block)) in read.blocks.iter().enumerate() {
            if !heads.get(index).is_some_and(|&head| restore.agrees(entry, block, head)) {
                restore.sound = restore.sound.min(entry);
                break;
            }
            extents.extend(block.extents(restore.units(entry), &self.shelf.units));
        }
        self.shelf.model.totals().read_bytes += read.buffer.len() as u64;
        if extents.is_empty() { Ok(()) } else { transfers.import(&extents, &read.buffer) }
    }

    fn give_up(&mut self, outcomes: &mut Vec<Outcome>) {
        self.shelf.folder().report("the disk does not answer");
        let waiting = std::mem::take(&mut self.lookups).into_values().flat_map(|(ids, _)| ids);
        outcomes.extend(waiting.map(|id| Outcome::Found(id, None)));
        let nothing = |restore: Restore| Outcome::Restored(restore.request, Restored::default());
        outcomes.extend(self.restores.drain(..).map(nothing));
    }

    fn conclude(&mut self, outcomes: &mut Vec<Outcome>) {
        while let Some(index) = self.restores.iter().position(Restore::is_over)
            && let Some(restore) = self.restores.remove(index)
        {
            let restored = restore.restored();
            let is_hit = restored.replay.is_some()
                || restored.pages > 0 && !self.shelf.layout.needs_snapshots();
            let mut totals = self.shelf.model.totals();
            totals.hits += u64::from(is_hit);
            totals.misses += u64::from(!is_hit);
            totals.restored_tokens += (restored.pages * PAGE_TOKENS) as u64;
            totals.restore_time += restore.began.elapsed();
            outcomes.push(Outcome::Restored(restore.request, restored));
        }
    }
}

impl Restore {
    fn next_blocks(&mut self, mut room: usize) -> Vec<(usize, Block)> {
        let mut blocks = Vec::new();
        while let Some(&(entry, _)) = self.entries.get(self.next.0) {
            let (place, block) = (self.next.0, Block { entry, index: self.next.1 });
            let Some(left) = room.checked_sub(block.bytes().len()) else { break };
            room = left;
            blocks.push((place, block));
            self.next = if block.is_last() { (place + 1, 0) } else { (place, block.index + 1) };
        }
        self.reads += 1;
        blocks
    }

    fn units(&self, entry: usize) -> &[Unit] {
        self.landing.pages.get(self.entries[entry].1).unwrap_or(&self.landing.snapshot)
    }

    /// Whether the block comes from the same file as the others of its entry.
    fn agrees(&mut self, entry: usize, block: Block, head: Head) -> bool {
        let is_alone = block.entry.kind == Kind::Page && block.index == 0 && block.is_last();
        is_alone || *self.heads.entry(entry).or_insert(head) == head
    }

    fn is_over(&self) -> bool {
        self.reads == 0 && self.next.0 >= self.sound
    }

    fn restored(&self) -> Restored {
        if let Some(&(_, pages)) = self.entries.get(self.sound) {
            return Restored { pages, replay: None };
        }
        let head = self.heads.last_key_value().filter(|_| !self.landing.snapshot.is_empty());
        let replay = head.map_or(0, |(_, head)| head.replay as usize);
        Restored { pages: self.landing.pages.len(), replay: Some(replay) }
    }
}
