//! Holds a reply to its grammar, within the memory that its request is charged for.
//!
//! A grammar's lexer keeps every state that a mask has visited. When that has grown too far, the
//! reply is replayed on a fresh grammar, which visits only the states of the tokens that it took.

use crate::Result;
use kiln_chat::Guide;
use kiln_engine::{Constraint, Progress};
use kiln_program::TokenId;
use kiln_runtime::{Account, Charge, metered};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// What a lexer may grow by between two replays: at least, and while there is room.
const LEAST_GROWTH: usize = 128 << 10;
const MOST_GROWTH: usize = 16 << 20;

/// The touched pages of the stack of the thread that makes the masks.
const THREAD_BYTES: usize = 48 << 10;

/// So often a reply waits for memory that others hold, before it ends where it is.
const MOST_WAITS: usize = 20;

const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// Counts, by its clones, the replies of one request that have started.
pub(crate) type Holders = Arc<()>;

pub(crate) struct Guided {
    fresh: Guide,
    guide: Guide,
    tokens: Vec<TokenId>,
    /// For the next token, once it is made.
    mask: Option<Option<Arc<[u32]>>>,
    charge: Charge,
    /// What its request holds, which is gone once that has ended.
    request: Weak<Charge>,
    holders: Arc<Mutex<Holders>>,
    holding: Option<Holders>,
    /// What the reply needs beside its grammar, what that holds, and what it did after a replay.
    fixed: usize,
    held: usize,
    replayed: usize,
    growth: usize,
}

impl Guided {
    /// What a reply holds at its first token. This makes one mask.
    pub fn starting_bytes(guide: &Guide) -> usize {
        let (_trial, held) = metered(|| {
            let mut trial = guide.clone();
            trial.mask().ok();
            trial
        });
        held.max(0) as usize
    }

    /// It holds nothing until it has a seat, or those that have one could wait for it forever.
    pub fn new(
        guide: &Guide,
        (account, request): (&Account, &Arc<Charge>),
        holders: &Arc<Mutex<Holders>>,
        vocabulary: usize,
        starting_bytes: usize,
    ) -> Result<Self> {
        // A row of logits waits on the host for a mask that is late.
        let fixed = THREAD_BYTES + vocabulary * size_of::<f32>();
        let (needed, limit) = ((fixed + starting_bytes + LEAST_GROWTH) as u64, account.limit());
        if needed > limit {
            return Err(crate::Error::TooLarge { needed, limit });
        }
        Ok(Self {
            fresh: guide.clone(),
            guide: guide.clone(),
            tokens: Vec::new(),
            mask: None,
            charge: account.charge(0)?,
            request: Arc::downgrade(request),
            holders: holders.clone(),
            holding: None,
            fixed,
            held: 0,
            replayed: starting_bytes,
            growth: (account.limit() as usize / 32).clamp(LEAST_GROWTH, MOST_GROWTH),
        })
    }

    /// Takes the tokens from that index on, and makes the next mask unless the reply is complete.
    fn advance(&mut self, from: usize) -> Result<(), String> {
        let Self { guide, tokens, .. } = self;
        let (mask, grown) = metered(|| {
            tokens[from..].iter().try_for_each(|token| guide.accept(token.0))?;
            if guide.is_finished() && !tokens.is_empty() { Ok(None) } else { guide.mask() }
        });
        let mask = mask.map_err(|error| error.to_string())?;
        let returned = mask.as_deref().map_or(0, size_of_val);
        self.held = self.held.saturating_add_signed(grown).saturating_sub(returned);
        self.mask = Some(mask.map(Arc::from));
        Ok(())
    }

    fn stay_within_charge(&mut self) -> Result<(), String> {
        let needed = self.fixed + self.held;
        let may_grow = self.held < 2 * self.replayed + self.growth;
        if needed <= self.charge.bytes() || may_grow && self.charge.resize(needed).is_ok() {
            return Ok(());
        }
        self.forget();
        self.advance(0)?;
        self.replayed = self.held;
        let needed = self.fixed + self.held + LEAST_GROWTH / 2;
        if self.charge.resize(needed).is_ok() {
            return Ok(());
        }
        // It waits with next to nothing, so that replies which all want more can take turns.
        self.forget();
        self.charge.resize(self.fixed.min(self.charge.bytes())).ok();
        self.await_room(needed)?;
        self.advance(0)
    }

    /// One limit covers all of a request's replies, so those that have started may have to end first.
    fn await_turn(&mut self, needed: usize) {
        while self.request.strong_count() > 0 {
            let holders = self.holders.lock().unwrap_or_else(PoisonError::into_inner);
            let is_alone = Arc::strong_count(&holders) == 1;
            if self.charge.resize(needed).is_ok() || is_alone {
                self.holding = Some(holders.clone());
                return;
            }
            drop(holders);
            std::thread::sleep(LOOK_AGAIN);
        }
    }

    fn await_room(&mut self, needed: usize) -> Result<(), String> {
        let mut waits = (0..MOST_WAITS).take_while(|_| self.request.strong_count() > 0);
        if waits.any(|_| self.charge.resize_patiently(needed).is_ok()) {
            return Ok(());
        }
        Err(format!("its grammar needs {needed} bytes, which are not to be had"))
    }

    fn forget(&mut self) {
        (self.guide, self.held) = (self.fresh.clone(), 0);
    }
}

impl Constraint for Guided {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        if self.mask.is_none() {
            let needed = self.fixed + self.replayed + LEAST_GROWTH;
            self.await_turn(needed);
            self.await_room(needed)?;
            self.advance(self.tokens.len())?;
        }
        Ok(self.mask.take().flatten())
    }

    fn accept(&mut self, token: TokenId) -> Result<Progress, String> {
        self.tokens.push(token);
        let followed = self.advance(self.tokens.len() - 1);
        if followed.is_ok() && self.guide.is_finished() {
            return Ok(Progress::Complete);
        }
        // The mask allowed the token, so only a limit can be at fault. What was written is sound.
        if let Err(cause) = followed.and_then(|()| self.stay_within_charge()) {
            tracing::warn!("a reply ends after {} tokens: {cause}", self.tokens.len());
            return Ok(Progress::Exhausted);
        }
        Ok(Progress::Open)
    }
}
