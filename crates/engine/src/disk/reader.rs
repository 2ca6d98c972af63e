//! The threads that look prompts up and read their entries.

use super::block::{Block, HEAD_BYTES, Head};
use super::shelf::Shelf;
use crate::cache::Stored;
use crate::{Prompt, RequestId};
use kiln_program::{MAX_TENTATIVE, PAGE_TOKENS};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// One checks a buffer while the other waits for the disk.
const THREADS: usize = 2;

pub(super) enum Order {
    LookUp(Lookup),
    Read(Read),
}

pub(super) struct Lookup {
    pub request: RequestId,
    pub content: Prompt,
    /// So many pages are in memory.
    pub cached: usize,
    /// The depths that are worth restoring to.
    pub wanted: Range<usize>,
}

pub(super) struct Read {
    pub restore: u64,
    /// Each with the index of its entry in the restore.
    pub blocks: Vec<(usize, Block)>,
    pub buffer: Vec<u8>,
}

pub(super) enum Report {
    Found(RequestId, Option<Found>),
    /// With a head for each block before the first that failed.
    Read(Read, Vec<Head>, Duration),
}

pub(super) struct Found {
    pub stored: Stored,
    /// What restoring it reads.
    pub bytes: usize,
}

/// The threads answer each order, and end when no more can come.
pub(super) fn start(shelf: &Arc<Shelf>) -> io::Result<(Sender<Order>, Receiver<Report>)> {
    let ((order, orders), (report, reports)) = (channel(), channel());
    let orders = Arc::new(Mutex::new(orders));
    for _ in 0..THREADS {
        let (shelf, orders, report) = (shelf.clone(), orders.clone(), report.clone());
        let next = move || orders.lock().ok()?.recv().ok();
        let work = move || std::iter::from_fn(next).all(|it| report.send(obey(&shelf, it)).is_ok());
        std::thread::Builder::new().name("kiln-disk-read".into()).spawn(work)?;
    }
    Ok((order, reports))
}

fn obey(shelf: &Shelf, order: Order) -> Report {
    match order {
        Order::LookUp(lookup) => Report::Found(lookup.request, look_up(shelf, &lookup)),
        Order::Read(mut read) => {
            let started = Instant::now();
            let heads = read_blocks(shelf, &mut read);
            Report::Read(read, heads, started.elapsed())
        }
    }
}

fn look_up(shelf: &Shelf, Lookup { content, cached, wanted, .. }: &Lookup) -> Option<Found> {
    let names = content.prefix_names(wanted.end - 1);
    let is_there = |&&name: &_| shelf.page(name).is_none_or(|page| shelf.has(&page));
    let paged = cached + names[*cached..].iter().take_while(is_there).count();
    let snapshot = |depth: usize| shelf.snapshot(names[depth - 1], depth);
    let resumes = |&depth: &usize| {
        content.split_span(depth * PAGE_TOKENS).is_none()
            && snapshot(depth).is_none_or(|snapshot| shelf.has(&snapshot))
    };
    let depth = (wanted.start..=paged).rev().find(resumes)?;
    let pages = names[depth.min(*cached)..depth].iter().filter_map(|&name| shelf.page(name));
    let bytes = pages.chain(snapshot(depth)).map(|entry| entry.bytes).sum();
    Some(Found { stored: Stored(names[..depth].into()), bytes })
}

fn read_blocks(shelf: &Shelf, Read { blocks, buffer, .. }: &mut Read) -> Vec<Head> {
    buffer.resize(blocks.iter().map(|(_, block)| block.bytes().len()).sum(), 0);
    let mut rest = &mut buffer[..];
    let read = |(_, block): &(usize, Block)| {
        let (path, payload) =
            (shelf.path_of(&block.entry), rest.split_off_mut(..block.bytes().len())?);
        let head = File::open(&path).and_then(|file| read_block(shelf, &file, block, payload));
        // One that another server has evicted is no fault.
        if let Some(cause) = head.as_ref().err().filter(|it| it.kind() != io::ErrorKind::NotFound) {
            shelf.folder().report(format!("cannot read {}: {cause}", path.display()));
            // So that it is written anew.
            std::fs::remove_file(&path).ok();
        }
        head.ok()
    };
    blocks.iter().map_while(read).collect()
}

fn read_block(shelf: &Shelf, file: &File, block: &Block, payload: &mut [u8]) -> io::Result<Head> {
    let mut sealed = [0; HEAD_BYTES];
    file.read_exact_at(&mut sealed, block.file_offset())?;
    file.read_exact_at(payload, block.file_offset() + HEAD_BYTES as u64)?;
    let head = block.unseal(&shelf.key, &sealed, payload);
    head.filter(|head| head.replay as usize <= MAX_TENTATIVE)
        .ok_or_else(|| io::Error::other("it is damaged, or not this model's"))
}
