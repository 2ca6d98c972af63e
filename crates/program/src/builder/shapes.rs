//! Checks that an op's operands fit together, and works out its output.

use crate::error::require;
use crate::op::{
    Attention, EmbedIndex, EmbedNgrams, HeadNorm, IndexScores, Join, Op, Projection, Rope, Route,
    StoreKv, Visibility,
};
use crate::{
    Buffer, Cache, CachedValue, Error, Network, PAGE_TOKENS, Pool, Program, Result, Space, State,
    Value, Vector,
};

/// The output's shape, with no width if the op only stores.
pub(super) fn output_of(op: &Op, program: &Program, network: &Network) -> Result<Buffer> {
    let shape = || {
        let space = input_space(op, program)?;
        let space = if let Op::GatherRows(op) = op { op.space } else { space };
        Ok(Buffer { space, width: output_width(op, network)? })
    };
    shape().map_err(|error: Error| Error::Shape(format!("{}: {error}", op.name())))
}

fn input_space(op: &Op, program: &Program) -> Result<Space> {
    let inputs = op.inputs();
    let space = inputs.first().map_or(Space::Step, |&first| program.buffer(first).space);
    for value in inputs {
        let (buffer, end) = (program.buffer(value), value.start + value.width);
        require!(value.width > 0, Shape, "an input has no columns");
        require!(end <= buffer.width, Shape, "column {end} is past the width {}", buffer.width);
        require!(buffer.space == space, Shape, "the inputs have different rows");
    }
    let needs_sequences = op.state().is_some()
        || matches!(
            op,
            Op::StoreKv(_)
                | Op::Attention(_)
                | Op::IndexScores(_)
                | Op::SelectGroups(_)
                | Op::SpliceMedia(_)
        );
    require!(!needs_sequences || space == Space::Step, Shape, "only works on the step's rows");
    Ok(space)
}

fn output_width(op: &Op, network: &Network) -> Result<usize> {
    Ok(match op {
        Op::Embed(op) => {
            require!(!matches!(op.index, EmbedIndex::Position(3..)), Shape, "no such axis");
            op.table.columns()
        }
        Op::Norm(op) => {
            parts("input", op.input.width, op.group)?;
            let weights = if op.weight_step() == 0 { op.group } else { op.input.width };
            vector("weight", op.weight.as_ref(), weights)?;
            vector("bias", op.bias.as_ref(), op.group)?;
            value("gate", op.gate, op.input.width)?;
            value("residual", op.residual, op.input.width)?;
            op.input.width
        }
        Op::Linear(op) => {
            let weight = &op.projection.main.weight;
            projection(&op.projection)?;
            equal(&format!("input of {}", weight.name()), op.input.width, weight.columns())?;
            value("residual", op.residual, weight.rows())?;
            weight.rows()
        }
        Op::Elementwise(elementwise) => {
            value("operand", op.inputs().get(1).copied(), elementwise.input.width)?;
            elementwise.input.width
        }
        Op::StoreKv(op) => store_kv(op, network.cache(op.cache)).map(|()| 0)?,
        Op::Attention(op) => attention(op, network)?,
        Op::HeadLinear(op) => {
            let outputs = parts(op.weight.name(), op.weight.rows(), op.heads)?;
            equal("input", op.input.width, op.heads * (op.weight.columns() + op.carried))?;
            op.heads * (outputs + op.carried)
        }
        Op::Route(op) => route(op).map(|()| 2 * op.slots())?,
        Op::ExpertLinear(op) => {
            let weight = &op.projection.main.weight;
            projection(&op.projection)?;
            parts(weight.name(), weight.rows(), op.experts)?;
            if !op.shares_input() {
                equal("input", op.input.width, op.chosen() * weight.columns())?;
            }
            op.chosen() * op.outputs()
        }
        Op::Combine(op) => {
            let width = parts("input", op.input.width, op.routing.width / 2)?;
            value("shared expert", op.shared, width)?;
            value("shared gate", op.shared_gate, 1)?;
            value("residual", op.residual, width)?;
            width
        }
        Op::CausalConvolution(op) => {
            let State::Convolution { channels, taps: taps @ 2.. } =
                network.states[op.state.index()]
            else {
                return Err(Error::Shape("needs a convolution state of two taps or more".into()));
            };
            equal("input", op.input.width, channels)?;
            vector("weight", Some(&op.weight), channels * taps)?;
            vector("bias", op.bias.as_ref(), channels)?;
            channels
        }
        Op::GatedDelta(op) => {
            let State::Delta { key_heads, value_heads, key_width, value_width } =
                network.states[op.state.index()]
            else {
                return Err(Error::Shape("needs a delta state".into()));
            };
            parts("value heads", value_heads, key_heads)?;
            equal("query", op.query.width, key_heads * key_width)?;
            equal("key", op.key.width, key_heads * key_width)?;
            equal("value", op.value.width, value_heads * value_width)?;
            for length in [op.decay.width, op.beta.width, op.decay_rate.len(), op.decay_bias.len()]
            {
                equal("decay or beta", length, value_heads)?;
            }
            op.value.width
        }
        Op::SelectiveScan(op) => {
            let State::Scan { key_heads, value_heads, key_width, value_width } =
                network.states[op.state.index()]
            else {
                return Err(Error::Shape("needs a scan state".into()));
            };
            parts("heads", value_heads, key_heads)?;
            equal("query", op.query.width, key_heads * key_width)?;
            equal("key", op.key.width, key_heads * key_width)?;
            equal("value", op.value.width, value_heads * value_width)?;
            equal("gate", op.gate.width, op.value.width)?;
            for length in [op.step.width, op.step_bias.len(), op.decay_rate.len(), op.skip.len()] {
                equal("step, decay or skip", length, value_heads)?;
            }
            op.value.width
        }
        Op::IndexScores(op) => index_scores(op, network).map(|()| op.groups)?,
        Op::SelectGroups(op) => parts("a page", PAGE_TOKENS, op.group).map(|_| op.count)?,
        Op::MergeStreams(op) => {
            equal("weights", op.weights.width, op.input.width)?;
            parts("input", op.input.width, op.streams)?
        }
        Op::SpreadStreams(op) => {
            value("gates", op.gates, op.streams)?;
            value("residual", op.residual, op.streams * op.input.width)?;
            op.streams * op.input.width
        }
        Op::EmbedNgrams(op) => ngrams(op).map(|()| op.sizes.len() * op.table.columns())?,
        Op::GatherRows(op) => match op.join {
            Join::SideBySide => op.taps * op.input.width,
            Join::Sum => op.input.width,
        },
        Op::StoreMedia(_) => 0,
        Op::SpliceMedia(op) => op.input.width,
    })
}

