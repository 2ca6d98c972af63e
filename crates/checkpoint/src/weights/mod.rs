//! The loader that a family reads its weights through.
//!
//! Tensors have one canonical layout, which is MLX's. Where a package has another, a block reads it
//! through [`Weights::as_stored`] and defines the canonical tensor from that. The loader notes each
//! stored tensor that was used, so that a load can stop at one that was not, and each canonical one.

mod stored;

pub(crate) use stored::plane_layout;

use crate::quantization::Declared;
use crate::random::GgufMix;
use crate::tensors::Entry;
use crate::{Error, Result, random};
use kiln_program::{FloatType, Format, Matrix, Vector};
use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

/// The tensors of a package.
#[derive(Debug)]
pub(crate) struct Store {
    pub declared: Declared,
    pub gguf_mix: Option<GgufMix>,
    /// `None` for a bare shape.
    pub tensors: Option<BTreeMap<String, Entry>>,
}

/// A canonical tensor that a family has read.
#[derive(Clone, Debug)]
pub(crate) struct Loaded {
    pub shape: Vec<usize>,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// A module's `weight`, which may be quantized.
    Matrix(Matrix),
    Floats(Matrix),
    /// With the type that it was stored in, if it was stored under that name.
    Vector(Vector, Option<FloatType>),
    Integers(Vec<usize>),
}

#[derive(Debug, Default)]
struct Record {
    used: HashSet<String>,
    loaded: BTreeMap<String, Loaded>,
}

/// The tensors under one prefix. Names are relative to it, and the empty name is the prefix itself.
#[derive(Clone, Debug)]
pub struct Weights<'a> {
    store: &'a Store,
    record: Rc<RefCell<Record>>,
    stored_prefix: String,
    /// `None` where the canonical layout has no such tensors.
    canonical_prefix: Option<String>,
}

