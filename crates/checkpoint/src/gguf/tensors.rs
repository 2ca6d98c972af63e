//! A GGUF model's tensors, and the ways to rearrange them. Matrices stay lazy throughout.

use super::header::TensorInfo;
use crate::tensors::{Prepared, WeightFile};
use crate::{Error, Result};
use kiln_program::{FloatType, Format, Matrix};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Tensors(pub BTreeMap<String, Prepared>);

/// A name in GGUF, and what it becomes. Each is a whole tensor's or a module's.
pub(super) type Renaming = (&'static str, &'static str);

/// Refuses the types that Kiln lacks, all at once.
pub(super) fn check_types<'a>(
    path: &Path,
    infos: impl Iterator<Item = &'a TensorInfo>,
) -> Result<()> {
    let lacked: BTreeSet<_> = infos.filter_map(|info| info.format.clone().err()).collect();
    if lacked.is_empty() {
        return Ok(());
    }
    Err(Error::Types { path: path.into(), types: Vec::from_iter(lacked).join(", ") })
}

impl Tensors {
    /// Adds the tensors of one file. Without the file, they have the right size and any numbers.
    pub fn add(&mut self, infos: &[TensorInfo], file: Option<&Arc<WeightFile>>) -> Result<()> {
        for TensorInfo { name, shape, format, start } in infos {
            let Ok(format) = *format else { continue };
            let columns = shape.last().copied().unwrap_or(1);
            let size = [shape.iter().product::<usize>() / columns, columns];
            let matrix = match file {
                Some(file) => {
                    let (file, own_name, start) = (file.clone(), name.clone(), *start);
                    let read =
                        move |offset, out: &mut [u8]| file.read(&own_name, start + offset, out);
                    Matrix::from_blocks(name, size, format, read)?
                }
                None => stand_in(name, size, format)?,
            };
            if self.0.insert(name.clone(), Prepared { shape: shape.clone(), matrix }).is_some() {
                return Err(Error::tensor(name, "is in two of the files"));
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Whether any layer has that tensor.
    pub fn has_any(&self, ending: &str) -> bool {
        self.0.keys().any(|name| name.ends_with(ending))
    }

    pub fn get(&self, name: &str) -> Result<&Prepared> {
        self.0.get(name).ok_or_else(|| Error::tensor(name, "is missing from the weight files"))
    }

    /// Removes a small tensor, and returns its numbers.
    pub fn take_numbers(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        self.0.remove(name).map(|tensor| tensor.numbers()).transpose()
    }

    /// Changes a tensor, if it is there.
    pub fn change(
        &mut self,
        name: &str,
        change: impl FnOnce(&Prepared) -> Result<Prepared>,
    ) -> Result<()> {
        if let Some(tensor) = self.0.get_mut(name) {
            *tensor = change(tensor)?;
        }
        Ok(())
    }

    /// Changes each number of the small tensors that `chosen` names.
    pub fn map_numbers(
        &mut self,
        chosen: impl Fn(&str) -> bool,
        map: fn(f32) -> f32,
    ) -> Result<()> {
        for (_, tensor) in self.0.iter_mut().filter(|(name, _)| chosen(name)) {
            *tensor = tensor.with_numbers(tensor.numbers()?.into_iter().map(map).collect())?;
        }
        Ok(())
    }

    /// Takes a fused module apart, if it is there. Its outputs repeat a pattern of runs, each with
    /// a new module's name and a length.
    pub fn split(&mut self, layer: &str, fused: &str, parts: &[(&str, usize)]) -> Result<()> {
        let period: usize = parts.iter().map(|part| part.1).fold(0, usize::saturating_add);
        for leaf in ["weight", "bias"] {
            let name = format!("{layer}{fused}.{leaf}");
            let Some(whole) = self.0.remove(&name) else { continue };
            let (axis, outputs) = (whole.output_axis(leaf)?, whole.outputs(leaf)?);
            if parts.iter().any(|part| part.1 == 0) || !outputs.is_multiple_of(period) {
                let problem =
                    format!("has the shape {:?}, which does not split as {parts:?}", whole.shape);
                return Err(Error::tensor(&name, problem));
            }
            let (all_outputs, mut offset) = (whole.shape[..=axis].iter().product(), 0);
            for &(part, length) in parts {
                let runs = (offset..all_outputs).step_by(period).map(|start| start..start + length);
                let mut shape = whole.shape.clone();
                shape[axis] = outputs / period * length;
                let matrix = match leaf {
                    "weight" => whole.matrix.select_rows(runs)?,
                    _ => select_numbers(&whole, runs)?,
                };
                self.0.insert(format!("{layer}{part}.{leaf}"), Prepared { shape, matrix });
                offset += length;
            }
        }
        Ok(())
    }

    /// Gives each tensor its canonical name. Those of `layers` follow `{from}N.`, which becomes
    /// `{to}N.`. The first entry that fits counts, and a tensor that none fits keeps its name.
    pub fn rename(&mut self, top: &[Renaming], [from, to]: [&str; 2], layers: &[Renaming]) {
        let renamed = |name: &str| {
            let in_layer = name.strip_prefix(from).and_then(|rest| rest.split_once('.'));
            match in_layer {
                Some((layer, rest)) => Some(format!("{to}{layer}.{}", look_up(layers, rest)?)),
                None => look_up(top, name),
            }
        };
        let tensors = std::mem::take(&mut self.0).into_iter();
        self.0 = tensors.map(|(name, tensor)| (renamed(&name).unwrap_or(name), tensor)).collect();
    }
}

fn look_up(table: &[Renaming], name: &str) -> Option<String> {
    table.iter().find_map(|(from, to)| {
        let rest =
            name.strip_prefix(from).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        Some(format!("{to}{rest}"))
    })
}

fn select_numbers(vector: &Prepared, runs: impl Iterator<Item = Range<usize>>) -> Result<Matrix> {
    let numbers = vector.numbers()?;
    let chosen: Vec<_> = runs.flatten().map(|index| numbers[index]).collect();
    Ok(Matrix::from_f32(vector.matrix.name(), [1, chosen.len()], chosen)?)
}

/// Ones suit every small tensor from which a setting is read.
fn stand_in(name: &str, size: [usize; 2], format: Format) -> kiln_program::Result<Matrix> {
    if format != Format::Float(FloatType::F32) {
        return Matrix::random(name, size, format, 1.0);
    }
    Matrix::new(name, size, format, |_, _, out: &mut [u8]| {
        out.as_chunks_mut().0.fill(1f32.to_le_bytes());
        Ok(())
    })
}
