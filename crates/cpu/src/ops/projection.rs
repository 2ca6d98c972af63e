//! Linears: plain, for each head, and for each chosen expert.
//!
//! All three are batches of input rows, each batch against a run of a matrix's rows. A first job
//! quantizes the batches, if the weights call for it. An item of the second is one batch times one
//! strip of weights, with the bias, activation and residual.

use super::{Pass, Rows, add};
use crate::kernels::floats::{self, Arrangement};
use crate::kernels::integers::{self, MOST_ROWS};
use crate::kernels::quantize::{Inputs, block_columns, input_bytes};
use crate::kernels::steps::PANEL;
use crate::kernels::{Kernels, Sums};
use crate::memory::{Divided, Region, carve};
use crate::threads::{FLOATS_WORTH_A_THREAD, Threads};
use crate::weights::{Packed, float_encoding};
use kiln_program::op::{Affine, ExpertLinear, HeadLinear, Linear, Projection};
use kiln_program::{Activation, Format, Matrix, Result};
use std::ops::Range;

/// The choices for the panels in a strip. Wide strips have less overhead, and narrow ones end
/// closer together on all threads.
const STRIP_PANELS: [usize; 3] = [8, 4, 2];
const STRIPS_FOR_EACH_THREAD: usize = 16;

/// The main sums of an item, and its gate's.
pub const SCRATCH: usize = 2 * MOST_ROWS * STRIP_PANELS[0] * PANEL;

/// The most that any projection of a network needs.
#[derive(Clone, Copy, Default)]
pub struct Room {
    inputs: usize,
    batches: usize,
    runs: usize,
    quantized_bytes: usize,
    marks: usize,
}

impl Room {
    /// Makes room for that many input rows, against a matrix of that many runs of rows.
    pub fn fit(&mut self, matrix: &Matrix, inputs: usize, runs: usize) {
        self.inputs = self.inputs.max(inputs);
        self.batches = self.batches.max(inputs / MOST_ROWS + runs);
        self.runs = self.runs.max(runs);
        if float_encoding(matrix.format()).is_none() {
            let (format, columns) = (matrix.format(), matrix.columns());
            self.quantized_bytes = self.quantized_bytes.max(inputs * input_bytes(format, columns));
            self.marks =
                self.marks.max((inputs / MOST_ROWS + runs) * columns / block_columns(format));
        }
    }

    pub fn bytes(&self) -> usize {
        let places = 2 * self.inputs + self.runs + 1;
        places * size_of::<usize>()
            + self.batches * size_of::<Batch>()
            + 2 * self.quantized_bytes
            + self.marks * size_of::<u64>()
    }
}

/// Some input rows that meet the same weights.
struct Batch {
    /// Which head or expert.
    run: usize,
    /// Its place in the list.
    index: usize,
    inputs: Range<usize>,
}

/// The lists that a projection is planned in.
pub struct Projector {
    /// For each input row, where it starts and where its output does.
    sources: Vec<usize>,
    targets: Vec<usize>,
    batches: Vec<Batch>,
    /// For each expert, where its next input row goes in the lists.
    cursors: Vec<usize>,
    /// Of each batch in turn.
    quantized: Inputs<Region<u8>, Region<u64>>,
}

/// What all batches of an op share.
struct Task<'a> {
    input: &'a [f32],
    main: Factor<'a>,
    gate: Option<Factor<'a>>,
    activation: Activation,
    /// The rows of each run of the matrix.
    outputs: usize,
    residual: Option<Rows<'a>>,
}

#[derive(Clone, Copy)]
struct Factor<'a> {
    weight: Packed<'a>,
    bias: Option<&'a [f32]>,
}

impl<'a> Task<'a> {
    fn new(pass: &Pass<'a>, input: Rows<'a>, projection: &'a Projection, outputs: usize) -> Self {
        let factor = |affine: &'a Affine| Factor {
            weight: pass.weights.get(&affine.weight),
            bias: affine.bias.as_deref(),
        };
        Self {
            input: input.numbers,
            main: factor(&projection.main),
            gate: projection.gate.as_ref().map(factor),
            activation: projection.activation,
            outputs,
            residual: None,
        }
    }
}

impl Projector {
    pub fn new(room: &Room) -> Result<Self> {
        Ok(Self {
            sources: Vec::with_capacity(room.inputs),
            targets: Vec::with_capacity(room.inputs),
            batches: Vec::with_capacity(room.batches),
            cursors: Vec::with_capacity(room.runs + 1),
            quantized: Inputs {
                blocks: Region::new(room.quantized_bytes)?,
                remainders: Region::new(room.quantized_bytes)?,
                marks: Region::new(room.marks)?,
            },
        })
    }

