//! Copies pages and slots between the device and the host, in the queue with the steps.

use super::Gpu;
use super::tally::Expected;
use crate::plan::{Job, Resource, TALLY_BYTES};
use crate::staging::{Readback, UploadRing};
use kiln_program::transfer::{Extent, STAGING_BUFFERS, Transfers, Unit, UnitLayout, clip};
use kiln_program::{Capacity, Error, Result};
use std::ops::Range;

/// Raise it with any change to how a cache or a state lies in memory.
const LAYOUT_VERSION: u32 = 2;

/// Where the units lie, and the buffers that they pass through.
pub struct Units {
    /// For each pool, and then for the slots: the buffers, and their bytes for each unit.
    stores: Vec<Vec<(Resource, usize)>>,
    capacity: Capacity,
    staging: Option<Staging>,
}

/// A buffer, some of its bytes, and where they start in the staging buffer.
type Piece = (Resource, Range<u64>, u64);

struct Staging {
    most_bytes: usize,
    uploads: UploadRing,
    readback: Readback,
    exported: Option<Expected>,
}

impl Units {
    pub fn new(job: Job, capacity: &Capacity) -> Self {
        let pools = job.network.pools.len();
        let mut stores = vec![Vec::new(); pools + 1];
        for (resource, _, bytes) in job.stores() {
            let store = match resource {
                Resource::Cache(id) => job.network.cache(id).pool.index(),
                Resource::State(_) | Resource::Saved(_) => pools,
                _ => continue,
            };
            stores[store].push((resource, bytes as usize));
        }
        Self { stores, capacity: capacity.clone(), staging: None }
    }

    fn layout(&self) -> UnitLayout {
        let total = |store: &Vec<(Resource, usize)>| store.iter().map(|(_, bytes)| bytes).sum();
        let mut page_bytes: Vec<usize> = self.stores.iter().map(total).collect();
        let slot_bytes = page_bytes.pop().unwrap_or(0);
        UnitLayout { name: format!("gpu {LAYOUT_VERSION}"), page_bytes, slot_bytes }
    }

    /// With the sum of their bytes.
    fn copies(&self, extents: &[Extent]) -> Result<(Vec<Piece>, usize)> {
        let most = self.staging.as_ref().map_or(0, |staging| staging.most_bytes);
        self.layout().measure(extents, &self.capacity, most)?;
        let (mut copies, mut staged) = (Vec::new(), 0);
        for extent in extents {
            let (store, index) = match extent.unit {
                Unit::Page(pool, page) => (pool.index(), page.index()),
                Unit::Slot(slot) => (self.stores.len() - 1, slot.index()),
            };
            let pieces = self.stores[store].iter();
            let pieces = pieces.map(|&(id, bytes)| (id, index * bytes..(index + 1) * bytes));
            for (resource, bytes) in clip(pieces, extent.bytes.clone()) {
                copies.push((resource, bytes.start as u64..bytes.end as u64, staged as u64));
                staged += bytes.len();
            }
        }
        Ok((copies, staged))
    }

    fn staging(&mut self) -> Result<&mut Staging> {
        self.staging.as_mut().ok_or_else(|| Error::InvalidStep("transfers are not open".into()))
    }
}

impl Transfers for Gpu {
    fn layout(&self) -> UnitLayout {
        self.units.layout()
    }

    fn open(&mut self, most_bytes: usize) -> Result<()> {
        let uploads = UploadRing::new(&self.context, STAGING_BUFFERS - 1, most_bytes as u64)?;
        let readback = Readback::new(&self.context, most_bytes as u64 + TALLY_BYTES)?;
        self.units.staging = Some(Staging { most_bytes, uploads, readback, exported: None });
        Ok(())
    }

    fn export(&mut self, extents: &[Extent]) -> Result<()> {
        let (copies, total) = self.units.copies(extents)?;
        let Staging { readback, exported, .. } = self.units.staging()?;
        if exported.is_some() {
            return Err(Error::InvalidStep("an export has not been collected".into()));
        }
        let mut encoder = self.context.encoder();
        for (resource, Range { start, end }, staged) in copies {
            let home = &self.buffers[&resource];
            encoder.copy_buffer_to_buffer(home, start, &readback.buffer, staged, end - start);
        }
        self.tally.count(&mut encoder);
        *exported = Some(self.tally.request(&self.context, encoder, readback, total as u64)?.0);
        Ok(())
    }

    fn collect(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let Staging { readback, exported, .. } = self.units.staging()?;
        let none = || Error::InvalidStep("no export is outstanding".into());
        bytes.clear();
        exported.take().ok_or_else(none)?.take(&self.context, readback, |it| bytes.extend(it))
    }

    fn import(&mut self, extents: &[Extent], bytes: &[u8]) -> Result<()> {
        let (copies, total) = self.units.copies(extents)?;
        let short = || Error::InvalidStep("an import has too few bytes".into());
        let Staging { uploads, .. } = self.units.staging()?;
        let filled = uploads.fill(&self.context, &[bytes.get(..total).ok_or_else(short)?])?;
        let mut encoder = self.context.encoder();
        for (resource, Range { start, end }, staged) in copies {
            let home = &self.buffers[&resource];
            encoder.copy_buffer_to_buffer(filled, staged, home, start, end - start);
        }
        self.tally.count(&mut encoder);
        uploads.submitted(self.context.submit(encoder)?);
        Ok(())
    }
}
