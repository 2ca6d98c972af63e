//! Copies one op of a network into a tiny network of its own, which needs the same kernels.
//!
//! The copy has random weights of tame sizes, so that the model's own cannot raise a false alarm.

use super::inputs::{Draw, SCORE_DEVIATION};
use super::probe::NARROWEST_ROW;
use crate::plan::Job;
use kiln_program::op::{
    Affine, Attention, EmbedIndex, ExpertLinear, GatherRows, HeadNorm, Op, Operand, Projection,
    RowTable, SelectGroups, Selection, Splice, SpliceMedia, StoreKv, StoreMedia,
};
use kiln_program::{
    Activation, Builder, Cache, CachedValue, Matrix, PAGE_TOKENS, Pool, Program, Random, Result,
    Space, Value, Vector,
};

/// The outputs of each expert, when all of them are there.
const NARROW_EXPERT: usize = 6;
pub const FEW_MATRICES: usize = 3;
/// In a table of embeddings.
pub const ENTRIES: usize = 40;
/// How far a window falls short of the deep context, so that it starts inside a page.
const BEHIND_WINDOW: usize = 37;

pub struct Copier<'a> {
    pub to: Builder<'a>,
    job: Job<'a>,
    program: &'a Program,
    few_experts: bool,
    /// More than a workgroup's worth for every kernel, and no multiple of any tile.
    outputs: usize,
    random: Random,
    pub draws: Vec<Draw>,
    pub pretended_rows: Option<usize>,
    pub depth: usize,
}

impl<'a> Copier<'a> {
    pub fn new(to: Builder<'a>, job: Job<'a>, program: &'a Program, few_experts: bool) -> Self {
        let tuning = job.registry.matmul_tuning();
        let tiles = tuning.matmul.iter().chain([&tuning.expert_matmul]);
        let outputs = tiles.fold(NARROWEST_ROW, |most, tile| tile.rows.max(most)) + 12;
        let (random, draws) = (Random::new(1), Vec::new());
        Self {
            to,
            job,
            program,
            few_experts,
            outputs,
            random,
            draws,
            pretended_rows: None,
            depth: 0,
        }
    }

