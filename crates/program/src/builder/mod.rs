//! Appends ops to programs. Every op is checked here, so backends may trust a [`Network`].

mod draft;
mod shapes;

use crate::error::require;
use crate::op::{
    Affine, Elementwise, ExpertLinear, GatherRows, Join, Linear, Op, Operand, Projection, RowTable,
};
use crate::{
    Activation, Buffer, BufferId, Cache, CacheId, Matrix, Network, Node, Pool, PoolId, Program,
    ProgramId, Result, Space, State, StateId, Value,
};

/// Starts with an empty decoder.
#[derive(Debug)]
pub struct NetworkBuilder {
    network: Network,
}

impl Default for NetworkBuilder {
    fn default() -> Self {
        Self { network: Network { programs: vec![Program::default()], ..Network::default() } }
    }
}

impl NetworkBuilder {
    pub fn decoder(&mut self) -> Builder<'_> {
        Builder { network: &mut self.network, id: ProgramId::DECODER }
    }

    /// Adds a program whose steps have at most `step_rows` rows.
    pub fn encoder(&mut self, step_rows: usize) -> Builder<'_> {
        let id = ProgramId(self.network.programs.len() as u32);
        self.network.programs.push(Program { step_rows: Some(step_rows), ..Program::default() });
        Builder { network: &mut self.network, id }
    }

    pub fn finish(self) -> Network {
        self.network
    }
}

/// Appends to one program.
#[derive(Debug)]
pub struct Builder<'a> {
    network: &'a mut Network,
    id: ProgramId,
}

