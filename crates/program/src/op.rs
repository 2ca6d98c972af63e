//! The ops. Each doc comment gives the formula, and the reference backend spells it out.

mod sparse;
mod streams;

pub use sparse::{IndexScores, SelectGroups, Selection};
pub use streams::{EmbedNgrams, MergeStreams, SpreadStreams};

use crate::{Activation, CacheId, Matrix, Space, StateId, Value, Vector};
use std::sync::Arc;

macro_rules! ops {
    ($($name:ident)*) => {
        #[derive(Clone, Debug)]
        pub enum Op {
            $($name($name),)*
        }

        impl Op {
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name),)*
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*
    };
}

ops! {
    Embed Norm Linear Elementwise StoreKv Attention HeadLinear Route ExpertLinear Combine
    CausalConvolution GatedDelta SelectiveScan IndexScores SelectGroups MergeStreams SpreadStreams
    EmbedNgrams GatherRows StoreMedia SpliceMedia
}

/// `scale * table[index]`.
#[derive(Clone, Debug)]
pub struct Embed {
    pub table: Matrix,
    pub index: EmbedIndex,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmbedIndex {
    Token,
    /// One axis of the row's position.
    Position(usize),
}

/// Normalises each run of `group` columns on its own:
/// `scale * (residual + gating(gate) * (normalised * weight + bias))`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub input: Value,
    pub kind: NormKind,
    pub group: usize,
    pub eps: f32,
    /// `group` long, or as long as a row.
    pub weight: Option<Vector>,
    /// `group` long.
    pub bias: Option<Vector>,
    pub gate: Option<Value>,
    pub gating: Activation,
    pub residual: Option<Value>,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormKind {
    /// `x / sqrt(mean(x²) + eps)`.
    Rms,
    /// The same, after the mean is subtracted.
    Layer,
}

impl Norm {
    /// A plain RMS norm of whole rows. Set the other fields with struct update syntax.
    pub fn rms(input: Value, weight: impl Into<Option<Vector>>, eps: f32) -> Self {
        Self {
            input,
            kind: NormKind::Rms,
            group: input.width,
            eps,
            weight: weight.into(),
            bias: None,
            gate: None,
            gating: Activation::Silu,
            residual: None,
            scale: 1.0,
        }
    }

    /// From one group's weights to the next's. It is 0 if they share them.
    pub fn weight_step(&self) -> usize {
        let shared = self.weight.as_ref().is_none_or(|weight| weight.len() == self.group);
        if shared { 0 } else { self.group }
    }
}

/// `weight · x + bias`, where `weight` is `[outputs, inputs]`.
#[derive(Clone, Debug)]
pub struct Affine {
    pub weight: Matrix,
    pub bias: Option<Vector>,
}

impl From<Matrix> for Affine {
    fn from(weight: Matrix) -> Self {
        Self { weight, bias: None }
    }
}

/// `activation.apply(main(x))`, or with a gate `activation.gate(gate(x), main(x))`.
#[derive(Clone, Debug)]
pub struct Projection {
    pub main: Affine,
    /// Has the shape and format of `main`.
    pub gate: Option<Affine>,
    pub activation: Activation,
}

impl<T: Into<Affine>> From<T> for Projection {
    fn from(main: T) -> Self {
        Self { main: main.into(), gate: None, activation: Activation::Identity }
    }
}

impl Projection {
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        std::iter::once(&self.main).chain(&self.gate).map(|affine| &affine.weight)
    }
}

/// `projection(input) + residual`.
#[derive(Clone, Debug)]
pub struct Linear {
    pub input: Value,
    pub projection: Projection,
    pub residual: Option<Value>,
}

/// `scale * activation(input)`, with another value added or multiplied in before the scale.
#[derive(Clone, Debug)]
pub struct Elementwise {
    pub input: Value,
    pub activation: Activation,
    pub operand: Operand,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    None,
    Add(Value),
    /// Through [`Activation::gate`], with `input` as the gate.
    Multiply(Value),
}

