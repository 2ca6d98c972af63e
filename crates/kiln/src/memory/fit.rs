//! Finds the step size, context and cache that fit a budget.

use super::{Budget, MemoryPlan, format_bytes, rounded_up};
use crate::KvCache;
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

/// The grammar engine's trie and lexer, built when a request first needs them.
const GRAMMAR_BYTES_PER_TOKEN: u64 = 200;

/// What is to be loaded, with the limits that it would like.
pub(crate) struct Demand<'a> {
    pub device: &'a dyn Device,
    pub network: &'a Network,
    pub draft: Option<&'a Network>,
    pub limits: Limits,
    pub engine: kiln_engine::Options,
    /// The user asked for this context, so it comes before leaving memory free.
    pub context_was_chosen: bool,
    /// The longest run of tokens that one image or recording takes.
    pub span_rows: usize,
    /// The longest such run that has to be in one step.
    pub two_way_rows: usize,
    /// Host memory that each running sequence holds outside the engine.
    pub sequence_bytes: u64,
    /// Whether `--text-only` would save anything.
    pub has_tower: bool,
    /// The part of the process's memory that grows with the ceiling, under a given one.
    pub allowances: &'a dyn Fn(u64) -> u64,
}

pub(crate) struct Fit {
    pub limits: Limits,
    /// The model's, and then the draft model's.
    pub capacities: Vec<Capacity>,
    pub plan: MemoryPlan,
}

#[derive(Debug)]
pub(crate) enum FitError {
    Device(kiln_program::Error),
    /// The sizes, and what would help.
    TooLarge(String),
}

type Result<T> = std::result::Result<T, FitError>;

/// The sizes of everything under one choice of limits.
struct Layout {
    limits: Limits,
    /// The model, and then the draft model.
    parts: Vec<(Costs, Needs)>,
    process: u64,
}

