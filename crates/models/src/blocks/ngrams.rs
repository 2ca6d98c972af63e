//! Qwen4's per-layer embeddings: hashes of the latest tokens name rows of a large table, which pass
//! through a gate into each residual stream.

use super::decoder::{Decoder, Layer};
use super::linear::Bias;
use super::norm::RmsNorms;
use super::recurrent::ShortConvolution;
use kiln_checkpoint::{Config, Error, Result, Weights};
use kiln_program::op::{
    CausalConvolution, Embed, EmbedIndex, EmbedNgrams, HeadLinear, SpreadStreams,
};
use kiln_program::{Activation, Builder, Matrix, Random, State, Value};
use serde_json::json;
use std::sync::Arc;

/// Far above any real setting. With it, a table's rows are counted in 31 bits.
const MOST_ENTRIES: usize = 1 << 30;
const MOST_HEADS: usize = 256;
/// From one layer's seed to the next's.
const SEED_STEP: u64 = 10_007;

pub struct NgramEmbeddings {
    /// The layers that have them, counted from 1.
    layers: Vec<usize>,
    longest: usize,
    heads: usize,
    head_width: usize,
    /// The heads have the primes from here on as their sizes.
    least_size: usize,
    padding: usize,
    shards: usize,
    seed: u64,
    vocabulary: usize,
    separator: usize,
    streams: usize,
    convolution: ShortConvolution,
    norms: RmsNorms,
    config: Config,
}

impl NgramEmbeddings {
    pub fn read(decoder: &Decoder) -> Result<Option<Self>> {
        let config = decoder.config.with_defaults(json!({
            "ple_embed_dim": decoder.width(), "ple_conv_kernel_size": 4, "ngram_size": 3,
            "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "seed": 1234,
            "make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": 512,
        }));
        let mut layers: Vec<usize> = config.optional("ple_layer_ids")?.unwrap_or_default();
        layers.sort_unstable();
        layers.dedup();
        let (Some(&first), Some(&last)) = (layers.first(), layers.last()) else { return Ok(None) };
        if first == 0 || last > config.size("num_hidden_layers")? {
            return Err(config.error("ple_layer_ids", "must name layers, counted from 1"));
        }
        config.only("ple_storage", json!(null))?;
        let (longest, width) = (config.size("ngram_size")?, config.size("ple_embed_dim")?);
        let heads = (longest - 1) * config.size("heads_per_ngram")?;
        if heads > MOST_HEADS || !width.is_multiple_of(heads) {
            let problem = format!(
                "and ngram_size give {heads} heads, which must divide ple_embed_dim and be at most {MOST_HEADS}"
            );
            return Err(config.error("heads_per_ngram", problem));
        }
        let least_size: usize = config.get("ngram_vocab_size_base")?;
        if least_size > MOST_ENTRIES / heads {
            let problem = format!("must be at most {}", MOST_ENTRIES / heads);
            return Err(config.error("ngram_vocab_size_base", problem));
        }
        let (vocabulary, ends) =
            (config.size("vocab_size")?, config.get::<Vec<usize>>("eos_token_id")?);
        let separator = ends.first().copied().filter(|&end| end < vocabulary);
        let taps = config.size("ple_conv_kernel_size")?;
        Ok(Some(Self {
            layers,
            longest,
            heads,
            head_width: width / heads,
            least_size,
            padding: config.size("make_ngram_vocab_size_divisible_by")?,
            shards: config.size("split_ngram_parts")?,
            seed: config.get::<usize>("seed")? as u64,
            vocabulary,
            separator: separator
                .ok_or_else(|| config.error("eos_token_id", "must name a token"))?,
            streams: config.size("hc_count")?,
            convolution: ShortConvolution {
                taps,
                bias: Bias::Without,
                activation: Activation::Silu,
            },
            norms: decoder.norms,
            config,
        }))
    }

    /// Adds them to `all` streams, if the layer has any.
    pub fn add(&self, p: &mut Builder, layer: &Layer, all: Value) -> Result<Value> {
        let Ok(index) = self.layers.binary_search(&(layer.index + 1)) else { return Ok(all) };
        let (module, streams, width) = (layer.at("ple"), self.streams, all.width / self.streams);
        let norm = |p: &mut Builder, input, name| -> Result<Value> {
            Ok(p.push(self.norms.of_streams(input, streams, &module.at(name))?)?)
        };
        let embedded = self.embed(p, &module.at("ple_embedding"), index)?;
        let load = |name, outputs| module.matrix(name, &[outputs, embedded.width]);
        let parts = [load("key_proj", all.width)?.into(), load("value_proj", width)?.into()];
        let [key, value] = p.linears(embedded, parts)?;
        let (key, query) = (norm(p, key, "norm_key")?, norm(p, all, "norm_query")?);
        let input = p.multiply(key, query)?;
        let weight = Matrix::from_f32(
            "sum",
            [streams, width],
            vec![(width as f32).sqrt().recip(); all.width],
        )?;
        let scores = p.push(HeadLinear { input, weight, heads: streams, carried: 0 })?;
        let gates = Some(p.activate(scores, Activation::SignedRoot)?);
        let gated =
            p.push(SpreadStreams { input: value, streams, gates, scale: 1.0, residual: None })?;
        let normed = norm(p, gated, "norm_conv")?;
        let mixed = self.convolution.dilated(p, &module.at("conv1d"), normed, self.longest)?;
        let added = p.add(gated, mixed)?;
        Ok(p.add(all, added)?)
    }

