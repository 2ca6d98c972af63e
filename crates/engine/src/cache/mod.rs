//! The cache manager. It deals in ids, and the backend owns the bytes.
//!
//! A backend runs steps in order, so what a submitted step uses may go to the next step at once.
//! Within one step it may not: sequences give things up only in [`Cache::publish`] and
//! [`Cache::release`], which never fall between a sequence's [`Cache::reserve`] and that step.

mod block_table;
mod content;
mod encoded;
mod layout;
mod prefix;
mod ref_counts;
mod snapshots;
mod stored;
mod trie;

pub(crate) use block_table::BlockTable;
pub(crate) use content::PrefixName;
pub(crate) use encoded::{Encoded, EncodedStore};
pub(crate) use layout::{Layout, PoolUse};
pub(crate) use stored::{Landing, Restored, Stop, Stored};

use crate::{Occupancy, Prompt};
use kiln_program::{Capacity, PAGE_TOKENS, PageId, Recurrence, Sequence, SlotId};
use ref_counts::{Holder, RefCounts};
use snapshots::{Resume, Snapshot, Snapshots};
use trie::Trie;

#[derive(Debug)]
pub(crate) struct Cache {
    layout: Layout,
    /// One for each pool; empty unless the decoder writes to it.
    pools: Vec<RefCounts>,
    slots: RefCounts,
    shares_prefixes: bool,
    trie: Trie,
    snapshots: Snapshots,
    most_nodes: usize,
    most_snapshots: usize,
    pub media: EncodedStore,
    pub sources: EncodedStore,
}

impl Cache {
    pub fn new(layout: Layout, capacity: &Capacity, shares_prefixes: bool) -> Self {
        let counts = |(usage, &pages): (&PoolUse, &usize)| {
            RefCounts::new(if usage.is_written() { pages } else { 0 })
        };
        Self {
            pools: layout.pools.iter().zip(&capacity.pages).map(counts).collect(),
            slots: RefCounts::new(capacity.slots),
            shares_prefixes,
            trie: Trie::new(),
            snapshots: Snapshots::default(),
            most_nodes: layout.most_nodes(capacity),
            most_snapshots: layout.most_snapshots(capacity),
            media: EncodedStore::new(capacity.media_rows - layout.hidden_rows),
            sources: EncodedStore::new(layout.sources(capacity).unwrap_or(0)),
            layout,
        }
    }

    /// Whether every block table can grow to its count of tokens, in steps of `rows` between them.
    pub fn has_room<'a>(
        &self,
        block_tables: impl Iterator<Item = (&'a BlockTable, usize)> + Clone,
        rows: usize,
    ) -> bool {
        let pool_has_room = |(pool, usage): (usize, &PoolUse)| {
            let wanted = |rows| {
                let missing = |(blocks, tokens): (&BlockTable, usize)| {
                    usage.peak_pages(tokens, rows).saturating_sub(blocks.tables[pool].held().len())
                };
                block_tables.clone().map(missing).sum::<usize>()
            };
            wanted(rows).min(wanted(1) + rows.div_ceil(PAGE_TOKENS)) <= self.pools[pool].available()
        };
        let lacks_slot = |(blocks, _): &(&BlockTable, usize)| {
            let shared = |state: Resume| self.slots.count(state.slot.0, Holder::Sequence) > 1;
            self.layout.recurrent && blocks.state.is_none_or(shared)
        };
        self.layout.pools.iter().enumerate().all(pool_has_room)
            && block_tables.filter(lacks_slot).count() <= self.slots.available()
    }

    /// Finds pages and a slot for the next `rows`, of which the last are `tentative`, and counts
    /// the others as computed. Fills in `span`, but for its rows and two-way spans.
    #[must_use]
    pub fn reserve(
        &mut self,
        blocks: &mut BlockTable,
        rows: usize,
        tentative: usize,
        span: &mut Sequence,
    ) -> bool {
        if !self.grow(blocks, rows) {
            return false;
        }
        span.recurrence = None;
        if self.layout.recurrent {
            let Some(destination) = self.destination(blocks.state) else { return false };
            let (source, replay) = blocks.state.map_or((None, 0), |s| (Some(s.slot), s.replay));
            span.recurrence = Some(Recurrence { source, destination, replay, tentative });
            blocks.spent_slot = source.filter(|&source| source != destination);
            blocks.state = Some(Resume { slot: destination, replay: 0 });
        }
        span.context = blocks.computed;
        span.pages.resize_with(blocks.tables.len(), Vec::new);
        for (pages, table) in span.pages.iter_mut().zip(&blocks.tables) {
            pages.clone_from(&table.pages);
        }
        blocks.computed += rows - tentative;
        true
    }

