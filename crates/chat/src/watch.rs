//! Lets a caller bound and interrupt the rendering and tokenizing that its thread does.

use std::cell::RefCell;
use std::io;

use crate::{Error, Result};

type Watcher = Box<dyn FnMut(Holding) -> bool>;

thread_local! {
    static WATCHER: RefCell<Option<Watcher>> = const { RefCell::new(None) };
}

/// What a stage holds, or is about to.
#[derive(Clone, Copy, Debug)]
pub enum Holding {
    /// The bytes of a rendered prompt.
    Text(usize),
    /// The bytes of tokens, and of the tokenizer's scratch.
    Tokens(usize),
}

/// Does the work, which asks `goes_on` every few kilobytes and fails once that says no.
pub fn watched<T>(goes_on: impl FnMut(Holding) -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Watcher>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCHER.set(self.0.take());
        }
    }
    let _outer = Restore(WATCHER.replace(Some(Box::new(goes_on))));
    work()
}

pub(crate) fn ask(holding: Holding) -> Result<()> {
    let goes_on = WATCHER.with_borrow_mut(|it| it.as_mut().is_none_or(|goes_on| goes_on(holding)));
    if goes_on { Ok(()) } else { Err(Error::request("prompt", "its reading was interrupted")) }
}

/// What a template writes to. Failing is the only way to stop one.
#[derive(Default)]
pub(crate) struct WatchedText {
    bytes: Vec<u8>,
    allowed: usize,
}

impl WatchedText {
    pub fn into_string(self) -> String {
        String::from_utf8(self.bytes).expect("a template writes whole strings")
    }
}

impl io::Write for WatchedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const STRIDE: usize = 2 << 10;
        if self.bytes.len() + bytes.len() > self.allowed {
            self.allowed = self.bytes.len() + bytes.len() + STRIDE;
            ask(Holding::Text(self.allowed)).map_err(io::Error::other)?;
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
