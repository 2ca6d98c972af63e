//! Names in the log, once each, the kinds of tool, block and item that a request had in vain.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use crate::error::excerpt;

/// So that a client which makes up kinds fills neither memory nor the log.
const MOST: usize = 256;

static NAMED: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());

pub fn note_skipped(what: &'static str, kind: &str) {
    let mut named = NAMED.lock().unwrap_or_else(PoisonError::into_inner);
    if named.len() < MOST && named.insert((what, excerpt(kind).into())) {
        tracing::info!("skipping each {what} of the type {:?}", excerpt(kind));
    }
}