fn projection(projection: &Projection) -> Result<()> {
    let main = &projection.main.weight;
    for part in std::iter::once(&projection.main).chain(&projection.gate) {
        let weight = &part.weight;
        equal(&format!("rows of {}", weight.name()), weight.rows(), main.rows())?;
        equal(&format!("columns of {}", weight.name()), weight.columns(), main.columns())?;
        require!(weight.format() == main.format(), Shape, "the gate has another format");
        vector(&format!("bias of {}", weight.name()), part.bias.as_ref(), weight.rows())?;
    }
    Ok(())
}

fn store_kv(op: &StoreKv, cache: &Cache) -> Result<()> {
    equal("key", op.key.width, cache.heads * cache.key_width)?;
    value("value", op.value, op.key.width)?;
    let separate = cache.value == CachedValue::Separate;
    require!(op.value.is_some() == separate, Shape, "the cache keeps its values another way");
    require!(cache.value_width() <= cache.key_width, Shape, "the value is wider than the key");
    head(cache.key_width, op.key_norm.as_ref(), op.rope.as_deref())?;
    head(cache.key_width, op.value_norm.as_ref(), None)
}

fn attention(op: &Attention, network: &Network) -> Result<usize> {
    let cache = network.cache(op.cache);
    let heads = parts("query", op.query.width, cache.key_width)?;
    parts("query heads", heads, cache.heads)?;
    head(cache.key_width, op.query_norm.as_ref(), op.rope.as_deref())?;
    vector("sinks", op.sinks.as_ref(), heads)?;
    value("gate", op.gate, heads * cache.value_width())?;
    if let Some(selection) = op.selection {
        parts("a page", PAGE_TOKENS, selection.group)?;
        let causal = (network.pool(cache.pool), op.visibility) == (Pool::Full, Visibility::Causal);
        require!(causal, Shape, "only a causal view of a whole sequence can be narrowed");
    }
    match network.pool(cache.pool) {
        Pool::Window(0) | Pool::Source { tokens: 0 } => {
            Err(Error::Shape("a row would see no token".into()))
        }
        Pool::Source { .. } if op.visibility != Visibility::Causal => {
            Err(Error::Shape("cross-attention has no visibility to choose".into()))
        }
        Pool::Window(_)
            if matches!(op.visibility, Visibility::Within(_) | Visibility::AfterFirst) =>
        {
            Err(Error::Shape("a row's view cannot start in two places".into()))
        }
        _ => Ok(heads * cache.value_width()),
    }
}

