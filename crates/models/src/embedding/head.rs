//! What follows the pooling: a cross-encoder's classifier, or sentence-transformers' dense modules.

use super::pipeline::Stage;
use crate::blocks::linear::{Bias, affine};
use kiln_checkpoint::{Package, Result};
use kiln_program::op::{Norm, Projection};
use kiln_program::{Activation, Builder, NetworkBuilder, ProgramId, Sequence, Space, Step, Value};
use serde_json::json;
use std::path::Path;

pub const TANH: Activation = Activation::SoftCap(1.0);

/// A program with a row for each text.
#[derive(Clone, Debug)]
pub struct Head {
    pub program: ProgramId,
    /// Of its output.
    pub width: usize,
}

impl Head {
    /// The most texts in a step.
    pub const ROWS: usize = 64;

    pub(super) fn new(
        network: &mut NetworkBuilder,
        width: usize,
        layers: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Self> {
        let p = &mut network.encoder(Self::ROWS);
        let pooled = p.input(Space::Step, width);
        let output = layers(p, pooled)?;
        p.keep(output);
        Ok(Self { program: p.id(), width: output.width })
    }

    pub fn step(pooled: &[Vec<f32>]) -> Step {
        Step {
            positions: vec![[0; 3]; pooled.len()],
            sequences: vec![Sequence { rows: 0..pooled.len(), ..Sequence::default() }],
            inputs: vec![pooled.concat()],
            ..Step::default()
        }
    }
}

pub fn dense(network: &mut NetworkBuilder, width: usize, stages: &[Stage]) -> Result<Option<Head>> {
    // Every vector is normalized at the end.
    let Some(last) = stages.iter().rposition(|stage| matches!(stage, Stage::Dense(_))) else {
        return Ok(None);
    };
    let layers = |p: &mut Builder, pooled| {
        stages[..=last].iter().try_fold(pooled, |x: Value, stage| match stage {
            Stage::Dense(folder) => dense_layer(p, x, folder),
            Stage::Normalize => {
                let scale = (x.width as f32).sqrt().recip();
                Ok(p.push(Norm { scale, ..Norm::rms(x, None, 1e-24) })?)
            }
        })
    };
    Head::new(network, width, layers).map(Some)
}

fn dense_layer(p: &mut Builder, input: Value, folder: &Path) -> Result<Value> {
    let package = Package::open(folder)?;
    let config =
        package.config().with_defaults(json!({"bias": true, "activation_function": "Tanh"}));
    config.only("use_residual", false)?;
    config.only("module_input_name", "sentence_embedding")?;
    config.only("module_output_name", "sentence_embedding")?;
    let activation = match config.get::<String>("activation_function")?.rsplit('.').next() {
        Some("Identity") => Activation::Identity,
        Some("Tanh") => TANH,
        Some("GELU") => Activation::Gelu,
        Some("SiLU") => Activation::Silu,
        Some("Sigmoid") => Activation::Sigmoid,
        Some("ReLU") => Activation::Clamp { min: 0.0, max: f32::MAX },
        _ => {
            let known = "Identity, Tanh, GELU, SiLU, Sigmoid and ReLU";
            return Err(config.unsupported("activation_function", known));
        }
    };
    let (weights, shape) = (package.weights(), [config.size("out_features")?, input.width]);
    let linear = affine(&weights.at("linear"), &shape, Bias::from_flag(&config, "bias")?)?;
    weights.expect_all_used()?;
    Ok(p.linear(input, Projection { activation, ..linear.into() }, None)?)
}
