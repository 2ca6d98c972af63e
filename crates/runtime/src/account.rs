//! What one request holds in a ledger, from its first byte to its last.
//!
//! A request waits once, for a deposit that should cover it, while it holds nothing. What the
//! deposit does not cover is free, or refused at once or after a time. So requests cannot deadlock.

use crate::{Ledger, Reservation, Shortage};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(30);

/// Clones share it. The default has no limit.
#[derive(Clone, Debug)]
pub struct Account(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    ledger: Ledger,
    deposit: Mutex<Reservation>,
    /// The sum of its charges.
    charged: AtomicU64,
    is_settled: AtomicBool,
    is_abandoned: AtomicBool,
}

/// Bytes that a request holds until this is dropped.
#[derive(Debug)]
#[must_use = "dropping a charge gives its bytes back"]
pub struct Charge {
    account: Account,
    prepaid: Reservation,
    rest: Reservation,
}

impl Default for Account {
    fn default() -> Self {
        let ledger = Ledger::new(u64::MAX);
        Self::new(ledger.empty(), ledger)
    }
}

impl Account {
    /// The deposit may come from another ledger than what is charged beyond it.
    pub fn new(deposit: Reservation, ledger: Ledger) -> Self {
        let (charged, is_settled, is_abandoned) = Default::default();
        let deposit = deposit.into();
        Self(Arc::new(Shared { ledger, deposit, charged, is_settled, is_abandoned }))
    }

    /// The most that any request can hold.
    pub fn limit(&self) -> u64 {
        self.0.ledger.capacity()
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge, Shortage> {
        let (prepaid, rest) = (self.deposit().split_off(0), self.0.ledger.empty());
        let mut charge = Charge { account: self.clone(), prepaid, rest };
        charge.resize(bytes).map(|()| charge)
    }

    /// As [`Account::charge`], for what is held while a reply runs.
    pub fn charge_patiently(&self, bytes: usize) -> Result<Charge, Shortage> {
        let mut charge = self.charge(0)?;
        charge.resize_patiently(bytes).map(|()| charge)
    }

    /// Gives back what is left of the deposit, and from now on what charges return to it.
    pub fn settle(&self) {
        self.0.is_settled.store(true, Ordering::Relaxed);
        self.deposit().shrink_to(0);
    }

    /// Says that the client has left, so that work for it stops.
    pub fn abandon(&self) {
        self.0.is_abandoned.store(true, Ordering::Relaxed);
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.is_abandoned.load(Ordering::Relaxed)
    }

    fn deposit(&self) -> MutexGuard<'_, Reservation> {
        self.0.deposit.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        (self.prepaid.bytes() + self.rest.bytes()) as usize
    }

    /// Blocks while others hold the bytes. They may be waiting too, so only for so long.
    pub fn resize_patiently(&mut self, bytes: usize) -> Result<(), Shortage> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.resize(bytes) {
                Err(Shortage::InUse { .. })
                    if Instant::now() < deadline && !self.account.is_abandoned() =>
                {
                    std::thread::sleep(Duration::from_millis(10));
                }
                outcome => return outcome,
            }
        }
    }

    /// Grows into the deposit and then into bytes that are free now, or shrinks.
    pub fn resize(&mut self, bytes: usize) -> Result<(), Shortage> {
        let (before, bytes) = (self.bytes() as u64, bytes as u64);
        let (charged, mut deposit) = (&self.account.0.charged, self.account.deposit());
        if bytes <= before {
            self.rest.shrink_to(bytes.saturating_sub(self.prepaid.bytes()));
            let surplus = self.prepaid.split_off(self.prepaid.bytes().saturating_sub(bytes));
            if !self.account.0.is_settled.load(Ordering::Relaxed) {
                deposit.absorb(surplus);
            }
            charged.fetch_sub(before - bytes, Ordering::Relaxed);
            return Ok(());
        }
        let (more, capacity) = (bytes - before, self.account.limit());
        let needed = charged.load(Ordering::Relaxed).saturating_add(more);
        if needed > capacity {
            return Err(Shortage::OverCapacity { needed, capacity });
        }
        self.rest.try_grow(more.saturating_sub(deposit.bytes()))?;
        self.prepaid.absorb(deposit.split_off(more));
        charged.fetch_add(more, Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn charges_take_the_deposit_first_and_outlive_what_is_left_of_it() {
        let (small, ledger) = (Ledger::new(50), Ledger::new(100));
        let account = Account::new(small.try_reserve(40).unwrap(), ledger.clone());
        let first = account.charge(25).unwrap();
        assert!(matches!(account.charge(76), Err(Shortage::OverCapacity { .. })));
        let mut second = account.charge(10).unwrap();
        account.settle();
        assert_eq!((small.reserved(), ledger.reserved()), (35, 0));
        let other = ledger.try_reserve(40).unwrap();
        assert!(matches!(second.resize(75), Err(Shortage::InUse { .. })));
        drop(other);
        second.resize(75).unwrap();
        second.resize(4).unwrap();
        drop(first);
        assert_eq!((small.reserved(), ledger.reserved()), (4, 0));
    }
}
