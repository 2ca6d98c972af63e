//! A case must give the same results when its pages and slots move house after every step.

use crate::{Arithmetic, Case, Sensitivity, Trial};
use kiln_program::compare::Observation;
use kiln_program::transfer::{Extent, Transfers, Unit};
use kiln_program::{Capacity, Device, PageId, PoolId, Result, SlotId, Step, Token};
use std::error::Error;

/// Small and odd, so that copies end inside pages, sheets and states.
const COPY_BYTES: usize = 4 * 9973;

impl Case {
    /// Two backends take the steps in turn, and hand each other every unit under another id. Says
    /// whether the case has anything to hand over, and nothing else that outlasts a step.
    pub fn check_transfers(&self, device: &dyn Device) -> Result<bool, Box<dyn Error>> {
        let Trial { network, limits, capacity, steps } = self.trial()?;
        let mut tokens = steps.iter().flat_map(|(_, step, _)| &step.tokens);
        let carries_more =
            network.programs.len() > 1 || tokens.any(|t| matches!(t, Token::Picked(_)));
        if carries_more || network.caches.is_empty() && network.states.is_empty() {
            return Ok(false);
        }
        let load = || device.load(&network, &limits, &capacity, &|_| {});
        let (mut settled, mut pair) = (load()?, [load()?, load()?]);
        for (shift, step) in steps.iter().enumerate() {
            let expected = Observation::of(&mut *settled, &network, step)?;
            let moved = (step.0, shifted(&step.1, shift, &capacity), step.2.clone());
            let found = Observation::of(&mut *pair[0], &network, &moved)?;
            let tolerance = Arithmetic::Half.tolerance(Sensitivity::Exact);
            found.compare(&expected, tolerance).map_err(|what| format!("step {shift}: {what}"))?;
            let [Some(from), Some(to)] = pair.each_mut().map(|backend| backend.transfers()) else {
                return Err("the backend has no transfers".into());
            };
            if shift == 0 {
                from.open(COPY_BYTES).and(to.open(COPY_BYTES))?;
            }
            hand_over(from, to, &capacity)?;
            pair.swap(0, 1);
        }
        Ok(true)
    }
}

fn hand_over(from: &mut dyn Transfers, to: &mut dyn Transfers, capacity: &Capacity) -> Result<()> {
    let pages = (0..).zip(&capacity.pages).flat_map(|(pool, &count)| {
        let unit = move |page: usize| Unit::Page(PoolId(pool), PageId((page % count) as u32));
        (0..count).map(move |page| [unit(page), unit(page + 1)])
    });
    let slot = |slot: usize| Unit::Slot(SlotId((slot % capacity.slots) as u32));
    let (layout, mut bytes) = (from.layout(), Vec::new());
    for [old, new] in pages.chain((0..capacity.slots).map(|index| [slot(index), slot(index + 1)])) {
        for start in (0..layout.bytes(old)).step_by(COPY_BYTES) {
            let end = layout.bytes(old).min(start + COPY_BYTES);
            let middle = start + (end - start) / 12 * 4;
            let extents = |unit| [start..middle, middle..end].map(|bytes| Extent { unit, bytes });
            from.export(&extents(old))?;
            from.collect(&mut bytes)?;
            to.import(&extents(new), &bytes)?;
        }
    }
    Ok(())
}

fn shifted(step: &Step, shift: usize, capacity: &Capacity) -> Step {
    let mut step = step.clone();
    let move_on = |id: &mut u32, count: usize| *id = ((*id as usize + shift) % count) as u32;
    for sequence in &mut step.sequences {
        for (table, &count) in sequence.pages.iter_mut().zip(&capacity.pages) {
            table.iter_mut().for_each(|page| move_on(&mut page.0, count));
        }
        if let Some(recurrence) = &mut sequence.recurrence {
            let slots = recurrence.source.iter_mut().chain([&mut recurrence.destination]);
            slots.for_each(|slot| move_on(&mut slot.0, capacity.slots));
        }
    }
    step
}

/// Checks every `stride`th small case that has pages, and likewise of those with slots.
pub fn assert_transfers(device: &dyn Device, stride: usize) {
    for has_slots in [false, true] {
        let is_of_the_kind = |case: &Case| {
            let network = case.trial().expect("every case builds").network;
            if has_slots { !network.states.is_empty() } else { !network.caches.is_empty() }
        };
        let small = crate::cases().into_iter().filter(|case| case.size == crate::Size::Small);
        let check = |case: &Case| {
            case.check_transfers(device).unwrap_or_else(|fault| panic!("{}: {fault}", case.name))
        };
        let checked = small.filter(is_of_the_kind).step_by(stride).filter(check).count();
        assert!(checked > 0, "no case had anything to move");
    }
}
