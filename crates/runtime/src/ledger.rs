//! A ceiling, and the reservations under it.
//!
//! A ledger counts planned bytes, not resident ones: a cache that has not been touched yet is
//! already spoken for.

use crate::format_bytes;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::Notify;

/// Clones share it.
#[derive(Clone, Debug)]
pub struct Ledger(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    balance: Mutex<Balance>,
    /// Held by the first of those who wait. It is handed on in the order of arrival.
    queue: tokio::sync::Mutex<()>,
    released: Notify,
}

#[derive(Debug)]
struct Balance {
    capacity: u64,
    reserved: u64,
}

/// Bytes that are given back when it is dropped.
#[derive(Debug)]
#[must_use = "dropping a reservation gives its bytes back"]
pub struct Reservation {
    ledger: Ledger,
    bytes: u64,
}

/// Why bytes were not reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    /// Waiting would not help. `needed` includes what the reservation already holds.
    #[error("needs {}, and the limit is {}", format_bytes(*needed), format_bytes(*capacity))]
    OverCapacity { needed: u64, capacity: u64 },
    /// Others hold the bytes for now.
    #[error("needs {}, and {} is free", format_bytes(*needed), format_bytes(*free))]
    InUse { needed: u64, free: u64 },
}

impl Ledger {
    pub fn new(capacity: u64) -> Self {
        Self(Arc::new(Shared {
            balance: Mutex::new(Balance { capacity, reserved: 0 }),
            queue: tokio::sync::Mutex::default(),
            released: Notify::new(),
        }))
    }

    pub fn capacity(&self) -> u64 {
        self.balance().capacity
    }

    pub fn reserved(&self) -> u64 {
        self.balance().reserved
    }

    pub fn free(&self) -> u64 {
        self.balance().free()
    }

    /// A reservation of no bytes, to grow later.
    pub fn empty(&self) -> Reservation {
        Reservation { ledger: self.clone(), bytes: 0 }
    }

    /// Takes bytes that are free now, ahead of any that wait for more.
    pub fn try_reserve(&self, bytes: u64) -> Result<Reservation, Shortage> {
        let mut reservation = self.empty();
        reservation.try_grow(bytes).map(|()| reservation)
    }

    /// As [`Ledger::try_reserve`], for a caller whose own ceiling is below the capacity.
    pub fn try_reserve_under(&self, ceiling: u64, bytes: u64) -> Result<Reservation, Shortage> {
        let mut balance = self.balance();
        let free = ceiling.min(balance.capacity).saturating_sub(balance.reserved);
        if bytes > free {
            return Err(Shortage::InUse { needed: bytes, free });
        }
        balance.reserved += bytes;
        Ok(Reservation { ledger: self.clone(), bytes })
    }

    /// Waits in line for the bytes, on any executor. It fails only with
    /// [`Shortage::OverCapacity`], and then at once. Dropping the future leaves the line.
    ///
    /// Whoever waits must hold nothing in the same ledger, or two could wait for each other.
    pub async fn reserve(&self, bytes: u64) -> Result<Reservation, Shortage> {
        self.balance().could_hold(bytes)?;
        let _first_in_line = self.0.queue.lock().await;
        loop {
            match self.try_reserve(bytes) {
                Err(Shortage::InUse { .. }) => self.0.released.notified().await,
                outcome => return outcome,
            }
        }
    }

    fn balance(&self) -> MutexGuard<'_, Balance> {
        self.0.balance.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Balance {
    fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.reserved)
    }

    fn could_hold(&self, needed: u64) -> Result<(), Shortage> {
        let capacity = self.capacity;
        if needed > capacity { Err(Shortage::OverCapacity { needed, capacity }) } else { Ok(()) }
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds bytes that are free now. It never waits, so that holders cannot deadlock.
    pub fn try_grow(&mut self, more: u64) -> Result<(), Shortage> {
        let mut balance = self.ledger.balance();
        balance.could_hold(self.bytes.saturating_add(more))?;
        if more > balance.free() {
            return Err(Shortage::InUse { needed: more, free: balance.free() });
        }
        balance.reserved += more;
        self.bytes += more;
        Ok(())
    }

    /// Gives back whatever it holds beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        let surplus = self.bytes.saturating_sub(bytes);
        // A failed attempt drops an empty reservation, which must not wake its own maker.
        if surplus > 0 {
            self.bytes -= surplus;
            self.ledger.balance().reserved -= surplus;
            self.ledger.0.released.notify_one();
        }
    }

    /// Moves up to `bytes` into a reservation with a life of its own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), bytes }
    }

    /// Takes over another reservation in the same ledger.
    pub fn absorb(&mut self, mut other: Self) {
        assert!(Arc::ptr_eq(&self.ledger.0, &other.ledger.0), "bytes stay in their ledger");
        self.bytes += std::mem::take(&mut other.bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn the_same_bytes_are_never_granted_twice() {
        let ledger = Ledger::new(100);
        let mut first = ledger.try_reserve(60).unwrap();
        assert_eq!(ledger.try_reserve(50).unwrap_err(), Shortage::InUse { needed: 50, free: 40 });
        assert_eq!(first.try_grow(41), Err(Shortage::OverCapacity { needed: 101, capacity: 100 }));
        first.try_grow(40).unwrap();
        let part = first.split_off(30);
        first.shrink_to(10);
        assert_eq!((first.bytes(), part.bytes(), ledger.free()), (10, 30, 60));
        drop((first, part));
        assert_eq!(ledger.reserved(), 0);
    }

    #[test]
    fn those_who_wait_are_served_in_order_and_may_leave() {
        let ledger = Ledger::new(100);
        let held = ledger.try_reserve(60).unwrap();
        let [mut leaver, mut large, mut small] = [90, 80, 30].map(|n| Box::pin(ledger.reserve(n)));
        for waiter in [&mut leaver, &mut large, &mut small] {
            assert!(waiter.now_or_never().is_none());
        }
        assert!(ledger.reserve(101).now_or_never().unwrap().is_err());
        drop((held, leaver));
        assert!(small.as_mut().now_or_never().is_none());
        let large = large.now_or_never().unwrap().unwrap();
        assert!(small.as_mut().now_or_never().is_none());
        drop(large);
        assert_eq!(small.now_or_never().unwrap().unwrap().bytes(), 30);
    }
}
