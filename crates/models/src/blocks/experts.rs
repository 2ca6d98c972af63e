//! Mixtures of experts, and the layouts that their weights come in.

use super::linear::{Bias, affine, unfuse};
use super::mlp::GatedMlp;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, Combine, ExpertGroups, ExpertLinear, Route, Scoring, SharedExpert};
use kiln_program::{Builder, Matrix, Value};

/// `count` gated MLPs, of which each row takes `chosen`.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    pub mlp: GatedMlp,
}

/// An MLP that every row takes beside its experts.
pub struct Shared {
    pub mlp: GatedMlp,
    pub weights: [Affine; 3],
    /// Its result is weighed by the sigmoid of this column.
    pub gate: Option<Value>,
}

impl Experts {
    /// The keys name the number of experts and the number that a row takes.
    pub fn read(
        config: &Config,
        [count_key, chosen_key]: [&str; 2],
        mlp: GatedMlp,
    ) -> Result<Self> {
        let (count, chosen) = (config.size(count_key)?, config.size(chosen_key)?);
        if chosen > count {
            return Err(
                config.error(chosen_key, format!("is {chosen}, but {count_key} is {count}"))
            );
        }
        Ok(Self { count, chosen, mlp })
    }

    /// DeepSeek's groups of experts. `None` if every group is kept, as then they change nothing.
    pub fn groups(config: &Config, ranked_by: usize) -> Result<Option<ExpertGroups>> {
        let (count, kept) = (config.size("n_group")?, config.size("topk_group")?);
        if kept > count || !config.size("n_routed_experts")?.is_multiple_of(count) {
            return Err(
                config.error("n_group", "must divide n_routed_experts, and reach topk_group")
            );
        }
        Ok((kept != count).then_some(ExpertGroups { count, kept, ranked_by }))
    }

    /// Takes the best by softmax, with weights that sum to 1. Set other fields to route otherwise.
    pub fn route(&self, logits: Value) -> Route {
        Route {
            logits,
            scoring: Scoring::Softmax,
            chosen: self.chosen,
            selection_bias: None,
            groups: None,
            normalize: true,
            scale: 1.0,
            expert_scales: None,
            shared: None,
        }
    }

    /// Runs the chosen experts, and returns the op that sums their results.
    pub fn apply(
        &self,
        p: &mut Builder,
        input: Value,
        route: Route,
        [gate, up, down]: [Affine; 3],
    ) -> Result<Combine> {
        let (routing, experts) = (p.push(route)?, self.count);
        let projection = self.mlp.gated(gate, up);
        let input = p.expert_linear(ExpertLinear { input, routing, experts, projection })?;
        let input =
            p.expert_linear(ExpertLinear { input, routing, experts, projection: down.into() })?;
        Ok(Combine { input, routing, shared: None, shared_gate: None, residual: None })
    }

    /// As [`Experts::apply`]. A shared MLP that is stored as the experts are runs as one more of
    /// them, which saves its two ops.
    pub fn apply_beside(
        &self,
        p: &mut Builder,
        input: Value,
        route: Route,
        weights: [Affine; 3],
        shared: Option<Shared>,
    ) -> Result<Combine> {
        let Some(Shared { mlp, weights: own, gate }) = shared else {
            return self.apply(p, input, route, weights);
        };
        let stacks = |(all, own): (&Affine, &Affine)| {
            all.weight.format() == own.weight.format() && all.bias.is_none() && own.bias.is_none()
        };
        let alike = (mlp.inner, mlp.activation) == (self.mlp.inner, self.mlp.activation);
        if !alike || !weights.iter().zip(&own).all(stacks) {
            let shared = Some(mlp.run(p, input, own, None)?);
            let routed = self.apply(p, input, route, weights)?;
            return Ok(Combine { shared, shared_gate: gate, ..routed });
        }
        let stack = |part: usize| {
            Matrix::stack(vec![weights[part].weight.clone(), own[part].weight.clone()])
        };
        let stacked = [stack(0)?, stack(1)?, stack(2)?].map(Affine::from);
        let route = Route { shared: Some(SharedExpert { gate }), ..route };
        Self { count: self.count + 1, ..*self }.apply(p, input, route, stacked)
    }

    /// As [`Experts::apply`], with the weights of the `module` that holds the router too.
    pub fn apply_from(
        &self,
        p: &mut Builder,
        module: &Weights,
        input: Value,
        route: Route,
    ) -> Result<Combine> {
        let weights = self.load(&module.at("experts"), &module.at("switch_mlp"), input.width)?;
        self.apply(p, input, route, weights)
    }

