//! Copies one op of a network into a tiny network of its own, which needs the same kernels.

use kiln_program::op::{
    Affine, Attention, ExpertLinear, GatherRows, Op, Operand, Projection, RowTable, Splice,
    SpliceMedia, StoreKv, StoreMedia,
};
use kiln_program::{
    Builder, Cache, KvFormat, Limits, Matrix, Network, NetworkBuilder, Pool, Program, Random,
    Result, Space, Value,
};

/// More than one workgroup's worth for some kernels, and no multiple of any tile.
const OUTPUTS: usize = 44;
/// For each head or expert.
const STACKED_OUTPUTS: usize = 6;
/// In a table of embeddings.
pub const ENTRIES: usize = 24;
pub const VOCABULARY: usize = 2500;
/// A window or a source is cut to this.
pub const MOST_REACH: usize = 72;

pub struct Probe {
    pub name: &'static str,
    pub network: Network,
    pub kv_format: KvFormat,
    /// The rows of the matrix that it stands for.
    pub pretended_rows: Option<usize>,
    /// An input that holds the choices among so many experts.
    pub routing: Option<(Value, usize)>,
}

impl Probe {
    /// `fused` is an op whose work the kernels of `op` do too.
    pub fn of(
        network: &Network,
        limits: &Limits,
        program: &Program,
        op: &Op,
        fused: Option<&Op>,
    ) -> Result<Self> {
        let mut built = NetworkBuilder::default();
        let mut copier = Copier { to: built.decoder(), network, program, routing: None };
        let output = copier.copy(op, fused)?;
        copier.to.keep(output);
        let routing = copier.routing;
        Ok(Self {
            name: op.name(),
            network: built.finish(),
            kv_format: limits.kv_format,
            pretended_rows: op.matrices().first().map(|matrix| matrix.rows()),
            routing,
        })
    }

    pub fn of_pick() -> Result<Self> {
        let mut built = NetworkBuilder::default();
        let mut decoder = built.decoder();
        let logits = decoder.input(Space::Outputs, VOCABULARY);
        decoder.set_logits(logits)?;
        let (network, kv_format) = (built.finish(), KvFormat::F16);
        Ok(Self { name: "Pick", network, kv_format, pretended_rows: None, routing: None })
    }
}

struct Copier<'a> {
    to: Builder<'a>,
    network: &'a Network,
    program: &'a Program,
    routing: Option<(Value, usize)>,
}

