//! How much cache a network can use, for the memory plan.

use crate::Options;
use crate::cache::{Layout, PoolUse};
use crate::disk::DiskTier;
use crate::options::QUEUE_TOKENS;
use kiln_program::{Capacity, Costs, Limits, Network, PAGE_TOKENS, Pool, Value};

/// Snapshots beside those of the running requests, for system prompts and idle conversations.
const SPARE_SNAPSHOTS: usize = 8;

/// The range of capacities that suit [`Limits::context`] and [`Limits::sequences`].
#[derive(Clone, Debug)]
pub struct Needs {
    /// With this, any one request finishes.
    pub least: Capacity,
    /// With this, every sequence can fill the context and keep its snapshots.
    pub most: Capacity,
    layout: Layout,
    fixed_host_bytes: usize,
}

impl Needs {
    /// `span_rows` is the length of the longest media span, or 0.
    pub fn new(network: &Network, limits: &Limits, options: &Options, span_rows: usize) -> Self {
        let layout = Layout::new(network, limits);
        let Limits { sequences, context, .. } = *limits;
        // Each conversation keeps one before its reply and one after.
        let snapshots = if options.prefix_cache { 2 * sequences + SPARE_SNAPSHOTS } else { 0 };
        let pages_of = |(pool, usage): (&Pool, &PoolUse)| {
            let least = usage.peak_pages(context, limits.step_rows);
            match (*pool, *usage) {
                (Pool::Scratch { pages }, _) => (pages, pages),
                (_, PoolUse::Source { pages }) => (pages, (sequences + 1) * pages),
                (_, PoolUse::Window(_)) => {
                    let windows = (sequences + snapshots) * usage.peak_pages(context, 1);
                    (least, least + windows)
                }
                // A spare context keeps a conversation cached through a request beside it.
                _ => (least, (sequences + usize::from(options.prefix_cache)) * least),
            }
        };
        let (least, most) = network.pools.iter().zip(&layout.pools).map(pages_of).unzip();
        let slots = usize::from(layout.recurrent);
        Self {
            least: Capacity { pages: least, slots, media_rows: span_rows + layout.hidden_rows },
            most: Capacity {
                pages: most,
                slots: slots * (sequences + snapshots),
                media_rows: 2 * span_rows + layout.hidden_rows,
            },
            fixed_host_bytes: fixed_host_bytes(network, limits, options),
            layout,
        }
    }

    /// The host memory of the engine itself, at its peak.
    pub fn host_bytes(&self, capacity: &Capacity) -> u64 {
        (self.fixed_host_bytes + self.layout.host_bytes(capacity)) as u64
    }

    /// The caches on the device, and [`Needs::host_bytes`].
    pub fn bytes(&self, capacity: &Capacity, costs: &Costs) -> u64 {
        let pages = capacity.pages.iter().zip(&costs.page).map(|(&n, bytes)| n as u64 * bytes);
        pages.sum::<u64>()
            + capacity.slots as u64 * costs.slot
            + capacity.media_rows as u64 * costs.media_row
            + self.host_bytes(capacity)
    }

    /// How many sequences can fill their sliding windows at once, if the network has any.
    pub fn full_windows(&self, capacity: &Capacity) -> Option<usize> {
        let pools = self.layout.pools.iter().zip(&self.least.pages).zip(&capacity.pages);
        // The least holds one window, and the rows of a step beyond it.
        let windows = |((usage, least), pages): ((&PoolUse, &usize), &usize)| {
            let window = usage.peak_pages(self.layout.context, 1);
            usage.is_window().then(|| 1 + (pages - least) / window)
        };
        pools.filter_map(windows).min()
    }

    /// The most useful capacity whose [`Needs::bytes`] fit, if even the least does.
    pub fn within(&self, costs: &Costs, bytes: u64) -> Option<Capacity> {
        let spare = bytes.checked_sub(self.bytes(&self.least, costs))?;
        if !covers(&costs.max, &self.least) {
            return None;
        }
        let fits =
            |tokens, rest, bytes| self.bytes(&self.between(tokens, rest, costs), costs) <= bytes;
        // Full contexts for all would crowd out the slots and windows that let requests run
        // together at all, so those get the first half.
        let rest = largest_share(|rest| fits(0.0, rest, bytes - spare / 2));
        let tokens = largest_share(|tokens| fits(tokens, rest, bytes));
        let rest = largest_share(|rest| fits(tokens, rest, bytes));
        Some(self.between(tokens, rest, costs))
    }

    /// Goes a share of the way from least to most: `tokens` for the pools that grow with the
    /// context, and `rest` for all that a sequence needs a fixed amount of.
    fn between(&self, tokens: f64, rest: f64, costs: &Costs) -> Capacity {
        let Self { least, most, .. } = self;
        let blend = |least: usize, most: usize, max: usize, share: f64| {
            (least + ((most - least) as f64 * share) as usize).min(max)
        };
        let pages = self.layout.pools.iter().enumerate().map(|(pool, usage)| {
            let share = if *usage == PoolUse::Whole { tokens } else { rest };
            blend(least.pages[pool], most.pages[pool], costs.max.pages[pool], share)
        });
        Capacity {
            pages: pages.collect(),
            slots: blend(least.slots, most.slots, costs.max.slots, rest),
            media_rows: blend(least.media_rows, most.media_rows, costs.max.media_rows, rest),
        }
    }
}

pub(crate) fn covers(capacity: &Capacity, least: &Capacity) -> bool {
    capacity.pages.len() == least.pages.len()
        && capacity.pages.iter().zip(&least.pages).all(|(pages, least)| pages >= least)
        && capacity.slots >= least.slots
        && capacity.media_rows >= least.media_rows
}

fn largest_share(fits: impl Fn(f64) -> bool) -> f64 {
    let (mut low, mut high) = (0.0, 1.0);
    if fits(high) {
        return high;
    }
    for _ in 0..40 {
        let middle = (low + high) / 2.0;
        *(if fits(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}

fn fixed_host_bytes(network: &Network, limits: &Limits, options: &Options) -> usize {
    /// A row of logits, and the list of candidates that the host's samplers make of it.
    const SAMPLER_WORDS: usize = 8;
    /// A sequence's tables of penalties and of n-grams.
    const SEQUENCE_WORDS: usize = 1 << 15;
    let encoder_inputs = network.programs.iter().map(|program| {
        let floats =
            |&input: &Value| program.max_rows(program.buffer(input).space, limits) * input.width;
        program.inputs.iter().map(floats).sum::<usize>()
    });
    let page_tables = 2 * network.pools.len() * limits.context.div_ceil(PAGE_TOKENS);
    let queue = QUEUE_TOKENS.min(options.queue_limit.saturating_mul(limits.context));
    let words = SAMPLER_WORDS * network.vocabulary()
        + limits.sequences * (SEQUENCE_WORDS + page_tables + 2 * limits.context)
        + encoder_inputs.max().unwrap_or(0)
        + queue;
    words * size_of::<u32>()
        + usize::from(options.disk_cache) * DiskTier::host_bytes(network, limits)
}