    pub fn linear(&mut self, pass: &Pass, op: &Linear, threads: &mut Threads, out: &mut [f32]) {
        let (input, outputs) = (pass.rows(op.input), op.projection.main.weight.rows());
        self.sources.extend((0..input.count).map(|row| row * input.stride));
        self.targets.extend((0..input.count).map(|row| row * outputs));
        self.add_batches(0, 0..input.count);
        let residual = pass.optional(op.residual);
        let task = Task { residual, ..Task::new(pass, input, &op.projection, outputs) };
        self.run(pass.kernels, &task, threads, out);
    }

    pub fn heads(&mut self, pass: &Pass, op: &HeadLinear, threads: &mut Threads, out: &mut [f32]) {
        let input = pass.rows(op.input);
        let (inputs, outputs) = (op.weight.columns(), op.weight.rows() / op.heads);
        for head in 0..op.heads {
            for row in 0..input.count {
                let source = row * input.stride + head * (inputs + op.carried);
                let target = (row * op.heads + head) * (outputs + op.carried);
                let carried = &input.numbers[source + inputs..][..op.carried];
                out[target + outputs..][..op.carried].copy_from_slice(carried);
                self.sources.push(source);
                self.targets.push(target);
            }
            self.add_batches(head, head * input.count..(head + 1) * input.count);
        }
        let projection = Projection::from(op.weight.clone());
        self.run(pass.kernels, &Task::new(pass, input, &projection, outputs), threads, out);
    }

    /// Groups the choices by expert with a counting sort, so that each expert is read once.
    pub fn experts(
        &mut self,
        pass: &Pass,
        op: &ExpertLinear,
        threads: &mut Threads,
        out: &mut [f32],
    ) {
        let (input, routing, chosen) = (pass.rows(op.input), pass.rows(op.routing), op.chosen());
        let choices = (0..input.count).flat_map(|row| {
            let experts = routing.row(row)[..chosen].iter().enumerate();
            experts.map(move |(rank, &expert)| (row, rank, (expert as usize).min(op.experts - 1)))
        });
        self.cursors.clear();
        self.cursors.resize(op.experts + 1, 0);
        choices.clone().for_each(|(_, _, expert)| self.cursors[expert + 1] += 1);
        for expert in 0..op.experts {
            self.cursors[expert + 1] += self.cursors[expert];
            self.add_batches(expert, self.cursors[expert]..self.cursors[expert + 1]);
        }
        self.sources.resize(input.count * chosen, 0);
        self.targets.resize(input.count * chosen, 0);
        let rank_stride = if op.shares_input() { 0 } else { input.width / chosen };
        for (row, rank, expert) in choices {
            self.sources[self.cursors[expert]] = row * input.stride + rank * rank_stride;
            self.targets[self.cursors[expert]] = (row * chosen + rank) * op.outputs();
            self.cursors[expert] += 1;
        }
        self.run(pass.kernels, &Task::new(pass, input, &op.projection, op.outputs()), threads, out);
    }

    fn add_batches(&mut self, run: usize, inputs: Range<usize>) {
        let count = inputs.len().div_ceil(MOST_ROWS);
        // The int8 kernel is best on fours.
        let border = |index: usize| {
            inputs.start + (index * inputs.len() / count).next_multiple_of(4).min(inputs.len())
        };
        let first = self.batches.len();
        let batch =
            |index| Batch { run, index: first + index, inputs: border(index)..border(index + 1) };
        self.batches.extend((0..count).map(batch));
    }

    /// Computes the batches, and empties the lists.
    fn run(&mut self, kernels: &dyn Kernels, task: &Task, threads: &mut Threads, out: &mut [f32]) {
        if float_encoding(task.main.weight.format).is_none() {
            self.quantize(kernels, task, threads);
        }
        // A run that starts within a panel may reach into one more.
        let panels =
            task.outputs.div_ceil(PANEL) + usize::from(!task.outputs.is_multiple_of(PANEL));
        let wanted = STRIPS_FOR_EACH_THREAD * threads.count();
        let plenty = |strip: &usize| self.batches.len() * panels / strip >= wanted;
        let strip = STRIP_PANELS.into_iter().find(plenty).unwrap_or(STRIP_PANELS[2]);
        let (strips, out) = (panels.div_ceil(strip), Divided::new(out));
        threads.run(self.batches.len() * strips, &|item, scratch| {
            let batch = &self.batches[item / strips];
            let run = batch.run * task.outputs..(batch.run + 1) * task.outputs;
            let first = (run.start / PANEL + item % strips * strip) * PANEL;
            let rows = run.start.max(first)..run.end.min(first + strip * PANEL);
            if !rows.is_empty() {
                self.strip(kernels, task, batch, rows, scratch, &out);
            }
        });
        self.sources.clear();
        self.targets.clear();
        self.batches.clear();
    }

