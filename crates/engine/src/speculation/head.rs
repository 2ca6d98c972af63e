//! Drafts with the model's own head, whose programs run on the model's backend and in its pages.
//!
//! It keeps nothing between steps. What it writes to a page lies past the computed tokens, where
//! the step that checks the draft writes again.

use super::prices::pass_cost;
use super::{Draft, Drafter, Pending, Site};
use crate::RequestId;
use kiln_program::pick::{Edit, Pick};
use kiln_program::{
    Backend, Capacity, DraftBlock, DraftHead, DraftKind, Limits, MAX_TENTATIVE, NO_ROW, Network,
    PageId, Result, Selector, Sequence, Step, Token, TokenId,
};

/// What published heads reach. Each request's record corrects it.
const CONFIDENCE: f32 = 0.8;

pub struct HeadDrafter {
    head: DraftHead,
    vocabulary: usize,
    first_hidden_row: u32,
    pass_cost: f32,
}

impl HeadDrafter {
    /// For a backend that was loaded with these. `None` if the network has no head.
    pub fn new(network: &Network, limits: &Limits, capacity: &Capacity) -> Option<Self> {
        let head = network.draft_head?;
        Some(Self {
            head,
            vocabulary: network.vocabulary(),
            first_hidden_row: capacity.media_rows.saturating_sub(network.hidden_rows(limits))
                as u32,
            pass_cost: pass_cost(network.program(head.program), network),
        })
    }

    /// One pass for each token, which leaves its state in the row that it read.
    fn draft_in_turn(&self, target: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        let mut pending = Pending::default();
        for depth in 0..MAX_TENTATIVE {
            let (mut step, mut picks, mut extended) = (Step::default(), Vec::new(), Vec::new());
            for (index, draft, site) in sited(drafts).filter(|(_, draft, _)| depth < draft.wanted) {
                let (newest, token) = newest(draft);
                let (context, position) = match self.head.kind {
                    DraftKind::SharedKv => (newest - 1, site.position),
                    _ => (newest + depth, site.position + depth as u32),
                };
                let token = pending.token_of(index).unwrap_or(token);
                step.outputs.push(step.tokens.len() as u32);
                append(&mut step, [token], site.pages.clone(), context, position);
                step.media_rows.push(site.hidden_row);
                picks.push(draft.gumbel_max.pick(newest + 1 + depth));
                extended.push(index);
            }
            if extended.is_empty() {
                break;
            }
            step.tables = vec![step.media_rows.clone()];
            target.forward(self.head.program, &step)?;
            target.pick(&picks)?;
            pending.advance(Some(extended), target, drafts)?;
        }
        pending.hand_over(drafts);
        Ok(())
    }

    fn draft_at_once(
        &self,
        block: DraftBlock,
        target: &mut dyn Backend,
        drafts: &mut [Draft],
    ) -> Result<()> {
        let (mut step, mut picks, mut extended) = (Step::default(), Vec::new(), Vec::new());
        step.tables = vec![Vec::new(); 1 + block.rows_behind];
        for (index, draft, site) in sited(drafts) {
            let ((newest, token), first) = (newest(draft), step.tokens.len() as u32);
            let masks = vec![Token::Known(block.mask); draft.wanted.min(block.most_masks)];
            let rows = 0..=masks.len() as u32;
            append(
                &mut step,
                [token].into_iter().chain(masks),
                site.pages.clone(),
                newest,
                site.position,
            );
            for row in rows {
                let place = self.first_hidden_row + picks.len() as u32;
                step.tables[0].push(if row == 0 { NO_ROW } else { place });
                for (behind, table) in (1..).zip(&mut step.tables[1..]) {
                    table.push(row.checked_sub(behind).map_or(NO_ROW, |row| first + row));
                }
                if row > 0 {
                    step.outputs.push(first + row);
                    let pick = draft.gumbel_max.pick(newest + row as usize);
                    picks.push(Pick { return_logits: block.selector.is_some(), ..pick });
                    extended.push(index);
                }
            }
        }
        if extended.is_empty() {
            return Ok(());
        }
        target.forward(self.head.program, &step)?;
        target.pick(&picks)?;
        let Some(selector) = block.selector else {
            // Handed over, the only pass would be timed as part of the step, and so seem free.
            return Pending { drafts: Some(extended) }.advance(None, target, drafts);
        };
        let rows = target.wait()?.logits.chunks(self.vocabulary);
        let picks = picks.into_iter().zip(rows).map(|(it, row)| among_best(it, row, selector));
        let picks: Vec<_> = extended.into_iter().zip(picks).collect();
        self.select(selector, &picks, target, drafts)
    }

