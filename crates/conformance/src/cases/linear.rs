//! Linears of every format, with every epilogue, at the row counts where backends change kernels.

use super::rowwise::ACTIVATIONS;
use super::{AFFINE4, BF16, Table, affine, biased, formats, matrix, sensitivity_of};
use crate::rig::{Rig, misaligned};
use crate::{Size, Trial};
use kiln_program::op::{HeadLinear, Norm, NormKind, Projection};
use kiln_program::{
    Activation, FloatType, Format, GgmlType, NetworkBuilder, Random, Result, Space,
};

const ROW_COUNTS: &[usize] = &[131, 1, 2, 5, 7, 9, 17, 33];

pub fn add(table: &mut Table) {
    for format in formats() {
        let (small, sensitivity) = (Size::Small, sensitivity_of(format));
        // An odd number of groups, as SmolLM2's 576 is.
        let inputs = if format.group() == 1 { 203 } else { 5 * format.group() };
        let name = format!("linear {format}");
        table.add(name, small, sensitivity, move || layer(format, [77, inputs], ROW_COUNTS));
        let name = format!("linear {format} at 1e5");
        table.add(name, small, sensitivity, move || large_rows(format));
        let name = format!("head linear {format}");
        table.add(name, small, sensitivity, move || {
            per_head(format, 3, [40, format.group().max(128)], &[35, 1, 3])
        });
    }
    for format in GgmlType::ALL.map(Format::Ggml).into_iter().chain([Format::Q4_1, Format::Q5_1]) {
        for (size, shape @ [rows, columns], row_counts) in
            [(Size::Real, [256, 4096], &[40, 1, 5]), (Size::Huge, [4096, 12288], &[1, 4, 32])]
        {
            let name = format!("linear {format} {rows} x {columns}");
            table.add(name, size, sensitivity_of(format), move || layer(format, shape, row_counts));
        }
    }
    for format in [BF16, AFFINE4] {
        let sensitivity = sensitivity_of(format);
        let mut add = |what: &str, size, build: fn(Format) -> Result<Trial>| {
            table.add(format!("linear {format} {what}"), size, sensitivity, move || build(format));
        };
        add("activations", Size::Small, activations);
        add("after a norm", Size::Small, after_norm);
        add("with an outlier", Size::Small, outliers);
        add("with one output", Size::Small, |format| layer(format, [1, 128], &[70, 20]));
        add("1536 x 576", Size::Real, |format| layer(format, [1536, 576], &[70, 1, 4, 16]));
        add("512 x 4096", Size::Real, |format| layer(format, [512, 4096], &[40, 1, 5]));
        add("4096 x 12288", Size::Huge, |format| layer(format, [4096, 12288], &[1, 5, 32]));
        add("12288 x 4096", Size::Huge, |format| layer(format, [12288, 4096], &[1, 5, 32]));
        add("of 2048 rows", Size::Huge, |format| layer(format, [512, 4096], &[2048, 300, 64]));
        add("for each of 20 heads", Size::Real, |format| per_head(format, 20, [512, 192], &[1, 9]));
    }
    let name = "linear of nine inputs";
    table.add(name, Size::Small, sensitivity_of(BF16), || layer(BF16, [48, 9], &[300, 1]));
    table.add("linears of mixed formats", Size::Small, sensitivity_of(AFFINE4), mixed_formats);
}

/// The three kinds of linear that a dense layer has.
fn layer(format: Format, shape: [usize; 2], row_counts: &[usize]) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let (input, residual) = (p.input(Space::Step, shape[1]), misaligned(p, shape[0]));
    let (main, gate) = (biased("main", shape, format)?, biased("gate", shape, format)?);
    let gated = Projection { main: main.clone(), gate: Some(gate), activation: Activation::Silu };
    for output in [
        p.linear(input, main.weight.clone(), None)?,
        p.linear(input, main, Some(residual))?,
        p.linear(input, gated, None)?,
    ] {
        p.keep(output);
    }
    Ok(Rig::plain(network, row_counts, 1.0))
}