    pub fn copy(&mut self, op: &Op, fused: Option<&Op>) -> Result<Value> {
        let (mut op, unit) = (op.clone(), Draw::centred(1.0));
        match &mut op {
            Op::Embed(op) => {
                op.table = shrunk(&op.table, ENTRIES, "table", 1.0)?;
                if op.index == EmbedIndex::Token {
                    let logits = self.input(Space::Outputs, ENTRIES, unit);
                    self.to.set_logits(logits)?;
                }
            }
            Op::Norm(op) => {
                match fused {
                    Some(delta) => op.input = self.copy(delta, None)?,
                    None => self.renew([&mut op.input], Draw::Uneven),
                }
                self.renew(op.gate.iter_mut().chain(&mut op.residual), unit);
                self.redraw(&mut op.weight, 1.0, 0.3);
                self.redraw(&mut op.bias, 0.0, 0.5);
            }
            Op::Linear(op) => {
                self.pretended_rows = Some(op.projection.main.weight.rows());
                let plain = op.projection.activation == Activation::Identity;
                op.input =
                    self.projected(op.input, fused, if plain { Draw::Uneven } else { unit })?;
                op.projection = shrunk_projection(&op.projection, self.outputs)?;
                op.residual = op.residual.map(|_| self.input(Space::Step, self.outputs, unit));
            }
            Op::Elementwise(op) => {
                let draw = Draw::centred(2.0 * reach(op.activation));
                self.renew([&mut op.input], draw);
                if let Operand::Add(other) | Operand::Multiply(other) = &mut op.operand {
                    self.renew([other], draw);
                }
            }
            Op::StoreKv(store) => return self.store_and_attend(store, None),
            Op::Attention(op) => return self.store_and_attend(&self.store_for(op), Some(op)),
            Op::HeadLinear(op) => {
                let heads = op.heads.min(FEW_MATRICES);
                self.pretended_rows = Some(op.weight.rows());
                op.input.width = op.input.width / op.heads * heads;
                self.renew([&mut op.input], unit);
                op.weight = shrunk(&op.weight, heads * self.outputs, "heads", 1.0)?;
                op.heads = heads;
            }
            Op::Route(op) => {
                self.renew([&mut op.logits], Draw::centred(1.5));
                self.renew(op.shared.iter_mut().flat_map(|shared| &mut shared.gate), unit);
                self.redraw(&mut op.selection_bias, 0.0, 0.2);
                self.redraw(&mut op.expert_scales, 1.0, 0.3);
            }
            Op::ExpertLinear(op) => *op = self.expert_linear(op, fused)?,
            Op::Combine(op) => {
                if let Some(Op::ExpertLinear(experts)) = fused {
                    let experts = self.expert_linear(experts, None)?;
                    let beside = op.shared.iter_mut().chain(&mut op.residual);
                    beside.for_each(|value| value.width = experts.outputs());
                    (op.routing, op.input) = (experts.routing, self.to.push(experts)?);
                } else {
                    self.renew([&mut op.input, &mut op.routing], unit);
                }
                let optional = [&mut op.shared, &mut op.shared_gate, &mut op.residual];
                self.renew(optional.into_iter().flatten(), unit);
            }
            Op::CausalConvolution(op) => {
                self.renew([&mut op.input], unit);
                self.redraw([&mut op.weight].into_iter().chain(&mut op.bias), 0.0, 0.5);
                op.state = self.to.state(self.job.network.states[op.state.index()]);
            }
            Op::GatedDelta(op) => {
                self.renew([&mut op.query, &mut op.key, &mut op.value, &mut op.beta], unit);
                self.renew([&mut op.decay], Draw::centred(3.0));
                self.redraw([&mut op.decay_rate], 0.3, 0.1);
                self.redraw([&mut op.decay_bias], -2.0, 1.0);
                op.state = self.to.state(self.job.network.states[op.state.index()]);
            }
            Op::SelectiveScan(op) => {
                self.renew([&mut op.query, &mut op.key, &mut op.value, &mut op.gate], unit);
                self.renew([&mut op.step], Draw::centred(3.0));
                self.redraw([&mut op.decay_rate], 0.3, 0.1);
                self.redraw([&mut op.step_bias], -2.0, 1.0);
                self.redraw([&mut op.skip], 3.0, 1.0);
                op.step_range = [0.01, 2.0];
                op.state = self.to.state(self.job.network.states[op.state.index()]);
            }
            Op::IndexScores(op) => {
                self.renew([&mut op.query, &mut op.key], Draw::centred(3.0));
                self.redraw(
                    op.query_norm.weight.iter_mut().chain(&mut op.key_norm.weight),
                    1.0,
                    0.2,
                );
                op.groups = self.deepen(self.job.registry.tuning.threads, op.group);
                let pool = self.to.pool(Pool::Full);
                op.cache = self.to.cache(Cache { pool, ..*self.job.network.cache(op.cache) });
            }
            Op::SelectGroups(op) => {
                // Fewer than the prompt's last rows have to choose from.
                op.count = 50 / op.group;
                op.scores.width = self.deepen(4 * self.job.registry.tuning.wide_threads, op.group);
                self.renew([&mut op.scores], Draw::Scores);
            }
            Op::MergeStreams(op) => self.renew([&mut op.input, &mut op.weights], unit),
            Op::SpreadStreams(op) => {
                let optional = op.gates.iter_mut().chain(&mut op.residual);
                self.renew(optional.chain([&mut op.input]), unit);
            }
            Op::EmbedNgrams(op) => {
                self.renew([&mut op.tokens], Draw::Tokens);
                op.sizes = (ENTRIES as u32 + 1..).step_by(2).take(op.sizes.len()).collect();
                op.table = shrunk(&op.table, op.sizes.iter().sum::<u32>() as usize, "table", 1.0)?;
            }
            Op::GatherRows(op) => {
                self.renew([&mut op.input], unit);
                *op = GatherRows { space: Space::Step, table: RowTable::Given(0), ..op.clone() };
            }
            Op::StoreMedia(_) => return self.store_and_splice(Splice::Replace),
            Op::SpliceMedia(op) => return self.store_and_splice(op.mode),
        }
        self.to.push(op)
    }

