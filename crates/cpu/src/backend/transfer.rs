//! Pages and slots as bytes: each cache's sheets of keys and then of values, or each state.

use super::CpuBackend;
use crate::cache::PagedCache;
use kiln_program::Capacity;
use kiln_program::transfer::{Extent, HostStaging, HostUnits, Unit, UnitLayout, clip};

/// Raise it with any change to how a sheet or a slot lies in memory.
const LAYOUT_VERSION: u32 = 1;

impl HostUnits for CpuBackend {
    fn unit_layout(&self) -> UnitLayout {
        let mut page_bytes = vec![0; self.network.pools.len()];
        for PagedCache { layout, .. } in &self.scratch.caches {
            page_bytes[layout.shape.pool.index()] += layout.page_bytes();
        }
        let floats: usize = self.scratch.states.iter().map(|slots| slots.slot_floats).sum();
        let name = format!("cpu {LAYOUT_VERSION} {}", std::env::consts::ARCH);
        UnitLayout { name, page_bytes, slot_bytes: floats * size_of::<f32>() }
    }

    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn staging(&mut self) -> &mut HostStaging {
        &mut self.staging
    }

    fn visit(&mut self, extent: &Extent, visitor: &mut dyn FnMut(&mut [u8])) {
        let mut pieces = Vec::new();
        match extent.unit {
            Unit::Page(pool, page) => {
                let caches = &mut self.scratch.caches;
                for (index, PagedCache { layout, pages, .. }) in caches.iter().enumerate() {
                    let sheets = [Some(layout.keys), layout.values].into_iter().flatten();
                    for sheet in sheets.filter(|_| layout.shape.pool == pool) {
                        let heads = 0..layout.shape.heads;
                        let starts = heads.map(|head| layout.start(&sheet, *pages, page, head));
                        pieces.extend(starts.map(|start| (index, start..start + sheet.bytes)));
                    }
                }
                for (index, bytes) in clip(pieces, extent.bytes.clone()) {
                    visitor(&mut caches[index].bytes[bytes]);
                }
            }
            Unit::Slot(slot) => {
                let states = &mut self.scratch.states;
                for (index, slots) in states.iter().enumerate() {
                    let bytes = slots.slot_floats * size_of::<f32>();
                    pieces.push((index, slot.index() * bytes..(slot.index() + 1) * bytes));
                }
                for (index, bytes) in clip(pieces, extent.bytes.clone()) {
                    visitor(&mut bytemuck::cast_slice_mut(&mut states[index].numbers)[bytes]);
                }
            }
        }
    }
}
