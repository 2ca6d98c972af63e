//! Writes the weights that a family loaded as a quantized MLX checkpoint.

mod encode;
mod shard;
mod staging;

use crate::error::AtPath;
use crate::weights::{Content, Loaded};
use crate::{Config, Error, Package, Progress, Quantization, Result, Weights, files};
use kiln_program::{FloatType, Format, Matrix};
use serde_json::{Map, Value, json};
use shard::Entry;
use staging::Staging;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

/// As in mlx-lm.
const SHARD_BYTES: u64 = 5 << 30;

/// How a matrix is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// As the user asks.
    Usual,
    /// To 8 bits, as MLX does with routers.
    Fine,
    /// Not at all, because MLX has no quantized form of that module.
    Float,
}

/// A checkpoint that is about to be written.
pub struct Export<'a> {
    package: &'a Package,
    tensors: BTreeMap<String, Loaded>,
    /// Each with its name. The index lists none of their tensors.
    side_files: Vec<(&'static str, BTreeMap<String, Loaded>)>,
    config: Value,
}

impl<'a> Export<'a> {
    /// Takes all that was loaded through `weights`.
    pub fn new(package: &'a Package, weights: &Weights) -> Self {
        Self {
            package,
            tensors: weights.loaded(),
            side_files: Vec::new(),
            config: package.config().fields().clone().into(),
        }
    }

    /// Takes all that was loaded through `weights`, for a file of its own.
    pub fn add_side_file(&mut self, name: &'static str, weights: &Weights) {
        self.side_files.push((name, weights.loaded()));
    }

    /// Of the first tensor whose name has that ending.
    pub fn shape(&self, ending: &str) -> Option<&[usize]> {
        let found = self.tensors.iter().find(|(name, _)| name.ends_with(ending));
        found.map(|(_, tensor)| tensor.shape.as_slice())
    }

    /// Sets a field in one `section` of the config.
    pub fn set(&mut self, section: &Config, key: &str, value: impl Into<Value>) {
        section.path().iter().fold(&mut self.config, |object, key| &mut object[key])[key] =
            value.into();
    }

    /// Writes the new folder `out`. If `progress` breaks off, or anything fails, nothing is left.
    pub fn write(
        &self,
        out: &Path,
        quantization: Quantization,
        precision_of: &dyn Fn(&str) -> Precision,
        progress: &dyn Fn(Progress) -> ControlFlow<()>,
    ) -> Result<()> {
        let source = self.package.path();
        if self.package.is_gguf() {
            return Err(Error::file(
                source,
                "is GGUF, which runs as it is; to quantize, start from the original model",
            ));
        }
        if self.package.is_quantized() {
            return Err(Error::file(source, "is already quantized; start from the original model"));
        }
        let mut entries = entries(&self.tensors, quantization, precision_of)?;
        let staging = Staging::begin(out)?;
        write_shards(&staging.folder, &entries, progress)?;
        for (name, tensors) in &self.side_files {
            let beside = self::entries(tensors, quantization, precision_of)?;
            shard::write(&staging.folder.join(name), &beside, &mut |_| Ok(()))?;
            entries.extend(beside);
        }
        write_json(&staging.folder.join(files::CONFIG), &self.config_json(&entries, quantization))?;
        let mut names = files::names_in(source)?;
        // Some companions lie in a folder.
        let present = files::COMPANIONS.into_iter().filter(|name| source.join(name).is_file());
        names.extend(present.map(String::from));
        for name in names.iter().filter(|name| travels_along(name)) {
            // Not `fs::copy`, which would carry over a cache's read-only permissions.
            let bytes = std::fs::read(source.join(name)).at(&source.join(name))?;
            let copy = staging.folder.join(name);
            copy.parent().map_or(Ok(()), std::fs::create_dir_all).at(out)?;
            std::fs::write(copy, bytes).at(out)?;
        }
        staging.publish()
    }

    fn config_json(&self, entries: &[Entry], quantization: Quantization) -> Value {
        let mut declared = quantization.to_json();
        for entry in entries {
            if let Some(own) = Quantization::of(entry.format).filter(|&own| own != quantization) {
                declared[entry.module()] = own.to_json();
            }
        }
        let mut config = self.config.clone();
        config["quantization"] = declared.clone();
        config["quantization_config"] = declared;
        config
    }
}

