//! How an engine shares itself among requests.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Whether requests reuse each other's pages and snapshots.
    pub prefix_cache: bool,
    /// Whether to plan memory for a tier on disk under that.
    pub disk_cache: bool,
    /// How many requests may wait, beyond those that can run at once.
    pub queue_limit: usize,
    /// The most prompt rows in a step, within [`kiln_program::Limits::step_rows`]. Only a two-way
    /// span takes more.
    pub prefill_rows: usize,
    /// The same while other requests decode, whose tokens wait for the whole step.
    pub shared_prefill_rows: usize,
    /// How long a step waits for the masks of constraints, before it goes on without their requests.
    pub mask_wait: Duration,
    pub draft_length: DraftLength,
    /// For benchmarks: so many drafted tokens in a hundred pass, whatever the model picks.
    pub simulated_acceptance: Option<u8>,
}

/// What decides how many tokens a request drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftLength {
    /// Its chances, against costs that follow from the weights' sizes. It is the same in each run.
    Estimated,
    /// Its chances, against the times of recent steps.
    Measured,
    /// So many, whenever a drafter has a guess and the step has room.
    Fixed(usize),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            prefix_cache: true,
            disk_cache: false,
            queue_limit: 256,
            prefill_rows: 512,
            shared_prefill_rows: 128,
            mask_wait: Duration::from_millis(2),
            draft_length: DraftLength::Estimated,
            simulated_acceptance: None,
        }
    }
}

/// The most prompt tokens that may wait in the queue, which bounds its memory.
pub(crate) const QUEUE_TOKENS: usize = 1 << 22;
