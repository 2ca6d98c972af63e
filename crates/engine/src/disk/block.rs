//! An entry's file: a series of blocks, each checked before any of it reaches a backend.
//!
//! A block is a head and up to [`BLOCK_BYTES`] of the entry. The head is `KILN`, the version, the
//! file's stamp, the replay and a CRC-32, in 4, 4, 8, 4 and 4 bytes with the low one first. The CRC
//! also covers the model's key, the entry's name and the block's place, so a whole block that has
//! strayed from elsewhere fails too.

use crate::cache::PrefixName;
use kiln_program::transfer::{Extent, Unit, UnitLayout, clip};
use std::ops::Range;

/// Raise it with any change to the files, or to how their names are made.
pub(super) const VERSION: u32 = 1;
pub(super) const BLOCK_BYTES: usize = 256 << 10;
pub(super) const HEAD_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Page,
    Snapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub name: PrefixName,
    pub kind: Kind,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub entry: Entry,
    pub index: usize,
}

/// What the blocks of one file have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    /// Random, because another server may replace the file between two reads.
    pub stamp: u64,
    pub replay: u32,
}

impl Kind {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Page => "page",
            Self::Snapshot => "snapshot",
        }
    }
}

impl Entry {
    pub fn file_bytes(&self) -> u64 {
        (self.bytes + self.bytes.div_ceil(BLOCK_BYTES) * HEAD_BYTES) as u64
    }
}

impl Block {
    /// Its bytes of the entry.
    pub fn bytes(&self) -> Range<usize> {
        self.index * BLOCK_BYTES..self.entry.bytes.min((self.index + 1) * BLOCK_BYTES)
    }

    pub fn is_last(&self) -> bool {
        self.bytes().end == self.entry.bytes
    }

    pub fn file_offset(&self) -> u64 {
        (self.index * (HEAD_BYTES + BLOCK_BYTES)) as u64
    }

    /// Where it lies on a backend that has the entry in those units.
    pub fn extents(&self, units: &[Unit], layout: &UnitLayout) -> impl Iterator<Item = Extent> {
        let pieces = units.iter().map(|&unit| (unit, 0..layout.bytes(unit)));
        clip(pieces, self.bytes()).map(|(unit, bytes)| Extent { unit, bytes })
    }

    pub fn seal(&self, model: &[u8], head: Head, payload: &[u8]) -> Vec<u8> {
        let fields: [&[u8]; 4] = [
            b"KILN",
            &VERSION.to_le_bytes(),
            &head.stamp.to_le_bytes(),
            &head.replay.to_le_bytes(),
        ];
        let (sealed, place) = (fields.concat(), (self.index as u64).to_le_bytes());
        let Entry { name, kind, .. } = self.entry;
        let mut check = crc32fast::Hasher::new();
        for part in [model, &name.0, kind.extension().as_bytes(), &place, &sealed, payload] {
            check.update(part);
        }
        [sealed, check.finalize().to_le_bytes().into()].concat()
    }

    /// The head, if it is the one that [`Block::seal`] gives that payload.
    pub fn unseal(&self, model: &[u8], sealed: &[u8; HEAD_BYTES], payload: &[u8]) -> Option<Head> {
        let head = Head {
            stamp: u64::from_le_bytes(*sealed[8..].first_chunk()?),
            replay: u32::from_le_bytes(*sealed[16..].first_chunk()?),
        };
        (self.seal(model, head, payload) == sealed).then_some(head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Prompt;
    use kiln_program::TokenId;

    /// The file was made from the description above, with Python's hashlib and zlib.
    #[test]
    fn a_file_of_version_1_opens() {
        let file = b"KILN\x01\0\0\0\x08\x07\x06\x05\x04\x03\x02\x01\x03\0\0\0\xa5\x9b\x57\xf1four";
        let name = Prompt::from((0..16).map(TokenId).collect::<Vec<_>>()).prefix_names(1)[0];
        let block = Block { entry: Entry { name, kind: Kind::Snapshot, bytes: 4 }, index: 0 };
        let (sealed, payload) = file.split_first_chunk().unwrap();
        let head = Head { stamp: 0x0102_0304_0506_0708, replay: 3 };
        assert_eq!(block.unseal(&[9; 32], sealed, payload), Some(head));
        assert_eq!(block.unseal(&[8; 32], sealed, payload), None);
    }
}