    /// Makes the deep context more than so many groups, and returns room for all of them.
    fn deepen(&mut self, groups: usize, group: usize) -> usize {
        self.depth = ((groups + 100) * group).next_multiple_of(PAGE_TOKENS);
        (self.depth + 2 * PAGE_TOKENS) / group
    }

    fn input(&mut self, space: Space, width: usize, draw: Draw) -> Value {
        self.draws.push(draw);
        self.to.input(space, width)
    }

    /// Replaces values by inputs that are as wide, and aligned alike.
    fn renew<'v>(&mut self, values: impl IntoIterator<Item = &'v mut Value>, draw: Draw) {
        for value in values {
            let (start, stride) = (value.start % 4, self.program.buffer(*value).width);
            let width = (start + value.width).next_multiple_of(4) + stride % 4;
            *value = self.input(Space::Step, width, draw).columns(start, value.width);
        }
    }

    fn redraw<'v>(
        &mut self,
        old: impl IntoIterator<Item = &'v mut Vector>,
        mean: f32,
        spread: f32,
    ) {
        old.into_iter().for_each(|old| *old = self.random.vector(old.len(), mean, spread));
    }

    fn redraw_norm(&mut self, norm: &Option<HeadNorm>) -> Option<HeadNorm> {
        let mut norm = norm.clone()?;
        self.redraw(&mut norm.weight, 1.0, 0.2);
        Some(norm)
    }

    fn projected(&mut self, mut input: Value, fused: Option<&Op>, draw: Draw) -> Result<Value> {
        if let Some(norm) = fused {
            return self.copy(norm, None);
        }
        self.renew([&mut input], draw);
        Ok(input)
    }

    fn expert_linear(&mut self, op: &ExpertLinear, fused: Option<&Op>) -> Result<ExpertLinear> {
        let (experts, outputs) = match self.few_experts {
            true => (op.chosen().max(FEW_MATRICES), self.outputs),
            false => (op.experts, NARROW_EXPERT),
        };
        self.pretended_rows = Some(experts * op.outputs());
        Ok(ExpertLinear {
            routing: self.input(Space::Step, op.routing.width, Draw::Experts(experts)),
            input: self.projected(op.input, fused, Draw::centred(1.0))?,
            experts,
            projection: shrunk_projection(&op.projection, experts * outputs)?,
        })
    }

    /// The op that fills the cache of `op`, or else a plain one.
    fn store_for(&self, op: &Attention) -> StoreKv {
        let mut nodes = self.job.network.programs.iter().flat_map(|program| &program.nodes);
        let found = nodes.find_map(|node| match &node.op {
            Op::StoreKv(store) if store.cache == op.cache => Some(store.clone()),
            _ => None,
        });
        let cache = self.job.network.cache(op.cache);
        let key = op.query.columns(0, cache.heads * cache.key_width);
        let value = (cache.value == CachedValue::Separate).then_some(key);
        let (cache, key_norm, value_norm, rope) = (op.cache, None, None, None);
        found.unwrap_or(StoreKv { cache, key, value, key_norm, value_norm, rope })
    }

    /// A cache is only seen through attention, so a lone store gets a plain one.
    fn store_and_attend(&mut self, store: &StoreKv, op: Option<&Attention>) -> Result<Value> {
        /// More than a block of every kernel on tiles.
        const LEAST_DEPTH: usize = 576;
        let Job { network, registry, .. } = self.job;
        let original = *network.cache(store.cache);
        let plain = Attention::causal(store.cache, store.key, 1.0);
        let (op, width) = (op.unwrap_or(&plain), original.key_width);
        let group = op.query.width / width / original.heads;
        let by_row = registry.row_attention(group, width.next_multiple_of(32));
        // More blocks than the teams take in one turn, and than the merge adds up in one.
        let threads = |own: usize| own.max(4 * registry.tuning.threads);
        let one_turn = by_row.map_or(0, |row| threads(row.threads) / registry.lanes * row.block);
        self.depth = (one_turn + 4 * BEHIND_WINDOW).max(LEAST_DEPTH).next_multiple_of(PAGE_TOKENS);
        let pool = self.to.pool(match network.pool(original.pool) {
            Pool::Window(_) => Pool::Window(self.depth - BEHIND_WINDOW),
            Pool::Source { .. } => Pool::Source { tokens: self.depth - BEHIND_WINDOW },
            other => other,
        });
        let heads = original.heads.min(2);
        let cache = self.to.cache(Cache { pool, heads, ..original });

        // What is normed starts at another size, so that a skipped norm shows.
        let size = |norm: &Option<HeadNorm>| match norm {
            Some(norm) if norm.width == width => 3.0,
            Some(_) => 1.3,
            None => 1.0,
        };
        let queries = Draw::Queries { keys: self.draws.len(), width, size: size(&op.query_norm) };
        let mut narrowed = |value: Value, draw| {
            self.input(Space::Step, value.width / original.heads * heads, draw)
        };
        let key = narrowed(store.key, Draw::centred(size(&store.key_norm)));
        let value =
            store.value.map(|value| narrowed(value, Draw::centred(size(&store.value_norm))));
        let query = narrowed(op.query, queries);
        let gate = op.gate.map(|gate| narrowed(gate, Draw::centred(1.0)));
        let [key_norm, value_norm, query_norm] =
            [&store.key_norm, &store.value_norm, &op.query_norm].map(|norm| self.redraw_norm(norm));
        // About as heavy as all the tokens together.
        let sinks = op.sinks.as_ref().map(|_| self.random.vector(heads * group, 6.0, 1.0));
        let stretch = op.rope.as_ref().map_or(1.0, |rope| rope.scale.max(1.0).powi(2));
        let scale = SCORE_DEVIATION / (width as f32).sqrt() / stretch;
        let selection = op.selection.map(|it| self.selection(it.group)).transpose()?;
        self.to.store(StoreKv { cache, key, value, key_norm, value_norm, ..store.clone() })?;
        self.to.push(Attention {
            cache,
            query,
            query_norm,
            gate,
            sinks,
            scale,
            selection,
            ..op.clone()
        })
    }

    /// Leaves out a few pages' worth of the deep context.
    fn selection(&mut self, group: usize) -> Result<Selection> {
        let groups = (self.depth + 2 * PAGE_TOKENS) / group;
        let scores = self.input(Space::Step, groups, Draw::Scores);
        let count = (self.depth - 3 * BEHIND_WINDOW) / group;
        Ok(Selection { groups: self.to.push(SelectGroups { scores, group, count })?, group })
    }

    fn store_and_splice(&mut self, mode: Splice) -> Result<Value> {
        let width = self.job.registry.tuning.threads + 12;
        let [stored, input] = [(); 2].map(|()| self.input(Space::Step, width, Draw::centred(1.0)));
        self.to.store(StoreMedia { input: stored, table: RowTable::Given(0), column: 1 })?;
        self.to.push(SpliceMedia { input, column: 1, mode })
    }
}

