//! The table, with a file for each group of ops.

mod attention;
mod benchmarks;
mod drafts;
mod encoders;
mod experts;
mod linear;
mod networks;
mod picks;
mod recurrent;
mod rowwise;
mod sparse;
mod streams;

use crate::{Case, Sensitivity, Size, Trial};
use kiln_program::op::Affine;
use kiln_program::{FloatType, Format, GgmlType, Matrix, Random, Result};

pub fn all() -> Vec<Case> {
    let mut table = Table(Vec::new());
    rowwise::add(&mut table);
    linear::add(&mut table);
    attention::add(&mut table);
    picks::add(&mut table);
    experts::add(&mut table);
    recurrent::add(&mut table);
    sparse::add(&mut table);
    streams::add(&mut table);
    drafts::add(&mut table);
    encoders::add(&mut table);
    networks::add(&mut table);
    benchmarks::add(&mut table);
    table.0
}

struct Table(Vec<Case>);

impl Table {
    fn add(
        &mut self,
        name: impl Into<String>,
        size: Size,
        sensitivity: Sensitivity,
        build: impl Fn() -> Result<Trial> + Send + Sync + 'static,
    ) {
        self.0.push(Case { name: name.into(), size, sensitivity, build: Box::new(build) });
    }
}

const BF16: Format = Format::Float(FloatType::Bf16);
const AFFINE4: Format = affine(4, 64, FloatType::Bf16);

const fn affine(bits: usize, group: usize, scale_type: FloatType) -> Format {
    Format::Affine { bits, group, scale_type }
}

/// Every code width, and among them every group size and scale type.
const FORMATS: [Format; 16] = [
    Format::Float(FloatType::F32),
    Format::Float(FloatType::F16),
    BF16,
    affine(2, 32, FloatType::F16),
    affine(3, 64, FloatType::Bf16),
    affine(4, 32, FloatType::F32),
    AFFINE4,
    affine(4, 128, FloatType::F16),
    affine(5, 128, FloatType::F32),
    affine(6, 32, FloatType::Bf16),
    affine(8, 64, FloatType::Bf16),
    affine(8, 32, FloatType::F16),
    Format::Mxfp4,
    Format::Mxfp8,
    Format::Nvfp4,
    Format::Nvfp4F16,
];

/// [`FORMATS`], and every type that only GGUF has.
fn formats() -> impl Iterator<Item = Format> {
    FORMATS.into_iter().chain(GgmlType::ALL.map(Format::Ggml))
}

fn sensitivity_of(format: Format) -> Sensitivity {
    match format {
        Format::Float(_) | Format::Mxfp8 => Sensitivity::FloatWeights,
        _ => Sensitivity::QuantizedWeights,
    }
}

/// Weights that keep a unit input near unit size.
fn matrix(name: &str, shape: [usize; 2], format: Format) -> Result<Matrix> {
    Matrix::random(name, shape, format, (shape[1] as f32).sqrt().recip())
}

fn biased(name: &str, shape: [usize; 2], format: Format) -> Result<Affine> {
    let bias = Some(Random::named(name).vector(shape[0], 0.0, 0.5));
    Ok(Affine { weight: matrix(name, shape, format)?, bias })
}
