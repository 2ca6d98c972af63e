//! Linears of all kinds: plain, for each head, and for each chosen expert.

use super::{Call, Launch, Planner, Resource};
use crate::registry::tuning::Matmul;
use crate::registry::{LinearKernel, LinearShape, MatvecKernel, Optional, PACKED_COLUMNS, Tiles};
use crate::tables::{Forced, StepShape};
use crate::weights::{Part, RUN};
use kiln_program::op::{ExpertLinear, HeadLinear, Linear, Norm, Projection};
use kiln_program::{Result, Space, Value};
use std::ops::Range;

/// A projection of each of a row's slots. A plain linear has one slot.
struct Product<'a> {
    input: Value,
    /// The norm that would have made `input`.
    norm: Option<&'a Norm>,
    projection: &'a Projection,
    matrices: usize,
    /// Names each slot's matrix. Without it, slot `n` has matrix `n`.
    routing: Option<Value>,
    slots: usize,
    /// From one slot to the next. It is 0 if they share their input.
    input_step: usize,
    residual: Option<Value>,
    output: Value,
}

impl<'a> Product<'a> {
    fn plain(input: Value, projection: &'a Projection, output: Value) -> Self {
        let (norm, routing, residual) = (None, None, None);
        let (matrices, slots, input_step) = (1, 1, 0);
        Self { input, norm, projection, matrices, routing, slots, input_step, residual, output }
    }

    fn columns(&self) -> usize {
        self.projection.main.weight.columns()
    }

    fn packed_slots(&self) -> usize {
        if self.input_step == 0 { 1 } else { self.slots }
    }

    fn packed_octets(&self) -> usize {
        self.columns().next_multiple_of(PACKED_COLUMNS) / 8
    }

    fn label(&self, kernel: &str) -> String {
        let rows: usize = self.projection.matrices().map(|matrix| matrix.rows()).sum();
        let stack = if self.matrices > 1 { format!("{}x", self.matrices) } else { String::new() };
        format!("{kernel} {stack}{}x{}", rows / self.matrices, self.columns())
    }

