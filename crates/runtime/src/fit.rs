//! Finds the step size, context and cache that fit a budget.

use crate::budget::{Budget, Ceiling, Limit, Sizing};
use crate::bytes::rounded_up;
use kiln_engine::Needs;
use kiln_program::{Capacity, Costs, Device, Limits, Network, PAGE_TOKENS, Pool};
use std::iter::successors;

/// A model that cannot have even this context is refused.
const SHORTEST_CONTEXT: usize = 256;

/// The context is kept this long even if that takes all that the machine can spare.
const USEFUL_CONTEXT: usize = 8192;

/// By default the cache holds this many tokens for each sequence, or two full contexts.
const TYPICAL_TOKENS: usize = 1024;

/// Steps are not made smaller than this to save memory.
const FEWEST_STEP_ROWS: usize = 32;

/// Beside other models, a cache beyond one context gets this part of what is left.
const SHARED_CACHE_DIVISOR: u64 = 8;

/// What is to be loaded, with the limits that it would like.
pub struct Demand<'a> {
    pub network: &'a Network,
    pub draft: Option<&'a Network>,
    pub limits: Limits,
    pub engine: kiln_engine::Options,
    /// The user asked for this context, so it comes before leaving memory free.
    pub context_was_chosen: bool,
    /// The longest run of tokens that one encoder's output takes.
    pub span_rows: usize,
    /// The longest such run that has to be in one step.
    pub two_way_rows: usize,
    /// Host memory that each running sequence holds outside the engine.
    pub sequence_bytes: u64,
    /// Host memory that the model holds outside the engine, given the room that it has.
    pub host_bytes: &'a dyn Fn(u64) -> u64,
}

/// What a model holds in the ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// On the host and the device together.
    pub bytes: u64,
    /// The part of that on a device with memory of its own.
    pub on_device: u64,
}

impl std::iter::Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(footprints: I) -> Self {
        footprints.fold(Self::default(), |sum, next| Self {
            bytes: sum.bytes + next.bytes,
            on_device: sum.on_device + next.on_device,
        })
    }
}

/// Where the bytes go, and what they buy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breakdown {
    pub footprint: Footprint,
    pub weight_bytes: u64,
    pub cache_bytes: u64,
    pub activation_bytes: u64,
    pub kv_bytes_per_token: u64,
    pub cache_tokens: usize,
    pub slots: usize,
    pub sequences: usize,
    /// How many of them run at once when each is longer than the model's sliding window.
    pub long_sequences: usize,
    pub wanted_context: usize,
    pub ceiling: Ceiling,
    /// What the process needs apart from any model.
    pub process_bytes: u64,
    /// What the models hold that it was planned beside.
    pub beside_bytes: u64,
}

pub(crate) struct Fit {
    pub limits: Limits,
    /// The model's, and then the draft model's.
    pub capacities: Vec<Capacity>,
    pub breakdown: Breakdown,
}

/// By how much the smallest plan is too large.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excess {
    /// A ceiling that would be enough.
    pub needed: u64,
    pub ceiling: Ceiling,
    /// The part of `needed` that other models hold.
    pub beside_bytes: u64,
    /// The model's, and then the draft model's.
    pub weight_bytes: Vec<u64>,
}

#[derive(Debug)]
pub(crate) enum FitError {
    Device(kiln_program::Error),
    TooLarge(Excess),
}

type Result<T> = std::result::Result<T, FitError>;

/// The sizes of everything under one choice of limits.
struct Layout {
    limits: Limits,
    /// The model, and then the draft model.
    parts: Vec<(Costs, Needs)>,
    /// What the model holds outside the engine.
    host: u64,
}

