//! Shares a step's rows among the running tasks.

use super::{Running, Scheduler};
use crate::cache::Cache;

/// What the step has left.
struct Spare {
    rows: usize,
    /// Beyond the one that each running task is sure of.
    outputs: usize,
}

impl Scheduler {
    /// Sets each running task's `rows`, and trims its draft.
    pub(super) fn allot(&mut self) {
        self.running.iter_mut().for_each(|it| (it.rows, it.last_output) = (0, None));
        let outputs = self.limits.output_rows - self.running.len();
        let mut spare = Spare { rows: self.limits.step_rows, outputs };
        self.allot_prefill(&mut spare);
        // Only a two-way span can leave them too few rows.
        for running in self.running.iter_mut().filter(|r| r.is_decoding()).take(spare.rows) {
            running.rows = 1;
            spare.rows -= 1;
        }
        for running in &mut self.running {
            let checks = running.is_decoding() && running.rows == 1;
            let room = spare.rows.min(spare.outputs).min(running.task.tokens_left().max(1) - 1);
            running.draft.truncate(if checks { room } else { 0 });
            spare.rows -= running.draft.len();
            spare.outputs -= running.draft.len();
        }
    }

    /// The oldest prompt goes first, but leaves up to half of the budget to short ones, so that a
    /// quick request does not wait for the whole of a long one.
    fn allot_prefill(&mut self, spare: &mut Spare) {
        let decoding = self.running.iter().filter(|running| running.is_decoding()).count();
        let options = &self.options;
        let budget = if decoding > 0 { options.shared_prefill_rows } else { options.prefill_rows };
        let budget = budget.min(options.prefill_rows).min(spare.rows - decoding).max(1);

        let mut prefilling: Vec<_> =
            self.running.iter_mut().filter(|r| r.is_prefilling()).collect();
        let Some((_, later)) = prefilling.split_first_mut() else { return };
        let is_short = |running: &Running| running.gap() <= budget / 2;
        later.sort_by_key(|running| !is_short(running));
        let short_rows: usize = later.iter().filter(|r| is_short(r)).map(|r| r.gap()).sum();

        for (index, running) in prefilling.into_iter().enumerate() {
            let used = self.limits.step_rows - spare.rows;
            let set_aside = if index == 0 { short_rows.min(budget / 2) } else { 0 };
            let most = budget.saturating_sub(used + set_aside);
            running.rows = chunk(running, &self.cache, most, used == 0, spare);
        }
    }
}

/// Takes a prompt's next rows from `spare`: up to `most`, or when it is `alone` a two-way span.
fn chunk(running: &Running, cache: &Cache, most: usize, alone: bool, spare: &mut Spare) -> usize {
    let Running { task, blocks, .. } = running;
    let (start, goal) = (blocks.computed(), task.goal());
    let unencoded = task.content.media.get(running.next_span());
    let mut end = goal.min(start + most).min(unencoded.map_or(goal, |s| s.tokens.start.max(start)));
    let unscored = task.unscored(&(start..end));
    if unscored.len() > spare.outputs {
        end = unscored.start + spare.outputs + 1;
    }
    end = cache.chunk_end(blocks, end, goal);
    if let Some(span) = task.content.split_span(end) {
        end = if span.start == start && alone { span.end } else { span.start };
    }
    let outputs = task.unscored(&(start..end)).len() + usize::from(task.generates_at(end));
    spare.outputs -= outputs.saturating_sub(1);
    spare.rows -= end - start;
    end - start
}