impl Builder<'_> {
    pub fn id(&self) -> ProgramId {
        self.id
    }

    /// The pool of that kind, which is added on first use.
    pub fn pool(&mut self, pool: Pool) -> PoolId {
        let pools = &mut self.network.pools;
        let index = pools.iter().position(|known| *known == pool).unwrap_or_else(|| {
            pools.push(pool);
            pools.len() - 1
        });
        PoolId(index as u32)
    }

    pub fn cache(&mut self, cache: Cache) -> CacheId {
        self.network.caches.push(cache);
        CacheId(self.network.caches.len() as u32 - 1)
    }

    /// A state for exactly one op.
    pub fn state(&mut self, state: State) -> StateId {
        self.network.states.push(state);
        StateId(self.network.states.len() as u32 - 1)
    }

    pub fn extra_space(&mut self, max_rows: usize) -> Space {
        let spaces = &mut self.program().extra_spaces;
        spaces.push(max_rows);
        Space::Extra(spaces.len() - 1)
    }

    /// Rows that the host supplies with each step.
    pub fn input(&mut self, space: Space, width: usize) -> Value {
        let value = self.buffer(Buffer { space, width });
        self.program().inputs.push(value);
        value
    }

    /// Appends an op that has an output.
    pub fn push(&mut self, op: impl Into<Op>) -> Result<Value> {
        let op = op.into();
        let buffer = self.check(&op)?;
        require!(buffer.width > 0, Shape, "{} has no output", op.name());
        let output = self.buffer(buffer);
        self.append(op, Some(output));
        Ok(output)
    }

    /// Appends an op that only stores.
    pub fn store(&mut self, op: impl Into<Op>) -> Result<()> {
        let op = op.into();
        require!(self.check(&op)?.width == 0, Shape, "the output of {} is lost", op.name());
        self.append(op, None);
        Ok(())
    }

    /// `projection(input) + residual`: one op, unless the gate has a format of its own.
    pub fn linear(
        &mut self,
        input: Value,
        projection: impl Into<Projection>,
        residual: Option<Value>,
    ) -> Result<Value> {
        let projection = projection.into();
        if has_one_format(&projection) {
            return self.push(Linear { input, projection, residual });
        }
        let product = self.gate_apart(projection, |projection| {
            Linear { input, projection, residual: None }.into()
        })?;
        residual.map_or(Ok(product), |residual| self.add(product, residual))
    }

    /// As [`Builder::linear`], for stacked experts.
    pub fn expert_linear(&mut self, op: ExpertLinear) -> Result<Value> {
        if has_one_format(&op.projection) {
            return self.push(op);
        }
        let ExpertLinear { input, routing, experts, projection } = op;
        self.gate_apart(projection, |projection| {
            ExpertLinear { input, routing, experts, projection }.into()
        })
    }

    /// Several projections of one input, such as Q, K and V. Those of one format become one op.
    pub fn linears<const N: usize>(
        &mut self,
        input: Value,
        parts: [Affine; N],
    ) -> Result<[Value; N]> {
        let mut outputs = [None; N];
        for first in 0..N {
            if outputs[first].is_some() {
                continue;
            }
            let format = parts[first].weight.format();
            let alike: Vec<_> =
                (first..N).filter(|&i| parts[i].weight.format() == format).collect();
            let fused = self.linear(input, stack(alike.iter().map(|&i| &parts[i]))?, None)?;
            let mut start = 0;
            for index in alike {
                let width = parts[index].weight.rows();
                outputs[index] = Some(fused.columns(start, width));
                start += width;
            }
        }
        Ok(outputs.map(|output| output.expect("each part is in the group of its format")))
    }

    pub fn add(&mut self, left: Value, right: Value) -> Result<Value> {
        self.push(Elementwise::new(left, Operand::Add(right)))
    }

    pub fn multiply(&mut self, left: Value, right: Value) -> Result<Value> {
        self.push(Elementwise::new(left, Operand::Multiply(right)))
    }

    pub fn activate(&mut self, input: Value, activation: Activation) -> Result<Value> {
        self.push(Elementwise { activation, ..Elementwise::new(input, Operand::None) })
    }

    /// Only the rows whose logits are wanted.
    pub fn output_rows(&mut self, input: Value) -> Result<Value> {
        let (space, table) = (Space::Outputs, RowTable::Outputs);
        self.push(GatherRows { input, space, table, taps: 1, join: Join::SideBySide })
    }

    pub fn set_logits(&mut self, logits: Value) -> Result<()> {
        let whole = Buffer { space: Space::Outputs, width: logits.width };
        let program = self.program();
        require!(program.buffer(logits) == whole, Shape, "logits must be whole output rows");
        program.logits = Some(logits);
        Ok(())
    }

    /// Lets the host read `value` after a step.
    pub fn keep(&mut self, value: Value) {
        self.program().kept.push(value);
    }

    fn gate_apart(
        &mut self,
        projection: Projection,
        op_of: impl Fn(Projection) -> Op,
    ) -> Result<Value> {
        let Projection { main, gate, activation } = projection;
        let gate = self.push(op_of(gate.expect("only a gate can differ in format").into()))?;
        let up = self.push(op_of(main.into()))?;
        self.push(Elementwise { activation, ..Elementwise::new(gate, Operand::Multiply(up)) })
    }

    fn check(&self, op: &Op) -> Result<Buffer> {
        shapes::output_of(op, self.network.program(self.id), self.network)
    }

    fn append(&mut self, op: Op, output: Option<Value>) {
        let media_end = match &op {
            Op::StoreMedia(op) => op.column + op.input.width,
            Op::SpliceMedia(op) => op.column + op.input.width,
            _ => 0,
        };
        self.network.media_width = self.network.media_width.max(media_end);
        self.program().nodes.push(Node { op, output });
    }

    fn buffer(&mut self, buffer: Buffer) -> Value {
        let buffers = &mut self.program().buffers;
        buffers.push(buffer);
        Value { buffer: BufferId(buffers.len() as u32 - 1), start: 0, width: buffer.width }
    }

    fn program(&mut self) -> &mut Program {
        &mut self.network.programs[self.id.index()]
    }
}

fn has_one_format(projection: &Projection) -> bool {
    projection.matrices().all(|matrix| matrix.format() == projection.main.weight.format())
}

/// One projection with the rows of all, and zeros for the biases that some lack.
fn stack<'a>(parts: impl Iterator<Item = &'a Affine> + Clone) -> Result<Affine> {
    let weight = Matrix::stack(parts.clone().map(|part| part.weight.clone()).collect())?;
    let bias = parts.clone().any(|part| part.bias.is_some()).then(|| {
        let bias_of = |part: &Affine| match &part.bias {
            Some(bias) => bias.to_vec(),
            None => vec![0.0; part.weight.rows()],
        };
        parts.flat_map(bias_of).collect()
    });
    Ok(Affine { weight, bias })
}