impl Demand<'_> {
    /// `process_under` is the part of the process's own memory that grows with the ceiling.
    pub(crate) fn fit(
        &self,
        device: &dyn Device,
        budget: &Budget,
        process_under: &dyn Fn(u64) -> u64,
    ) -> Result<Fit> {
        let wanted = self.limits.context;
        let layout = |limits| self.layout(device, limits, budget);
        let mut smallest = layout(Limits { context: wanted.min(SHORTEST_CONTEXT), ..self.limits })?;
        let ever_smaller = successors(Some(smallest.limits), |&limits| self.halved(limits));
        let unavoidable = layout(ever_smaller.last().unwrap_or(smallest.limits))?.step_bytes();
        // Large steps are a luxury: they get at most half of what the caches would otherwise have.
        while (smallest.spare(budget))
            .is_none_or(|spare| spare < smallest.step_bytes().saturating_sub(unavoidable))
        {
            let Some(limits) = self.halved(smallest.limits) else { break };
            smallest = layout(limits)?;
        }
        let Some(spare) = smallest.spare(budget) else {
            return Err(FitError::TooLarge(self.excess(&smallest, budget, process_under)));
        };

        let held_back = if budget.sizing == Sizing::Fill { 0 } else { spare / 2 };
        let (mut best, mut too_long) = (smallest, wanted + 1);
        let mut context = wanted;
        while context > best.limits.context {
            let trial = layout(Limits { context, ..best.limits })?;
            let urgent = self.context_was_chosen || context <= USEFUL_CONTEXT;
            match trial.spare(budget) {
                Some(spare) if urgent || spare >= held_back => best = trial,
                _ => too_long = context,
            }
            context = best.limits.context.midpoint(too_long) / SHORTEST_CONTEXT * SHORTEST_CONTEXT;
        }

        let spare = best.spare(budget).unwrap_or(0);
        let extra = match budget.sizing {
            _ if !self.engine.prefix_cache => spare,
            Sizing::Shared => spare / SHARED_CACHE_DIVISOR,
            Sizing::Fill | Sizing::Typical => spare.saturating_sub(held_back),
        };
        if self.engine.prefix_cache && budget.sizing != Sizing::Fill {
            self.trim_to_typical(&mut best);
        }
        let capacities = best.capacities(extra);
        let breakdown = self.breakdown(&best, &capacities, budget);
        Ok(Fit { limits: best.limits, capacities, breakdown })
    }

    fn networks(&self) -> impl Iterator<Item = &Network> {
        std::iter::once(self.network).chain(self.draft)
    }

    fn layout(&self, device: &dyn Device, mut limits: Limits, budget: &Budget) -> Result<Layout> {
        limits.step_rows = limits.step_rows.max(limits.output_rows).max(self.two_way_rows);
        let part = |(network, span_rows)| {
            let costs = device.costs(network, &limits).map_err(FitError::Device)?;
            Ok((costs, Needs::new(network, &limits, &self.engine, span_rows)))
        };
        let parts = self.networks().zip([self.span_rows, 0]).map(part);
        let mut parts: Vec<(Costs, Needs)> = parts.collect::<Result<_>>()?;
        parts[0].0.host += self.sequence_bytes * limits.sequences as u64;
        let host = (self.host_bytes)(budget.ceiling.bytes.saturating_sub(budget.beside));
        Ok(Layout { limits, parts, host })
    }

    /// Smaller steps first, and then fewer sequences.
    fn halved(&self, limits: Limits) -> Option<Limits> {
        let Limits { step_rows, output_rows, sequences, .. } = limits;
        if step_rows / 2 >= FEWEST_STEP_ROWS.max(output_rows).max(self.two_way_rows) {
            return Some(Limits { step_rows: step_rows / 2, ..limits });
        }
        let fewer = sequences / 2;
        (fewer > 0).then_some(Limits {
            sequences: fewer,
            output_rows: output_rows - fewer,
            ..limits
        })
    }

    /// Keeps a small model on a large machine from taking a cache that it would rarely fill.
    fn trim_to_typical(&self, layout: &mut Layout) {
        let Limits { context, sequences, .. } = layout.limits;
        let contexts = if sequences == 1 { 1 } else { 2 };
        let pages = (contexts * context).max(sequences * TYPICAL_TOKENS).div_ceil(PAGE_TOKENS);
        for (network, (_, needs)) in self.networks().zip(&mut layout.parts) {
            for (pool, _) in
                network.pools.iter().enumerate().filter(|(_, pool)| **pool == Pool::Full)
            {
                let most = &mut needs.most.pages[pool];
                *most = pages.clamp(needs.least.pages[pool], *most);
            }
        }
    }

    fn breakdown(&self, layout: &Layout, capacities: &[Capacity], budget: &Budget) -> Breakdown {
        let sized = || layout.parts.iter().zip(capacities);
        let caches: u64 = sized().map(|((costs, needs), size)| needs.bytes(size, costs)).sum();
        let bookkeeping: u64 = sized().map(|((_, needs), size)| needs.host_bytes(size)).sum();
        let (capacity, limits) = (&capacities[0], layout.limits);
        let pools = self.network.pools.iter().zip(&layout.parts[0].0.page).zip(&capacity.pages);
        let token_pools =
            pools.filter(|((pool, _), _)| matches!(pool, Pool::Full | Pool::Window(_)));
        let slots = (capacity.slots > 0).then_some(capacity.slots);
        let sequences = slots.map_or(limits.sequences, |slots| slots.min(limits.sequences));
        let windows = layout.parts[0].1.full_windows(capacity);
        let on_device =
            layout.sum(|costs| costs.weights + costs.activations) + caches - bookkeeping;
        Breakdown {
            footprint: Footprint {
                bytes: layout.fixed() + caches,
                on_device: budget.device_ceiling.map_or(0, |_| on_device),
            },
            weight_bytes: layout.sum(|costs| costs.weights),
            cache_bytes: caches - bookkeeping,
            sequences,
            long_sequences: windows.map_or(sequences, |windows| windows.min(sequences)),
            kv_bytes_per_token: token_pools
                .clone()
                .map(|((_, bytes), _)| bytes / PAGE_TOKENS as u64)
                .sum(),
            activation_bytes: layout.sum(|costs| costs.activations),
            cache_tokens: token_pools.map(|(_, pages)| pages * PAGE_TOKENS).max().unwrap_or(0),
            slots: capacity.slots,
            wanted_context: self.limits.context,
            ceiling: budget.ceiling,
            process_bytes: budget.process,
            beside_bytes: budget.beside,
        }
    }

    /// A ceiling that it would fit under, although the allowances grow with that.
    fn enough_for(
        &self,
        layout: &Layout,
        budget: &Budget,
        process_under: &dyn Fn(u64) -> u64,
    ) -> u64 {
        /// The process does not hold quite the same in each run.
        const SLACK_BYTES: u64 = 2_000_000;
        let needed = layout.least_in_all(budget).saturating_add(SLACK_BYTES);
        let allowances = |ceiling: u64| {
            let of_model = (self.host_bytes)(ceiling.saturating_sub(budget.beside));
            of_model.saturating_add(process_under(ceiling))
        };
        let needed_under = |ceiling| {
            let growth = allowances(ceiling).saturating_sub(allowances(budget.ceiling.bytes));
            rounded_up(needed.saturating_add(growth))
        };
        let mut ceiling = rounded_up(needed);
        while needed_under(ceiling) > ceiling {
            ceiling = needed_under(ceiling);
        }
        ceiling
    }

    fn excess(
        &self,
        smallest: &Layout,
        budget: &Budget,
        process_under: &dyn Fn(u64) -> u64,
    ) -> Excess {
        let weight_bytes = smallest.parts.iter().map(|(costs, _)| costs.weights).collect();
        let (needed, ceiling, beside_bytes) = match budget.device_ceiling {
            Some(bytes) if smallest.on_device() > bytes => {
                (rounded_up(smallest.on_device()), Ceiling { bytes, limit: Limit::Device }, 0)
            }
            _ => (self.enough_for(smallest, budget, process_under), budget.ceiling, budget.beside),
        };
        Excess { needed, ceiling, beside_bytes, weight_bytes }
    }
}

