//! Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP, or experts.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Stream};
use crate::blocks::experts::Experts;
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mamba::{Mamba, MambaKeys};
use crate::blocks::mlp::{GatedMlp, activation};
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Combine, ExpertLinear, Projection, Route, Scoring};
use kiln_program::{Activation, Builder, Matrix, NetworkBuilder, Value};
use serde_json::json;

const MAMBA: MambaKeys = MambaKeys {
    heads: "mamba_num_heads",
    groups: "n_groups",
    state_width: "ssm_state_size",
    taps: "conv_kernel",
    convolution_bias: "use_conv_bias",
    bias: "use_bias",
    activation: "mamba_hidden_act",
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let (config, kinds) = (&source.config, layer_kinds(&source.config)?);
    let source = Source { body: source.root.at_any("backbone", &["model"]), ..source.clone() };
    source.root.ignore("mtp");
    // Older names of settings, which transformers lets win.
    for old in ["mamba_n_groups", "mamba_d_conv", "mamba_dt_limit", "mamba_conv_bias"] {
        config.only(old, json!(null))?;
    }
    config.only("attention_bias", false)?;
    let defaults = json!({
        "num_hidden_layers": kinds.len(), "max_position_embeddings": 4096, "head_dim": 128,
        "num_key_value_heads": 8, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128,
        "conv_kernel": 4, "use_conv_bias": true, "mamba_hidden_act": "silu",
        "num_experts_per_tok": 2, "routed_scaling_factor": 1, "norm_topk_prob": true,
        "n_group": 1, "topk_group": 1,
    });
    let mut d = Decoder::with_embeddings(&source, network, defaults, "embeddings")?;
    let config = &d.config.clone();
    if config.size("num_hidden_layers")? != kinds.len() {
        return Err(config.error("num_hidden_layers", format!("must be {}", kinds.len())));
    }
    (d.norms.eps, d.last_norm) = (config.positive("layer_norm_epsilon")? as f32, "norm_f");
    let mamba = Mamba::read(config, &MAMBA, config.size("mamba_head_dim")?, d.norms.eps)?;
    let attention = SelfAttention::read(&d)?.without_positions();
    let mlp = Mlp {
        activation: activation(config, "mlp_hidden_act")?,
        bias: Bias::from_flag(config, "mlp_bias")?,
    };

    // Nothing mixes rows after this layer, so a prompt's other rows can stop there.
    let last_mixer = kinds.iter().rposition(|kind| matches!(kind, Kind::Mamba | Kind::Attention));
    let mut stream = d.embed(1.0)?;
    for (layer, kind) in d.layers()?.iter().zip(&kinds) {
        let x = Stream { normed: d.norm(stream, &layer.at("norm"))?, residual: stream };
        let (p, module) = (&mut d.p, &layer.at("mixer"));
        stream = match kind {
            Kind::Mamba => mamba.apply(p, module, x)?,
            Kind::Attention => attention.apply(p, module, x)?,
            Kind::Mlp => mlp.apply(p, module, config.size("intermediate_size")?, x)?,
            Kind::Experts => mlp.mixture(p, config, module, x)?,
        };
        if layer.index == last_mixer.unwrap_or(0) {
            stream = p.output_rows(stream)?;
        }
    }
    d.finish(stream)
}

fn layer_kinds(config: &Config) -> Result<Vec<Kind>> {
    const PATTERN: &str = "hybrid_override_pattern";
    let listed = ["layers_block_type", "layer_types"].into_iter().find(|key| config.has(key));
    let names: Vec<String> = match listed {
        Some(key) => config.get(key)?,
        None => config.get::<String>(PATTERN)?.chars().map(String::from).collect(),
    };
    let kind = |name: String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Kind::Mamba),
        "*" | "attention" | "full_attention" => Ok(Kind::Attention),
        "-" | "mlp" => Ok(Kind::Mlp),
        "E" | "moe" => Ok(Kind::Experts),
        _ => Err(config.error(listed.unwrap_or(PATTERN), format!("has the unknown kind `{name}`"))),
    };
    names.into_iter().map(kind).collect()
}