/// Rows far beyond f16 beside ordinary and tiny ones, read from a misaligned input.
fn large_rows(format: Format) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = misaligned(p, 256);
    let output = p.linear(input, matrix("weight", [64, 256], format)?, None)?;
    p.keep(output);
    let mut trial = Rig::plain(network, &[70, 1, 6, 20], 1.0);
    for (_, step, _) in &mut trial.steps {
        let rows = step.inputs[0].chunks_mut(trial.network.programs[0].inputs[0].width);
        for (row, size) in rows.zip([1e5, 1.0, 1e-2].iter().cycle()) {
            row.iter_mut().for_each(|x| *x *= size);
        }
    }
    Ok(trial)
}

/// A kernel that scales a row by its first columns must cope with what comes later.
fn outliers(format: Format) -> Result<Trial> {
    const COLUMNS: usize = 2304;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, COLUMNS);
    let output = p.linear(input, matrix("weight", [64, COLUMNS], format)?, None)?;
    p.keep(output);
    let mut trial = Rig::plain(network, &[3, 6, 8, 13], 1.0);
    for (_, step, _) in &mut trial.steps {
        step.inputs[0][..COLUMNS / 2].fill(0.0);
        step.inputs[0][2 * COLUMNS - 1] = 1e3;
        step.inputs[0][3 * COLUMNS - 100] = -1e6;
    }
    Ok(trial)
}

fn activations(format: Format) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let (input, residual) = (p.input(Space::Step, 128), p.input(Space::Step, 96));
    let (main, gate) = (biased("main", [96, 128], format)?, biased("gate", [96, 128], format)?);
    for activation in ACTIVATIONS {
        for (gate, residual) in [(None, None), (Some(gate.clone()), Some(residual))] {
            let projection = Projection { main: main.clone(), gate, activation };
            let output = p.linear(input, projection, residual)?;
            p.keep(output);
        }
    }
    Ok(Rig::plain(network, &[67, 1, 4], 1.0))
}

/// A backend may fuse a norm into the linears that read it, but not lose it to other readers.
fn after_norm(format: Format) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, 192);
    let rms = Norm::rms(input, Random::new(2).vector(192, 1.0, 0.3), 1e-6);
    let rms = Norm { scale: 0.5, ..rms };
    let bias = Some(Random::new(3).vector(192, 0.0, 0.5));
    let layer = Norm { kind: NormKind::Layer, bias, ..rms.clone() };
    let weight = matrix("weight", [192, 192], format)?;
    for (norm, as_residual) in [(rms.clone(), false), (rms, true), (layer, false)] {
        let normed = p.push(norm)?;
        let output = p.linear(normed, weight.clone(), as_residual.then_some(normed))?;
        p.keep(output);
    }
    Ok(Rig::plain(network, &[66, 1, 3, 7, 12], 1e5))
}

fn mixed_formats() -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let input = p.input(Space::Step, 128);
    let key = biased("key", [34, 128], affine(8, 64, FloatType::Bf16))?;
    let (query, value) =
        (matrix("query", [70, 128], AFFINE4)?, biased("value", [34, 128], AFFINE4)?);
    let gated =
        Projection { main: key.clone(), gate: Some(value.clone()), activation: Activation::Silu };
    let gated = p.linear(input, gated, None)?;
    for output in p.linears(input, [query.into(), key, value])?.into_iter().chain([gated]) {
        p.keep(output);
    }
    Ok(Rig::plain(network, &[21, 1], 1.0))
}

fn per_head(
    format: Format,
    heads: usize,
    shape: [usize; 2],
    row_counts: &[usize],
) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let weight = matrix("heads", [heads * shape[0], shape[1]], format)?;
    for carried in [0, 64] {
        let width = heads * (shape[1] + carried);
        let input = if carried == 0 { p.input(Space::Step, width) } else { misaligned(p, width) };
        let output = p.push(HeadLinear { input, weight: weight.clone(), heads, carried })?;
        p.keep(output);
    }
    Ok(Rig::plain(network, row_counts, 1.0))
}
