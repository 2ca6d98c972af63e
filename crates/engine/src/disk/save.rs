//! Decides what is worth writing and when, and feeds it to the writer.
//!
//! A save holds nothing in the cache. It copies what is still there when its turn comes.

use super::block::{Block, Entry, Kind};
use super::shelf::Shelf;
use super::writer::{self, Order, Piece, Report};
use super::{FEWEST_PAGES, POLL};
use crate::Prompt;
use crate::cache::{Cache, Stop};
use kiln_program::transfer::Transfers;
use kiln_program::{Limits, PAGE_TOKENS, Result};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

/// A conversation comes back to a snapshot of its own at most twice: for the next step of its turn,
/// and for the next turn. One more use shows that others want it.
const SHARED_USES: u32 = 3;

/// Bytes in a second while requests run, at which copying takes no noticeable share of a step.
const BUSY_RATE: f64 = 100e6;

pub(crate) struct Saver {
    shelf: Arc<Shelf>,
    orders: Sender<Order>,
    reports: Receiver<Report>,
    /// In the order in which they are due.
    queue: VecDeque<Save>,
    most_stops: usize,
    current: Option<Current>,
    /// What the backend is copying out.
    exported: Option<Vec<Piece>>,
    /// Gone while the writer is at work, even on a survey.
    buffer: Option<Vec<u8>>,
    spare: Vec<u8>,
    buffer_bytes: usize,
    next_export: Instant,
}

struct Save {
    trail: Vec<Stop>,
    /// Depths, in pages.
    snapshots: BTreeSet<usize>,
    due: Instant,
    /// For one that waits until its conversation is idle: the depth that the next turn passes.
    anchor: Option<usize>,
}

struct Current {
    entries: Vec<(Entry, Stop)>,
    /// Indices into them.
    missing: VecDeque<usize>,
    /// The next block of the first of those, and the serial that its earlier blocks had.
    block: usize,
    serial: u64,
}

impl Saver {
    pub(super) fn start(
        shelf: Arc<Shelf>,
        buffer_bytes: usize,
        limits: &Limits,
    ) -> std::io::Result<Self> {
        let (orders, reports) = writer::start(shelf.clone())?;
        Ok(Self {
            shelf,
            orders,
            reports,
            queue: VecDeque::new(),
            most_stops: most_stops(limits),
            current: None,
            exported: None,
            buffer: Some(Vec::with_capacity(buffer_bytes)),
            spare: Vec::new(),
            buffer_bytes,
            next_export: Instant::now(),
        })
    }

    pub(super) fn host_bytes(limits: &Limits) -> usize {
        let current = limits.context.div_ceil(PAGE_TOKENS) * 2 * size_of::<(Entry, Stop)>();
        most_stops(limits) * size_of::<Stop>() + current
    }

    /// Takes note of a sequence that has ended, whose prompt had that length.
    pub fn note(&mut self, cache: &Cache, content: &Prompt, prompt_length: usize) {
        let mut trail = cache.trail(content);
        let prompt_pages = trail.len().min(prompt_length / PAGE_TOKENS);
        if trail.len() < FEWEST_PAGES {
            return;
        }
        let depths = |points: &[usize]| -> BTreeSet<usize> {
            let cuts = points.iter().flat_map(|&point| content.cuts(point));
            // An interrupted prefill has its snapshot where it stopped.
            let depths = cuts.map(|cut| trail.len().min(cut / PAGE_TOKENS));
            depths.filter(|&depth| depth >= FEWEST_PAGES).collect()
        };
        let mut points = content.snapshot_points.clone();
        points.extend(content.point_for_a_repeat(prompt_length));
        points.sort_unstable();
        // With several points, the first ends the system prompt.
        let (system, own) = points.split_at(usize::from(points.len() > 1));
        let (mut shared, own) = (depths(system), depths(own));
        let system_end = shared.last().copied().unwrap_or(0);
        let anchor = own.range(system_end + 1..).next().copied().unwrap_or(trail.len());
        let is_shared = |&depth: &usize| cache.uses_of_snapshot(trail[depth - 1]) >= SHARED_USES;
        shared.extend((FEWEST_PAGES..=prompt_pages).filter(is_shared));

        // This sequence is now the latest of any conversation that it continues.
        self.queue.retain(|save| {
            let depth = save.anchor.unwrap_or(save.trail.len());
            let is_passed =
                trail.get(depth - 1).is_some_and(|it| it.name == save.trail[depth - 1].name);
            let is_covered = depth <= prompt_pages && save.snapshots.is_subset(&shared);
            !(is_passed && (save.anchor.is_some() || is_covered))
        });
        let (now, prompt) = (Instant::now(), trail[..prompt_pages].to_vec());
        if cache.layout().needs_snapshots() {
            // The reply's pages would be of use only with one more snapshot.
            trail.truncate(own.last().copied().unwrap_or(0).max(anchor));
        }
        let snapshots = own.union(&shared).copied().collect();
        let due = now + self.shelf.folder().limits.idle;
        self.enqueue(Save { trail, snapshots, due, anchor: Some(anchor) });
        if prompt_pages >= FEWEST_PAGES {
            self.enqueue(Save { trail: prompt, snapshots: shared, due: now, anchor: None });
        }
    }

