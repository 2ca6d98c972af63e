//! The loader that a family reads its weights through.
//!
//! It notes each tensor that was used, so that a load can stop at one that was not. It also notes
//! each weight under its name in MLX's layout, so that loading a family is all it takes to know how
//! to write it. Where the layouts differ, a family reads through [`Weights::foreign`], converts,
//! and exports the result itself.

mod stored;

pub(crate) use stored::plane_layout;

use crate::tensors::Tensor;
use crate::{Checkpoint, Config, Error, Result, random};
use kiln_program::{FloatType, Format, Matrix, Vector};
use serde_json::Value;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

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

/// A weight as MLX's layout has it.
#[derive(Clone, Debug)]
pub(crate) struct Export {
    pub shape: Vec<usize>,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Matrix(Matrix, Precision),
    /// With the type that it was stored in, if it was stored under that name.
    Vector(Vector, Option<FloatType>),
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    used: HashSet<String>,
    pub exports: BTreeMap<String, Export>,
    /// Changes to config.json, each with the keys that lead to it.
    pub settings: Vec<(Vec<String>, Value)>,
}

/// The tensors under one prefix. Names are relative to it, and the empty name is the prefix itself.
#[derive(Clone, Debug)]
pub struct Weights<'a> {
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) ledger: Rc<RefCell<Ledger>>,
    stored_prefix: String,
    /// `None` where MLX has no such tensors.
    mlx_prefix: Option<String>,
}

impl<'a> Weights<'a> {
    pub(crate) fn new(checkpoint: &'a Checkpoint) -> Self {
        let (ledger, stored_prefix) = Default::default();
        Self { checkpoint, ledger, stored_prefix, mlx_prefix: Some(String::new()) }
    }

    #[must_use]
    pub fn at(&self, name: impl ToString) -> Self {
        self.at_any(&name.to_string(), &[])
    }

    /// What MLX calls `mlx_name`, which the checkpoint may have under one of the `others`.
    #[must_use]
    pub fn at_any(&self, mlx_name: &str, others: &[&str]) -> Self {
        let mut names = std::iter::once(mlx_name).chain(others.iter().copied());
        self.renamed(mlx_name, names.find(|name| self.has(name)).unwrap_or(mlx_name))
    }

    /// What MLX calls `mlx_name`, and this checkpoint `stored`.
    #[must_use]
    pub fn renamed(&self, mlx_name: &str, stored: &str) -> Self {
        Self {
            stored_prefix: self.stored_name(stored),
            mlx_prefix: self.mlx_name(mlx_name),
            ..self.clone()
        }
    }

    /// The same tensors, read without being noted as part of MLX's layout.
    #[must_use]
    pub fn foreign(&self) -> Self {
        Self { mlx_prefix: None, ..self.clone() }
    }

