//! Resized images, known by their files and held within the memory plan.
//!
//! A request keeps its images until it ends, since it may be preempted and encoded again. After
//! that they stay while there is room, because the next turn will send the same files.

use super::expand::Placed;
use super::prepare::Seen;
use super::{Allowance, bad_image, refusal};
use crate::{Error, Result};
use kiln_models::vision::Resampling;
use kiln_runtime::format_bytes;
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const REMEDY: &str = "or give the model more memory with --max-memory";

type FileHash = [u8; 32];

pub(super) struct Prepared {
    file: FileHash,
    bytes: u64,
    pub views: Vec<Seen>,
}

pub(super) struct Store {
    allowance: Allowance,
    /// Least recently used first.
    entries: Mutex<Vec<Arc<Prepared>>>,
    /// Held while an image is decoded, and by whoever adds an entry.
    decoding: Mutex<()>,
}

impl Store {
    pub fn new(allowance: Allowance) -> Self {
        Self { allowance, entries: Mutex::default(), decoding: Mutex::default() }
    }

    pub fn prepare(&self, images: &[Placed], resampling: Resampling) -> Result<Vec<Arc<Prepared>>> {
        let files: Vec<FileHash> =
            images.iter().map(|image| Sha256::digest(&image.file).into()).collect();
        self.check(images, &files)?;
        // Holding the known ones first keeps a new image from pushing out a later one.
        let known: Vec<_> = files.iter().map(|file| self.find(file)).collect();
        let prepare = |(index, known): (usize, Option<_>)| match known {
            Some(known) => Ok(known),
            None => self.add(files[index], images[index].kept_bytes(), || {
                images[index].views(resampling).map_err(|fault| bad_image(index, fault))
            }),
        };
        known.into_iter().enumerate().map(prepare).collect()
    }

    /// Refuses what would not fit even with no other request.
    fn check(&self, images: &[Placed], files: &[FileHash]) -> Result<()> {
        let Allowance { decoding_bytes, kept_bytes, .. } = self.allowance;
        let sizes = |needed, most| {
            let (needed, most) = (format_bytes(needed), format_bytes(most));
            format!("{needed}, and the memory plan has {most} for that")
        };
        if let Some(index) = images.iter().position(|image| image.working_bytes() > decoding_bytes)
        {
            let [width, height] = images[index].header.size;
            let sizes = sizes(images[index].working_bytes(), decoding_bytes);
            let fault = format!(
                "is too large: decoding its {width}x{height} pixels takes {sizes}; send a smaller \
                 one, {REMEDY}"
            );
            return Err(bad_image(index, fault));
        }
        let distinct: HashMap<_, _> = files.iter().zip(images).collect();
        let total = distinct.values().map(|image| image.kept_bytes()).sum();
        if total > kept_bytes {
            let sizes = sizes(total, kept_bytes);
            return Err(refusal(format!(
                "too many images: holding them takes {sizes}; send fewer, {REMEDY}"
            )));
        }
        Ok(())
    }

    fn find(&self, file: &FileHash) -> Option<Arc<Prepared>> {
        let mut entries = lock(&self.entries);
        let index = entries.iter().position(|entry| entry.file == *file)?;
        entries[index..].rotate_left(1);
        entries.last().cloned()
    }

    fn add(
        &self,
        file: FileHash,
        bytes: u64,
        decode: impl FnOnce() -> Result<Vec<Seen>>,
    ) -> Result<Arc<Prepared>> {
        let _turn = lock(&self.decoding);
        if let Some(meanwhile) = self.find(&file) {
            return Ok(meanwhile);
        }
        self.make_room(bytes)?;
        let entry = Arc::new(Prepared { file, bytes, views: decode()? });
        lock(&self.entries).push(entry.clone());
        Ok(entry)
    }

    fn make_room(&self, bytes: u64) -> Result<()> {
        let mut entries = lock(&self.entries);
        let mut total = bytes + entries.iter().map(|entry| entry.bytes).sum::<u64>();
        while total > self.allowance.kept_bytes {
            let idle = entries.iter().position(|entry| Arc::strong_count(entry) == 1);
            total -= entries.remove(idle.ok_or(Error::Busy)?).bytes;
        }
        Ok(())
    }
}

/// A decoder that panics leaves nothing half done here.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    #[test]
    fn idle_images_are_kept_while_there_is_room_and_held_ones_always() {
        let store = Store::new(Allowance { kept_bytes: 25, ..Allowance::default() });
        let decoded = Cell::new(0);
        let add = |file: u8| {
            store.add([file; 32], 10, || {
                decoded.set(decoded.get() + 1);
                Ok(Vec::new())
            })
        };
        for file in [1, 2, 1, 3, 1] {
            add(file).unwrap();
        }
        assert_eq!(decoded.get(), 3, "only the second was pushed out");

        let held = [add(1).unwrap(), add(2).unwrap()];
        assert_eq!(add(3).err(), Some(Error::Busy));
        drop(held);
        assert!(add(3).is_ok());
    }
}