/// The deviation at which inputs fall on both sides of an activation's bends.
fn reach(activation: Activation) -> f32 {
    let bend = match activation {
        Activation::SoftCap(bend) | Activation::ClampedSwish { limit: bend, .. } => bend,
        Activation::Clamp { min, max } => min.abs().min(max.abs()),
        _ => 0.0,
    };
    // Weights must stay within f16.
    (0.7 * bend).clamp(1.0, 1000.0)
}

/// Turns a unit input into outputs of that deviation.
fn shrunk(matrix: &Matrix, rows: usize, name: &str, deviation: f32) -> Result<Matrix> {
    let deviation = deviation / (matrix.columns() as f32).sqrt();
    Matrix::random(name, [rows, matrix.columns()], matrix.format(), deviation)
}

fn shrunk_projection(projection: &Projection, rows: usize) -> Result<Projection> {
    let reach = reach(projection.activation);
    let affine = |affine: &Affine, name| {
        let bias = affine.bias.as_ref().map(|_| Random::named(name).vector(rows, 0.0, 0.5));
        Ok(Affine { weight: shrunk(&affine.weight, rows, name, reach)?, bias })
    };
    Ok(Projection {
        main: affine(&projection.main, "main")?,
        gate: projection.gate.as_ref().map(|gate| affine(gate, "gate")).transpose()?,
        activation: projection.activation,
    })
}
