//! Linears of all kinds: plain, for each head, and for each chosen expert.

use super::{Call, Launch, Planner};
use crate::registry::{
    LinearKernel, LinearShape, MatvecKernel, Multiplier, Optional, PACKED_COLUMNS,
};
use crate::tables::StepShape;
use crate::weights::{Part, RUN};
use kiln_program::op::{Combine, ExpertLinear, HeadLinear, Linear, Norm, Projection};
use kiln_program::{Result, Space, Value};
use std::ops::Range;

/// A projection of each of a row's slots. A plain linear has one slot.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub input: Value,
    /// The norm that would have made `input`.
    norm: Option<&'a Norm>,
    projection: &'a Projection,
    pub matrices: usize,
    /// Names each slot's matrix. Without it, slot `n` has matrix `n`.
    pub routing: Option<Value>,
    pub slots: usize,
    /// From one slot to the next. It is 0 if they share their input.
    input_step: usize,
    residual: Option<Value>,
    pub output: Value,
    /// The sum of the slots, and its output, which the matvec then makes instead.
    summed: Option<(&'a Combine, Value)>,
}

impl<'a> Product<'a> {
    fn plain(input: Value, projection: &'a Projection, output: Value) -> Self {
        let (norm, routing, residual, summed) = (None, None, None, None);
        let (matrices, slots, input_step) = (1, 1, 0);
        Self {
            input,
            norm,
            projection,
            matrices,
            routing,
            slots,
            input_step,
            residual,
            output,
            summed,
        }
    }

    fn of_experts(op: &'a ExpertLinear, output: Value) -> Self {
        let plain = Self::plain(op.input, &op.projection, output);
        Self {
            matrices: op.experts,
            routing: Some(op.routing),
            slots: op.chosen(),
            input_step: if op.shares_input() { 0 } else { plain.columns() },
            ..plain
        }
    }

    /// The inputs that one pass over the runs takes.
    fn input_columns(&self) -> usize {
        self.columns() * if self.summed.is_some() { self.slots } else { 1 }
    }

    pub(super) fn columns(&self) -> usize {
        self.projection.main.weight.columns()
    }

    pub(super) fn packed_slots(&self) -> usize {
        if self.input_step == 0 { 1 } else { self.slots }
    }

    pub(super) fn packed_octets(&self) -> usize {
        self.columns().next_multiple_of(PACKED_COLUMNS) / 8
    }

    pub(super) fn label(&self, kernel: &str) -> String {
        let rows: usize = self.projection.matrices().map(|matrix| matrix.rows()).sum();
        let stack = if self.matrices > 1 { format!("{}x", self.matrices) } else { String::new() };
        format!("{kernel} {stack}{}x{}", rows / self.matrices, self.columns())
    }

    /// The launch of a kernel that multiplies by `part`, but for its grid.
    pub(super) fn work(&self, part: &Part) -> impl Fn(usize) -> Launch + use<> {
        let (slots, matrices, held) = (self.slots, self.matrices, part.matrices.len());
        let matrix_bytes = part.matrix_rows() * part.layout.bytes();
        let slot_flops = 2 * part.matrix_rows() * self.columns();
        let row_bytes = 4 * (self.input.width + slots * part.outputs.len());
        move |rows| Launch {
            rows,
            bytes: (rows * slots).min(matrices) * matrix_bytes * held / matrices + rows * row_bytes,
            flops: rows * slots * slot_flops * held / matrices,
            ..Launch::default()
        }
    }
}

/// The steps that a kernel serves.
#[derive(Clone)]
pub(super) struct Serves {
    pub space: Space,
    pub rows: Range<usize>,
}

impl Serves {
    pub(super) fn rows(&self, shape: &StepShape) -> Option<usize> {
        Some(shape.rows(self.space)).filter(|rows| self.rows.contains(rows))
    }
}