    fn embed(&self, p: &mut Builder, module: &Weights, index: usize) -> Result<Value> {
        let primes =
            (self.least_size.max(2) as u32..).filter(|&n| (2..=n.isqrt()).all(|d| n % d > 0));
        let sizes: Arc<[u32]> = primes.skip(index * self.heads).take(self.heads).collect();
        let rows = sizes.iter().map(|&size| size as usize).sum::<usize>();
        let multipliers = self.multipliers(index);
        let starts =
            sizes.iter().scan(0, |next, &size| Some(std::mem::replace(next, *next + size)));
        for (name, derived) in [
            ("layer_multipliers", Vec::from_iter(multipliers.iter().map(|&it| it as usize))),
            ("ngram_heads_vocab_sizes", sizes.iter().map(|&size| size as usize).collect()),
            ("ngram_heads_offsets", starts.map(|start| start as usize).collect()),
        ] {
            if module.has(name) && module.integers(name)? != derived {
                return Err(Error::tensor(name, "is not what the config's n-gram settings give"));
            }
            // A GGUF file has them among its settings.
            self.config.only(name, derived.clone())?;
            module.define_integers(name, derived);
        }
        let op = EmbedNgrams {
            table: self.table(&module.at("ngram_embedding"), rows)?,
            tokens: self.latest_tokens(p)?,
            separator: self.separator as u32,
            multipliers,
            sizes,
        };
        Ok(p.push(op)?)
    }

    /// Token ids pass as floats through a convolution that only delays them. So they are kept as
    /// any state is, and a sequence starts after separators.
    fn latest_tokens(&self, p: &mut Builder) -> Result<Value> {
        let (taps, separator) = (self.longest, self.separator as f32);
        let ids = (0..self.vocabulary * taps).map(|index| (index / taps) as f32 - separator);
        let table = Matrix::from_f32("token ids", [self.vocabulary, taps], ids.collect())?;
        let input = p.push(Embed { table, index: EmbedIndex::Token, scale: 1.0 })?;
        let state = p.state(State::Convolution { channels: taps, taps });
        let weight =
            (0..taps * taps).map(|at| f32::from(at / taps + at % taps == taps - 1)).collect();
        let activation = Activation::Identity;
        Ok(p.push(CausalConvolution { state, input, weight, bias: None, activation })?)
    }

    /// Odd numbers from SplitMix64, whose products with a token id stay below 2^63.
    fn multipliers(&self, index: usize) -> Arc<[u64]> {
        let bound = (i64::MAX as u64 / self.vocabulary as u64 / 2).max(1);
        let mut random = Random::new(self.seed.wrapping_add(SEED_STEP * index as u64));
        let draws = std::iter::repeat_with(|| 2 * (random.bits() % bound) + 1);
        draws.skip(1).take(self.longest).collect()
    }

    /// It is stored whole or in shards, which MLX's layout names otherwise.
    fn table(&self, module: &Weights, entries: usize) -> Result<Matrix> {
        let (stored, width) = (module.as_stored(), self.head_width);
        let rows = entries.next_multiple_of(self.padding);
        let (even, rest) = (rows / self.shards, rows % self.shards);
        let start = |shard: usize| shard * even + shard.min(rest);
        let table = if module.is_random() || module.has("weight") {
            stored.matrix("", &[rows, width])?
        } else {
            let load = |shard: usize| {
                let shard = stored.at_any(&format!("shards.{shard}"), &[&format!("shard_{shard}")]);
                let own = shard.shape("weight").and_then(|shape| shape.first().copied());
                shard.matrix("", &[own.unwrap_or(even), width])
            };
            Matrix::stack((0..self.shards).map(load).collect::<Result<_>>()?)?
        };
        if table.rows() != rows {
            let problem = format!("and the other shards have {} rows, not {rows}", table.rows());
            return Err(Error::tensor(table.name(), problem));
        }
        for shard in 0..self.shards.min(rows) {
            let part = table.select_rows(std::iter::once(start(shard)..start(shard + 1)))?;
            module.at("shards").at(shard).define_matrix("", &[part.rows(), width], &part);
        }
        Ok(table)
    }
}
