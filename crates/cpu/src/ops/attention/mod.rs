//! Paged attention.
//!
//! A team is some consecutive queries of one sequence that share a cache head, so each page is read
//! once for all of them. The sequence is cut into blocks at fixed positions. A query gets a partial
//! softmax from each block, and these are folded together in order.
//!
//! Usually an item is a team. When there are too few teams for the threads, items are runs of
//! blocks, and a second job folds their partials. The arithmetic is the same either way.
//!
//! With a selection, a team has one row, whose sequence is just the pages that it selected.

mod block;
mod selected;

use super::heads::{Angles, Preparation};
use super::{Pass, scale};
use crate::cache::{Layout, PagedCache};
use crate::memory::{Divided, LINE_FLOATS, Region, carve, carved};
use crate::threads::Threads;
use block::{BLOCK_TOKENS, Reader, TEAM, Track};
use kiln_program::op::Attention;
use kiln_program::{Activation, MAX_TENTATIVE, PAGE_TOKENS, Pool, Result, Sequence};
use selected::SelectedPages;
use std::ops::Range;

/// With fewer teams than this for each thread, teams are shared out by blocks.
const TEAMS_FOR_EACH_THREAD: usize = 2;
const SHARES_FOR_EACH_THREAD: usize = 8;

/// The most floats of partials. A step that would need more keeps its teams whole.
const MOST_PARTIALS: usize = 2 << 20;

/// The floats of a partial: weighted values, then the highest score and the sum of the weights.
fn partial_width(layout: &Layout) -> usize {
    layout.value_width() + LINE_FLOATS
}

fn scratch_parts(layout: &Layout) -> [usize; 4] {
    let partials = TEAM * partial_width(layout);
    [TEAM * layout.keys.width, partials, partials, Reader::scratch(layout)]
}

pub fn scratch(layout: &Layout) -> usize {
    carved(&scratch_parts(layout))
}

/// The most that any attention of a network needs.
#[derive(Clone, Copy, Default)]
pub struct Room {
    teams: usize,
    partials: usize,
    selecting_rows: usize,
    selected_pages: usize,
}

impl Room {
    /// Makes room for steps of that many rows and sequences, of up to `context` tokens.
    pub fn fit(&mut self, op: &Attention, layout: &Layout, [rows, sequences, context]: [usize; 3]) {
        let heads = op.query.width / layout.shape.key_width;
        let runs = if op.selection.is_some() { rows } else { sequences };
        self.teams = self.teams.max(rows * heads / TEAM + runs * layout.shape.heads);
        if let Some(selection) = op.selection {
            self.selecting_rows = self.selecting_rows.max(rows);
            self.selected_pages = self.selected_pages.max(rows * (selection.groups.width + 1));
        }
        let tokens = match layout.pool {
            Pool::Source { tokens } => tokens,
            Pool::Window(window) => context.min(window.saturating_add(rows)),
            Pool::Full | Pool::Scratch { .. } => context,
        };
        let queries = rows.min(1 + MAX_TENTATIVE) * heads;
        let partials = (tokens / BLOCK_TOKENS + 2).saturating_mul(queries * partial_width(layout));
        self.partials = self.partials.max(partials.min(MOST_PARTIALS));
    }

    pub fn bytes(&self) -> usize {
        self.teams * size_of::<Team>()
            + self.partials * size_of::<f32>()
            + self.selecting_rows * size_of::<usize>()
            + self.selected_pages * SelectedPages::ENTRY_BYTES
    }
}

struct Team {
    sequence: usize,
    cache_head: usize,
    /// Counted as `row * group + query head within the group`.
    queries: Range<usize>,
    /// The tokens that any of them sees.
    tokens: Range<usize>,
    /// Where its partials start, as `[block][query]`, when it is shared out.
    partials: usize,
}

impl Team {
    fn blocks(&self) -> Range<usize> {
        self.tokens.start / BLOCK_TOKENS..self.tokens.end.div_ceil(BLOCK_TOKENS)
    }
}

/// The lists that an attention is planned in.
pub struct AttentionPlan {
    teams: Vec<Team>,
    partials: Region<f32>,
    selected: SelectedPages,
}

/// What all teams of an op share.
struct Task<'a> {
    pass: &'a Pass<'a>,
    op: &'a Attention,
    cache: &'a PagedCache,
    preparation: Preparation<'a>,
    selected: Option<&'a SelectedPages>,
    /// The query heads of each cache head.
    group: usize,
}

