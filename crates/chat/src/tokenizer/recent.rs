//! Remembers the pieces of recent texts, so that a conversation's next turn is tokenized only
//! from where it differs.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::encoder::PIECE_BYTES;

/// The tokens of a text's start. Places count from there.
pub(super) struct Piece {
    pub tokens: Vec<u32>,
    pub ends: Vec<u32>,
    /// Where the next piece's text starts, and its tokens.
    pub next: (usize, usize),
    /// Any text that starts with so many of the same bytes, and goes on, has this piece. `None` for
    /// a text's last.
    pub depends_on: Option<usize>,
}

/// Whether guards count, and how many bytes belong to the piece before.
type Context = (bool, usize);

/// It keeps no text: the hashes have a secret key, so a client cannot make two collide.
#[derive(Default)]
pub(super) struct Recent {
    hasher: RandomState,
    generations: Mutex<Generations>,
}

/// When the young one is full, the old one is dropped. What is used moves to the young one.
#[derive(Default)]
struct Generations {
    young: HashMap<u64, (u64, Arc<Piece>)>,
    old: HashMap<u64, (u64, Arc<Piece>)>,
    young_tokens: usize,
    most_tokens: usize,
}

impl Recent {
    /// For each generation.
    pub fn set_capacity(&self, tokens: usize) {
        self.lock().most_tokens = tokens;
    }

    pub fn find(&self, text: &[u8], context: Context) -> Option<Arc<Piece>> {
        let key = self.hasher.hash_one((text.get(..PIECE_BYTES)?, context));
        let mut generations = self.lock();
        if let Some((check, piece)) = generations.old.remove(&key) {
            generations.insert(key, check, piece);
        }
        let (check, piece) = generations.young.get(&key)?.clone();
        drop(generations);
        (self.check(text, &piece)? == check).then_some(piece)
    }

    pub fn keep(&self, text: &[u8], context: Context, piece: Piece) -> Arc<Piece> {
        let piece = Arc::new(piece);
        if let Some((check, start)) = self.check(text, &piece).zip(text.get(..PIECE_BYTES)) {
            let key = self.hasher.hash_one((start, context));
            self.lock().insert(key, check, piece.clone());
        }
        piece
    }

    fn check(&self, text: &[u8], piece: &Piece) -> Option<u64> {
        let length = piece.depends_on.filter(|&length| length < text.len())?;
        Some(self.hasher.hash_one(&text[..length]))
    }

    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.generations.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Generations {
    fn insert(&mut self, key: u64, check: u64, piece: Arc<Piece>) {
        let tokens = piece.tokens.capacity().max(1);
        if tokens > self.most_tokens {
            return;
        }
        if self.young_tokens + tokens > self.most_tokens {
            (self.old, self.young_tokens) = (std::mem::take(&mut self.young), 0);
        }
        self.young_tokens += tokens;
        self.young.insert(key, (check, piece));
    }
}
