//! The prefix cache as a tier below it sees it: which units hold a prefix, and which are to
//! receive one.

use super::prefix::whole_pools;
use super::snapshots::Resume;
use super::trie::NodeId;
use super::{BlockTable, Cache, Layout, PrefixName};
use crate::Prompt;
use kiln_program::transfer::Unit;
use kiln_program::{PAGE_TOKENS, PageId, PoolId};
use std::sync::Arc;

/// A node that was in the trie. It holds nothing, so it may have been evicted since.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stop {
    node: NodeId,
    pub name: PrefixName,
}

/// The units of a page or a snapshot, good until the cache next changes.
#[derive(Debug, Default)]
pub(crate) struct Held {
    pub units: Vec<Unit>,
    /// The slot's tentative rows that count.
    pub replay: usize,
    /// The same for as long as the bytes are.
    pub serial: u64,
}

/// A prefix from which a sequence could resume once it is restored: a name for each page.
#[derive(Clone, Debug)]
pub(crate) struct Stored(pub Arc<[PrefixName]>);

/// Where a restore's bytes go.
#[derive(Debug)]
pub(crate) struct Landing {
    pub stored: Stored,
    /// The units of each of its last so many pages. The cache has the others.
    pub pages: Vec<Vec<Unit>>,
    pub snapshot: Vec<Unit>,
}

/// How far a restore came.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Restored {
    /// So many of the landing's pages are filled, from the first.
    pub pages: usize,
    /// The snapshot's replay, if it and all pages are filled.
    pub replay: Option<usize>,
}

impl Cache {
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// How many pages within `most` tokens the trie has, and after how many a sequence can resume.
    pub fn depths(&self, content: &Prompt, most: usize) -> (usize, usize) {
        let path = self.path(content, most);
        (path.len() - 1, self.deepest_resumable(content, &path))
    }

    /// A stop for each of the content's pages, as far as the trie has them.
    pub fn trail(&self, content: &Prompt) -> Vec<Stop> {
        let path = self.path(content, content.tokens.len());
        path[1..].iter().map(|&node| Stop { node, name: self.trie.name(node) }).collect()
    }

    pub fn page_at(&self, stop: Stop) -> Option<Held> {
        let pages = whole_pools(&self.layout.pools).zip(self.trie.pages(self.live(stop)?));
        Some(Held {
            units: pages.map(|(pool, &page)| unit(pool, page)).collect(),
            ..Held::default()
        })
    }

    pub fn snapshot_at(&self, stop: Stop) -> Option<Held> {
        let snapshot = self.snapshots.get(self.live(stop)?)?;
        let windows = snapshot.windows.iter().enumerate();
        let pages = windows.flat_map(|(pool, pages)| pages.iter().map(move |&it| unit(pool, it)));
        Some(Held {
            units: pages.chain(snapshot.state.map(|state| Unit::Slot(state.slot))).collect(),
            replay: snapshot.state.map_or(0, |state| state.replay),
            serial: snapshot.serial,
        })
    }

    /// Counts a caller that resumes where the block table starts.
    pub fn count_use(&mut self, blocks: &BlockTable) {
        self.snapshots.count_use(blocks.tip);
    }

    pub fn uses_of_snapshot(&self, stop: Stop) -> u32 {
        self.live(stop).and_then(|node| self.snapshots.get(node)).map_or(0, |it| it.uses)
    }

    /// Finds units for all that the cache lacks of a stored prefix. The block table computes nothing; it
    /// goes to [`Cache::finish_restore`], or straight to [`Cache::release`].
    pub fn begin_restore(
        &mut self,
        content: &Prompt,
        stored: Stored,
    ) -> Option<(BlockTable, Landing)> {
        let mut blocks = self.lease_at(&self.path(content, stored.0.len() * PAGE_TOKENS));
        match self.land(&mut blocks, stored) {
            Some(landing) => Some((blocks, landing)),
            None => {
                self.release(blocks, content);
                None
            }
        }
    }

    /// Offers what was restored to later sequences.
    pub fn finish_restore(
        &mut self,
        blocks: &mut BlockTable,
        content: &Prompt,
        restored: Restored,
    ) {
        (0..restored.pages).for_each(|_| self.publish_page(blocks, content));
        let Some(replay) = restored.replay else { return };
        blocks.computed = blocks.published * PAGE_TOKENS;
        blocks.state = blocks.state.map(|state| Resume { replay, ..state });
        self.save_snapshot(blocks);
    }

    fn land(&mut self, blocks: &mut BlockTable, stored: Stored) -> Option<Landing> {
        let depth = stored.0.len();
        let (mut pages, mut snapshot) = (vec![Vec::new(); depth - blocks.published], Vec::new());
        for (pool, table) in blocks.tables.iter_mut().enumerate() {
            let usage = self.layout.pools[pool];
            if usage.is_window() {
                table.released = usage.first_page(depth * PAGE_TOKENS);
                table.pages.resize(table.released, PageId::default());
            }
            while usage.is_written() && table.pages.len() < depth {
                let (index, page) = (table.pages.len(), self.take_page(pool)?);
                table.pages.push(page);
                let units = if usage.is_window() {
                    &mut snapshot
                } else {
                    &mut pages[index - blocks.published]
                };
                units.push(unit(pool, page));
            }
        }
        if self.layout.recurrent {
            let slot = self.destination(None)?;
            blocks.state = Some(Resume { slot, replay: 0 });
            snapshot.push(Unit::Slot(slot));
        }
        Some(Landing { stored, pages, snapshot })
    }

    fn live(&self, stop: Stop) -> Option<NodeId> {
        (self.trie.name(stop.node) == stop.name).then_some(stop.node)
    }
}

fn unit(pool: usize, page: PageId) -> Unit {
    Unit::Page(PoolId(pool as u32), page)
}