impl AttentionPlan {
    pub fn new(room: &Room) -> Result<Self> {
        Ok(Self {
            teams: Vec::with_capacity(room.teams),
            partials: Region::new(room.partials)?,
            selected: SelectedPages::with_room(room.selecting_rows, room.selected_pages),
        })
    }

    pub fn attend(
        &mut self,
        pass: &Pass,
        op: &Attention,
        (angles, cache): (&Angles, &PagedCache),
        threads: &mut Threads,
        out: &mut [f32],
    ) {
        let layout = &cache.layout;
        let (norm, angles) = (op.query_norm.as_ref(), angles.table(op.rope.as_ref()));
        let preparation = Preparation { norm, angles, codec: layout.codec };
        let group = op.query.width / layout.shape.key_width / layout.shape.heads;
        let mut pages = std::mem::take(&mut self.selected);
        if let Some(selection) = op.selection {
            pages.list(pass, selection, layout.shape.pool);
        }
        let selected = op.selection.map(|_| &pages);
        self.run(&Task { pass, op, cache, preparation, selected, group }, threads, out);
        self.selected = pages;
    }

    fn run(&mut self, task: &Task, threads: &mut Threads, out: &mut [f32]) {
        let (layout, out) = (&task.cache.layout, Divided::new(out));
        let partials = self.form_teams(task);

        let (teams, count) = (self.teams.len(), threads.count());
        let longest = self.teams.iter().map(|team| team.blocks().len()).max().unwrap_or(1);
        let uneven = teams < TEAMS_FOR_EACH_THREAD * count && !teams.is_multiple_of(count);
        if uneven && longest > 1 && partials <= self.partials.len() {
            let shares = (SHARES_FOR_EACH_THREAD * count).div_ceil(teams).min(longest);
            return self.share_out(task, shares, threads, &out);
        }
        threads.run(teams, &|index, scratch| {
            let (team, next) = (&self.teams[index], &self.teams[(index + 1).min(teams - 1)]);
            let [queries, totals, partials, rest] = carve(scratch, scratch_parts(layout));
            let reader = task.reader(team, next, queries);
            task.start(team, totals);
            for block in team.blocks() {
                reader.attend(block, partials, rest);
                task.fold(team, totals, partials);
            }
            task.finish(team, totals, partials, &out);
        });
    }

    /// Returns the floats that the partials of all blocks would take.
    fn form_teams(&mut self, task: &Task) -> usize {
        let (layout, mut partials) = (&task.cache.layout, 0);
        self.teams.clear();
        for cache_head in 0..layout.shape.heads {
            for (index, sequence) in task.pass.step.sequences.iter().enumerate() {
                let rows = if task.selected.is_some() { 1 } else { sequence.rows.len() };
                let (first, all) = (sequence.rows.start * task.group, rows * task.group);
                let count = all.div_ceil(TEAM);
                for team in 0..count * sequence.rows.len() / rows {
                    let queries = first + team * all / count..first + (team + 1) * all / count;
                    let visible = |query| task.visible(sequence, query);
                    let tokens = visible(queries.start).start..visible(queries.end - 1).end;
                    let team = Team { sequence: index, cache_head, queries, tokens, partials };
                    partials += team.blocks().len() * team.queries.len() * partial_width(layout);
                    self.teams.push(team);
                }
            }
        }
        partials
    }

    fn share_out(&mut self, task: &Task, shares: usize, threads: &mut Threads, out: &Divided<f32>) {
        let layout = &task.cache.layout;
        let size = |team: &Team| team.queries.len() * partial_width(layout);
        let stored = Divided::new(&mut self.partials);
        threads.run(self.teams.len() * shares, &|item, scratch| {
            let (team, share) = (&self.teams[item / shares], item % shares);
            let (blocks, size) = (team.blocks(), size(team));
            let [queries, _, _, rest] = carve(scratch, scratch_parts(layout));
            let reader = task.reader(team, team, queries);
            for index in share * blocks.len() / shares..(share + 1) * blocks.len() / shares {
                // SAFETY: each block of a team has its own partials, and belongs to one share.
                let partials = unsafe { stored.part(team.partials + index * size, size) };
                reader.attend(blocks.start + index, partials, rest);
            }
        });
        threads.run(self.teams.len(), &|team, scratch| {
            let team = &self.teams[team];
            let [_, totals, spare, _] = carve(scratch, scratch_parts(layout));
            task.start(team, totals);
            for partials in
                self.partials[team.partials..].chunks(size(team)).take(team.blocks().len())
            {
                task.fold(team, totals, partials);
            }
            task.finish(team, totals, spare, out);
        });
    }
}

