//! Encoder outputs, known by their content: rows of the media store, or the pages of a source.

use crate::ContentHash;
use std::sync::{Arc, OnceLock};

/// The room for one output. It is not given to another while anyone holds it.
#[derive(Debug)]
pub(crate) struct Encoded {
    hash: ContentHash,
    /// Its rows of the media store, or its one place among the sources.
    pub places: Vec<u32>,
    /// Set once the encoder has run.
    pub filled: OnceLock<()>,
    /// The encoder's kept values, once a request has asked for them.
    pub kept: OnceLock<Arc<[Vec<f32>]>>,
}

#[derive(Debug)]
pub(crate) struct EncodedStore {
    /// Least recently used first.
    entries: Vec<Arc<Encoded>>,
    free: Vec<u32>,
    total: usize,
}

impl EncodedStore {
    pub fn new(total: usize) -> Self {
        Self { entries: Vec::new(), free: (0..total as u32).rev().collect(), total }
    }

    /// The entry for that content, or else an empty one if there is room.
    pub fn acquire(&mut self, hash: ContentHash, places: usize) -> Option<Arc<Encoded>> {
        let known = self.entries.iter().position(|e| e.hash == hash && e.places.len() == places);
        let entry = match known {
            Some(index) => self.entries.remove(index),
            None => self.allocate(hash, places)?,
        };
        self.entries.push(entry.clone());
        Some(entry)
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// How many places are held, and how many are only cached.
    pub fn held_and_cached(&self) -> (usize, usize) {
        let held = self.entries.iter().filter(|entry| is_held(entry));
        let held = held.map(|entry| entry.places.len()).sum();
        (held, self.total - self.free.len() - held)
    }

    fn allocate(&mut self, hash: ContentHash, places: usize) -> Option<Arc<Encoded>> {
        if self.held_and_cached().0 + places > self.total {
            return None;
        }
        while self.free.len() < places {
            let idle = self.entries.iter().position(|entry| !is_held(entry))?;
            self.free.extend(&self.entries.remove(idle).places);
        }
        let places = self.free.split_off(self.free.len() - places);
        Some(Arc::new(Encoded { hash, places, filled: OnceLock::new(), kept: OnceLock::new() }))
    }
}

fn is_held(entry: &Arc<Encoded>) -> bool {
    Arc::strong_count(entry) > 1
}