    /// The launch of a kernel that multiplies by `part`, but for its grid.
    fn work(&self, part: &Part) -> impl Fn(usize) -> Launch + use<> {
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
struct Serves {
    space: Space,
    rows: Range<usize>,
}

impl Serves {
    fn rows(&self, shape: &StepShape) -> Option<usize> {
        Some(shape.rows(self.space)).filter(|rows| self.rows.contains(rows))
    }
}

impl Planner<'_> {
    pub(super) fn linear(&mut self, op: &Linear, norm: Option<&Norm>, output: Value) -> Result<()> {
        let plain = Product::plain(op.input, &op.projection, output);
        self.product(&Product { norm, residual: op.residual, ..plain })
    }

    pub(super) fn expert_linear(
        &mut self,
        op: &ExpertLinear,
        norm: Option<&Norm>,
        output: Value,
    ) -> Result<()> {
        let plain = Product::plain(op.input, &op.projection, output);
        self.product(&Product {
            norm,
            matrices: op.experts,
            routing: Some(op.routing),
            slots: op.chosen(),
            input_step: if op.shares_input() { 0 } else { plain.columns() },
            ..plain
        })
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

    fn product(&mut self, product: &Product) -> Result<()> {
        let Projection { main, gate, .. } = product.projection;
        let sources: Vec<_> = gate.iter().chain([main]).map(|a| a.weight.clone()).collect();
        let rows = self.job.pretended_rows.unwrap_or(main.weight.rows()) * sources.len();
        let parts = self.parts(sources, product.matrices)?;
        let kernels = self.job.registry.linear(LinearShape {
            format: main.weight.format(),
            runs: product.columns().div_ceil(RUN),
            rows_per_token: rows / product.matrices * product.slots,
            experts: product.routing.map(|_| [product.matrices, product.slots]),
        });
        let (space, end) = (self.space(product.output), self.most_rows(product.output) + 1);
        let mut packed = false;
        // The first kernel is planned even if no step can have a row, so that the output exists.
        for (rows, kernel) in kernels.into_iter().filter(|(rows, _)| rows.start < end.max(2)) {
            let serves = Serves { space, rows: rows.start..rows.end.min(end) };
            match kernel {
                LinearKernel::Matvec(kernel) => {
                    parts.iter().for_each(|part| self.matvec(product, part, kernel, &serves));
                }
                LinearKernel::Matmul(tuned, tiles) => {
                    if !std::mem::replace(&mut packed, true) {
                        self.pack(product, Serves { space, rows: rows.start..end });
                    }
                    self.group_experts(product, tuned, &serves);
                    parts.iter().for_each(|part| self.matmul(product, part, tuned, tiles, &serves));
                }
            }
        }
        Ok(())
    }

    /// What `linear_input.wgsl` needs.
    fn with_input(&mut self, call: Call, product: &Product) -> Call {
        let input = product.norm.map_or(product.input, |norm| norm.input);
        let view = self.view(input).expect("a value was given");
        let aligned = [input.start, view.stride, product.columns(), product.input_step]
            .iter()
            .all(|count| count.is_multiple_of(4));
        let weight = self.vector(product.norm.and_then(|norm| norm.weight.as_ref()));
        call.view("input", if aligned { "vec4<f32>" } else { "f32" }, view)
            .flag("aligned", aligned)
            .argument("input_step", product.input_step)
            .argument("columns", product.columns())
            .vector_quads("norm_weight", weight)
            .with(product.norm, |call, norm| {
                let call = call.flag("normed", true).float_argument("eps", norm.eps);
                call.relying_on(Some(Optional::FusedNorm))
            })
    }

    /// What `linear_output.wgsl` needs.
    fn with_output(&mut self, call: Call, product: &Product, part: &Part) -> Call {
        let Projection { main, gate, activation } = product.projection;
        call.output(product.output)
            .operand("residual", self.view(product.residual))
            .vector("bias", self.vector(main.bias.as_ref()))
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
        let name = if kernel.half { "half_matvec" } else { "matvec" };
        let call = Call::new(name, kernel.threads, self.job.registry)
            .relying_on(kernel.half.then_some(Optional::HalfMatvec))
            .relying_on((kernel.tokens > 1).then_some(Optional::BatchedMatvec))
            .number("tokens", kernel.tokens)
            .number("bands", kernel.bands)
            .weights(*index, part)
            .operand("routing", self.view(product.routing));
        let call = self.with_input(call, product);
        let call = self.with_output(call, product, part);
        let (groups, slots) = (part.matrix_rows().div_ceil(kernel.rows()), product.slots);
        let (work, serves) = (product.work(part), serves.clone());
        self.push(product.label(name), call, move |shape| {
            let rows = serves.rows(shape)?;
            Some(Launch { grid: [groups, rows.div_ceil(kernel.tokens), slots], ..work(rows) })
        });
    }

    fn pack(&mut self, product: &Product, serves: Serves) {
        let (slots, octets) = (product.packed_slots(), product.packed_octets());
        let items = self.most_rows(product.output) * slots;
        self.plan.reserve(Resource::Packed, items * octets * 4);
        self.plan.reserve(Resource::Factors, items);
        let registry = self.job.registry;
        let call = Call::new("pack", registry.threads_for(octets), registry)
            .relying_on(Some(Optional::Matmul))
            .writes("packed_input", "vec4<u32>", Resource::Packed)
            .writes("factors", "f32", Resource::Factors)
            .argument("packed_slots", slots)
            .argument("octets", octets);
        let call = self.with_input(call, product);
        let row_bytes = 6 * slots * product.columns();
        let dispatch = self.push("pack", call, move |shape| {
            let rows = serves.rows(shape)?;
            Some(Launch { grid: [slots, rows, 1], bytes: rows * row_bytes, ..Launch::default() })
        });
        dispatch.fills = Some((Resource::Packed, product.input, product.columns() * slots));
    }

    /// Where the sorted choices start, behind the list of batches.
    fn order_start(&self, product: &Product, tuned: Matmul) -> usize {
        let choices = self.most_rows(product.output) * product.slots;
        1 + 3 * most_batches(choices, product.matrices, tuned)
    }

    fn group_experts(&mut self, product: &Product, tuned: Matmul, serves: &Serves) {
        let Some(routing) = product.routing else { return };
        let order = self.order_start(product, tuned);
        self.plan.reserve(Resource::Batches, order + self.most_rows(routing) * product.slots);
        let registry = self.job.registry;
        let call = Call::new("group_experts", registry.tuning.wide_threads, registry)
            .relying_on(Some(Optional::Matmul))
            .number("experts", product.matrices)
            .number("tokens", tuned.tokens)
            .operand("routing", self.view(routing))
            .writes("batches", "u32", Resource::Batches)
            .argument("slots", product.slots)
            .argument("order", order);
        let serves = serves.clone();
        let dispatch = self.push("group_experts", call, move |shape| {
            Some(Launch { grid: [1; 3], rows: serves.rows(shape)?, ..Launch::default() })
        });
        dispatch.fills = Some((Resource::Batches, routing, product.matrices));
    }

    fn matmul(
        &mut self,
        product: &Product,
        (index, part): &(usize, Part),
        tuned: Matmul,
        tiles: Tiles,
        serves: &Serves,
    ) {
        let registry = self.job.registry;
        let splits = Splits {
            tuned,
            row_groups: part.matrix_rows().div_ceil(tuned.rows),
            steps: (part.layout.runs * RUN).div_ceil(tuned.depth),
            allowed: product.matrices == 1 && product.routing.is_none(),
            least: if self.job.pretended_rows.is_some() { 2 } else { 1 },
        };
        let threads = tuned.token_teams * tuned.row_teams * registry.lanes;
        let order = product.routing.map(|_| self.order_start(product, tuned));
        let call = Call::new("matmul", threads, registry)
            .relying_on(Some(Optional::Matmul))
            .tiles(tiles, registry)
            .number("tokens", tuned.tokens)
            .number("rows", tuned.rows)
            .number("depth", tuned.depth)
            .number("token_teams", tuned.token_teams)
            .number("row_teams", tuned.row_teams)
            .weights(*index, part)
            .reads("packed_input", "vec4<u32>", Resource::Packed)
            .reads("factors", "f32", Resource::Factors)
            .argument("packed_slots", product.packed_slots())
            .argument("octets", product.packed_octets())
            .with(order, |call, order| {
                let call = call.flag("routed", true).reads("batches", "u32", Resource::Batches);
                call.argument("order", order).argument("slots", product.slots)
            })
            .with(splits.allowed.then_some(splits.stride()), |call, stride| {
                let call = call.flag("splittable", true).argument("partial_stride", stride);
                call.writes("partials", "f32", Resource::Partials)
            });
        let call = self.with_output(call, product, part);
        let (work, served) = (product.work(part), serves.clone());
        let (slots, matrices) = (product.slots, product.matrices);
        self.push(product.label("matmul"), call, move |shape| {
            let rows = served.rows(shape)?;
            let (count, span) = splits.of(rows, shape.forced);
            let grid = match order {
                Some(_) => [most_batches(rows * slots, matrices, tuned), splits.row_groups, 1],
                None => [rows.div_ceil(tuned.tokens), splits.row_groups, slots * count],
            };
            Some(Launch { grid, splits: count, span, ..work(rows) })
        });
        if splits.allowed {
            self.finish_matmul(product, part, splits, serves.clone());
        }
    }

    fn finish_matmul(&mut self, product: &Product, part: &Part, splits: Splits, serves: Serves) {
        let Splits { tuned, .. } = splits;
        let partial_words = |rows: usize| match splits.of(rows, None).0 {
            1 => 0,
            count => count * rows.next_multiple_of(tuned.tokens) * splits.stride(),
        };
        let counts = serves.rows.clone().step_by(tuned.tokens).chain(serves.rows.clone().last());
        self.plan.reserve(Resource::Partials, counts.map(partial_words).max().unwrap_or(0));
        let call = self
            .call("finish_matmul")
            .relying_on(Some(Optional::Matmul))
            .reads("partials", "f32", Resource::Partials)
            .reads("factors", "f32", Resource::Factors)
            .argument("tile_tokens", tuned.tokens)
            .argument("partial_stride", splits.stride());
        let call = self.with_output(call, product, part);
        let groups = part.outputs.len().div_ceil(self.job.registry.tuning.threads);
        self.push("finish_matmul", call, move |shape| {
            let rows = serves.rows(shape)?;
            let (count, _) = splits.of(rows, shape.forced);
            let (grid, bytes) = ([groups, rows, 1], 4 * (count + 1) * rows * splits.stride());
            (count > 1).then_some(Launch { grid, rows, splits: count, bytes, ..Launch::default() })
        });
    }
}

/// Each expert's last batch may be short.
fn most_batches(choices: usize, experts: usize, tuned: Matmul) -> usize {
    choices / tuned.tokens + experts.min(choices)
}

/// How a matmul shares its columns between workgroups when it has too few to fill the device.
#[derive(Clone, Copy)]
struct Splits {
    tuned: Matmul,
    row_groups: usize,
    steps: usize,
    allowed: bool,
    /// A probe must be able to split, on however small a device.
    least: usize,
}

impl Splits {
    /// The number of splits, and the steps of each.
    fn of(&self, rows: usize, forced: Option<Forced>) -> (usize, usize) {
        const LEAST_STEPS: usize = 2;
        let unsplit = rows.div_ceil(self.tuned.tokens) * self.row_groups;
        let split = self.allowed && forced.is_none_or(|forced| forced.split);
        let wanted = if split { (self.tuned.busy_workgroups / unsplit).max(self.least) } else { 1 };
        let span = self.steps.div_ceil(wanted).max(LEAST_STEPS);
        (self.steps.div_ceil(span), span)
    }

    fn stride(&self) -> usize {
        self.row_groups * self.tuned.rows
    }
}