impl Elementwise {
    pub fn new(input: Value, operand: Operand) -> Self {
        Self { input, activation: Activation::Identity, operand, scale: 1.0 }
    }
}

/// An RMS norm of the first `width` numbers of each head. The rest pass through.
#[derive(Clone, Debug)]
pub struct HeadNorm {
    pub width: usize,
    pub weight: Option<Vector>,
    pub eps: f32,
}

/// Rotary positions, as a list of rotations that touch each number of a head at most once.
/// Layers that share one `Arc<Rope>` can share its sines and cosines.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub rotations: Vec<Rotation>,
    /// Multiplies the sines and cosines.
    pub scale: f32,
}

/// Turns `(head[first], head[second])` by the f32 product `position[axis] * frequency`:
/// `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotation {
    pub first: usize,
    pub second: usize,
    pub frequency: f32,
    pub axis: usize,
}

/// Writes each row's key (normed, then rotated) and value (normed) to its place in the cache.
#[derive(Clone, Debug)]
pub struct StoreKv {
    pub cache: CacheId,
    pub key: Value,
    /// Absent exactly when the cache's value is a prefix of its key.
    pub value: Option<Value>,
    pub key_norm: Option<HeadNorm>,
    pub value_norm: Option<HeadNorm>,
    pub rope: Option<Arc<Rope>>,
}

/// Norms and rotates each query head, then attends over the cached tokens that
/// [`crate::Sequence::visible`] gives. Consecutive query heads share a cache head.
#[derive(Clone, Debug)]
pub struct Attention {
    pub cache: CacheId,
    pub query: Value,
    pub query_norm: Option<HeadNorm>,
    pub rope: Option<Arc<Rope>>,
    pub visibility: Visibility,
    /// Multiplies the scores, before the soft cap.
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// For each query head, a score that joins the softmax and has no value.
    pub sinks: Option<Vector>,
    /// The output is multiplied by its sigmoid.
    pub gate: Option<Value>,
    /// Narrows a causal view of a whole sequence.
    pub selection: Option<Selection>,
}

impl Attention {
    /// Causal attention with no extras. Set the other fields with struct update syntax.
    pub fn causal(cache: CacheId, query: Value, scale: f32) -> Self {
        Self {
            cache,
            query,
            query_norm: None,
            rope: None,
            visibility: Visibility::Causal,
            scale,
            soft_cap: None,
            sinks: None,
            gate: None,
            selection: None,
        }
    }
}

/// Where a row's view of its sequence ends. The cache's pool decides where it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Visibility {
    /// After the row itself. In a [`crate::Pool::Source`], after all of the source.
    Causal,
    /// As `Causal`, but only the first token sees itself.
    AfterFirst,
    /// As `Causal`, but a row within a two-way span sees to the end of that span.
    TwoWaySpans,
    /// After the sequence's last row in this step, as in an encoder.
    Whole,
    /// As `Whole`, but no more than so many tokens to either side of the row.
    Within(usize),
}

/// Gives each head its own matrix: `weight` is `[heads * outputs, inputs]`. An input head has
/// `inputs + carried` numbers, and the last `carried` are copied behind the head's outputs.
#[derive(Clone, Debug)]
pub struct HeadLinear {
    pub input: Value,
    pub weight: Matrix,
    pub heads: usize,
    pub carried: usize,
}

/// Chooses `chosen` experts for each row. The output row is their indices, as floats and best
/// first (the lower index wins a tie), and then their weights.
#[derive(Clone, Debug)]
pub struct Route {
    pub logits: Value,
    pub scoring: Scoring,
    pub chosen: usize,
    /// Added to the scores for choosing, but not for the weights.
    pub selection_bias: Option<Vector>,
    pub groups: Option<ExpertGroups>,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// Multiplies each weight at the end, as does the expert's entry of `expert_scales`.
    pub scale: f32,
    pub expert_scales: Option<Vector>,
    /// One more expert, behind those that have logits, which every row takes after its chosen ones.
    pub shared: Option<SharedExpert>,
}

impl Route {
    /// The experts that a row takes.
    pub fn slots(&self) -> usize {
        self.chosen + usize::from(self.shared.is_some())
    }