impl Copier<'_> {
    fn copy(&mut self, op: &Op, fused: Option<&Op>) -> Result<Value> {
        let mut op = op.clone();
        match &mut op {
            Op::Embed(op) => op.table = shrunk(&op.table, ENTRIES, "table")?,
            Op::Norm(op) => {
                self.renew([&mut op.input].into_iter().chain(&mut op.gate).chain(&mut op.residual));
            }
            Op::Linear(op) => {
                op.input = self.projected(op.input, fused)?;
                op.projection = shrunk_projection(&op.projection, OUTPUTS)?;
                op.residual = op.residual.map(|_| self.to.input(Space::Step, OUTPUTS));
            }
            Op::Elementwise(op) => {
                self.renew([&mut op.input]);
                if let Operand::Add(other) | Operand::Multiply(other) = &mut op.operand {
                    self.renew([other]);
                }
            }
            Op::StoreKv(store) => return self.store_and_attend(store, None),
            Op::Attention(op) => {
                let mut nodes = self.network.programs.iter().flat_map(|program| &program.nodes);
                let store = nodes.find_map(|node| match &node.op {
                    Op::StoreKv(store) if store.cache == op.cache => Some(store),
                    _ => None,
                });
                let cache = self.network.cache(op.cache);
                let key = op.query.columns(0, cache.heads * cache.key_width);
                let value = (cache.value == kiln_program::CachedValue::Separate).then_some(key);
                let (cache, key_norm, value_norm, rope) = (op.cache, None, None, None);
                let plain = StoreKv { cache, key, value, key_norm, value_norm, rope };
                return self.store_and_attend(store.unwrap_or(&plain), Some(op));
            }
            Op::HeadLinear(op) => {
                self.renew([&mut op.input]);
                op.weight = shrunk(&op.weight, op.heads * STACKED_OUTPUTS, "heads")?;
            }
            Op::Route(op) => self.renew([&mut op.logits]),
            Op::ExpertLinear(op) => *op = self.expert_linear(op, fused)?,
            Op::Combine(op) => {
                let optional = [&mut op.shared, &mut op.shared_gate, &mut op.residual];
                self.renew([&mut op.input, &mut op.routing]);
                self.renew(optional.into_iter().flatten());
            }
            Op::CausalConvolution(op) => {
                self.renew([&mut op.input]);
                op.state = self.to.state(self.network.states[op.state.index()]);
            }
            Op::GatedDelta(op) => {
                self.renew([
                    &mut op.query,
                    &mut op.key,
                    &mut op.value,
                    &mut op.decay,
                    &mut op.beta,
                ]);
                op.state = self.to.state(self.network.states[op.state.index()]);
            }
            Op::GatherRows(op) => {
                self.renew([&mut op.input]);
                *op = GatherRows { space: Space::Step, table: RowTable::Given(0), ..op.clone() };
            }
            Op::StoreMedia(_) => return self.store_and_splice(Splice::Replace),
            Op::SpliceMedia(op) => return self.store_and_splice(op.mode),
        }
        self.to.push(op)
    }

    /// Replaces values by inputs that are as wide, and aligned alike.
    fn renew<'v>(&mut self, values: impl IntoIterator<Item = &'v mut Value>) {
        for value in values {
            let (start, stride) = (value.start % 4, self.program.buffer(*value).width);
            let width = (start + value.width).next_multiple_of(4) + stride % 4;
            *value = self.to.input(Space::Step, width).columns(start, value.width);
        }
    }

    fn projected(&mut self, mut input: Value, fused: Option<&Op>) -> Result<Value> {
        if let Some(norm) = fused {
            return self.copy(norm, None);
        }
        self.renew([&mut input]);
        Ok(input)
    }

    fn expert_linear(&mut self, op: &ExpertLinear, fused: Option<&Op>) -> Result<ExpertLinear> {
        let routing = self.to.input(Space::Step, op.routing.width);
        self.routing = Some((routing, op.experts));
        Ok(ExpertLinear {
            input: self.projected(op.input, fused)?,
            routing,
            experts: op.experts,
            projection: shrunk_projection(&op.projection, op.experts * STACKED_OUTPUTS)?,
        })
    }

    /// A cache is only seen through attention, so a lone store gets a plain one.
    fn store_and_attend(&mut self, store: &StoreKv, op: Option<&Attention>) -> Result<Value> {
        let original = *self.network.cache(store.cache);
        let pool = self.to.pool(match self.network.pool(original.pool) {
            Pool::Window(window) => Pool::Window(window.min(MOST_REACH)),
            Pool::Source { tokens } => Pool::Source { tokens: tokens.min(MOST_REACH) },
            other => other,
        });
        let heads = original.heads.min(2);
        let cache = self.to.cache(Cache { pool, heads, ..original });
        let mut narrowed =
            |value: Value| self.to.input(Space::Step, value.width / original.heads * heads);
        let (key, value) = (narrowed(store.key), store.value.map(&mut narrowed));
        let plain = Attention::causal(cache, store.key, 1.0);
        let op = op.unwrap_or(&plain);
        let (query, gate) = (narrowed(op.query), op.gate.map(narrowed));
        let sinks = op.sinks.as_ref().map(|sinks| sinks[..query.width / original.key_width].into());
        // Random keys make a sharp softmax at a larger scale, which would magnify their rounding.
        let scale = op.scale.min((original.key_width as f32).sqrt().recip());
        self.to.store(StoreKv { cache, key, value, ..store.clone() })?;
        self.to.push(Attention { cache, query, gate, sinks, scale, ..op.clone() })
    }

    fn store_and_splice(&mut self, mode: Splice) -> Result<Value> {
        let [stored, input] = [(); 2].map(|()| self.to.input(Space::Step, OUTPUTS));
        self.to.store(StoreMedia { input: stored, table: RowTable::Given(0), column: 1 })?;
        self.to.push(SpliceMedia { input, column: 1, mode })
    }
}

fn shrunk(matrix: &Matrix, rows: usize, name: &str) -> Result<Matrix> {
    let deviation = (matrix.columns() as f32).sqrt().recip();
    Matrix::random(name, [rows, matrix.columns()], matrix.format(), deviation)
}

fn shrunk_projection(projection: &Projection, rows: usize) -> Result<Projection> {
    let affine = |affine: &Affine, name| {
        let bias = affine.bias.as_ref().map(|_| Random::named(name).vector(rows, 0.0, 0.5));
        Ok(Affine { weight: shrunk(&affine.weight, rows, name)?, bias })
    };
    Ok(Projection {
        main: affine(&projection.main, "main")?,
        gate: projection.gate.as_ref().map(|gate| affine(gate, "gate")).transpose()?,
        activation: projection.activation,
    })
}