impl Demand<'_> {
    pub fn fit(&self, budget: &Budget) -> Result<Fit> {
        let wanted = self.limits.context;
        let layout = |limits| self.layout(limits, budget);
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
            return Err(FitError::TooLarge(self.advice(&smallest, budget)));
        };

        // Unless the user set the ceiling, half of what the model leaves stays with the machine.
        let held_back = if budget.chosen { 0 } else { spare / 2 };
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
        let extra = if self.engine.prefix_cache { spare.saturating_sub(held_back) } else { spare };
        if self.engine.prefix_cache && !budget.chosen {
            self.trim_to_typical(&mut best);
        }
        let capacities = best.capacities(extra);
        let plan = self.plan(&best, &capacities, budget);
        Ok(Fit { limits: best.limits, capacities, plan })
    }

    fn networks(&self) -> impl Iterator<Item = &Network> {
        std::iter::once(self.network).chain(self.draft)
    }

    fn layout(&self, mut limits: Limits, budget: &Budget) -> Result<Layout> {
        limits.step_rows = limits.step_rows.max(limits.output_rows).max(self.two_way_rows);
        let part = |(network, span_rows)| {
            let costs = self.device.costs(network, &limits).map_err(FitError::Device)?;
            Ok((costs, Needs::new(network, &limits, &self.engine, span_rows)))
        };
        let parts = self.networks().zip([self.span_rows, 0]).map(part);
        let mut parts: Vec<(Costs, Needs)> = parts.collect::<Result<_>>()?;
        parts[0].0.host += self.sequence_bytes * limits.sequences as u64;
        let grammars = GRAMMAR_BYTES_PER_TOKEN * self.network.vocabulary() as u64;
        Ok(Layout { limits, parts, process: budget.process.saturating_add(grammars) })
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

    fn plan(&self, layout: &Layout, capacities: &[Capacity], budget: &Budget) -> MemoryPlan {
        let sized = || layout.parts.iter().zip(capacities);
        let caches: u64 = sized().map(|((costs, needs), size)| needs.bytes(size, costs)).sum();
        let bookkeeping: u64 = sized().map(|((_, needs), size)| needs.host_bytes(size)).sum();
        let (capacity, limits) = (&capacities[0], layout.limits);
        let pools = self.network.pools.iter().zip(&layout.parts[0].0.page).zip(&capacity.pages);
        let token_pools =
            pools.filter(|((pool, _), _)| matches!(pool, Pool::Full | Pool::Window(_)));
        let slots = (capacity.slots > 0).then_some(capacity.slots);
        MemoryPlan {
            total_bytes: layout.fixed() + caches,
            weight_bytes: layout.sum(|costs| costs.weights),
            cache_bytes: caches - bookkeeping,
            context_length: limits.context,
            sequences: slots.map_or(limits.sequences, |slots| slots.min(limits.sequences)),
            kv_bytes_per_token: token_pools
                .clone()
                .map(|((_, bytes), _)| bytes / PAGE_TOKENS as u64)
                .sum(),
            activation_bytes: layout.sum(|costs| costs.activations),
            cache_tokens: token_pools.map(|(_, pages)| pages * PAGE_TOKENS).max().unwrap_or(0),
            slots: capacity.slots,
            kv_cache: KvCache(limits.kv_format),
            wanted_context: self.limits.context,
            ceiling: budget.ceiling,
            ceiling_reason: budget.reason,
        }
    }

    /// A ceiling that it would fit under, although the allowances grow with that.
    fn enough_for(&self, layout: &Layout, budget: &Budget) -> u64 {
        /// The process does not hold quite the same in each run.
        const SLACK_BYTES: u64 = 2_000_000;
        let needed = layout.fixed().saturating_add(layout.least_caches() + SLACK_BYTES);
        let needed_under = |ceiling| {
            let growth =
                (self.allowances)(ceiling).saturating_sub((self.allowances)(budget.ceiling));
            rounded_up(needed.saturating_add(growth))
        };
        let mut ceiling = rounded_up(needed);
        while needed_under(ceiling) > ceiling {
            ceiling = needed_under(ceiling);
        }
        ceiling
    }

    fn advice(&self, smallest: &Layout, budget: &Budget) -> String {
        let (needed, ceiling, reason) = match budget.device_ceiling {
            Some(free) if smallest.on_device() > free => {
                (rounded_up(smallest.on_device()), free, "the GPU has free")
            }
            _ => (self.enough_for(smallest, budget), budget.ceiling, budget.reason),
        };
        let weights = |part: usize| format_bytes(smallest.parts[part].0.weights);
        let (mut sizes, mut remedies) = (format!("its weights take {}", weights(0)), Vec::new());
        if self.draft.is_some() {
            sizes += &format!(", the draft model's take {}", weights(1));
            remedies.push("a smaller draft model or --speculate ngram");
        }
        if self.network.matrices().iter().any(|matrix| matrix.format().bits() > 8) {
            remedies.push("a 4-bit copy from `kiln quantize`");
        }
        if self.has_tower {
            remedies.push("--text-only");
        }
        remedies.push("a smaller model");
        remedies.push(if budget.chosen {
            "a larger --max-memory"
        } else {
            "closing other programs"
        });
        format!(
            "the model does not fit in memory: {sizes}, and it needs {} in all, more than the {} \
             that {reason}. What would help: {}",
            format_bytes(needed),
            format_bytes(ceiling),
            remedies.join(", or "),
        )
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
        self.process.saturating_add(self.sum(|costs| costs.weights) + self.step_bytes())
    }

    fn least_caches(&self) -> u64 {
        self.parts.iter().map(|(costs, needs)| needs.bytes(&needs.least, costs)).sum()
    }

    fn on_device(&self) -> u64 {
        self.sum(|costs| costs.weights + costs.activations) + self.least_caches()
    }

    /// What is left beside the least caches, if they fit and the device can address them.
    fn spare(&self, budget: &Budget) -> Option<u64> {
        for (costs, needs) in &self.parts {
            needs.within(costs, needs.bytes(&needs.least, costs))?;
        }
        let overall = budget.ceiling.checked_sub(self.fixed())?.checked_sub(self.least_caches())?;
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
