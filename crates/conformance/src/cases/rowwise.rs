//! Embeddings, norms and elementwise functions.

use super::{Table, formats, matrix};
use crate::rig::{Rig, misaligned, span};
use crate::{Sensitivity::Exact, Size, Trial};
use kiln_program::op::{Elementwise, Embed, EmbedIndex, Norm, NormKind, Operand};
use kiln_program::{Activation, Format, NetworkBuilder, Random, Result, Space, Token, TokenId};

pub const ACTIVATIONS: [Activation; 10] = [
    Activation::Identity,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Sigmoid,
    Activation::Softplus,
    Activation::ReluSquared,
    Activation::SoftCap(3.0),
    Activation::Clamp { min: -0.5, max: 1.5 },
    Activation::ClampedSwish { alpha: 1.702, limit: 1.5 },
];

pub fn add(table: &mut Table) {
    for format in formats() {
        table.add(format!("embed {format}"), Size::Small, Exact, move || embed(format));
    }
    for deviation in [2.0, 1e5] {
        let name = format!("elementwise at {deviation:e}");
        table.add(name, Size::Small, Exact, move || elementwise(deviation));
        for (width, group) in [(37, 37), (576, 576), (384, 128), (8192, 8192)] {
            let name = format!("norm {width} in groups of {group} at {deviation:e}");
            table.add(name, Size::Small, Exact, move || norm(width, group, deviation));
        }
    }
}

fn embed(format: Format) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let width = if format.group() == 1 { 37 } else { 3 * format.group() };
    let table = matrix("table", [101, width], format)?;
    for (index, scale) in [(EmbedIndex::Token, 2.5), (EmbedIndex::Position(1), 1.0)] {
        let rows = p.push(Embed { table: table.clone(), index, scale })?;
        p.keep(rows);
    }
    let mut rig = Rig::new(network);
    for tokens in [&[100, 0, 57, 57, 3][..], &[99]] {
        let step = rig.step(&[span(0, 0, tokens.len())]);
        step.tokens = tokens.iter().map(|&token| Token::Known(TokenId(token))).collect();
        step.positions = tokens.iter().map(|&token| [0, 100 - token, 0]).collect();
    }
    Ok(rig.finish())
}

fn elementwise(deviation: f32) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let (input, other) = (misaligned(p, 131), p.input(Space::Step, 131));
    // The root is too steep at zero to follow a rounded product.
    for activation in ACTIVATIONS.into_iter().chain([Activation::SignedRoot]) {
        for operand in [Operand::None, Operand::Add(other), Operand::Multiply(other)] {
            let output = p.push(Elementwise { input, activation, operand, scale: 0.75 })?;
            p.keep(output);
        }
    }
    Ok(Rig::plain(network, &[19, 1], deviation))
}

fn norm(width: usize, group: usize, deviation: f32) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(1);
    let (whole, part) = (p.input(Space::Step, width), misaligned(p, width));
    let weighted = Norm { group, ..Norm::rms(whole, random.vector(group, 1.0, 0.3), 1e-5) };
    let bias = Some(random.vector(group, 0.0, 0.5));
    for op in [
        weighted.clone(),
        Norm { input: part, weight: None, eps: 0.5, ..weighted.clone() },
        Norm { kind: NormKind::Layer, bias, ..weighted.clone() },
        Norm { gate: Some(part), ..weighted.clone() },
        Norm { gate: Some(part), gating: Activation::Sigmoid, ..weighted.clone() },
        Norm { weight: Some(random.vector(width, 1.0, 0.3)), scale: 0.25, ..weighted.clone() },
        Norm { residual: Some(part), scale: 0.7, ..weighted },
    ] {
        let output = p.push(op)?;
        p.keep(output);
    }
    let mut trial = Rig::plain(network, &[9, 1], deviation);
    // A mean, so that a layer norm differs from an RMS norm.
    trial.steps[0].1.inputs[0].iter_mut().for_each(|x| *x += deviation);
    Ok(trial)
}
