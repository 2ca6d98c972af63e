//! The paged cache, in f32. A compressed one holds what its codes would decode to.

use super::dense::rms_norm;
use super::experts::best;
use super::{Pass, dot, softmax};
use crate::op::{Attention, HeadNorm, IndexScores, Rope, SelectGroups, StoreKv};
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
                        prepare(head, norm.as_ref(), rope, position(pass, row, 0));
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
                let tokens: Vec<_> = match op.selection {
                    Some(selection) => {
                        let selected = pass.row(selection.groups, row);
                        selection.runs(sequence.token_of(row), selected).flatten().collect()
                    }
                    None => sequence.visible(row, self.pool, op.visibility).collect(),
                };
                let places: Vec<_> =
                    tokens.into_iter().map(|t| sequence.place(self.shape.pool, t)).collect();
                let mut queries = pass.row(op.query, row).to_vec();
                let mut results = Vec::new();
                for (head, query) in queries.chunks_mut(self.shape.key_width).enumerate() {
                    let position = position(pass, row, 0);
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

    pub fn index_scores(&mut self, pass: &Pass, op: &IndexScores) -> Vec<f32> {
        let (Cache { pool, key_width: share, .. }, width) = (self.shape, op.key.width);
        let (sequences, rope) = (&pass.step.sequences, Some(&*op.rope));
        let rows = || sequences.iter().flat_map(|it| it.rows.clone().map(move |row| (it, row)));
        for (sequence, row) in rows() {
            let length = sequence.token_of(row) + 1;
            if length.is_multiple_of(op.group) {
                let start = sequence.place(pool, length - op.group) * share;
                let key = &mut self.keys[start..][..width];
                key.copy_from_slice(pass.row(op.key, row));
                prepare(key, Some(&op.key_norm), rope, position(pass, row, op.group - 1));
            }
        }
        let mut output = vec![0.0; pass.rows(op.query).len() * op.groups];
        for ((sequence, row), scores) in rows().zip(output.chunks_mut(op.groups)) {
            for head in pass.row(op.query, row).chunks(width) {
                let mut query = head.to_vec();
                prepare(&mut query, Some(&op.query_norm), rope, position(pass, row, 0));
                let candidates = (sequence.token_of(row) + 1) / op.group;
                for (group, score) in scores.iter_mut().take(candidates).enumerate() {
                    let start = sequence.place(pool, group * op.group) * share;
                    *score += dot(&query, &self.keys[start..][..width]).max(0.0);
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

pub(super) fn select_groups(pass: &Pass, op: &SelectGroups) -> Vec<f32> {
    let mut output = Vec::new();
    for sequence in &pass.step.sequences {
        for row in sequence.rows.clone() {
            let candidates = ((sequence.token_of(row) + 1) / op.group).min(op.scores.width);
            let mut selected = best(&pass.row(op.scores, row)[..candidates], op.count);
            selected.sort_unstable();
            selected.extend(candidates..op.count);
            output.extend(selected.into_iter().map(|index| index as f32));
        }
    }
    output
}

/// So many places `behind` a row's own.
fn position(pass: &Pass, row: usize, behind: usize) -> [f32; 3] {
    pass.step.positions[row].map(|position| position as f32 - behind as f32)
}

fn prepare(head: &mut [f32], norm: Option<&HeadNorm>, rope: Option<&Rope>, position: [f32; 3]) {
    if let Some(norm) = norm {
        rms_norm(&mut head[..norm.width], norm.weight.as_deref(), norm.eps);
    }
    let Some(rope) = rope else { return };
    for rotation in &rope.rotations {
        let (sin, cos) = (position[rotation.axis] * rotation.frequency).sin_cos();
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