    /// An item is some columns of a batch, whose blocks lie together.
    fn quantize(&mut self, kernels: &dyn Kernels, task: &Task, threads: &mut Threads) {
        let Packed { format, columns, .. } = task.main.weight;
        let (block, bytes) = (block_columns(format), |columns| input_bytes(format, columns));
        let batch_floats = self.sources.len() * columns / self.batches.len();
        let parts =
            (batch_floats / FLOATS_WORTH_A_THREAD).clamp(1, threads.count().min(columns / block));
        let Inputs { blocks, remainders, marks } = &mut self.quantized;
        let (blocks, remainders, marks) =
            (Divided::new(blocks), Divided::new(remainders), Divided::new(marks));
        threads.run(self.batches.len() * parts, &|item, _| {
            let (Batch { index, inputs, .. }, part) = (&self.batches[item / parts], item % parts);
            let [first, end] =
                [part, part + 1].map(|part| part * (columns / block) / parts * block);
            let start = inputs.start * bytes(columns) + inputs.len() * bytes(first);
            let length = inputs.len() * bytes(end - first);
            // SAFETY: these columns of this batch belong to this item.
            let mut part = unsafe {
                Inputs {
                    blocks: blocks.part(start, length),
                    remainders: remainders.part(start, length),
                    marks: marks.part((index * columns + first) / block, (end - first) / block),
                }
            };
            part.marks.fill(0);
            for (row, &source) in self.sources[inputs.clone()].iter().enumerate() {
                let numbers = &task.input[source..][..columns];
                kernels.quantize(format, numbers, first..end, &mut part, row);
            }
        });
    }

    /// Finishes the outputs that some `rows` of the matrix give for one batch.
    fn strip(
        &self,
        kernels: &dyn Kernels,
        task: &Task,
        batch: &Batch,
        rows: Range<usize>,
        scratch: &mut [f32],
        out: &Divided<f32>,
    ) {
        let panels = rows.start / PANEL..rows.end.div_ceil(PANEL);
        let (stride, size) = (panels.len() * PANEL, batch.inputs.len() * panels.len() * PANEL);
        let [mut results, gates] = carve(scratch, [size; 2]);
        let compute = |factor: Factor, sums: &mut [f32]| {
            self.multiply(kernels, task.input, factor.weight, batch, panels.clone(), sums);
            if let Some(bias) = factor.bias {
                for sums in sums.chunks_mut(stride) {
                    add(kernels, &mut sums[rows.start % PANEL..], &bias[rows.clone()]);
                }
            }
        };
        compute(task.main, results);
        if let Some(gate) = task.gate {
            compute(gate, gates);
            kernels.gate(task.activation, gates, results);
            results = gates;
        } else {
            kernels.activate(task.activation, results);
        }
        let column = rows.start - batch.run * task.outputs;
        for (input, results) in batch.inputs.clone().zip(results.chunks(stride)) {
            let results = &results[rows.start % PANEL..][..rows.len()];
            // SAFETY: an input row has its own output, and these columns of it are this strip's.
            let out = unsafe { out.part(self.targets[input] + column, rows.len()) };
            match task.residual {
                Some(residual) => {
                    let sums = results.iter().zip(&residual.row(input)[column..]);
                    out.iter_mut().zip(sums).for_each(|(out, (x, residual))| *out = x + residual);
                }
                None => out.copy_from_slice(results),
            }
        }
    }

    fn multiply(
        &self,
        kernels: &dyn Kernels,
        inputs: &[f32],
        weight: Packed,
        batch: &Batch,
        panels: Range<usize>,
        sums: &mut [f32],
    ) {
        let (Packed { format, columns, .. }, stride) = (weight, panels.len() * PANEL);
        let Some(encoding) = float_encoding(format) else {
            let (row_bytes, blocks) =
                (input_bytes(format, columns), columns / block_columns(format));
            let bytes = batch.inputs.start * row_bytes..batch.inputs.end * row_bytes;
            let inputs = Inputs {
                blocks: &self.quantized.blocks[bytes.clone()],
                remainders: &self.quantized.remainders[bytes],
                marks: &self.quantized.marks[batch.index * blocks..][..blocks],
            };
            let bands = weight.panels(panels.start, panels.len());
            let product = integers::Product { format, columns, bands, inputs };
            let sums = Sums { numbers: sums, stride };
            return match format {
                Format::Ggml(kind) if kind.field_bits() > 0 => {
                    kernels.multiply_superblocks(kind, &product, sums)
                }
                _ => kernels.multiply_integers(&product, sums),
            };
        };
        // Two panels at a time stay in cache while all the rows pass.
        for first in panels.clone().step_by(2) {
            let last = (first + 1).min(panels.end - 1);
            let pair = [first, last].map(|panel| weight.float_panel(panel, 2));
            let product = floats::Product {
                encoding,
                arrangement: Arrangement::Panels { steps: columns },
                pieces: &pair[..=last - first],
                inputs,
                starts: &self.sources[batch.inputs.clone()],
            };
            let numbers = &mut sums[(first - panels.start) * PANEL..];
            kernels.multiply_floats(&product, Sums { numbers, stride });
        }
    }
}