impl<'a> Weights<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        let (record, stored_prefix) = Default::default();
        Self { store, record, stored_prefix, canonical_prefix: Some(String::new()) }
    }

    #[must_use]
    pub fn at(&self, name: impl ToString) -> Self {
        self.at_any(&name.to_string(), &[])
    }

    /// What is canonically called `canonical`, which the package may have under one of the `others`.
    #[must_use]
    pub fn at_any(&self, canonical: &str, others: &[&str]) -> Self {
        let mut names = std::iter::once(canonical).chain(others.iter().copied());
        self.renamed(canonical, names.find(|name| self.has(name)).unwrap_or(canonical))
    }

    /// What is canonically called `canonical`, and in this package `stored`.
    #[must_use]
    pub fn renamed(&self, canonical: &str, stored: &str) -> Self {
        Self {
            stored_prefix: self.stored_name(stored),
            canonical_prefix: self.canonical_name(canonical),
            ..self.clone()
        }
    }

    /// The same tensors, as what canonical ones are made from.
    #[must_use]
    pub fn as_stored(&self) -> Self {
        Self { canonical_prefix: None, ..self.clone() }
    }

    /// Whether there is a tensor of that name, or under it. A bare shape has none.
    pub fn has(&self, name: &str) -> bool {
        self.under(name).next().is_some()
    }

    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        self.find(name).map(Entry::shape)
    }

    /// Whether the weights are drawn at random, so that any tensor can be had.
    pub fn is_random(&self) -> bool {
        self.store.tensors.is_none()
    }

    /// Whether this is a bare shape whose config says that it is published as gpt-oss is.
    pub fn draws_mxfp4_blocks(&self) -> bool {
        self.is_random() && self.store.declared.mxfp4_blocks
    }

    /// Accepts the tensors of that name, or under it, as extras that the model has no use for.
    pub fn ignore(&self, name: &str) {
        self.record.borrow_mut().used.extend(self.under(name).cloned());
    }

    /// The `weight` of a module, with its `scales` and `biases` if it is quantized. All but the
    /// last axis of `shape` become rows.
    pub fn matrix(&self, module: &str, shape: &[usize]) -> Result<Matrix> {
        let module = self.at(module);
        let paths = [&module.stored_prefix].into_iter().chain(&module.canonical_prefix);
        let declared = self.store.declared.of_module(paths.map(String::as_str));
        let matrix = if self.is_random() {
            let columns = shape[shape.len() - 1];
            let declared = declared.filter(|q| q.fits(columns));
            let format =
                declared.map_or(Format::Float(FloatType::Bf16), |q| q.format(FloatType::Bf16));
            let mixed = self.store.gguf_mix.map(|mix| mix.format(&module.stored_prefix, columns));
            random::matrix(&module.stored_name("weight"), shape, mixed.unwrap_or(format))?
        } else if module.has("scales") {
            let (codes, scales) =
                (module.take("weight")?.stored()?, module.take("scales")?.stored()?);
            let matrix = stored::quantized(
                codes,
                scales,
                || module.take("biases")?.stored(),
                shape,
                declared,
            )?;
            match module.has("global_scale") {
                true => stored::globally_scaled(matrix, module.take("global_scale")?, shape)?,
                false => matrix,
            }
        } else {
            stored::whole(module.take("weight")?, shape)?
        };
        module.define_matrix("", shape, &matrix);
        Ok(matrix)
    }

    /// A tensor of floats that is no module's `weight`, as a lazy matrix.
    pub fn float_matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let matrix = if self.is_random() {
            random::matrix(&self.stored_name(name), shape, Format::Float(FloatType::Bf16))?
        } else {
            stored::whole(self.take(name)?, shape)?
        };
        self.define_floats(name, shape, &matrix);
        Ok(matrix)
    }

    /// `NAME_blocks` and `NAME_scales`, which is how gpt-oss is published.
    pub fn mxfp4_blocks(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        if self.is_random() {
            return random::matrix(&self.stored_name(name), shape, Format::Mxfp4);
        }
        let part = |suffix| self.take(&format!("{name}_{suffix}"))?.stored();
        stored::mxfp4_blocks(part("blocks")?, part("scales")?, shape)
    }

    /// A small tensor, read at once.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        let vector = if self.is_random() {
            random::vector(&self.stored_name(name), shape)?
        } else {
            stored::vector(self.take(name)?, shape)?
        };
        self.define_vector(name, shape, &vector);
        Ok(vector)
    }

    /// One end of a range, which may be infinite.
    pub fn bound(&self, name: &str) -> Result<f32> {
        let vector = stored::bounds(self.take(name)?, &[])?;
        self.define_vector(name, &[], &vector);
        Ok(vector[0])
    }

    /// A small tensor of indices, of any shape.
    pub fn integers(&self, name: &str) -> Result<Vec<usize>> {
        stored::integers(self.take(name)?)
    }

    /// Gives the canonical `weight` of a module that is stored in another layout.
    pub fn define_matrix(&self, module: &str, shape: &[usize], matrix: &Matrix) {
        self.at(module).define("weight", shape, Content::Matrix(matrix.clone()));
    }

    /// As [`Weights::define_matrix`], for what [`Weights::float_matrix`] would read.
    pub fn define_floats(&self, name: &str, shape: &[usize], matrix: &Matrix) {
        self.define(name, shape, Content::Floats(matrix.clone()));
    }

    pub fn define_vector(&self, name: &str, shape: &[usize], vector: &Vector) {
        let float = self.find(name).and_then(|entry| entry.stored().ok()?.float_type().ok());
        self.define(name, shape, Content::Vector(vector.clone(), float));
    }

    pub fn define_integers(&self, name: &str, numbers: Vec<usize>) {
        self.define(name, &[numbers.len()], Content::Integers(numbers));
    }

    /// The canonical tensors that were read so far, under any prefix.
    pub(crate) fn loaded(&self) -> BTreeMap<String, Loaded> {
        self.record.borrow().loaded.clone()
    }

    /// Fails if the checkpoint has a tensor that was neither read nor ignored.
    pub fn expect_all_used(&self) -> Result<()> {
        let used = &self.record.borrow().used;
        let names = self.store.tensors.iter().flat_map(BTreeMap::keys);
        // Older versions of transformers saved buffers that follow from the config.
        let derived = |name: &str| name.ends_with(".inv_freq") || name.ends_with(".position_ids");
        let mut unused = names.filter(|name| !used.contains(*name) && !derived(name));
        let Some(first) = unused.next() else { return Ok(()) };
        let others = match unused.count() {
            0 => String::new(),
            count => format!("(and {count} more) "),
        };
        let problem = format!("{others}is not used by the model that the config describes");
        Err(Error::tensor(first, problem))
    }

    fn define(&self, name: &str, shape: &[usize], content: Content) {
        if let Some(name) = self.canonical_name(name) {
            self.record.borrow_mut().loaded.insert(name, Loaded { shape: shape.into(), content });
        }
    }

    fn take(&self, name: &str) -> Result<&'a Entry> {
        let missing = || Error::tensor(&self.stored_name(name), "is missing from the weight files");
        let entry = self.find(name).ok_or_else(missing)?;
        self.record.borrow_mut().used.insert(self.stored_name(name));
        Ok(entry)
    }

    fn find(&self, name: &str) -> Option<&'a Entry> {
        self.store.tensors.as_ref()?.get(&self.stored_name(name))
    }

    /// The full names of the tensors of that name, or under it.
    fn under(&self, name: &str) -> impl Iterator<Item = &'a String> {
        let name = self.stored_name(name);
        let within = |tensors: &'a BTreeMap<String, Entry>| {
            tensors.get_key_value(&name).into_iter().chain(tensors.range(names_below(&name)))
        };
        self.store.tensors.as_ref().map(within).into_iter().flatten().map(|(name, _)| name)
    }

    fn stored_name(&self, name: &str) -> String {
        join(&self.stored_prefix, name)
    }

    fn canonical_name(&self, name: &str) -> Option<String> {
        self.canonical_prefix.as_ref().map(|prefix| join(prefix, name))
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