impl Planner<'_> {
    pub(super) fn linear(&mut self, op: &Linear, norm: Option<&Norm>, output: Value) -> Result<()> {
        let plain = Product::plain(op.input, &op.projection, output);
        self.product(&Product { norm, residual: op.residual, ..plain }).map(drop)
    }

    pub(super) fn expert_linear(
        &mut self,
        op: &ExpertLinear,
        norm: Option<&Norm>,
        output: Value,
    ) -> Result<()> {
        self.product(&Product { norm, ..Product::of_experts(op, output) }).map(drop)
    }

    /// Experts and their sum, which is a dispatch of its own only after a matmul.
    pub(super) fn summed_experts(
        &mut self,
        op: &ExpertLinear,
        sum: &Combine,
        output: Value,
    ) -> Result<()> {
        let product = Product { summed: Some((sum, output)), ..Product::of_experts(op, sum.input) };
        let (summed_below, space) = (self.product(&product)?, self.space(output));
        if summed_below <= self.most_rows(output) {
            let first = self.dispatches.len();
            self.combine(sum, output);
            self.skip_when(first, move |shape| shape.rows(space) < summed_below);
        }
        Ok(())
    }

    pub(super) fn head_linear(&mut self, op: &HeadLinear, output: Value) -> Result<()> {
        let projection = op.weight.clone().into();
        let plain = Product::plain(op.input, &projection, output);
        let input_step = op.weight.columns() + op.carried;
        self.product(&Product { matrices: op.heads, slots: op.heads, input_step, ..plain })?;
        if op.carried > 0 {
            let call = self
                .call("carry")
                .operand("input", self.view(op.input))
                .output(output)
                .argument("carried", op.carried)
                .argument("columns", op.weight.columns())
                .argument("outputs", op.weight.rows() / op.heads);
            self.each_number(call, self.space(output), op.heads * op.carried, None);
        }
        Ok(())
    }

    /// Returns the count of rows below which it also makes a sum that was asked for.
    fn product(&mut self, product: &Product) -> Result<usize> {
        let Projection { main, gate, .. } = product.projection;
        let sources: Vec<_> = gate.iter().chain([main]).map(|a| a.weight.clone()).collect();
        let rows = self.job.pretended_rows.unwrap_or(main.weight.rows()) * sources.len();
        let parts = self.parts(sources, product.matrices)?;
        // A sum needs all experts in one binding.
        let by_vector =
            &Product { summed: product.summed.filter(|_| parts.len() == 1), ..*product };
        let by_tile = &Product { summed: None, ..*product };
        let walks = if by_vector.summed.is_some() { 1 } else { product.slots };
        let kernels = self.job.registry.linear(LinearShape {
            format: main.weight.format(),
            runs: by_vector.input_columns().div_ceil(RUN),
            rows_per_token: rows / product.matrices * walks,
            experts: product.routing.map(|_| [product.matrices, product.slots]),
        });
        let (space, end) = (self.space(product.output), self.most_rows(product.output) + 1);
        let (mut packed, mut summed_below) = (false, 0);
        // The first kernel is planned even if no step can have a row, so that the output exists.
        for (rows, kernel) in kernels.into_iter().filter(|(rows, _)| rows.start < end.max(2)) {
            let serves = Serves { space, rows: rows.start..rows.end.min(end) };
            match kernel {
                LinearKernel::Matvec(kernel) => {
                    parts.iter().for_each(|part| self.matvec(by_vector, part, kernel, &serves));
                    summed_below = by_vector.summed.map_or(0, |_| rows.end);
                }
                LinearKernel::Matmul(tuned, tiles) => {
                    if !std::mem::replace(&mut packed, true) {
                        self.pack(by_tile, Serves { space, rows: rows.start..end });
                    }
                    self.group_experts(by_tile, tuned, &serves);
                    parts.iter().for_each(|part| self.matmul(by_tile, part, tuned, tiles, &serves));
                }
            }
        }
        Ok(summed_below)
    }

    /// What `linear_input.wgsl` needs.
    pub(super) fn with_input(&mut self, call: Call, product: &Product) -> Call {
        let input = product.norm.map_or(product.input, |norm| norm.input);
        let view = self.view(input).expect("a value was given");
        let aligned = [input.start, view.stride, product.columns(), product.input_step]
            .iter()
            .all(|count| count.is_multiple_of(4));
        let weight = self.vector(product.norm.and_then(|norm| norm.weight.as_ref()));
        call.view("input", if aligned { "vec4<f32>" } else { "f32" }, view)
            .flag("aligned", aligned)
            .argument("input_step", product.input_step)
            .argument("columns", product.input_columns())
            .vector_quads("norm_weight", weight)
            .with(product.norm, |call, norm| {
                let call = call
                    .flag("normed", true)
                    .float_argument("eps", norm.eps)
                    .float_argument("norm_scale", norm.scale);
                call.relying_on(Some(Optional::FusedNorm))
            })
    }

    /// What `linear_output.wgsl` needs.
    pub(super) fn with_output(&mut self, call: Call, product: &Product, part: &Part) -> Call {
        let Projection { main, gate, activation } = product.projection;
        let call = match product.summed {
            None => call.output(product.output).operand("residual", self.view(product.residual)),
            Some((sum, output)) => call
                .relying_on(Some(Optional::FusedCombine))
                .flag("summed", true)
                .argument("slots", product.slots)
                .output(output)
                .operand("shared_expert", self.view(sum.shared))
                .operand("shared_gate", self.view(sum.shared_gate))
                .operand("residual", self.view(sum.residual)),
        };
        call.vector("bias", self.vector(main.bias.as_ref()))
            .vector("gate_bias", self.vector(gate.as_ref().and_then(|gate| gate.bias.as_ref())))
            .activation(*activation)
            .number("stack", part.sources.len())
            .argument("output_step", product.output.width / product.slots)
            .argument("first_output", part.outputs.start)
            .argument("outputs", part.outputs.len())
            .argument("first_matrix", part.matrices.start)
            .argument("matrices", part.matrices.len())
    }

    fn matvec(
        &mut self,
        product: &Product,
        (index, part): &(usize, Part),
        kernel: MatvecKernel,
        serves: &Serves,
    ) {
        let (name, optional, tiles) = match kernel.multiplier {
            Multiplier::F32 => ("matvec", None, None),
            Multiplier::F16Pairs => ("half_matvec", Some(Optional::HalfMatvec), None),
            Multiplier::Tiles(tiles) => ("tile_matvec", Some(Optional::TileMatvec), Some(tiles)),
        };
        let call = Call::new(name, kernel.threads, self.job.registry)
            .relying_on(optional)
            .with(tiles, |call, tiles| {
                call.tiles(tiles, self.job.registry)
                    .number("gathered", kernel.gathered_bands(tiles.side))
            })
            .relying_on((kernel.tokens > 1).then_some(Optional::BatchedMatvec))
            .number("tokens", kernel.tokens)
            .number("bands", kernel.bands)
            .weights(*index, part)
            .operand("routing", self.view(product.routing));
        let call = self.with_input(call, product);
        let call = self.with_output(call, product, part);
        let groups = part.matrix_rows().div_ceil(kernel.rows());
        let slots = if product.summed.is_some() { 1 } else { product.slots };
        let (work, serves) = (product.work(part), serves.clone());
        self.push(product.label(name), call, move |shape| {
            let rows = serves.rows(shape)?;
            Some(Launch { grid: [groups, rows.div_ceil(kernel.tokens), slots], ..work(rows) })
        });
    }
}