/// `down(activation(up(x)))`, with no gate.
struct Mlp {
    activation: Activation,
    bias: Bias,
}

impl Mlp {
    fn apply(&self, p: &mut Builder, module: &Weights, inner: usize, x: Stream) -> Result<Value> {
        let up = affine(&module.at("up_proj"), &[inner, x.normed.width], self.bias)?;
        let down = affine(&module.at("down_proj"), &[x.normed.width, inner], self.bias)?;
        let hidden =
            p.linear(x.normed, Projection { activation: self.activation, ..up.into() }, None)?;
        Ok(p.linear(hidden, down, Some(x.residual))?)
    }

    /// Routed as in DeepSeek-V3, beside a shared MLP. The experts may work in a narrower space.
    fn mixture(
        &self,
        p: &mut Builder,
        config: &Config,
        module: &Weights,
        x: Stream,
    ) -> Result<Value> {
        let (width, inner) = (x.normed.width, config.size("moe_intermediate_size")?);
        let keys = ["n_routed_experts", "num_experts_per_tok"];
        let experts = Experts::read(config, keys, GatedMlp::new(inner, self.activation))?;
        let router = match module.is_random() {
            // Even in quantized checkpoints it is floats.
            true => module.float_matrix("gate.weight", &[experts.count, width])?,
            false => module.matrix("gate", &[experts.count, width])?,
        };
        let route = Route {
            scoring: Scoring::Sigmoid,
            selection_bias: Some(module.vector("gate.e_score_correction_bias", &[experts.count])?),
            groups: Experts::groups(config, 2)?,
            normalize: config.flag("norm_topk_prob")?,
            scale: config.get("routed_scaling_factor")?,
            ..experts.route(p.linear(x.normed, router, None)?)
        };
        let routing = p.push(route)?;
        let shared_inner = config.size("moe_shared_expert_intermediate_size")?;
        let shared = Some(self.apply(p, &module.at("shared_experts"), shared_inner, x)?);

        let latent = config.optional_size("moe_latent_size")?;
        let project = |name, shape: [usize; 2]| affine(&module.at(name), &shape, self.bias);
        let mut input = match latent {
            Some(latent) => {
                p.linear(x.normed, project("fc1_latent_proj", [latent, width])?, None)?
            }
            None => x.normed,
        };
        let (count, narrow) = (experts.count, input.width);
        let up = stacked(module, ["fc1", "up_proj"], [count, inner, narrow])?;
        let down = stacked(module, ["fc2", "down_proj"], [count, narrow, inner])?;
        for projection in [Projection { activation: self.activation, ..up.into() }, down.into()] {
            input = p.push(ExpertLinear { input, routing, experts: count, projection })?;
        }
        let sum = Combine { input, routing, shared: None, shared_gate: None, residual: None };
        if latent.is_none() {
            return Ok(p.push(Combine { residual: shared, ..sum })?);
        }
        let routed = p.push(sum)?;
        Ok(p.linear(routed, project("fc2_latent_proj", [width, narrow])?, shared)?)
    }
}

/// One projection of all experts, by its names in MLX's layout and in Hugging Face's.
fn stacked(module: &Weights, [mlx_name, name]: [&str; 2], shape: [usize; 3]) -> Result<Matrix> {
    let (canonical, experts) = (module.at("switch_mlp"), module.as_stored().at("experts"));
    let matrix = if experts.has("0") {
        let each = (0..shape[0]).map(|expert| experts.at(expert).matrix(name, &shape[1..]));
        Matrix::stack(each.collect::<Result<_>>()?)?
    } else if experts.has(name) {
        experts.float_matrix(name, &shape)?
    } else {
        canonical.matrix(mlx_name, &shape)?
    };
    canonical.define_matrix(mlx_name, &shape, &matrix);
    Ok(matrix)
}