impl Task<'_> {
    fn visible(&self, sequence: &Sequence, query: usize) -> Range<usize> {
        let row = query / self.group;
        match self.selected {
            Some(selected) => 0..selected.of_row(row).len() * PAGE_TOKENS,
            None => sequence.visible(row, self.cache.layout.pool, self.op.visibility),
        }
    }

    /// The row and the query head of each member of a team.
    fn members(&self, team: &Team) -> impl Iterator<Item = (usize, usize)> {
        let (group, first_head) = (self.group, team.cache_head * self.group);
        team.queries.clone().map(move |query| (query / group, first_head + query % group))
    }

    fn track(&self, team: &Team) -> Track<'_> {
        let tables = &self.pass.step.sequences[team.sequence].pages;
        Track {
            head: team.cache_head,
            table: match self.selected {
                Some(selected) => &selected.pages[selected.of_row(team.queries.start / self.group)],
                None => &tables[self.cache.layout.shape.pool.index()],
            },
            entries: team.tokens.start / PAGE_TOKENS..team.tokens.end.div_ceil(PAGE_TOKENS),
        }
    }

    fn reader<'a>(&'a self, team: &Team, next: &Team, queries: &'a mut [f32]) -> Reader<'a> {
        let (Self { pass, op, cache, .. }, shape) = (self, &self.cache.layout.shape);
        let (input, sequence) = (pass.rows(op.query), &pass.step.sequences[team.sequence]);
        for ((row, head), query) in
            self.members(team).zip(queries.chunks_mut(cache.layout.keys.width))
        {
            self.preparation.apply(
                pass.kernels,
                row,
                input.head(row, head, shape.key_width),
                query,
            );
            scale(query, op.scale);
        }
        let mut visible = [const { 0..0 }; TEAM];
        for (visible, query) in visible.iter_mut().zip(team.queries.clone()) {
            *visible = self.visible(sequence, query);
        }
        Reader {
            kernels: pass.kernels,
            cache,
            track: self.track(team),
            next_track: self.track(next),
            queries,
            count: team.queries.len(),
            visible,
            masks: self.selected.map(|it| &it.masks[it.of_row(team.queries.start / self.group)]),
            soft_cap: op.soft_cap,
        }
    }

    /// A sink is a token with a score and no value.
    fn start(&self, team: &Team, totals: &mut [f32]) {
        let layout = &self.cache.layout;
        for ((_, head), total) in self.members(team).zip(totals.chunks_mut(partial_width(layout))) {
            let (values, softmax) = total.split_at_mut(layout.value_width());
            values.fill(0.0);
            let sink = self.op.sinks.as_ref().map(|sinks| [sinks[head], 1.0]);
            softmax[..2].copy_from_slice(&sink.unwrap_or([f32::MIN, 0.0]));
        }
    }

    fn fold(&self, team: &Team, totals: &mut [f32], partials: &[f32]) {
        let (width, stride) = (self.cache.layout.value_width(), partial_width(&self.cache.layout));
        let pairs = totals.chunks_mut(stride).zip(partials.chunks(stride)).take(team.queries.len());
        for (total, partial) in pairs.filter(|(_, partial)| partial[width + 1] != 0.0) {
            let (old, new) = (total[width], partial[width]);
            let lesser = (-(old - new).abs()).exp();
            let (kept, weight) = if new > old { (lesser, 1.0) } else { (1.0, lesser) };
            self.pass.kernels.blend(&mut total[..width], kept, partial, weight);
            total[width] = old.max(new);
            total[width + 1] = kept * total[width + 1] + weight * partial[width + 1];
        }
    }

    fn finish(&self, team: &Team, totals: &mut [f32], spare: &mut [f32], out: &Divided<f32>) {
        let (layout, gate) = (&self.cache.layout, self.pass.optional(self.op.gate));
        let (width, heads) = (layout.shape.value_width(), layout.shape.heads * self.group);
        for ((row, head), total) in self.members(team).zip(totals.chunks_mut(partial_width(layout)))
        {
            let (values, softmax) = total.split_at_mut(layout.value_width());
            scale(values, softmax[1].recip());
            if let Some(codec) = layout.codec {
                self.pass.kernels.unspread(codec, values);
            }
            let mut result = &values[..width];
            if let Some(gate) = gate {
                spare[..width].copy_from_slice(gate.head(row, head, width));
                self.pass.kernels.gate(Activation::Sigmoid, &mut spare[..width], result);
                result = &spare[..width];
            }
            // SAFETY: each head of each row belongs to one team.
            unsafe { out.part((row * heads + head) * width, width) }.copy_from_slice(result);
        }
    }
}