    /// `rows` has each output row of the block's pass: its draft, and the pick among its best.
    fn select(
        &self,
        selector: Selector,
        rows: &[(usize, Pick)],
        target: &mut dyn Backend,
        drafts: &mut [Draft],
    ) -> Result<()> {
        let mut pending = Pending::default();
        for depth in 0..MAX_TENTATIVE {
            let (mut step, mut picks, mut extended) = (Step::default(), Vec::new(), Vec::new());
            let mut first = self.first_hidden_row;
            for own in rows.chunk_by(|left, right| left.0 == right.0) {
                if let Some((index, pick)) = own.get(depth) {
                    let token = pending.token_of(*index).unwrap_or(newest(&drafts[*index]).1);
                    step.outputs.push(step.tokens.len() as u32);
                    append(&mut step, [token], Vec::new(), 0, 0);
                    step.media_rows.push(first + depth as u32);
                    picks.push(pick.clone());
                    extended.push(*index);
                }
                first += own.len() as u32;
            }
            if extended.is_empty() {
                break;
            }
            target.forward(selector.program, &step)?;
            target.pick(&picks)?;
            pending.advance(Some(extended), target, drafts)?;
        }
        pending.hand_over(drafts);
        Ok(())
    }
}

impl Drafter for HeadDrafter {
    fn confidence(&mut self, _: RequestId, _: &[TokenId]) -> f32 {
        CONFIDENCE
    }

    fn pass_cost(&self) -> f32 {
        self.pass_cost
    }

    fn passes(&self, length: usize) -> usize {
        if matches!(self.head.kind, DraftKind::Block(_)) { length.min(1) } else { length }
    }

    fn runs_on_target(&self) -> bool {
        true
    }

    fn draft(&mut self, target: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        match self.head.kind {
            DraftKind::Chained | DraftKind::SharedKv => self.draft_in_turn(target, drafts),
            DraftKind::Block(block) => self.draft_at_once(block, target, drafts),
        }
    }

    fn forget(&mut self, _: RequestId) {}
}

fn sited<'a>(drafts: &'a [Draft]) -> impl Iterator<Item = (usize, &'a Draft<'a>, &'a Site)> {
    drafts.iter().enumerate().filter_map(|(index, it)| Some((index, it, it.site.as_ref()?)))
}

/// The index of the token that is yet to be computed, and that token.
fn newest(draft: &Draft) -> (usize, Token) {
    let index = draft.history.len() - 1;
    (index, Token::Known(draft.history[index]))
}

fn append(
    step: &mut Step,
    tokens: impl IntoIterator<Item = Token>,
    pages: Vec<Vec<PageId>>,
    context: usize,
    position: u32,
) {
    let first = step.tokens.len();
    step.tokens.extend(tokens);
    let rows = first..step.tokens.len();
    step.positions.extend((position..).take(rows.len()).map(|position| [position; 3]));
    step.sequences.push(Sequence { rows, context, pages, ..Sequence::default() });
}

/// A pick from the selector's logits that allows only the best of these, and adds each one's own.
fn among_best(pick: Pick, logits: &[f32], selector: Selector) -> Pick {
    let mut edits: Vec<Edit> = Vec::with_capacity(selector.candidates + 1);
    let mut floor = f32::MIN;
    for (token, &offset) in (0..).map(TokenId).zip(logits) {
        if offset > floor && offset.is_finite() {
            let rank = edits.partition_point(|better| better.offset >= offset);
            edits.insert(rank, Edit { token, penalty: 1.0, offset });
            edits.truncate(selector.candidates);
            floor = edits.get(selector.candidates - 1).map_or(floor, |last| last.offset);
        }
    }
    let mut allowed = vec![0; logits.len().div_ceil(32)];
    edits.iter().for_each(|edit| allowed[edit.token.index() / 32] |= 1 << (edit.token.0 % 32));
    Pick { edits, allowed: Some(allowed.into()), return_logits: false, ..pick }
}
