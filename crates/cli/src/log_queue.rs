//! Keeps a log that nobody reads from stopping the server. Lines that find no room are counted.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const QUEUE_BYTES: usize = 256 << 10;

/// How long the last lines may hold up an exit.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct LogQueue(Arc<Lines>);

#[derive(Default)]
pub struct Lines {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    text: Vec<u8>,
    dropped: usize,
    is_writing: bool,
}

impl LogQueue {
    pub fn start() -> Option<Self> {
        let lines = Arc::<Lines>::default();
        let queue = Self(lines.clone());
        let thread = std::thread::Builder::new().name("kiln-log".into());
        thread.spawn(move || lines.write_out()).ok().map(|_| queue)
    }

    pub fn writer(&self) -> Arc<Lines> {
        self.0.clone()
    }
}

impl Drop for LogQueue {
    fn drop(&mut self) {
        let is_unwritten = |state: &mut State| state.is_writing || !state.text.is_empty();
        drop(self.0.changed.wait_timeout_while(self.0.lock(), LAST_WORDS, is_unwritten));
    }
}

impl Lines {
    fn write_out(&self) {
        loop {
            let state = self.changed.wait_while(self.lock(), |state| state.text.is_empty());
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            let State { mut text, dropped, .. } =
                std::mem::replace(&mut *state, State { is_writing: true, ..State::default() });
            drop(state);
            if dropped > 0 {
                writeln!(text, "warning: {dropped} lines were dropped while the log was not read")
                    .ok();
            }
            // With standard error closed, there is nobody to tell.
            io::stderr().write_all(&text).ok();
            self.lock().is_writing = false;
            self.changed.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each write is one line.
impl Write for &Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.lock();
        if state.text.len() < QUEUE_BYTES {
            state.text.extend(line);
            self.changed.notify_all();
        } else {
            state.dropped += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
