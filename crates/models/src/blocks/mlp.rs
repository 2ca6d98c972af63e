use super::linear::{Bias, affine};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, Projection};
use kiln_program::{Activation, Builder, Value};

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug)]
pub struct GatedMlp {
    pub inner: usize,
    pub activation: Activation,
    pub bias: Bias,
    /// The modules of the gate, up and down projections.
    pub names: [&'static str; 3],
}

impl GatedMlp {
    pub const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
    /// What Mistral's and Liquid's checkpoints call the same three.
    pub const NUMBERED: [&str; 3] = ["w1", "w3", "w2"];

    pub fn new(inner: usize, activation: Activation) -> Self {
        Self { inner, activation, bias: Bias::Without, names: Self::NAMES }
    }

    /// With the config's `hidden_act`, and the inner width that `key` gives.
    pub fn read(config: &Config, key: &str) -> Result<Self> {
        Ok(Self::new(config.size(key)?, activation(config, "hidden_act")?))
    }

    pub fn apply(
        &self,
        p: &mut Builder,
        input: Value,
        module: &Weights,
        residual: Option<Value>,
    ) -> Result<Value> {
        self.run(p, input, self.load(module, input.width)?, residual)
    }

    /// The gate, up and down weights.
    pub fn load(&self, module: &Weights, width: usize) -> Result<[Affine; 3]> {
        let (widen, narrow) = ([self.inner, width], [width, self.inner]);
        let load = |part: usize, shape: [usize; 2]| {
            affine(&module.at_any(self.names[part], &[Self::NUMBERED[part]]), &shape, self.bias)
        };
        Ok([load(0, widen)?, load(1, widen)?, load(2, narrow)?])
    }

    pub fn run(
        &self,
        p: &mut Builder,
        input: Value,
        [gate, up, down]: [Affine; 3],
        residual: Option<Value>,
    ) -> Result<Value> {
        let inner = p.linear(input, self.gated(gate, up), None)?;
        Ok(p.linear(inner, down, residual)?)
    }

    pub fn gated(&self, gate: Affine, up: Affine) -> Projection {
        Projection { main: up, gate: Some(gate), activation: self.activation }
    }
}

/// The activation that a field names, as transformers spells it.
pub fn activation(config: &Config, key: &str) -> Result<Activation> {
    match config.get::<String>(key)?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Activation::GeluTanh),
        "relu2" => Ok(Activation::ReluSquared),
        _ => Err(config.unsupported(key, "silu, gelu, gelu_pytorch_tanh and relu2")),
    }
}
