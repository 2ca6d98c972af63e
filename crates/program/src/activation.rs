/// A function of one number.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    Identity,
    Silu,
    /// The exact form, with the error function.
    Gelu,
    GeluTanh,
    Sigmoid,
    /// `ln(1 + e^x)`.
    Softplus,
    /// `max(x, 0)²`.
    ReluSquared,
    /// `sign(x) * sqrt(max(|x|, 1e-6))`.
    SignedRoot,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    Clamp {
        min: f32,
        max: f32,
    },
    /// gpt-oss's gate, which also changes its partner: see [`Activation::gate`].
    ClampedSwish {
        alpha: f32,
        limit: f32,
    },
}

impl Activation {
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Identity => x,
            Self::Silu => x * sigmoid(x),
            Self::Gelu => 0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2)),
            Self::GeluTanh => {
                let root_two_over_pi = 0.797_884_6;
                0.5 * x * (1.0 + (root_two_over_pi * (x + 0.044715 * x * x * x)).tanh())
            }
            Self::Sigmoid => sigmoid(x),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::ReluSquared => x.max(0.0) * x.max(0.0),
            Self::SignedRoot if x == 0.0 => 0.0,
            Self::SignedRoot => x.abs().max(1e-6).sqrt().copysign(x),
            Self::SoftCap(cap) => cap * (x / cap).tanh(),
            Self::Clamp { min, max } => x.max(min).min(max),
            Self::ClampedSwish { alpha, limit } => x.min(limit) * sigmoid(alpha * x.min(limit)),
        }
    }

    /// The activated `gate` times `up`.
    pub fn gate(self, gate: f32, up: f32) -> f32 {
        match self {
            Self::ClampedSwish { limit, .. } => {
                self.apply(gate) * (up.max(-limit).min(limit) + 1.0)
            }
            _ => self.apply(gate) * up,
        }
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}