    /// Whether there is a tensor of that name, or under it. A bare shape has none.
    pub fn has(&self, name: &str) -> bool {
        self.under(name).next().is_some()
    }

    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        self.find(name).map(|tensor| tensor.shape.as_slice())
    }

    /// Whether the weights are drawn at random, so that any tensor can be had.
    pub fn is_random(&self) -> bool {
        self.checkpoint.tensors.is_none()
    }

    /// Accepts the tensors of that name, or under it, as extras that the model has no use for.
    pub fn ignore(&self, name: &str) {
        self.ledger.borrow_mut().used.extend(self.under(name).map(|tensor| tensor.name.clone()));
    }

    /// The `weight` of a module, with its `scales` and `biases` if it is quantized. All but the
    /// last axis of `shape` become rows.
    pub fn matrix(&self, module: &str, shape: &[usize]) -> Result<Matrix> {
        self.matrix_with(Precision::Usual, module, shape)
    }

    pub fn matrix_with(
        &self,
        precision: Precision,
        module: &str,
        shape: &[usize],
    ) -> Result<Matrix> {
        let module = self.at(module);
        let paths = [&module.stored_prefix].into_iter().chain(&module.mlx_prefix);
        let declared = self.checkpoint.declared.of_module(paths.map(String::as_str));
        let matrix = if self.is_random() {
            let columns = shape[shape.len() - 1];
            let declared = declared.filter(|q| precision != Precision::Float && q.fits(columns));
            let format =
                declared.map_or(Format::Float(FloatType::Bf16), |q| q.format(FloatType::Bf16));
            random::matrix(&module.stored_name("weight"), shape, format)?
        } else if module.has("scales") {
            stored::quantized(&module, shape, declared)?
        } else {
            stored::floats(module.take("weight")?, shape)?
        };
        module.export_matrix(precision, "weight", shape, &matrix);
        Ok(matrix)
    }

    /// A tensor of floats that is no module's `weight`, as a lazy matrix.
    pub fn float_matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let matrix = if self.is_random() {
            random::matrix(&self.stored_name(name), shape, Format::Float(FloatType::Bf16))?
        } else {
            stored::floats(self.take(name)?, shape)?
        };
        self.export_matrix(Precision::Float, name, shape, &matrix);
        Ok(matrix)
    }

    /// `NAME_blocks` and `NAME_scales`, which is how gpt-oss is published.
    pub fn mxfp4_blocks(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let part = |suffix| self.take(&format!("{name}_{suffix}"));
        stored::mxfp4_blocks(part("blocks")?, part("scales")?, shape)
    }

    /// A small tensor, read at once.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        let vector = if self.is_random() {
            random::vector(&self.stored_name(name), shape)?
        } else {
            stored::vector(self.take(name)?, shape)?
        };
        self.export_vector(name, shape, &vector);
        Ok(vector)
    }

    /// A small tensor of indices, of any shape.
    pub fn integers(&self, name: &str) -> Result<Vec<usize>> {
        stored::integers(self.take(name)?)
    }

    /// Says what MLX's layout has under a tensor's name. To be quantized, that ends in `weight`.
    pub fn export_matrix(
        &self,
        precision: Precision,
        name: &str,
        shape: &[usize],
        matrix: &Matrix,
    ) {
        self.export(name, shape, Content::Matrix(matrix.clone(), precision));
    }

    pub fn export_vector(&self, name: &str, shape: &[usize], vector: &Vector) {
        let float = self.find(name).and_then(|tensor| tensor.float_type().ok());
        self.export(name, shape, Content::Vector(vector.clone(), float));
    }

    /// Leaves the matrices that were read under this prefix unquantized in a converted copy.
    pub fn keep_as_floats(&self) {
        let Some(prefix) = &self.mlx_prefix else { return };
        let exports = &mut self.ledger.borrow_mut().exports;
        for (_, export) in exports.range_mut(names_below(prefix)) {
            if let Content::Matrix(_, precision) = &mut export.content {
                *precision = Precision::Float;
            }
        }
    }

    /// Sets a field of `config` in a converted copy, where mlx-lm needs another spelling.
    pub fn export_setting(&self, config: &Config, key: &str, value: impl Into<Value>) {
        let path = config.path().iter().cloned().chain([key.into()]).collect();
        self.ledger.borrow_mut().settings.push((path, value.into()));
    }

    /// Fails if the checkpoint has a tensor that was neither read nor ignored.
    pub fn expect_all_used(&self) -> Result<()> {
        let used = &self.ledger.borrow().used;
        let names = self.checkpoint.tensors.iter().flat_map(BTreeMap::keys);
        // Older versions of transformers saved buffers that follow from the config.
        let derived = |name: &str| name.ends_with(".inv_freq") || name.ends_with(".position_ids");
        let mut unused = names.filter(|name| !used.contains(*name) && !derived(name));
        let Some(first) = unused.next() else { return Ok(()) };
        let others = match unused.count() {
            0 => String::new(),
            count => format!("(and {count} more) "),
        };
        let problem = format!("{others}is not used by the model that config.json describes");
        Err(Error::tensor(first, problem))
    }

    fn export(&self, name: &str, shape: &[usize], content: Content) {
        if let Some(name) = self.mlx_name(name) {
            self.ledger.borrow_mut().exports.insert(name, Export { shape: shape.into(), content });
        }
    }

    fn take(&self, name: &str) -> Result<&'a Tensor> {
        let missing = || Error::tensor(&self.stored_name(name), "is missing from the weight files");
        let tensor = self.find(name).ok_or_else(missing)?;
        self.ledger.borrow_mut().used.insert(tensor.name.clone());
        Ok(tensor)
    }

    fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.checkpoint.tensors.as_ref()?.get(&self.stored_name(name))
    }

    fn under(&self, name: &str) -> impl Iterator<Item = &'a Tensor> {
        let range = names_below(&self.stored_name(name));
        let below = self.checkpoint.tensors.as_ref().map(|tensors| tensors.range(range));
        self.find(name).into_iter().chain(below.into_iter().flatten().map(|(_, tensor)| tensor))
    }

    fn stored_name(&self, name: &str) -> String {
        join(&self.stored_prefix, name)
    }

    fn mlx_name(&self, name: &str) -> Option<String> {
        self.mlx_prefix.as_ref().map(|prefix| join(prefix, name))
    }
}

fn names_below(prefix: &str) -> Range<String> {
    // A slash is the character that follows a full stop.
    format!("{prefix}.")..format!("{prefix}/")
}

fn join(prefix: &str, name: &str) -> String {
    let separator = if prefix.is_empty() || name.is_empty() { "" } else { "." };
    [prefix, separator, name].concat()
}
