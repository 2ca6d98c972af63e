//! What a network needs from the cache manager.

use kiln_program::{Capacity, DraftKind, Limits, Network, PAGE_TOKENS, Pool, Program, Value};

/// How a decoder's sequence uses a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolUse {
    /// It keeps every page, as it does in a window that spans the context.
    Whole,
    Window(usize),
    /// It reads so many pages, which an encoder wrote.
    Source {
        pages: usize,
    },
    Unused,
}

impl PoolUse {
    /// The most pages that a sequence of `tokens` writes and holds at once, in steps of `rows`.
    pub fn peak_pages(self, tokens: usize, rows: usize) -> usize {
        let all = tokens.div_ceil(PAGE_TOKENS);
        match self {
            Self::Whole => all,
            Self::Window(window) => all.min((window - 1 + rows).div_ceil(PAGE_TOKENS) + 1),
            Self::Source { .. } | Self::Unused => 0,
        }
    }

    /// The first page that the token at `index`, or any later one, attends to.
    pub fn first_page(self, index: usize) -> usize {
        match self {
            Self::Window(window) => (index + 1).saturating_sub(window) / PAGE_TOKENS,
            _ => 0,
        }
    }

    pub fn is_written(self) -> bool {
        matches!(self, Self::Whole | Self::Window(_))
    }

    pub fn is_window(self) -> bool {
        matches!(self, Self::Window(_))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub pools: Vec<PoolUse>,
    pub recurrent: bool,
    /// The last rows of the media store, which are a draft head's.
    pub hidden_rows: usize,
    /// Whether a snapshot holds nothing but the hidden row that a draft head's next entry needs.
    pub only_the_head_recurs: bool,
    pub context: usize,
    sequences: usize,
    /// The most floats that one encoder keeps.
    kept_floats: usize,
}

impl Layout {
    pub fn new(network: &Network, limits: &Limits) -> Self {
        let head = network.draft_head.map(|head| head.kind);
        // Such a head looks back from the last computed token, and not from the next.
        let lag = usize::from(head == Some(DraftKind::SharedKv));
        let usage = |pool: &Pool| match *pool {
            Pool::Window(window) if window < limits.context => PoolUse::Window(window + lag),
            Pool::Full | Pool::Window(_) => PoolUse::Whole,
            Pool::Source { tokens } => PoolUse::Source { pages: tokens.div_ceil(PAGE_TOKENS) },
            Pool::Scratch { .. } => PoolUse::Unused,
        };
        let kept_floats = |program: &Program| {
            let floats = |&v: &Value| program.max_rows(program.buffer(v).space, limits) * v.width;
            program.kept.iter().map(floats).sum()
        };
        let pools: Vec<_> = network.pools.iter().map(usage).collect();
        Self {
            recurrent: !network.states.is_empty(),
            hidden_rows: network.hidden_rows(limits),
            only_the_head_recurs: head == Some(DraftKind::Chained)
                && network.states.len() == 1
                && !pools.iter().any(|usage| usage.is_window()),
            pools,
            sequences: limits.sequences,
            context: limits.context,
            kept_floats: network.programs.iter().skip(1).map(kept_floats).max().unwrap_or(0),
        }
    }

    /// Whether pages alone are too little to resume from.
    pub fn needs_snapshots(&self) -> bool {
        self.recurrent || self.pools.iter().any(|usage| usage.is_window())
    }

    pub fn reads_a_source(&self) -> bool {
        self.pools.iter().any(|usage| matches!(usage, PoolUse::Source { .. }))
    }

    /// How many sources the pools hold, or `None` if the network reads none.
    pub fn sources(&self, capacity: &Capacity) -> Option<usize> {
        let held = |(usage, total): (&PoolUse, &usize)| match usage {
            PoolUse::Source { pages } => Some(total / pages),
            _ => None,
        };
        self.pools.iter().zip(&capacity.pages).filter_map(held).min()
    }

    /// Pages bound the trie, unless every layer has a window or a state.
    pub fn most_nodes(&self, capacity: &Capacity) -> usize {
        let pools = self.pools.iter().zip(&capacity.pages);
        let pages = pools.filter(|(usage, _)| **usage == PoolUse::Whole).map(|(_, &pages)| pages);
        pages.min().unwrap_or((self.sequences + 1) * self.context.div_ceil(PAGE_TOKENS))
    }

    /// Snapshots of windows share their pages, so the pools alone do not bound them.
    pub fn most_snapshots(&self, capacity: &Capacity) -> usize {
        capacity.slots.max(4 * self.sequences + 64)
    }

    /// The size of the cache manager's own records.
    pub fn host_bytes(&self, capacity: &Capacity) -> usize {
        /// A node with its lists, and its entry in the eviction order.
        const NODE_BYTES: usize = 352;
        const ID_BYTES: usize = 12;
        let ids = capacity.pages.iter().sum::<usize>() + capacity.slots + capacity.media_rows;
        let windows = self.pools.iter().filter(|usage| usage.is_window());
        let window_pages: usize = windows.map(|usage| usage.peak_pages(self.context, 1)).sum();
        let kept = self.sources(capacity).unwrap_or(0) * self.kept_floats;
        self.most_nodes(capacity) * NODE_BYTES
            + ids * ID_BYTES
            + (self.most_snapshots(capacity) * window_pages + kept) * size_of::<u32>()
    }
}