    pub fn shared_gate(&self) -> Option<Value> {
        self.shared.and_then(|shared| shared.gate)
    }
}

/// Its weight is the sigmoid of `gate`, which is one column, or else 1.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub gate: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// Experts come in `count` equal runs. Only those of the best `kept` runs can be chosen, and a
/// run's rank is the sum of its `ranked_by` (1 or 2) best biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
    pub ranked_by: usize,
}

/// Applies each of a row's chosen experts, and puts their results side by side. The projection's
/// matrices and biases stack the experts' rows. `input` is as wide as a matrix, and then shared,
/// or holds one such run for each chosen expert.
#[derive(Clone, Debug)]
pub struct ExpertLinear {
    pub input: Value,
    /// The output of a [`Route`].
    pub routing: Value,
    pub experts: usize,
    pub projection: Projection,
}

impl ExpertLinear {
    pub fn chosen(&self) -> usize {
        self.routing.width / 2
    }

    /// The outputs of one expert.
    pub fn outputs(&self) -> usize {
        self.projection.main.weight.rows() / self.experts
    }

    pub fn shares_input(&self) -> bool {
        self.input.width == self.projection.main.weight.columns()
    }
}

/// The weighted sum of a row's expert results, plus `sigmoid(shared_gate) * shared + residual`.
#[derive(Clone, Debug)]
pub struct Combine {
    pub input: Value,
    pub routing: Value,
    pub shared: Option<Value>,
    /// One column.
    pub shared_gate: Option<Value>,
    pub residual: Option<Value>,
}

/// For each channel, `activation(bias + Σ weight[channel][tap] * input[row - taps + 1 + tap])`.
/// Rows before the step come from the slot.
#[derive(Clone, Debug)]
pub struct CausalConvolution {
    pub state: StateId,
    pub input: Value,
    pub weight: Vector,
    pub bias: Option<Vector>,
    pub activation: Activation,
}

/// The gated delta rule. Several value heads share each key head. For each token and value head,
/// with `q` and `k` divided by `sqrt(Σx² + 1e-6)`:
///
/// ```text
/// S *= exp(-decay_rate * softplus(decay + decay_bias))
/// S += k ⊗ (sigmoid(beta) * (v - kᵀS))
/// output = qᵀS / sqrt(key_width)
/// ```
#[derive(Clone, Debug)]
pub struct GatedDelta {
    pub state: StateId,
    pub query: Value,
    pub key: Value,
    pub value: Value,
    /// This and the rest have one number for each value head.
    pub decay: Value,
    pub beta: Value,
    pub decay_rate: Vector,
    pub decay_bias: Vector,
    /// Whether the value heads take the key heads in turn. Otherwise consecutive ones share one.
    pub tiled: bool,
}

/// Mamba-2's state-space layer. Consecutive heads share a `key` and a `query`, which the paper
/// calls B and C. For each token and head:
///
/// ```text
/// Δ = clamp(softplus(step + step_bias), step_range)
/// S = exp(-decay_rate * Δ) * S + key ⊗ (Δ * value)
/// output = (queryᵀS + skip * value) * silu(gate)
/// ```
#[derive(Clone, Debug)]
pub struct SelectiveScan {
    pub state: StateId,
    pub query: Value,
    pub key: Value,
    pub value: Value,
    /// As wide as `value`.
    pub gate: Value,
    /// This and the vectors have one number for each head.
    pub step: Value,
    pub step_bias: Vector,
    pub decay_rate: Vector,
    pub skip: Vector,
    pub step_range: [f32; 2],
}

impl SelectiveScan {
    /// Δ.
    pub fn step_size(&self, head: usize, step: f32) -> f32 {
        let [least, most] = self.step_range;
        Activation::Softplus.apply(step + self.step_bias[head]).max(least).min(most)
    }
}

