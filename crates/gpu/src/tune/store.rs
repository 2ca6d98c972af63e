//! Keeps a tuned table in a file. One that is missing, stale or damaged reads as none.

use crate::context::Context;
use crate::registry::Tuning;
use crate::shader::SOURCES;
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

const VERSION: u32 = 1;

/// What a table was measured on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    chip: String,
    driver: String,
    kernels: u64,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    key: Key,
    table: Tuning,
    checksum: u64,
}

/// It may change with the compiler, which only makes a file stale.
fn hash(what: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    hasher.finish()
}

impl Key {
    pub fn of(context: &Context) -> Self {
        let info = context.adapter.get_info();
        // Metal names no driver: it comes with the system.
        let system = fs::read("/System/Library/CoreServices/SystemVersion.plist").ok();
        let driver = format!("{} {} {:x}", info.driver, info.driver_info, hash(system));
        Self { chip: info.name, driver, kernels: hash(SOURCES) }
    }

    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(self.chip.replace(|c: char| !c.is_ascii_alphanumeric(), "-") + ".json")
    }

    pub fn read(&self, folder: &Path, lanes: usize) -> Option<Tuning> {
        let stored: Stored = serde_json::from_slice(&fs::read(self.path(folder)).ok()?).ok()?;
        let Stored { version, key, table, checksum } = stored;
        let sound = checksum == hash(format!("{table:?}")) && table.fault(lanes).is_none();
        (version == VERSION && key == *self && sound).then_some(table)
    }

    pub fn write(&self, folder: &Path, table: &Tuning) -> io::Result<PathBuf> {
        let checksum = hash(format!("{table:?}"));
        let stored = Stored { version: VERSION, key: self.clone(), table: table.clone(), checksum };
        fs::create_dir_all(folder)?;
        fs::write(self.path(folder), serde_json::to_vec_pretty(&stored)?)?;
        Ok(self.path(folder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sound_file_of_this_chip_driver_and_kernels_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let key = Key { chip: "Apple M3 Max".into(), driver: "1".into(), kernels: 7 };
        let read = |key: &Key| key.read(folder.path(), 32);
        assert_eq!(read(&key), None);
        let path = key.write(folder.path(), &Tuning::nvidia()).unwrap();
        assert_eq!(read(&key), Some(Tuning::nvidia()));
        assert_eq!(read(&Key { driver: "2".into(), ..key.clone() }), None);
        assert_eq!(read(&Key { kernels: 8, ..key.clone() }), None);

        let text = fs::read_to_string(&path).unwrap();
        for damaged in [
            text.replace("\"version\": 1", "\"version\": 2"),
            text.replace("\"threads\": 256", "\"threads\": 128"),
            text[..text.len() / 2].into(),
            String::new(),
        ] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(read(&key), None);
        }
    }
}
