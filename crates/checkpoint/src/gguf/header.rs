//! The start of a GGUF file: its metadata, and where its tensors lie.
//!
//! Nothing in a header is trusted. Every count is held to a limit, and to the bytes that are left.

use super::types;
use crate::tensors::damaged;
use crate::{Config, Error, Result};
use kiln_program::Format;
use serde_json::{Map, Value};
use std::collections::{BTreeMap, HashSet};
use std::io::{BufReader, ErrorKind, Read};
use std::path::Path;

/// The largest vocabularies take a tenth of this.
const MAX_HEADER_BYTES: u64 = 160 << 20;
/// Of keys, and of tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// Of all arrays together.
const MAX_ITEMS: u64 = 1 << 22;
/// An array with a number for each layer is a field. Longer ones belong to the vocabulary.
const MAX_FIELD_ITEMS: u64 = 1 << 10;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_TEXT_BYTES: u64 = 32 << 20;
const MAX_AXES: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;

const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Debug)]
pub(crate) struct Header {
    /// All but the vocabulary's arrays.
    pub fields: Config,
    texts: BTreeMap<String, Vec<Box<str>>>,
    numbers: BTreeMap<String, Vec<f32>>,
    pub tensors: Vec<TensorInfo>,
}

#[derive(Clone, Debug)]
pub(crate) struct TensorInfo {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// The error is the name of a type that Kiln lacks.
    pub format: Result<Format, String>,
    /// In the file.
    pub start: u64,
}

impl Header {
    /// Reads the start of a file of `size` bytes, and checks that its tensors lie within it.
    pub fn read(path: &Path, source: impl Read, size: u64) -> Result<Self> {
        let source = BufReader::with_capacity(256 << 10, source);
        let mut reader = Reader { path, source, size, place: 0, items: 0 };
        reader.preamble()?;
        let (tensor_count, key_count) =
            (reader.count("tensors", MAX_ENTRIES)?, reader.count("keys", MAX_ENTRIES)?);
        let (mut fields, mut texts, mut numbers) = (Map::new(), BTreeMap::new(), BTreeMap::new());
        for _ in 0..key_count {
            let (key, kind) = (reader.text(MAX_NAME_BYTES)?, reader.word()?);
            if kind != ARRAY {
                fields.insert(key, reader.scalar(kind)?);
                continue;
            }
            let (kind, count) =
                (reader.word()?, reader.count("array items", MAX_ITEMS - reader.items)?);
            reader.items += count;
            let items = (0..count).map(|_| reader.scalar(kind));
            if count <= MAX_FIELD_ITEMS && !key.starts_with("tokenizer.ggml.") {
                fields.insert(key, items.collect::<Result<_>>()?);
            } else if kind == STRING {
                let items = items.map(|item| Ok(item?.as_str().unwrap_or_default().into()));
                texts.insert(key, items.collect::<Result<_>>()?);
            } else {
                let items = items.map(|item| Ok(item?.as_f64().unwrap_or_default() as f32));
                numbers.insert(key, items.collect::<Result<_>>()?);
            }
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;
        let fields = Config::from_fields(path, fields);
        let alignment = fields.optional_size("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        reader.place_tensors(&mut tensors, alignment as u64)?;
        Ok(Self { fields, texts, numbers, tensors })
    }

    pub fn texts(&self, key: &str) -> &[Box<str>] {
        self.texts.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn numbers(&self, key: &str) -> &[f32] {
        self.numbers.get(key).map_or(&[], Vec::as_slice)
    }
}

struct Reader<'a, R> {
    path: &'a Path,
    source: R,
    size: u64,
    place: u64,
    items: u64,
}

impl<R: Read> Reader<'_, R> {
    fn preamble(&mut self) -> Result<()> {
        let problem = match &self.bytes()? {
            b"GGUF" => match self.word()? {
                2 | 3 => return Ok(()),
                version if version.swap_bytes() <= 3 && version > 0 => {
                    "is a big-endian GGUF file; Kiln reads little-endian ones".into()
                }
                version => format!("has version {version} of GGUF; Kiln reads versions 2 and 3"),
            },
            b"vers" => "is only a Git LFS pointer; run `git lfs pull`".into(),
            _ => "is no GGUF file; give one, or the folder of a safetensors model".into(),
        };
        Err(Error::file(self.path, problem))
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, axes) = (self.text(MAX_NAME_BYTES)?, self.word()?);
        if axes > MAX_AXES {
            return Err(self.damaged(format!("`{name}` claims {axes} axes")));
        }
        let lengths = (0..axes).map(|_| Ok(u64::from_le_bytes(self.bytes()?) as usize));
        let mut shape = lengths.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let format = types::format(self.word()?);
        Ok(TensorInfo { name, shape, format, start: u64::from_le_bytes(self.bytes()?) })
    }

    /// Their offsets count from the end of the header.
    fn place_tensors(&self, tensors: &mut [TensorInfo], alignment: u64) -> Result<()> {
        let (data, mut names, mut end) =
            (self.place.next_multiple_of(alignment), HashSet::new(), 0);
        tensors.sort_by_key(|tensor| tensor.start);
        for TensorInfo { name, shape, format, start } in tensors {
            let fault = |fault: String| Err(self.damaged(format!("`{name}` {fault}")));
            if !names.insert(&*name) {
                return fault("is there twice".into());
            }
            let Ok(format) = *format else { continue };
            let count =
                shape.iter().try_fold(1u64, |count, &length| count.checked_mul(length as u64));
            let whole_groups = shape.last().unwrap_or(&1).is_multiple_of(format.group());
            let Some(count) = count.filter(|&count| count > 0 && whole_groups) else {
                return fault(format!("cannot have the shape {shape:?} in {format}"));
            };
            let bytes = (count / format.group() as u64)
                .saturating_mul(format.block_bytes().unwrap_or(0) as u64);
            if *start < end || !start.is_multiple_of(alignment) {
                return fault(format!("cannot start at the offset {start}"));
            }
            (end, *start) = (start.saturating_add(bytes), start.saturating_add(data));
            if start.saturating_add(bytes) > self.size {
                return fault(format!("ends past the file's {} bytes", self.size));
            }
        }
        Ok(())
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            BOOL => (self.bytes()? != [0]).into(),
            STRING => self.text(MAX_TEXT_BYTES)?.into(),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(self.damaged(format!("a value has the unknown type {kind}"))),
        })
    }

    fn text(&mut self, most: u64) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes in a text", most)? as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|text| String::from_utf8_lossy(text.as_bytes()).into()))
    }

    /// A count of things that take at least a byte each.
    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = u64::from_le_bytes(self.bytes()?);
        if count > most.min(self.size - self.place) {
            return Err(self.damaged(format!("its header claims {count} {what}")));
        }
        Ok(count)
    }

    fn word(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const COUNT: usize>(&mut self) -> Result<[u8; COUNT]> {
        let mut bytes = [0; COUNT];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.place += bytes.len() as u64;
        if self.place > self.size.min(MAX_HEADER_BYTES) {
            return Err(self.damaged(format!(
                "its header does not end within {} bytes",
                self.size.min(MAX_HEADER_BYTES)
            )));
        }
        self.source.read_exact(bytes).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => self.damaged("it ends within its header".into()),
            _ => Error::Io { path: self.path.into(), cause },
        })
    }

    fn damaged(&self, detail: String) -> Error {
        damaged(self.path, detail)
    }
}
