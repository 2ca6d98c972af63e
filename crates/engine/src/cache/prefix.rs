//! The prefix cache: resuming from what other sequences left, and leaving things for them.

use super::block_table::Table;
use super::ref_counts::{Holder, RefCounts};
use super::snapshots::{Rank, Resume, Snapshot};
use super::trie::NodeId;
use super::{BlockTable, Cache, PoolUse};
use crate::Prompt;
use kiln_program::{PAGE_TOKENS, PageId};

/// A long sequence keeps a snapshot about this often, in tokens.
const SNAPSHOT_INTERVAL: usize = 4096;

impl Cache {
    pub fn shares_prefixes(&self) -> bool {
        self.shares_prefixes
    }

    /// Resumes from the deepest node, within `most` tokens, at which every layer can.
    pub fn attach(&mut self, content: &Prompt, most: usize) -> BlockTable {
        let path = self.path(content, most);
        let depth = self.deepest_resumable(content, &path);
        let mut blocks = self.lease_at(&path[..=depth]);
        self.take_up_snapshot(&mut blocks);

        // Where prompts have parted once, they will again.
        blocks.mark(content, (path.len() - 1) * PAGE_TOKENS);
        for &point in &content.snapshot_points {
            blocks.mark(content, point);
        }
        // A system prompt's snapshot stays fresh while its conversations resume further on.
        let passed = blocks.points.range(..blocks.computed).map(|point| path[point / PAGE_TOKENS]);
        passed.chain([blocks.tip]).for_each(|node| self.snapshots.touch(node, Rank::Wanted));
        blocks
    }

    /// Shortens a chunk that would end at `end`, short of `goal` or not, so that it leaves the
    /// recurrent state where a snapshot can be taken. Windows can be saved at any point of a chunk.
    pub fn chunk_end(&self, blocks: &BlockTable, end: usize, goal: usize) -> usize {
        if !(self.shares_prefixes && self.layout.recurrent) {
            return end;
        }
        let aligned = end / PAGE_TOKENS * PAGE_TOKENS;
        let end = if end < goal && aligned > blocks.computed { aligned } else { end };
        blocks.points.range(blocks.computed + 1..).next().map_or(end, |&point| point.min(end))
    }

    /// Adds the block table's new full pages to the trie, with snapshots where they are due.
    pub(super) fn extend_trie(&mut self, blocks: &mut BlockTable, content: &Prompt) {
        let pages = blocks.computed.min(content.tokens.len()) / PAGE_TOKENS;
        let interval = |pages: usize| pages * PAGE_TOKENS / SNAPSHOT_INTERVAL;
        let periodic = interval(pages) > interval(blocks.published);
        while blocks.published < pages {
            self.publish_page(blocks, content);
            let cut = blocks.published * PAGE_TOKENS;
            let latest = blocks.published == pages;
            let lasting = blocks.points.contains(&cut) || (latest && periodic);
            if (lasting || latest) && self.save_snapshot(blocks) {
                self.supersede_trailing(blocks, (!lasting).then_some(blocks.tip));
            }
        }
    }

    pub(super) fn evict_leaf(&mut self) -> bool {
        let Some((node, pages)) = self.trie.evict() else { return false };
        for (pool, page) in whole_pools(&self.layout.pools).zip(pages) {
            self.pools[pool].release(page.0, Holder::PrefixCache);
        }
        self.drop_snapshot(node);
        true
    }

    pub(super) fn drop_snapshot(&mut self, node: NodeId) -> bool {
        let Some(snapshot) = self.snapshots.remove(node) else { return false };
        self.count_cached(&snapshot, RefCounts::release);
        true
    }

    /// The root, and the nodes of the pages within `most` tokens as far as the trie has them.
    pub(super) fn path(&self, content: &Prompt, most: usize) -> Vec<NodeId> {
        let mut path = vec![NodeId::ROOT];
        for page in 0..most / PAGE_TOKENS {
            let Some(child) = self.trie.child(path[page], &content.page_key(page)) else { break };
            path.push(child);
        }
        path
    }

    pub(super) fn deepest_resumable(&self, content: &Prompt, path: &[NodeId]) -> usize {
        let needs_snapshot = self.layout.needs_snapshots();
        let resumable = |&depth: &usize| {
            // Computing a cached page again yields the hidden row. Only its own first entry lacks
            // one, and the cached copy takes its place once it is full.
            let can_go_back = self.layout.only_the_head_recurs && depth + 1 < path.len();
            content.split_span(depth * PAGE_TOKENS).is_none()
                && (!needs_snapshot || can_go_back || self.snapshots.get(path[depth]).is_some())
        };
        (1..path.len()).rev().find(resumable).unwrap_or(0)
    }

