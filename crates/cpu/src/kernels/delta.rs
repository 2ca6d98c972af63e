//! The gated delta rule or a selective scan, for one head, token by token.
//!
//! The state's value columns never mix, so it lies in strips of `[key][STRIP]`. A strip stays in
//! the first-level cache while all tokens pass through it.

use crate::simd::{LANES, Simd};

const VECTORS: usize = 4;

/// Value columns in a strip.
const STRIP: usize = VECTORS * LANES;

#[derive(Clone, Copy)]
pub struct Head {
    pub key_width: usize,
    pub value_width: usize,
    /// The delta rule writes what the state lacks of a value. A scan writes all of it.
    pub recalls: bool,
}

impl Head {
    /// Values and outputs are padded with zeros to whole strips.
    pub fn padded_width(self) -> usize {
        self.value_width.next_multiple_of(STRIP)
    }

    pub fn state_floats(self) -> usize {
        self.key_width * self.padded_width()
    }

    /// A record is what a token does to the state: its key, its padded value, the share of the state
    /// that is kept, and the weight of what is written.
    pub fn record_floats(self) -> usize {
        self.key_width + self.padded_width() + 2
    }
}

/// Moves the state past each of the records, and answers each one's query.
#[inline(always)]
pub fn advance_delta<S: Simd>(
    simd: S,
    head: Head,
    state: &mut [f32],
    records: &[f32],
    queries: &[f32],
    outputs: &mut [f32],
) {
    let (keys, width) = (head.key_width, head.padded_width());
    for (index, strip) in state.as_chunks_mut::<STRIP>().0.chunks_exact_mut(keys).enumerate() {
        for (token, record) in records.chunks_exact(head.record_floats()).enumerate() {
            let (key, rest) = record.split_at(keys);
            let (decay, beta) = (simd.splat(rest[width]), simd.splat(rest[width + 1]));
            let mut corrections =
                if head.recalls { recall(simd, strip, key) } else { [simd.splat(0.0); VECTORS] };
            for (correction, value) in
                corrections.iter_mut().zip(rest[index * STRIP..][..STRIP].as_chunks().0)
            {
                *correction =
                    simd.mul(beta, simd.sub(simd.load(value), simd.mul(decay, *correction)));
            }

            // The first token fetches the next strip.
            let ahead = if token == 0 { size_of_val(strip) } else { 0 };
            let mut sums = [simd.splat(0.0); VECTORS];
            for ((row, &key), &query) in strip.iter_mut().zip(key).zip(&queries[token * keys..]) {
                let upcoming = row.as_ptr().cast::<u8>().wrapping_add(ahead);
                simd.prefetch(upcoming);
                simd.prefetch(upcoming.wrapping_add(size_of_val(row) / 2));
                for (index, stored) in row.as_chunks_mut().0.iter_mut().enumerate() {
                    let kept = simd.mul(simd.load(stored), decay);
                    let updated = simd.mul_add(corrections[index], simd.splat(key), kept);
                    simd.store(stored, updated);
                    sums[index] = simd.mul_add(updated, simd.splat(query), sums[index]);
                }
            }
            let output = &mut outputs[token * width + index * STRIP..][..STRIP];
            for (output, sum) in output.as_chunks_mut().0.iter_mut().zip(sums) {
                simd.store(output, sum);
            }
        }
    }
}

/// What a strip holds for a key.
#[inline(always)]
fn recall<S: Simd>(simd: S, strip: &[[f32; STRIP]], key: &[f32]) -> [S::Floats; VECTORS] {
    let mut sums = [simd.splat(0.0); VECTORS];
    for (row, &key) in strip.iter().zip(key) {
        for (sum, stored) in sums.iter_mut().zip(row.as_chunks().0) {
            *sum = simd.mul_add(simd.load(stored), simd.splat(key), *sum);
        }
    }
    sums
}
