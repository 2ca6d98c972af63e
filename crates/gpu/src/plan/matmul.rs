//! A product for many rows: its input is packed, sorted by expert, and multiplied on tiles.

use super::linear::{Product, Serves};
use super::{Call, Launch, Planner, Resource};
use crate::registry::tuning::Matmul;
use crate::registry::{Optional, Tiles};
use crate::tables::Forced;
use crate::weights::{Part, RUN};

impl Planner<'_> {
    pub(super) fn pack(&mut self, product: &Product, serves: Serves) {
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

    pub(super) fn group_experts(&mut self, product: &Product, tuned: Matmul, serves: &Serves) {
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

    pub(super) fn matmul(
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
            least: if self.job.probes { 2 } else { 1 },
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
        if splits.allowed && splits.steps > Splits::LEAST_STEPS {
            self.finish_matmul(product, part, splits, serves.clone());
        } else if splits.allowed {
            // Too shallow ever to split, but the kernel still binds the buffer.
            self.plan.reserve(Resource::Partials, 0);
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
    least: usize,
}

impl Splits {
    const LEAST_STEPS: usize = 2;

    /// The number of splits, and the steps of each.
    fn of(&self, rows: usize, forced: Option<Forced>) -> (usize, usize) {
        let unsplit = rows.div_ceil(self.tuned.tokens) * self.row_groups;
        let split = self.allowed && forced.is_none_or(|forced| forced.split);
        let wanted = if split { (self.tuned.busy_workgroups / unsplit).max(self.least) } else { 1 };
        let span = self.steps.div_ceil(wanted).max(Self::LEAST_STEPS);
        (self.steps.div_ceil(span), span)
    }

    fn stride(&self) -> usize {
        self.row_groups * self.tuned.rows
    }
}
