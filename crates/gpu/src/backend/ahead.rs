//! Encodes a round of steps again while the host waits for its tokens.
//!
//! A step that depends on the host, as one with drafts does, cannot be submitted ahead. But its
//! tokens and pages are in its tables, so it mostly has the same commands as the one before.

use crate::plan::Launch;
use kiln_program::ProgramId;

/// A step's dispatches, by their index in its program.
pub type Launches = [(usize, Launch)];

/// `C` is a command buffer.
pub struct Ahead<C> {
    /// The steps since the decoder's tokens were last waited for.
    round: Vec<(ProgramId, Box<Launches>)>,
    /// Of all steps in the round before.
    rows: usize,
    encoded: Vec<(ProgramId, Box<Launches>, C)>,
}

impl<C> Ahead<C> {
    pub fn new() -> Self {
        Self { round: Vec::new(), rows: 0, encoded: Vec::new() }
    }

    pub fn note(&mut self, id: ProgramId, launches: &Launches) {
        self.round.push((id, launches.into()));
    }

    /// Encodes the round if the device will be idle after it. Only one of the same size as the
    /// round before is likely enough to come again: on a small model a wrong guess costs time.
    pub fn end_round(&mut self, will_idle: bool, encode: impl Fn(ProgramId, &Launches) -> C) {
        let rows = self.round.iter().flat_map(|(_, all)| all).map(|(_, it)| it.rows).sum();
        let repeats = std::mem::replace(&mut self.rows, rows) == rows;
        self.encoded.clear();
        for (id, launches) in self.round.drain(..).filter(|_| will_idle && repeats) {
            let commands = encode(id, &launches);
            self.encoded.push((id, launches, commands));
        }
    }

    /// The command buffer that does just this, if there is one.
    pub fn take(&mut self, id: ProgramId, launches: &Launches) -> Option<C> {
        let commands = |&(index, launch): &(usize, Launch)| (index, launch.without_costs());
        let fits = |(own_id, own, _): &(ProgramId, Box<Launches>, C)| {
            *own_id == id && own.iter().map(commands).eq(launches.iter().map(commands))
        };
        let index = self.encoded.iter().position(fits)?;
        Some(self.encoded.swap_remove(index).2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: ProgramId = ProgramId(1);

    /// Rounds of a head's step and a decoder's of so many rows. Each is encoded as its own rows.
    fn after(rounds: &[usize], will_idle: bool) -> Ahead<usize> {
        let mut ahead = Ahead::new();
        for &rows in rounds {
            ahead.note(HEAD, &[(0, Launch { rows: 1, ..Launch::default() })]);
            ahead.note(ProgramId::DECODER, &[(0, Launch { rows, ..Launch::default() })]);
            ahead.end_round(will_idle, |_, launches| launches[0].1.rows);
        }
        ahead
    }

    #[test]
    fn commands_serve_once_and_only_a_step_that_would_encode_the_same() {
        let (mut ahead, same) = (after(&[4, 4], true), Launch { rows: 4, ..Launch::default() });
        for other in [(1, same), (0, Launch { splits: 2, ..same })] {
            assert_eq!(ahead.take(ProgramId::DECODER, &[other]), None);
        }
        assert_eq!(ahead.take(ProgramId::DECODER, &[(0, same); 2]), None);
        assert_eq!(ahead.take(HEAD, &[(0, same)]), None);
        let deeper = [(0, Launch { bytes: 9, flops: 9, ..same })];
        assert_eq!([(); 2].map(|()| ahead.take(ProgramId::DECODER, &deeper)), [Some(4), None]);
        assert_eq!(ahead.take(HEAD, &[(0, Launch { rows: 1, ..same })]), Some(1));
    }

    #[test]
    fn nothing_is_encoded_for_a_busy_device_or_while_rounds_differ() {
        assert!(after(&[4, 4], false).encoded.is_empty());
        assert!(after(&[4, 4, 3], true).encoded.is_empty());
    }
}
