//! Fetches one blob. It grows as `HASH.incomplete`, and gets its name only once it is verified.

use super::cache::Repository;
use super::client::{Client, RemoteFile, Response, header};
use crate::Result;
use crate::error::AtPath;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

const BUFFER_BYTES: usize = 1 << 20;
const CONNECTIONS: usize = 6;
/// A download gives up after so many broken connections that brought nothing new.
const MAX_STALLS: usize = 3;

/// The path of the verified blob. `report` gets the bytes that are there so far.
pub(super) fn fetch(
    client: &Client,
    repository: &Repository,
    remote: &RemoteFile,
    report: &dyn Fn(u64),
) -> Result<PathBuf> {
    let blob = repository.blob(&remote.blob);
    let _lock = repository.lock(&remote.blob)?;
    if is_intact(&blob, remote)? {
        report(remote.size);
        return Ok(blob);
    }
    let mut partial =
        Partial::open(repository.blob(&format!("{}.incomplete", remote.blob)), remote)?;
    let resumed = partial.length > 0;
    partial.complete(client, report)?;
    if resumed && !partial.is_intact() {
        // The fault may lie in what an earlier run left.
        partial.restart()?;
        partial.complete(client, report)?;
    }
    if !partial.is_intact() {
        fs::remove_file(&partial.path).at(&partial.path)?;
        let problem = format!(
            "{} arrived corrupt: its size or hash is not the hub's; try again",
            remote.file
        );
        return Err(client.name.error(problem));
    }
    partial.file.sync_all().at(&partial.path)?;
    fs::rename(&partial.path, &blob).at(&blob)?;
    Ok(blob)
}

struct Partial<'a> {
    remote: &'a RemoteFile,
    path: PathBuf,
    file: File,
    length: u64,
    hash: Hash,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, remote: &'a RemoteFile) -> Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(&path).at(&path)?;
        let mut hash = Hash::new(remote);
        let length = hash_file(&file, &path, &mut hash)?;
        Ok(Self { remote, path, file, length, hash })
    }

    fn restart(&mut self) -> Result<()> {
        (self.length, self.hash) = (0, Hash::new(self.remote));
        self.file.set_len(0).at(&self.path)
    }

    fn is_intact(&self) -> bool {
        self.length == self.remote.size && self.hash.matches(&self.remote.blob)
    }

    fn complete(&mut self, client: &Client, report: &dyn Fn(u64)) -> Result<()> {
        let RemoteFile { file, size, .. } = self.remote;
        let (mut stalls, mut furthest) = (0, self.length);
        while self.length < *size {
            let Err(cause) = self.receive(client, report)? else { continue };
            stalls = if self.length > furthest { 0 } else { stalls + 1 };
            furthest = furthest.max(self.length);
            if stalls == MAX_STALLS {
                return Err(client.name.error(format!(
                    "the download of {file} was interrupted at {} of {size} bytes ({cause}); \
                     run the command again to resume",
                    self.length
                )));
            }
        }
        report(*size);
        Ok(())
    }

    /// Appends what it can. The inner error is a connection that ended early.
    fn receive(&mut self, client: &Client, report: &dyn Fn(u64)) -> Result<io::Result<()>> {
        let (size, piece) = (self.remote.size, client.hub.piece_bytes);
        let mut end = if size - self.length > 2 * piece { self.length + piece } else { size };
        let (response, url) = client.get(&self.remote.url, self.length..end)?;
        if !starts_at(&response, self.length) {
            self.restart()?;
            end = size;
        }
        let mut body = response.into_body().into_reader().take(end - self.length);
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.length < end {
            report(self.length);
            match body.read(&mut buffer) {
                Ok(0) => return Ok(Err(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => self.append(&buffer[..count])?,
                Err(cause) => return Ok(Err(cause)),
            }
        }
        self.receive_pieces(client, &url, report)
    }

    /// Fetches the rest over several connections. The pieces are appended in order, so that the
    /// file is always a start from which any tool can resume.
    fn receive_pieces(
        &mut self,
        client: &Client,
        url: &str,
        report: &dyn Fn(u64),
    ) -> Result<io::Result<()>> {
        let (size, piece) = (self.remote.size, client.hub.piece_bytes);
        let starts = (self.length..size).step_by(piece as usize);
        std::thread::scope(|scope| {
            let mut workers = starts.map(|start| {
                scope.spawn(move || fetch_piece(client, url, start..size.min(start + piece)))
            });
            let mut under_way: VecDeque<_> = workers.by_ref().take(CONNECTIONS).collect();
            while let Some(worker) = under_way.pop_front() {
                let (bytes, outcome) =
                    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                self.append(&bytes)?;
                if outcome.is_err() {
                    return Ok(outcome);
                }
                report(self.length);
                under_way.extend(workers.next());
            }
            Ok(Ok(()))
        })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).at(&self.path)?;
        self.hash.update(bytes);
        self.length += bytes.len() as u64;
        Ok(())
    }
}

/// The bytes that came, and whether those are all.
fn fetch_piece(client: &Client, url: &str, range: Range<u64>) -> (Vec<u8>, io::Result<()>) {
    let length = range.end - range.start;
    let mut bytes = Vec::with_capacity(length as usize);
    let mut receive = || {
        let (response, _) = client.get(url, range.clone()).map_err(io::Error::other)?;
        if !starts_at(&response, range.start) {
            return Err(io::Error::other("the server sent another range"));
        }
        let count = response.into_body().into_reader().take(length).read_to_end(&mut bytes)?;
        if count as u64 == length { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    };
    let outcome = receive();
    (bytes, outcome)
}

fn starts_at(response: &Response, start: u64) -> bool {
    header(response, "content-range")
        .is_some_and(|range| range.starts_with(&format!("bytes {start}-")))
}

/// Whether the file is there, with the hub's size and hash.
pub(super) fn is_intact(blob: &Path, remote: &RemoteFile) -> Result<bool> {
    let (Ok(file), mut hash) = (File::open(blob), Hash::new(remote)) else { return Ok(false) };
    Ok(hash_file(&file, blob, &mut hash)? == remote.size && hash.matches(&remote.blob))
}

fn hash_file(mut file: &File, path: &Path, hash: &mut Hash) -> Result<u64> {
    let (mut buffer, mut length) = (vec![0; BUFFER_BYTES], 0);
    loop {
        let count = file.read(&mut buffer).at(path)?;
        if count == 0 {
            return Ok(length);
        }
        hash.update(&buffer[..count]);
        length += count as u64;
    }
}

/// The hub tags a large file with its SHA-256, and a small one with its Git object id.
enum Hash {
    Content(Sha256),
    GitObject(Sha1),
    /// A mirror's own kind of tag, which leaves only the size to check.
    Unknown,
}

impl Hash {
    fn new(remote: &RemoteFile) -> Self {
        match (remote.blob.len(), remote.blob.chars().all(|digit| digit.is_ascii_hexdigit())) {
            (64, true) => Self::Content(Sha256::new()),
            (40, true) => Self::GitObject(Sha1::new_with_prefix(format!("blob {}\0", remote.size))),
            _ => Self::Unknown,
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Content(hash) => hash.update(bytes),
            Self::GitObject(hash) => hash.update(bytes),
            Self::Unknown => {}
        }
    }

    fn matches(&self, tag: &str) -> bool {
        let digest = match self {
            Self::Content(hash) => hash.clone().finalize().to_vec(),
            Self::GitObject(hash) => hash.clone().finalize().to_vec(),
            Self::Unknown => return true,
        };
        digest
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
            .eq_ignore_ascii_case(tag)
    }
}
