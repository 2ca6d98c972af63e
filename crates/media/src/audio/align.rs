//! Finds when each token was spoken, from what a decoder's cross-attention looked at.

/// The width of the median filter along time.
const SMOOTHING: usize = 7;

/// One head's queries, `[tokens, width]`, and keys, `[places, width]`.
pub struct HeadAttention<'a> {
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub width: usize,
}

/// For each token, the first of the places that it takes on the best monotonic path. Only the
/// first `heard` places hold audio.
pub fn align(heads: &[HeadAttention], heard: usize) -> Vec<usize> {
    let tokens = heads.first().map_or(0, |head| head.queries.len() / head.width);
    if tokens == 0 || heard == 0 {
        return vec![0; tokens];
    }
    let mut affinity = vec![0.0; tokens * heard];
    for head in heads {
        let mut weights = head.weights(heard);
        standardize_columns(&mut weights, heard);
        for (sums, row) in affinity.chunks_mut(heard).zip(weights.chunks(heard)) {
            sums.iter_mut().enumerate().for_each(|(place, sum)| *sum += median_around(row, place));
        }
    }
    warp(&affinity, heard)
}

impl HeadAttention<'_> {
    /// `[tokens, heard]`, from a softmax over all places.
    fn weights(&self, heard: usize) -> Vec<f32> {
        let scale = (self.width as f32).powf(-0.5);
        let mut weights = Vec::new();
        for query in self.queries.chunks(self.width) {
            let keys = self.keys.chunks(self.width);
            let mut scores: Vec<_> = keys.map(|key| scale * dot(query, key)).collect();
            let best = scores.iter().copied().fold(f32::MIN, f32::max);
            scores.iter_mut().for_each(|score| *score = (*score - best).exp());
            let total: f32 = scores.iter().sum();
            weights.extend(scores[..heard].iter().map(|score| score / total));
        }
        weights
    }
}

/// Sums in lanes, which the compiler may not do by itself.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 8;
    let ((lefts, left_rest), (rights, right_rest)) = (left.as_chunks(), right.as_chunks());
    let mut sums = [0.0; LANES];
    for (left, right) in std::iter::zip::<&[[f32; LANES]], &[[f32; LANES]]>(lefts, rights) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(a, b)| a * b)).sum()
}

fn standardize_columns(numbers: &mut [f32], columns: usize) {
    let rows = (numbers.len() / columns) as f64;
    for column in 0..columns {
        let all = || numbers[column..].iter().step_by(columns).map(|&number| f64::from(number));
        let mean = all().sum::<f64>() / rows;
        let variance = all().map(|number| (number - mean).powi(2)).sum::<f64>() / rows;
        let deviation = variance.sqrt().max(f64::MIN_POSITIVE);
        for number in numbers[column..].iter_mut().step_by(columns) {
            *number = ((f64::from(*number) - mean) / deviation) as f32;
        }
    }
}

/// The row is mirrored at its ends.
fn median_around(row: &[f32], place: usize) -> f32 {
    if row.len() <= SMOOTHING / 2 {
        return row[place];
    }
    let mut around: [f32; SMOOTHING] = std::array::from_fn(|offset| {
        let index = (place + offset).abs_diff(SMOOTHING / 2);
        row[index.min(2 * (row.len() - 1) - index)]
    });
    around.sort_unstable_by(f32::total_cmp);
    around[SMOOTHING / 2]
}

/// Dynamic time warping: the path from corner to corner that gathers the most affinity.
fn warp(affinity: &[f32], places: usize) -> Vec<usize> {
    let tokens = affinity.len() / places;
    // For each cell, how many tokens and places back the path came from.
    let mut moves: Vec<(u8, u8)> = Vec::with_capacity(affinity.len());
    let mut above = vec![f32::NEG_INFINITY; places + 1];
    above[0] = 0.0;
    for row in affinity.chunks(places) {
        let mut totals = vec![f32::NEG_INFINITY; places + 1];
        for (place, gain) in row.iter().enumerate() {
            let (diagonal, up, left) = (above[place], above[place + 1], totals[place]);
            let (best, step) = match () {
                () if diagonal > up && diagonal > left => (diagonal, (1, 1)),
                () if up > diagonal && up > left => (up, (1, 0)),
                () => (left, (0, 1)),
            };
            totals[place + 1] = best + gain;
            moves.push(step);
        }
        above = totals;
    }
    let mut starts = vec![0; tokens];
    let (mut token, mut place) = (tokens, places);
    while token > 0 && place > 0 {
        starts[token - 1] = place - 1;
        let (tokens_back, places_back) = moves[(token - 1) * places + place - 1];
        (token, place) = (token - usize::from(tokens_back), place - usize::from(places_back));
    }
    starts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_starts_where_its_keys_do() {
        let one_hot = |hot: usize| (0..9).map(move |index| if index == hot { 6.0 } else { 0.0 });
        let queries: Vec<_> = [0, 8, 3].into_iter().flat_map(one_hot).collect();
        // The lone place in the middle is noise, and the last run lies past the audio.
        let runs = [(0, 10), (8, 6), (3, 1), (8, 8), (3, 12), (0, 20)];
        let owners = runs.into_iter().flat_map(|(hot, places)| std::iter::repeat_n(hot, places));
        let keys: Vec<_> = owners.flat_map(one_hot).collect();
        let head = HeadAttention { queries: &queries, keys: &keys, width: 9 };
        assert_eq!(align(&[head], 37), [0, 10, 25]);
    }
}