/// Makes each row of `space` from `taps` rows of `input`, which a table names;
/// [`crate::NO_ROW`] gives zeros. With a linear, this is a convolution or a patch merger.
#[derive(Clone, Debug)]
pub struct GatherRows {
    pub input: Value,
    pub space: Space,
    pub table: RowTable,
    pub taps: usize,
    pub join: Join,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Join {
    SideBySide,
    Sum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowTable {
    /// [`crate::Step::outputs`].
    Outputs,
    /// One of [`crate::Step::tables`].
    Given(usize),
}

/// Copies each row into the row of the media store that a table names, from `column` on.
#[derive(Clone, Debug)]
pub struct StoreMedia {
    pub input: Value,
    pub table: RowTable,
    pub column: usize,
}

/// Copies `input`. Rows named in [`crate::Step::media_rows`] take the media store's numbers from
/// `column` on.
#[derive(Clone, Debug)]
pub struct SpliceMedia {
    pub input: Value,
    pub column: usize,
    pub mode: Splice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Splice {
    Replace,
    Add,
}

impl Op {
    /// The values that the op reads. All are in one space.
    pub fn inputs(&self) -> Vec<Value> {
        let all = |values: &[Option<Value>]| values.iter().flatten().copied().collect();
        match self {
            Self::Embed(_) => Vec::new(),
            Self::Norm(op) => all(&[Some(op.input), op.gate, op.residual]),
            Self::Linear(op) => all(&[Some(op.input), op.residual]),
            Self::Elementwise(op) => match op.operand {
                Operand::None => vec![op.input],
                Operand::Add(other) | Operand::Multiply(other) => vec![op.input, other],
            },
            Self::StoreKv(op) => all(&[Some(op.key), op.value]),
            Self::Attention(op) => {
                all(&[Some(op.query), op.gate, op.selection.map(|it| it.groups)])
            }
            Self::HeadLinear(op) => vec![op.input],
            Self::Route(op) => all(&[Some(op.logits), op.shared_gate()]),
            Self::ExpertLinear(op) => vec![op.input, op.routing],
            Self::Combine(op) => {
                all(&[Some(op.input), Some(op.routing), op.shared, op.shared_gate, op.residual])
            }
            Self::CausalConvolution(op) => vec![op.input],
            Self::GatedDelta(op) => vec![op.query, op.key, op.value, op.decay, op.beta],
            Self::SelectiveScan(op) => vec![op.query, op.key, op.value, op.gate, op.step],
            Self::IndexScores(op) => vec![op.query, op.key],
            Self::SelectGroups(op) => vec![op.scores],
            Self::MergeStreams(op) => vec![op.input, op.weights],
            Self::SpreadStreams(op) => all(&[Some(op.input), op.gates, op.residual]),
            Self::EmbedNgrams(op) => vec![op.tokens],
            Self::GatherRows(op) => vec![op.input],
            Self::StoreMedia(op) => vec![op.input],
            Self::SpliceMedia(op) => vec![op.input],
        }
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::Linear(op) => op.projection.matrices().collect(),
            Self::ExpertLinear(op) => op.projection.matrices().collect(),
            Self::HeadLinear(op) => vec![&op.weight],
            Self::EmbedNgrams(op) => vec![&op.table],
            _ => Vec::new(),
        }
    }

    /// The state that it keeps in a sequence's slot.
    pub fn state(&self) -> Option<StateId> {
        match self {
            Self::CausalConvolution(op) => Some(op.state),
            Self::GatedDelta(op) => Some(op.state),
            Self::SelectiveScan(op) => Some(op.state),
            Self::Embed(_)
            | Self::Norm(_)
            | Self::Linear(_)
            | Self::Elementwise(_)
            | Self::StoreKv(_)
            | Self::Attention(_)
            | Self::HeadLinear(_)
            | Self::Route(_)
            | Self::ExpertLinear(_)
            | Self::Combine(_)
            | Self::IndexScores(_)
            | Self::SelectGroups(_)
            | Self::MergeStreams(_)
            | Self::SpreadStreams(_)
            | Self::EmbedNgrams(_)
            | Self::GatherRows(_)
            | Self::StoreMedia(_)
            | Self::SpliceMedia(_) => None,
        }
    }
}
