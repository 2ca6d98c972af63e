//! The thread that writes. A file gets its name only once it is whole.
//!
//! Nothing is synced: what a power cut leaves half written fails its checksum.

use super::block::{Block, Entry, Head, Kind};
use super::folder::{LABEL_FILE, PARTIAL_SUFFIX, on_disk};
use super::shelf::Shelf;
use std::fs::{DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, SystemTime};
use tempfile::NamedTempFile;

pub(super) enum Order {
    /// Starts a save: marks its entries as used, and finds those that are missing.
    Survey(Vec<Entry>),
    /// The next blocks of the missing entries, and their bytes.
    Write(Vec<Piece>, Vec<u8>),
}

pub(super) struct Piece {
    pub block: Block,
    /// The entry's index in the survey.
    pub place: usize,
    pub replay: usize,
}

pub(super) enum Report {
    /// Indices into the survey.
    Missing(Vec<usize>),
    Written {
        buffer: Vec<u8>,
        goes_on: bool,
    },
}

struct Writer {
    shelf: Arc<Shelf>,
    surveyed_at: SystemTime,
    partial: Option<(NamedTempFile, Head)>,
}

/// The thread answers each order, and ends when no more can come.
pub(super) fn start(shelf: Arc<Shelf>) -> io::Result<(Sender<Order>, Receiver<Report>)> {
    let ((order, orders), (report, reports)) = (channel(), channel());
    let mut writer = Writer { shelf, surveyed_at: SystemTime::now(), partial: None };
    let work = move || orders.iter().try_for_each(|order| report.send(writer.obey(order))).ok();
    std::thread::Builder::new().name("kiln-disk-write".into()).spawn(work)?;
    Ok((order, reports))
}

impl Writer {
    fn obey(&mut self, order: Order) -> Report {
        let shelf = self.shelf.clone();
        let fault = |cause: &io::Error| shelf.folder().report(format!("cannot write: {cause}"));
        match order {
            Order::Survey(entries) => {
                Report::Missing(self.survey(&entries).inspect_err(fault).unwrap_or_default())
            }
            Order::Write(pieces, buffer) => {
                let goes_on = self.write(&pieces, &buffer).inspect_err(fault).is_ok();
                self.partial.take_if(|_| !goes_on);
                Report::Written { buffer, goes_on }
            }
        }
    }

    fn survey(&mut self, entries: &[Entry]) -> io::Result<Vec<usize>> {
        let shelf = &*self.shelf;
        (self.surveyed_at, self.partial) = (SystemTime::now(), None);
        DirBuilder::new().recursive(true).mode(0o700).create(&shelf.path)?;
        if !shelf.path.join(LABEL_FILE).exists() {
            let mut label = self.new_file()?;
            label.write_all(shelf.model.label.as_bytes())?;
            label.persist(shelf.path.join(LABEL_FILE))?;
        }
        let (mut missing, mut total) = (Vec::new(), 0);
        for (place, entry) in entries.iter().enumerate() {
            total += on_disk(entry.file_bytes());
            if total > shelf.folder().lasting_bytes() {
                break;
            }
            let mark = || File::open(shelf.path_of(entry))?.set_modified(self.last_use(place));
            if !shelf.has(entry) || mark().is_err() {
                missing.push(place);
            }
        }
        Ok(missing)
    }

    fn write(&mut self, pieces: &[Piece], mut buffer: &[u8]) -> io::Result<()> {
        let shelf = self.shelf.clone();
        for &Piece { block, place, replay } in pieces {
            let payload;
            (payload, buffer) = buffer.split_at(block.bytes().len());
            if block.index == 0 {
                shelf.folder().admit(block.entry.file_bytes())?;
                let head = Head { stamp: RandomState::new().hash_one(0), replay: replay as u32 };
                self.partial = Some((self.new_file()?, head));
            }
            let Some((file, head)) = &mut self.partial else { continue };
            let sealed = block.seal(&shelf.key, *head, payload);
            file.write_all(&sealed)?;
            file.write_all(payload)?;
            shelf.model.totals().written_bytes += (sealed.len() + payload.len()) as u64;
            if let Some((file, _)) = self.partial.take_if(|_| block.is_last()) {
                file.as_file().set_modified(self.last_use(place))?;
                file.persist(shelf.path_of(&block.entry))?;
                shelf.model.totals().written_snapshots +=
                    u64::from(block.entry.kind == Kind::Snapshot);
            }
        }
        Ok(())
    }

    /// For the user alone to read.
    fn new_file(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().suffix(PARTIAL_SUFFIX).tempfile_in(&self.shelf.path)
    }

    /// Each entry is a little older than those that it needs, so a prefix is evicted from its end.
    fn last_use(&self, place: usize) -> SystemTime {
        self.surveyed_at - Duration::from_micros(place as u64)
    }
}
