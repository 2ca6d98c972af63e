//! Moves pages and slots out of a backend and back in, as bytes that only that backend reads.

use crate::error::require;
use crate::{Capacity, PageId, PoolId, Result, SlotId};
use std::ops::Range;

/// A page across all caches of its pool, or a slot across all states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Page(PoolId, PageId),
    Slot(SlotId),
}

/// Some of a unit's bytes. Both ends are multiples of 4.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub unit: Unit,
    pub bytes: Range<usize>,
}

/// How a backend lays units out. Bytes may go from one backend to another whose layout is equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitLayout {
    /// Changes whenever the meaning of the bytes does.
    pub name: String,
    /// For each pool.
    pub page_bytes: Vec<usize>,
    pub slot_bytes: usize,
}

/// Copies run in order with the backend's steps, and do not wait for them.
pub trait Transfers {
    fn layout(&self) -> UnitLayout;

    /// Comes first, and allocates at most [`STAGING_BUFFERS`] of the largest copy's size.
    fn open(&mut self, most_bytes: usize) -> Result<()>;

    /// Starts copying the extents out, as the steps so far leave them. At most one export is not
    /// yet collected.
    fn export(&mut self, extents: &[Extent]) -> Result<()>;

    /// Replaces `bytes` with that export. It waits only for steps that were submitted before it.
    fn collect(&mut self, bytes: &mut Vec<u8>) -> Result<()>;

    /// Fills the extents, one after another, for all later steps.
    fn import(&mut self, extents: &[Extent], bytes: &[u8]) -> Result<()>;
}

pub const STAGING_BUFFERS: usize = 3;

impl UnitLayout {
    pub fn bytes(&self, unit: Unit) -> usize {
        match unit {
            Unit::Page(pool, _) => self.page_bytes[pool.index()],
            Unit::Slot(_) => self.slot_bytes,
        }
    }

    /// The extents' bytes, if they are at most so many and lie within the backend's buffers.
    pub fn measure(&self, extents: &[Extent], capacity: &Capacity, most: usize) -> Result<usize> {
        for Extent { unit, bytes } in extents {
            let exists = match *unit {
                Unit::Page(pool, page) => {
                    capacity.pages.get(pool.index()).is_some_and(|&pages| page.index() < pages)
                }
                Unit::Slot(slot) => slot.index() < capacity.slots,
            };
            let is_within = exists && bytes.start <= bytes.end && bytes.end <= self.bytes(*unit);
            let is_aligned = (bytes.start | bytes.end).is_multiple_of(4);
            require!(is_within && is_aligned, InvalidStep, "{unit:?} has no bytes {bytes:?}");
        }
        let total = extents.iter().map(|extent| extent.bytes.len()).sum();
        require!(total <= most, InvalidStep, "a copy of {total} bytes has room for {most}");
        Ok(total)
    }
}

/// The parts of `pieces` that hold the `wanted` bytes, were they laid end to end.
pub fn clip<Place>(
    pieces: impl IntoIterator<Item = (Place, Range<usize>)>,
    wanted: Range<usize>,
) -> impl Iterator<Item = (Place, Range<usize>)> {
    let mut passed = 0;
    pieces.into_iter().filter_map(move |(place, piece)| {
        let within = |at: usize| piece.start + at.saturating_sub(passed).min(piece.len());
        let part = within(wanted.start)..within(wanted.end);
        passed += piece.len();
        (!part.is_empty()).then_some((place, part))
    })
}

/// A backend whose caches are in host memory. That gives it [`Transfers`].
pub trait HostUnits {
    fn unit_layout(&self) -> UnitLayout;

    fn capacity(&self) -> &Capacity;

    fn staging(&mut self) -> &mut HostStaging;

    /// Visits the extent's bytes in order.
    fn visit(&mut self, extent: &Extent, visitor: &mut dyn FnMut(&mut [u8]));
}

/// Holds an export until it is collected.
#[derive(Debug, Default)]
pub struct HostStaging {
    most_bytes: usize,
    bytes: Vec<u8>,
}

impl<B: HostUnits> Transfers for B {
    fn layout(&self) -> UnitLayout {
        self.unit_layout()
    }

    fn open(&mut self, most_bytes: usize) -> Result<()> {
        *self.staging() = HostStaging { most_bytes, bytes: Vec::with_capacity(most_bytes) };
        Ok(())
    }

    fn export(&mut self, extents: &[Extent]) -> Result<()> {
        let most = self.staging().most_bytes;
        self.unit_layout().measure(extents, self.capacity(), most)?;
        let mut bytes = std::mem::take(&mut self.staging().bytes);
        bytes.clear();
        for extent in extents {
            self.visit(extent, &mut |piece| bytes.extend_from_slice(piece));
        }
        self.staging().bytes = bytes;
        Ok(())
    }

    fn collect(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        std::mem::swap(bytes, &mut self.staging().bytes);
        Ok(())
    }

    fn import(&mut self, extents: &[Extent], mut bytes: &[u8]) -> Result<()> {
        self.unit_layout().measure(extents, self.capacity(), bytes.len())?;
        for extent in extents {
            self.visit(extent, &mut |piece| {
                let (own, rest) = bytes.split_at(piece.len());
                piece.copy_from_slice(own);
                bytes = rest;
            });
        }
        Ok(())
    }
}