fn index_scores(op: &IndexScores, network: &Network) -> Result<()> {
    let (cache, width) = (network.cache(op.cache), op.key.width);
    let fits = (network.pool(cache.pool), cache.value) == (Pool::Full, CachedValue::Absent);
    require!(fits && cache.heads == 1, Shape, "needs a cache of its own, for a whole sequence");
    parts("a page", PAGE_TOKENS, op.group)?;
    parts("key", width, IndexScores::WIDTH_STEP)?;
    equal("key", width, op.group * cache.key_width)?;
    parts("query", op.query.width, width)?;
    head(width, Some(&op.query_norm), Some(&op.rope))?;
    head(width, Some(&op.key_norm), None)
}

fn ngrams(op: &EmbedNgrams) -> Result<()> {
    equal("tokens", op.tokens.width, op.multipliers.len())?;
    parts("heads", op.sizes.len(), op.tokens.width - 1)?;
    let total: usize = op.sizes.iter().map(|&size| size as usize).sum();
    require!(!op.sizes.contains(&0), Shape, "a head has no entries");
    require!(op.table.rows() < 1 << 31, Shape, "{:?} has too many rows", op.table);
    require!(total <= op.table.rows(), Shape, "{:?} has fewer than {total} rows", op.table);
    Ok(())
}

fn head(width: usize, norm: Option<&HeadNorm>, rope: Option<&Rope>) -> Result<()> {
    if let Some(norm) = norm {
        require!(norm.width <= width, Shape, "the norm is wider than a head");
        vector("head norm", norm.weight.as_ref(), norm.width)?;
    }
    let mut untouched = vec![true; width];
    for rotation in rope.iter().flat_map(|rope| &rope.rotations) {
        require!(rotation.axis < 3, Shape, "no such axis");
        for index in [rotation.first, rotation.second] {
            let free = untouched.get_mut(index).is_some_and(std::mem::take);
            require!(free, Shape, "RoPE does not fit a head of {width}");
        }
    }
    Ok(())
}

fn route(op: &Route) -> Result<()> {
    let experts = op.logits.width;
    vector("selection bias", op.selection_bias.as_ref(), experts)?;
    vector("expert scales", op.expert_scales.as_ref(), experts)?;
    equal("the shared expert's gate", op.shared_gate().map_or(1, |gate| gate.width), 1)?;
    let mut eligible = experts;
    if let Some(groups) = op.groups {
        let size = parts("experts", experts, groups.count)?;
        require!((1..=size.min(2)).contains(&groups.ranked_by), Shape, "cannot rank the groups");
        require!(groups.kept <= groups.count, Shape, "more groups are kept than exist");
        eligible = groups.kept * size;
    }
    let chosen = op.chosen;
    require!(
        (1..=eligible).contains(&chosen),
        Shape,
        "cannot choose {chosen} of {eligible} experts"
    );
    Ok(())
}

fn equal(what: &str, found: usize, expected: usize) -> Result<()> {
    require!(found == expected, Shape, "{what}: expected a size of {expected}, found {found}");
    Ok(())
}

fn value(what: &str, value: Option<Value>, expected: usize) -> Result<()> {
    value.map_or(Ok(()), |value| equal(what, value.width, expected))
}

fn vector(what: &str, vector: Option<&Vector>, expected: usize) -> Result<()> {
    vector.map_or(Ok(()), |vector| equal(what, vector.len(), expected))
}

fn parts(what: &str, whole: usize, divisor: usize) -> Result<usize> {
    let divides = divisor > 0 && whole.is_multiple_of(divisor);
    require!(divides, Shape, "{what}: {whole} is not a multiple of {divisor}");
    Ok(whole / divisor)
}