    /// A block table on the path's pages, with no window or state yet.
    pub(super) fn lease_at(&mut self, path: &[NodeId]) -> BlockTable {
        let (published, tip) = (path.len() - 1, path[path.len() - 1]);
        let mut tables: Vec<Table> = self.pools.iter().map(|_| Table::default()).collect();
        for (index, pool) in whole_pools(&self.layout.pools).enumerate() {
            tables[pool].pages.extend(path[1..].iter().map(|&node| self.trie.pages(node)[index]));
            tables[pool]
                .pages
                .iter()
                .for_each(|page| self.pools[pool].hold(page.0, Holder::Sequence));
        }
        self.trie.pin(tip);
        BlockTable {
            computed: published * PAGE_TOKENS,
            tables,
            tip,
            published,
            ..BlockTable::default()
        }
    }

    fn take_up_snapshot(&mut self, blocks: &mut BlockTable) {
        let Some(snapshot) = self.snapshots.get(blocks.tip) else { return };
        for (pool, (table, window)) in blocks.tables.iter_mut().zip(&snapshot.windows).enumerate() {
            if self.layout.pools[pool].is_window() {
                table.released = blocks.published - window.len();
                table.pages.resize(table.released, PageId::default());
                table.pages.extend(window);
                window.iter().for_each(|page| self.pools[pool].hold(page.0, Holder::Sequence));
            }
        }
        blocks.state = snapshot.state;
        if let Some(state) = blocks.state {
            self.slots.hold(state.slot.0, Holder::Sequence);
        }
    }

    /// If the trie has the page already, the block table takes that copy, so none is held twice.
    pub(super) fn publish_page(&mut self, blocks: &mut BlockTable, content: &Prompt) {
        let (page, pools) = (blocks.published, whole_pools(&self.layout.pools));
        let key = content.page_key(page);
        let node = self.trie.child(blocks.tip, &key).unwrap_or_else(|| {
            let keep = |pool: usize| {
                let own = blocks.tables[pool].pages[page];
                self.pools[pool].hold(own.0, Holder::PrefixCache);
                own
            };
            self.trie.insert(blocks.tip, key, pools.clone().map(keep).collect())
        });
        for (pool, &shared) in pools.zip(self.trie.pages(node)) {
            let own = std::mem::replace(&mut blocks.tables[pool].pages[page], shared);
            self.pools[pool].hold(shared.0, Holder::Sequence);
            self.pools[pool].release(own.0, Holder::Sequence);
        }
        self.trie.pin(node);
        self.trie.unpin(blocks.tip);
        (blocks.tip, blocks.published) = (node, page + 1);
    }

    /// Saves the block table's state at its tip, and says whether that made a new snapshot. Nothing is
    /// copied: the next step finds the slot claimed, and writes to another.
    pub(super) fn save_snapshot(&mut self, blocks: &BlockTable) -> bool {
        let cut = blocks.published * PAGE_TOKENS;
        if !self.layout.needs_snapshots() || self.snapshots.get(blocks.tip).is_some() {
            self.snapshots.touch(blocks.tip, Rank::Wanted);
            return false;
        }
        let mut state = blocks.state;
        if let Some(Resume { replay, .. }) = &mut state {
            // A state cannot be rewound, but it can replay fewer of its tentative rows.
            let Some(fewer) = replay.checked_sub(blocks.computed - cut) else { return false };
            *replay = fewer;
        }
        let window = |(usage, table): (&PoolUse, &Table)| match usage {
            PoolUse::Window(_) => table.pages[usage.first_page(cut)..blocks.published].to_vec(),
            _ => Vec::new(),
        };
        let windows = self.layout.pools.iter().zip(&blocks.tables).map(window).collect();
        let snapshot = Snapshot { state, windows, serial: self.snapshots.next_serial(), uses: 0 };
        self.count_cached(&snapshot, RefCounts::hold);
        self.snapshots.insert(blocks.tip, snapshot, Rank::Wanted);
        if self.snapshots.len() > self.most_snapshots
            && let Some(oldest) = self.snapshots.oldest(|_| true)
        {
            self.drop_snapshot(oldest);
        }
        true
    }

    fn supersede_trailing(&mut self, blocks: &mut BlockTable, newest: Option<NodeId>) {
        let [previous, oldest] = blocks.trailing;
        if let Some(node) = oldest.filter(|&n| self.snapshots.rank(n) == Some(Rank::Superseded)) {
            self.drop_snapshot(node);
        }
        if let Some(node) = previous {
            self.snapshots.touch(node, Rank::Superseded);
        }
        blocks.trailing = [newest, previous];
    }

    fn count_cached(&mut self, snapshot: &Snapshot, count: fn(&mut RefCounts, u32, Holder)) {
        for (counts, window) in self.pools.iter_mut().zip(&snapshot.windows) {
            window.iter().for_each(|page| count(counts, page.0, Holder::PrefixCache));
        }
        if let Some(state) = snapshot.state {
            count(&mut self.slots, state.slot.0, Holder::PrefixCache);
        }
    }
}

/// The pools whose pages the trie's nodes hold, in the order in which they hold them.
pub(super) fn whole_pools(pools: &[PoolUse]) -> impl Iterator<Item = usize> + Clone {
    (0..pools.len()).filter(|&pool| pools[pool] == PoolUse::Whole)
}