    /// Finds pages for the next `rows`.
    #[must_use]
    pub fn grow(&mut self, blocks: &mut BlockTable, rows: usize) -> bool {
        let pages = (blocks.computed + rows).div_ceil(PAGE_TOKENS);
        for (pool, table) in blocks.tables.iter_mut().enumerate() {
            while self.layout.pools[pool].is_written() && table.pages.len() < pages {
                let Some(page) = self.take_page(pool) else { return false };
                table.pages.push(page);
            }
        }
        true
    }

    /// The row of the media store that a draft head finds the first output row's state in.
    pub fn first_hidden_row(&self) -> Option<u32> {
        (self.layout.hidden_rows > 0).then(|| self.media.total() as u32)
    }

    /// Puts the pages of a source into a span's tables.
    pub fn point_at_source(&self, source: &Encoded, span: &mut Sequence) {
        span.pages.resize_with(self.layout.pools.len(), Vec::new);
        for (table, usage) in span.pages.iter_mut().zip(&self.layout.pools) {
            if let PoolUse::Source { pages } = *usage {
                let first = source.places[0] * pages as u32;
                table.clear();
                table.extend((first..).take(pages).map(PageId));
            }
        }
    }

    /// Offers what the block table has computed to later sequences, and gives up what it has left behind.
    pub fn publish(&mut self, blocks: &mut BlockTable, content: &Prompt) {
        if self.shares_prefixes {
            self.extend_trie(blocks, content);
        }
        if let Some(slot) = blocks.spent_slot.take() {
            self.slots.release(slot.0, Holder::Sequence);
        }
        for (pool, table) in blocks.tables.iter_mut().enumerate() {
            while table.released < self.layout.pools[pool].first_page(blocks.computed) {
                self.pools[pool].release(table.pages[table.released].0, Holder::Sequence);
                table.released += 1;
            }
        }
    }

    pub fn release(&mut self, mut blocks: BlockTable, content: &Prompt) {
        self.publish(&mut blocks, content);
        for (counts, table) in self.pools.iter_mut().zip(&blocks.tables) {
            table.held().iter().for_each(|page| counts.release(page.0, Holder::Sequence));
        }
        if let Some(state) = blocks.state {
            self.slots.release(state.slot.0, Holder::Sequence);
        }
        self.trie.unpin(blocks.tip);
        while self.trie.len() > self.most_nodes && self.evict_leaf() {}
    }

    pub fn page_occupancy(&self) -> Occupancy {
        let (used, cached) = self.sources.held_and_cached();
        let of_pool = |(usage, counts): (&PoolUse, &RefCounts)| match *usage {
            PoolUse::Source { pages } => Occupancy {
                used: used * pages,
                cached: cached * pages,
                total: self.sources.total() * pages,
            },
            _ => counts.occupancy(),
        };
        let pools = self.layout.pools.iter().zip(&self.pools).map(of_pool);
        pools.fold(Occupancy::default(), |sum, pool| Occupancy {
            used: sum.used + pool.used,
            cached: sum.cached + pool.cached,
            total: sum.total + pool.total,
        })
    }

    pub fn slot_occupancy(&self) -> Occupancy {
        self.slots.occupancy()
    }

    fn take_page(&mut self, pool: usize) -> Option<PageId> {
        while self.pools[pool].available() > 0 {
            if let Some(page) = self.pools[pool].take() {
                return Some(PageId(page));
            }
            let evicted = if self.layout.pools[pool].is_window() {
                let idle = |page: &PageId| self.pools[pool].count(page.0, Holder::Sequence) == 0;
                let oldest = self.snapshots.oldest(|s| s.windows[pool].iter().any(idle));
                oldest.is_some_and(|node| self.drop_snapshot(node))
            } else {
                self.evict_leaf()
            };
            assert!(evicted, "a page with no user is free or can be evicted");
        }
        None
    }

    /// The slot that a step leaves its state in: the same one, unless others have a claim on it.
    fn destination(&mut self, state: Option<Resume>) -> Option<SlotId> {
        let own =
            state.map(|s| s.slot).filter(|slot| self.slots.count(slot.0, Holder::Sequence) == 1);
        loop {
            if let Some(slot) =
                own.filter(|slot| self.slots.count(slot.0, Holder::PrefixCache) == 0)
            {
                return Some(slot);
            }
            if let Some(slot) = self.slots.take() {
                return Some(SlotId(slot));
            }
            let gives_a_slot = |snapshot: &Snapshot| {
                let idle = |slot: SlotId| self.slots.count(slot.0, Holder::Sequence) == 0;
                snapshot.state.is_some_and(|s| idle(s.slot) || Some(s.slot) == own)
            };
            self.drop_snapshot(self.snapshots.oldest(gives_a_slot)?);
        }
    }
}