fn entries(
    tensors: &BTreeMap<String, Loaded>,
    quantization: Quantization,
    precision_of: &dyn Fn(&str) -> Precision,
) -> Result<Vec<Entry>> {
    let float_of = |tensor: &Loaded| match &tensor.content {
        Content::Vector(_, float) => *float,
        Content::Matrix(_) | Content::Floats(_) | Content::Integers(_) => None,
    };
    let usual_float = tensors.values().find_map(float_of).unwrap_or(FloatType::Bf16);
    let (mut entries, mut fitting, mut misfits) = (Vec::new(), 0, 0);
    for (name, Loaded { shape, content }) in tensors {
        let (source, format) = match content {
            Content::Vector(vector, float) => {
                let source = Matrix::from_f32(name, [1, vector.len()], vector.to_vec())?;
                (source, Format::Float(float.unwrap_or(usual_float)))
            }
            Content::Integers(numbers) => {
                entries.push(Entry::of_integers(name, numbers)?);
                continue;
            }
            Content::Floats(matrix) => (matrix.clone(), matrix.format()),
            Content::Matrix(matrix) => {
                let precision = precision_of(name);
                let format = target_format(matrix, precision, quantization);
                if precision == Precision::Usual {
                    *if format.is_some() { &mut fitting } else { &mut misfits } += 1;
                }
                (matrix.clone(), format.unwrap_or(matrix.format()))
            }
        };
        entries.push(Entry {
            name: name.clone(),
            shape: shape.clone(),
            source,
            format,
            is_integers: false,
        });
    }
    let advice = "not a multiple of the group size; try a smaller one";
    if fitting == 0 {
        return Err(Error::Option(format!("the width of every matrix is {advice}")));
    }
    if misfits > 0 {
        tracing::warn!("{misfits} matrices stay unquantized: their width is {advice}");
    }
    Ok(entries)
}

/// `None` leaves the matrix as it is stored.
fn target_format(matrix: &Matrix, precision: Precision, usual: Quantization) -> Option<Format> {
    let Format::Float(float) = matrix.format() else { return None };
    let quantization = match precision {
        Precision::Usual => usual,
        Precision::Fine => Quantization::FINE,
        Precision::Float => return None,
    };
    quantization.fits(matrix.columns()).then(|| quantization.format(float))
}

fn write_shards(
    folder: &Path,
    entries: &[Entry],
    progress: &dyn Fn(Progress) -> ControlFlow<()>,
) -> Result<()> {
    let (mut done, total) = (0, entries.iter().map(Entry::bytes).sum());
    let mut advance = |bytes| {
        done += bytes;
        progress(Progress { done, total }).continue_value().ok_or(Error::Interrupted)
    };
    let shards = split(entries, SHARD_BYTES);
    let mut weight_map = Map::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = match shards.len() {
            1 => files::SINGLE_FILE.into(),
            count => files::shard_name("model", number, count),
        };
        shard::write(&folder.join(&file), shard, &mut advance)?;
        let names = shard.iter().flat_map(Entry::tensors);
        weight_map.extend(names.map(|(name, _)| (name, file.clone().into())));
    }
    let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
    write_json(&folder.join(files::INDEX), &index)
}

/// Runs of entries of at most `most` bytes, unless one entry alone has more.
fn split(mut entries: &[Entry], most: u64) -> Vec<&[Entry]> {
    let mut shards = Vec::new();
    while !entries.is_empty() {
        let mut bytes = 0;
        let fits = |entry: &&Entry| {
            bytes += entry.bytes();
            bytes <= most
        };
        let (shard, rest) = entries.split_at(entries.iter().take_while(fits).count().max(1));
        shards.push(shard);
        entries = rest;
    }
    shards
}

/// The tokenizer, templates, other configs and the licence.
fn travels_along(name: &str) -> bool {
    files::COMPANIONS.contains(&name)
        || files::TOKENIZER_PARTS.contains(&name)
        || ["tokenizer.model", "normalizer.json"].contains(&name)
        || ["LICENSE", "NOTICE"].iter().any(|start| name.starts_with(start))
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    std::fs::write(path, format!("{value:#}\n")).at(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_keep_to_their_size_and_take_oversized_tensors_alone() {
        let entry = |floats: usize| Entry {
            name: "a".into(),
            shape: vec![floats],
            source: Matrix::from_f32("a", [1, floats], vec![0.0; floats]).unwrap(),
            format: Format::Float(FloatType::F32),
            is_integers: false,
        };
        let entries = [3, 7, 1, 25, 4, 4].map(entry);
        let counts: Vec<_> = split(&entries, 40).iter().map(|shard| shard.len()).collect();
        assert_eq!(counts, [2, 1, 1, 2]);
    }
}
