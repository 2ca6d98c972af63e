//! Turns the allotted rows into a step, and preempts when the cache runs out.

use super::{Running, Scheduler};
use crate::RequestId;
use kiln_program::pick::NOT_FINITE;
use kiln_program::{NO_ROW, Sequence, Step, Token, TokenId};
use std::ops::Range;

/// One task's part of a step.
#[derive(Debug)]
pub(crate) struct Span {
    pub request: RequestId,
    /// The step's rows that hold tokens of the prompt which the caller has yet to hear of.
    pub observed_rows: Range<usize>,
    /// Its output rows: those that score the prompt, then those that pick tokens.
    pub outputs: Range<usize>,
    /// The tokens of the prompt that its first outputs score.
    pub scored: Range<usize>,
    /// Each picking output but the last is right about the next only if it picks this token.
    pub draft: Vec<Token>,
    /// Whether the task wants no reply, and this span ends its prompt.
    pub ends_task: bool,
}

impl Span {
    /// Takes in the results of the pick that a drafter left outstanding.
    pub fn complete_draft(&mut self, picked: &[TokenId]) {
        for token in &mut self.draft {
            if let Token::Picked(pick) = *token {
                *token = Token::Known(picked[pick as usize]);
            }
        }
    }

    /// Nothing past the draft's end, or where the drafter's logits were not finite.
    pub fn drafted(&self, index: usize) -> Option<TokenId> {
        match *self.draft.get(index)? {
            Token::Known(NOT_FINITE) | Token::Picked(_) => None,
            Token::Known(token) => Some(token),
        }
    }

    /// The output rows that pick tokens.
    pub fn picks(&self) -> Range<usize> {
        self.outputs.start + self.scored.len()..self.outputs.end
    }
}

impl Scheduler {
    /// Fills in `step`, which must then run unless there are no spans. Its vectors are reused.
    pub fn plan(&mut self, step: &mut Step) -> Vec<Span> {
        self.allot();
        step.tokens.clear();
        step.positions.clear();
        step.outputs.clear();
        step.media_rows.clear();
        let mut spans = Vec::new();
        let mut index = 0;
        while index < self.running.len() {
            if step.sequences.len() == spans.len() {
                step.sequences.push(Sequence::default());
            }
            if self.running[index].rows > 0 {
                if !self.reserve(index, &mut step.sequences[spans.len()]) {
                    continue;
                }
                self.changes += 1;
                spans.push(write_span(&mut self.running[index], step, spans.len()));
            }
            index += 1;
        }
        step.sequences.truncate(spans.len());
        if !step.media_rows.is_empty() {
            step.media_rows.resize(step.tokens.len(), NO_ROW);
        }
        if let Some(first) = self.cache.first_hidden_row() {
            step.tables.resize(1, Vec::new());
            let table = &mut step.tables[0];
            table.clear();
            table.resize(step.tokens.len(), NO_ROW);
            (first..).zip(&step.outputs).for_each(|(place, &row)| table[row as usize] = place);
        }
        spans
    }

    /// Makes room by dropping the task's draft, and then by preempting tasks that are not
    /// yet part of the step. Fails if the task itself had to go.
    fn reserve(&mut self, index: usize, sequence: &mut Sequence) -> bool {
        loop {
            let Running { blocks, rows, draft, source, .. } = &mut self.running[index];
            if self.cache.reserve(blocks, *rows + draft.len(), draft.len(), sequence) {
                if let Some(source) = source {
                    self.cache.point_at_source(source, sequence);
                }
                return true;
            }
            if !draft.is_empty() {
                draft.clear();
                continue;
            }
            let victim = self.first_to_go(index).unwrap_or(index);
            self.unseat(victim);
            if victim == index {
                return false;
            }
        }
    }
}

fn write_span(running: &mut Running, step: &mut Step, sequence: usize) -> Span {
    let (first_row, first_output) = (step.tokens.len(), step.outputs.len());
    let tokens = running.blocks.computed() - running.rows..running.blocks.computed();
    let row_of = |token: usize| first_row + token - tokens.start;
    running.write_rows(tokens.clone(), step);

    let Running { task, draft, last_output, .. } = running;
    let sequence = &mut step.sequences[sequence];
    sequence.rows = first_row..step.tokens.len();
    let media = &task.content.media[task.content.spans_in(tokens.clone())];
    sequence.two_way.clear();
    sequence.two_way.extend(media.iter().filter(|s| s.two_way).map(|span| span.tokens.clone()));

    let (unobserved, unscored) = (task.unobserved(&tokens), task.unscored(&tokens));
    task.observed = task.observed.max(tokens.end.min(task.prompt_length()));
    step.outputs.extend(unscored.clone().map(|token| row_of(token) as u32));
    let generates = task.generates_at(tokens.end);
    if generates {
        task.pick = step.outputs.len() as u32;
        *last_output = Some(task.pick);
        task.awaited += 1;
        step.outputs.extend(row_of(tokens.end - 1) as u32..step.tokens.len() as u32);
    }
    Span {
        request: task.id,
        observed_rows: row_of(unobserved.start)..row_of(unobserved.end),
        outputs: first_output..step.outputs.len(),
        scored: unscored.start + 1..unscored.end + 1,
        draft: std::mem::take(draft),
        ends_task: !generates && tokens.end == task.goal(),
    }
}