    pub(super) fn next_turn(&self) -> Option<Instant> {
        if self.is_at_work() {
            return Some(Instant::now() + POLL);
        }
        self.queue.front().map(|save| save.due)
    }

    /// Moves on by at most one buffer, and waits for neither the disk nor a step in flight.
    pub fn advance(
        &mut self,
        cache: &Cache,
        transfers: &mut dyn Transfers,
        is_busy: bool,
    ) -> Result<()> {
        if let Ok(report) = self.reports.try_recv() {
            self.take(report);
        }
        if let Some(mut buffer) = self.buffer.take_if(|_| self.exported.is_some()) {
            transfers.collect(&mut buffer)?;
            // After a failed write, the rest of that save is dropped.
            match self.exported.take().filter(|_| self.current.is_some()) {
                Some(pieces) => self.order(Order::Write(pieces, buffer)),
                None => self.buffer = Some(buffer),
            }
        }
        let has_more = self.current.as_ref().is_some_and(|current| !current.missing.is_empty());
        if has_more && self.exported.is_none() && (!is_busy || self.next_export <= Instant::now()) {
            self.export(cache, transfers)?;
        } else if !has_more && self.exported.is_none() && self.buffer.is_some() {
            self.begin_next();
        }
        Ok(())
    }

    pub(super) fn flush(
        &mut self,
        cache: &Cache,
        transfers: &mut dyn Transfers,
        deadline: Instant,
    ) -> Result<()> {
        let now = Instant::now();
        self.queue.iter_mut().for_each(|save| save.due = now);
        while self.is_at_work() || !self.queue.is_empty() {
            self.advance(cache, transfers, false)?;
            if self.buffer.is_none() {
                let time_left = deadline.saturating_duration_since(Instant::now());
                match self.reports.recv_timeout(time_left) {
                    Ok(report) if !time_left.is_zero() => self.take(report),
                    _ => break,
                }
            }
        }
        Ok(())
    }

    fn is_at_work(&self) -> bool {
        self.current.is_some() || self.exported.is_some() || self.buffer.is_none()
    }

    fn enqueue(&mut self, save: Save) {
        self.queue.insert(self.queue.partition_point(|other| other.due <= save.due), save);
        let mut stops: usize = self.queue.iter().map(|save| save.trail.len()).sum();
        // By then the cache has most likely evicted the oldest.
        while stops > self.most_stops
            && let Some(oldest) = self.queue.pop_front()
        {
            stops -= oldest.trail.len();
        }
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::Missing(missing) => {
                self.buffer = Some(std::mem::take(&mut self.spare));
                self.current.iter_mut().for_each(|current| current.missing.extend(&missing));
            }
            Report::Written { buffer, goes_on } => {
                self.buffer = Some(buffer);
                self.current.take_if(|_| !goes_on);
            }
        }
    }

    fn begin_next(&mut self) {
        self.current = None;
        let Some(save) = self.queue.pop_front_if(|save| save.due <= Instant::now()) else { return };
        let mut entries = Vec::new();
        for (depth, &stop) in (1..).zip(&save.trail) {
            let has_snapshot = save.snapshots.contains(&depth);
            let snapshot = has_snapshot.then(|| self.shelf.snapshot(stop.name, depth)).flatten();
            let own = self.shelf.page(stop.name).into_iter().chain(snapshot);
            entries.extend(own.map(|entry| (entry, stop)));
        }
        self.spare = self.buffer.take().unwrap_or_default();
        self.order(Order::Survey(entries.iter().map(|(entry, _)| *entry).collect()));
        self.current = Some(Current { entries, missing: VecDeque::new(), block: 0, serial: 0 });
    }

    fn export(&mut self, cache: &Cache, transfers: &mut dyn Transfers) -> Result<()> {
        let Some(current) = &mut self.current else { return Ok(()) };
        let (mut pieces, mut extents, mut bytes) = (Vec::new(), Vec::new(), 0);
        while let Some(&place) = current.missing.front() {
            let (entry, stop) = current.entries[place];
            let block = Block { entry, index: current.block };
            if bytes + block.bytes().len() > self.buffer_bytes {
                break;
            }
            let held = match entry.kind {
                Kind::Page => cache.page_at(stop),
                Kind::Snapshot => cache.snapshot_at(stop),
            };
            let held = held.filter(|held| block.index == 0 || held.serial == current.serial);
            if let Some(held) = &held {
                extents.extend(block.extents(&held.units, &self.shelf.units));
                pieces.push(Piece { block, place, replay: held.replay });
                bytes += block.bytes().len();
                (current.block, current.serial) = (block.index + 1, held.serial);
            }
            if held.is_none() || block.is_last() {
                current.missing.pop_front();
                current.block = 0;
            }
        }
        if !pieces.is_empty() {
            transfers.export(&extents)?;
            self.exported = Some(pieces);
            self.next_export = Instant::now() + Duration::from_secs_f64(bytes as f64 / BUSY_RATE);
        }
        Ok(())
    }

    fn order(&self, order: Order) {
        // If the thread has gone, the buffer never comes back, and nothing more is written.
        self.orders.send(order).ok();
    }
}

/// Enough for two saves of each of several full contexts.
fn most_stops(limits: &Limits) -> usize {
    (16 * limits.context.div_ceil(PAGE_TOKENS)).max(4096)
}