impl Layout {
    fn sum(&self, bytes: impl Fn(&Costs) -> u64) -> u64 {
        self.parts.iter().map(|(costs, _)| bytes(costs)).sum()
    }

    fn step_bytes(&self) -> u64 {
        self.sum(|costs| costs.activations + costs.host)
    }

    /// Everything but the caches.
    fn fixed(&self) -> u64 {
        self.host.saturating_add(self.sum(|costs| costs.weights) + self.step_bytes())
    }

    fn least_caches(&self) -> u64 {
        self.parts.iter().map(|(costs, needs)| needs.bytes(&needs.least, costs)).sum()
    }

    /// The whole process, with the least caches.
    fn least_in_all(&self, budget: &Budget) -> u64 {
        let parts = [budget.process, budget.beside, self.fixed(), self.least_caches()];
        parts.into_iter().fold(0, u64::saturating_add)
    }

    fn on_device(&self) -> u64 {
        self.sum(|costs| costs.weights + costs.activations) + self.least_caches()
    }

    /// What is left beside the least caches, if they fit and the device can address them.
    fn spare(&self, budget: &Budget) -> Option<u64> {
        for (costs, needs) in &self.parts {
            needs.within(costs, needs.bytes(&needs.least, costs))?;
        }
        let overall = budget.ceiling.bytes.checked_sub(self.least_in_all(budget))?;
        let on_device = budget.device_ceiling.unwrap_or(u64::MAX).checked_sub(self.on_device())?;
        Some(overall.min(on_device))
    }

    /// Shares `extra` bytes among the parts, in proportion to what each could use.
    fn capacities(&self, extra: u64) -> Vec<Capacity> {
        let appetite = |(costs, needs): &(Costs, Needs)| {
            u128::from(needs.bytes(&needs.most, costs) - needs.bytes(&needs.least, costs))
        };
        let total = self.parts.iter().map(appetite).sum::<u128>().max(1);
        let capacity = |part @ (costs, needs): &(Costs, Needs)| {
            let share = (appetite(part) * u128::from(extra) / total) as u64;
            let bytes = needs.bytes(&needs.least, costs).saturating_add(share);
            needs.within(costs, bytes).unwrap_or_else(|| needs.least.clone())
        };
        self.parts.iter().map(capacity).collect()
    }
}

#[cfg(test)]
mod tests;
