//! Pages and slots as bytes: each cache's keys and then its values, or each state and then its
//! tentative rows.

use super::{Reference, Slot};
use crate::transfer::{Extent, HostStaging, HostUnits, Unit, UnitLayout, clip};
use crate::{CachedValue, Capacity, MAX_TENTATIVE, PAGE_TOKENS};

const FLOAT: usize = size_of::<f32>();

impl HostUnits for Reference {
    fn unit_layout(&self) -> UnitLayout {
        let mut page_bytes = vec![0; self.network.pools.len()];
        for cache in &self.network.caches {
            let parts = if cache.value == CachedValue::Separate { 2 } else { 1 };
            page_bytes[cache.pool.index()] +=
                parts * PAGE_TOKENS * cache.heads * cache.key_width * FLOAT;
        }
        let slot_bytes = self.network.states.iter().map(|state| Slot::floats(state) * FLOAT).sum();
        UnitLayout { name: "reference 1".into(), page_bytes, slot_bytes }
    }

    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn staging(&mut self) -> &mut HostStaging {
        &mut self.staging
    }

    fn visit(&mut self, extent: &Extent, visitor: &mut dyn FnMut(&mut [u8])) {
        let mut pieces: Vec<&mut [f32]> = Vec::new();
        match extent.unit {
            Unit::Page(pool, page) => {
                let caches = self.network.caches.iter().zip(&mut self.caches);
                for (shape, cache) in caches.filter(|(shape, _)| shape.pool == pool) {
                    let floats = PAGE_TOKENS * shape.heads * shape.key_width;
                    let parts = [&mut cache.keys, &mut cache.values].into_iter();
                    pieces.extend(parts.filter_map(|it| it.chunks_mut(floats).nth(page.index())));
                }
            }
            Unit::Slot(slot) => {
                for (shape, slots) in self.network.states.iter().zip(&mut self.slots) {
                    let Slot { state, tentative } = &mut slots[slot.index()];
                    let row = vec![0.0; shape.input_floats()];
                    state.resize(shape.floats(), 0.0);
                    tentative.resize(MAX_TENTATIVE, row);
                    pieces.push(state);
                    pieces.extend(tentative.iter_mut().map(Vec::as_mut_slice));
                }
            }
        }
        let pieces = pieces.into_iter().map(|piece| {
            let bytes = 0..size_of_val(piece);
            (piece, bytes)
        });
        for (piece, bytes) in clip(pieces, extent.bytes.clone()) {
            visitor(&mut bytemuck::cast_slice_mut(piece)[bytes]);
        }
    }
}