    /// The gate, up and down weights of all experts. Hugging Face's layouts have them under
    /// `experts`, and MLX's under `stacked`.
    pub fn load(&self, experts: &Weights, stacked: &Weights, width: usize) -> Result<[Affine; 3]> {
        let shapes = self.shapes(width);
        let load = |part: usize| {
            let (name, shape) = (GatedMlp::NAMES[part], &shapes[part]);
            if !experts.has("0") {
                return Ok(stacked.matrix(name, shape)?.into());
            }
            let each = (0..self.count).map(|expert| {
                experts
                    .as_stored()
                    .at(expert)
                    .at_any(name, &[GatedMlp::NUMBERED[part]])
                    .matrix("", &shape[1..])
            });
            Ok::<Affine, kiln_checkpoint::Error>(
                Matrix::stack(each.collect::<Result<_>>()?)?.into(),
            )
        };
        let parts = match experts.has("gate_up_proj") {
            true => self.load_fused(&experts.as_stored(), width)?,
            false => [load(0)?, load(1)?, load(2)?],
        };
        self.define(stacked, &parts, width);
        Ok(parts)
    }

    /// As [`Experts::load`], with biases. Hugging Face's layout alternates the gate's rows with the up's.
    /// It has mxfp4 blocks, or else floats that are stored input first.
    pub fn load_interleaved(&self, module: &Weights, width: usize) -> Result<[Affine; 3]> {
        if !module.has("gate_up_proj_bias") && !module.draws_mxfp4_blocks() {
            let shapes = self.shapes(width);
            let load =
                |part: usize| affine(&module.at(GatedMlp::NAMES[part]), &shapes[part], Bias::With);
            return Ok([load(0)?, load(1)?, load(2)?]);
        }
        let (stored, count, inner) = (module.as_stored(), self.count, self.mlp.inner);
        let load = |name: &str, outputs, inputs| -> Result<Affine> {
            let weight = match stored.has(&format!("{name}_blocks")) || stored.draws_mxfp4_blocks()
            {
                true => stored.mxfp4_blocks(name, &[count, outputs, inputs])?,
                false => stored
                    .float_matrix(name, &[count, inputs, outputs])?
                    .transpose_blocks(inputs)?,
            };
            Ok(Affine {
                weight,
                bias: Some(stored.vector(&format!("{name}_bias"), &[count, outputs])?),
            })
        };
        let fused = load("gate_up_proj", 2 * inner, width)?;
        let parts = [
            every_other_row(&fused, 0)?,
            every_other_row(&fused, 1)?,
            load("down_proj", width, inner)?,
        ];
        self.define(module, &parts, width);
        Ok(parts)
    }

    /// Of the gate, up and down weights.
    fn shapes(&self, width: usize) -> [[usize; 3]; 3] {
        let widen = [self.count, self.mlp.inner, width];
        [widen, widen, [self.count, width, self.mlp.inner]]
    }

    /// Gives the canonical tensors under `stacked`.
    pub fn define(&self, stacked: &Weights, parts: &[Affine; 3], width: usize) {
        for ((name, shape), part) in GatedMlp::NAMES.iter().zip(self.shapes(width)).zip(parts) {
            let module = stacked.at(name);
            module.define_matrix("", &shape, &part.weight);
            if let Some(bias) = &part.bias {
                module.define_vector("bias", &shape[..2], bias);
            }
        }
    }

    /// Two tensors for all experts, each expert's gate before its up. Some are stored input first.
    fn load_fused(&self, experts: &Weights, width: usize) -> Result<[Affine; 3]> {
        let (count, inner) = (self.count, self.mlp.inner);
        let fused = [("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)];
        let is_turned =
            |(name, outputs, inputs)| experts.shape(name) == Some(&[count, inputs, outputs]);
        let turned = fused.into_iter().all(is_turned);
        let [gate_up, down] = fused.map(|(name, outputs, inputs)| match turned {
            true => Ok(experts
                .float_matrix(name, &[count, inputs, outputs])?
                .transpose_blocks(inputs)?),
            false => experts.float_matrix(name, &[count, outputs, inputs]),
        });
        let [gate, up] = unfuse(&gate_up?.into(), [inner, inner])?;
        Ok([gate, up, down?.into()])
    }
}

fn every_other_row(fused: &Affine, first: usize) -> Result<Affine> {
    Ok(Affine {
        weight: fused.weight.shuffle_rows(2, vec![first])?,
        bias: fused.bias.as_ref().map(|bias| bias.iter().skip(first).step_by(2).copied().collect()),
    })
}
