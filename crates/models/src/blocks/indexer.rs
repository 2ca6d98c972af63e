//! The indexer of sparse attention, which selects groups of tokens by the mean of their keys.

use super::attention::SelfAttention;
use super::decoder::Decoder;
use super::norm::RmsNorms;
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{CausalConvolution, IndexScores, Rope, SelectGroups, Selection};
use kiln_program::{Activation, Builder, Cache, CachedValue, PAGE_TOKENS, Pool, State, Value};
use std::sync::Arc;

pub struct Indexer {
    heads: usize,
    width: usize,
    /// The tokens of a group.
    group: usize,
    /// The groups that a row takes, and that the context holds.
    selected: usize,
    groups: usize,
    norms: RmsNorms,
    rope: Arc<Rope>,
}

impl Indexer {
    pub fn read(decoder: &Decoder, attention: &SelfAttention) -> Result<Self> {
        let (config, rope) = (&decoder.config, attention.rope.clone());
        config.only("indexer_kv_heads", 1)?;
        let (width, group) =
            (config.size("indexer_head_dim")?, config.size("indexer_compress_ratio")?);
        if !PAGE_TOKENS.is_multiple_of(group) {
            return Err(config.unsupported("indexer_compress_ratio", "1, 2, 4, 8 and 16"));
        }
        if !width.is_multiple_of(IndexScores::WIDTH_STEP) || width < 2 * rope.rotations.len() {
            let step = IndexScores::WIDTH_STEP;
            let supported = format!("multiples of {step} that hold the rotated part of a head");
            return Err(config.unsupported("indexer_head_dim", &supported));
        }
        let budget = config.size("indexer_budget")?;
        if !budget.is_multiple_of(group) {
            return Err(config.error("indexer_compress_ratio", "must divide indexer_budget"));
        }
        let (heads, groups) =
            (config.size("indexer_n_heads")?, decoder.context_length.div_ceil(group));
        let (selected, norms) = (groups.min(budget / group), decoder.norms);
        Ok(Self { heads, width, group, selected, groups, norms, rope })
    }

    pub fn select(&self, p: &mut Builder, module: &Weights, input: Value) -> Result<Selection> {
        let Self { heads, width, group, groups, norms, .. } = *self;
        let load = |name, outputs| module.matrix(name, &[outputs, input.width]);
        // GGUF has them apart.
        let [query, mut key] = if module.has("q_proj") {
            p.linears(
                input,
                [load("q_proj", heads * width)?.into(), load("k_proj", width)?.into()],
            )?
        } else {
            let both = p.linear(input, load("index_qk_proj", (heads + 1) * width)?, None)?;
            [both.columns(0, heads * width), both.columns(heads * width, width)]
        };
        if group > 1 {
            // A running mean, which is a group's at its last token.
            let state = p.state(State::Convolution { channels: width, taps: group });
            let weight = vec![(group as f32).recip(); width * group].into();
            let activation = Activation::Identity;
            key =
                p.push(CausalConvolution { state, input: key, weight, bias: None, activation })?;
        }
        let (pool, value) = (p.pool(Pool::Full), CachedValue::Absent);
        let scores = IndexScores {
            cache: p.cache(Cache { pool, heads: 1, key_width: width / group, value }),
            query,
            key,
            query_norm: norms.of_head(width, &module.at("q_layernorm"))?,
            key_norm: norms.of_head(width, &module.at("k_layernorm"))?,
            rope: self.rope.clone(),
            group,
            groups,
        };
        let scores = p.push(scores)?;
        Ok(Selection {
            groups: p.push(SelectGroups { scores, group, count: self.selected })?,
            group,
        })
    }
}
