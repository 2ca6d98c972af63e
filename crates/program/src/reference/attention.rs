//! The paged cache, in f32. A compressed one holds what its codes would decode to.

use super::dense::rms_norm;
use super::{Pass, dot, softmax};
use crate::op::{Attention, HeadNorm, Rope, StoreKv};
use crate::turbo::{self, Codec};
use crate::{Activation, Cache, CachedValue, Capacity, Limits, Network, PAGE_TOKENS, Pool};

pub(super) struct PagedCache {
    shape: Cache,
    pool: Pool,
    codec: Option<Codec>,
    /// `[place, head, key_width]`, as is `values` unless it is empty.
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
}

impl PagedCache {
    pub fn new(shape: &Cache, network: &Network, limits: &Limits, capacity: &Capacity) -> Self {
        let pool = network.pool(shape.pool);
        let floats =
            capacity.pages[shape.pool.index()] * PAGE_TOKENS * shape.heads * shape.key_width;
        Self {
            shape: *shape,
            pool,
            codec: limits.kv_format.codec(shape, pool),
            keys: vec![0.0; floats],
            values: vec![0.0; if shape.value == CachedValue::Separate { floats } else { 0 }],
        }
    }

    pub fn store(&mut self, pass: &Pass, op: &StoreKv) {
        let width = self.shape.key_width;
        let key = (Some(op.key), &op.key_norm, op.rope.as_deref());
        let parts = [
            (key, &mut self.keys, self.codec.map(|codec| (codec, codec.key_bits))),
            (
                (op.value, &op.value_norm, None),
                &mut self.values,
                self.codec.map(|codec| (codec, codec.value_bits)),
            ),
        ];
        for ((input, norm, rope), stored, codec) in parts {
            let Some(input) = input else { continue };
            for sequence in &pass.step.sequences {
                for row in sequence.rows.clone() {
                    let place = sequence.place(self.shape.pool, sequence.token_of(row));
                    let heads = &mut stored[place * input.width..][..input.width];
                    heads.copy_from_slice(pass.row(input, row));
                    for head in heads.chunks_mut(width) {
                        prepare(head, norm.as_ref(), rope, pass.step.positions[row]);
                        if let Some((codec, bits)) = codec {
                            compress(head, codec, bits);
                        }
                    }
                }
            }
        }
    }

    pub fn attend(&self, pass: &Pass, op: &Attention) -> Vec<f32> {
        let mut output = Vec::new();
        for sequence in &pass.step.sequences {
            for row in sequence.rows.clone() {
                let tokens = sequence.visible(row, self.pool, op.visibility);
                let places: Vec<_> = tokens.map(|t| sequence.place(self.shape.pool, t)).collect();
                let mut queries = pass.row(op.query, row).to_vec();
                let mut results = Vec::new();
                for (head, query) in queries.chunks_mut(self.shape.key_width).enumerate() {
                    let position = pass.step.positions[row];
                    prepare(query, op.query_norm.as_ref(), op.rope.as_deref(), position);
                    results.extend(self.attend_head(op, head, query, &places));
                }
                for (column, result) in results.into_iter().enumerate() {
                    let gate = pass.at(op.gate, row, column);
                    output.push(result * gate.map_or(1.0, |gate| Activation::Sigmoid.apply(gate)));
                }
            }
        }
        output
    }

    fn attend_head(
        &self,
        op: &Attention,
        head: usize,
        query: &[f32],
        places: &[usize],
    ) -> Vec<f32> {
        let Cache { heads, key_width, .. } = self.shape;
        let cache_head = head / (op.query.width / key_width / heads);
        let start = |place: usize| (place * heads + cache_head) * key_width;
        let cap = op.soft_cap.map_or(Activation::Identity, Activation::SoftCap);
        let score =
            |&place| cap.apply(op.scale * dot(query, &self.keys[start(place)..][..key_width]));
        let mut weights: Vec<_> = places.iter().map(score).collect();
        weights.extend(op.sinks.as_ref().map(|sinks| sinks[head]));
        softmax(&mut weights);

        let values = if self.values.is_empty() { &self.keys } else { &self.values };
        let mut result = vec![0.0; self.shape.value_width()];
        for (&place, weight) in places.iter().zip(weights) {
            result.iter_mut().zip(&values[start(place)..]).for_each(|(sum, x)| *sum += weight * x);
        }
        result
    }
}

fn prepare(head: &mut [f32], norm: Option<&HeadNorm>, rope: Option<&Rope>, position: [u32; 3]) {
    if let Some(norm) = norm {
        rms_norm(&mut head[..norm.width], norm.weight.as_deref(), norm.eps);
    }
    let Some(rope) = rope else { return };
    for rotation in &rope.rotations {
        let (sin, cos) = (position[rotation.axis] as f32 * rotation.frequency).sin_cos();
        let (a, b) = (rope.scale * head[rotation.first], rope.scale * head[rotation.second]);
        head[rotation.first] = a * cos - b * sin;
        head[rotation.second] = b * cos + a * sin;
    }
}

/// Replaces a head with what survives encoding.
fn compress(head: &mut [f32], codec: Codec, bits: u8) {
    let mut padded = head.to_vec();
    padded.resize(codec.width, 0.0);
    codec.rotate(&mut padded);
    for group in padded.as_chunks_mut().0 {
        let (scale, codes) = turbo::encode(bits, group);
        *group = codes.map(|code| scale.to_f32() * f32::from(turbo::level(bits, code)));
    }
    codec.unrotate(&mut padded);
    head.copy_from_slice(&padded[..head.len()]);
}
