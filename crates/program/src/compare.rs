//! How far a result may be from the reference's, and why. The op cases and the GPU's self-test
//! judge alike.

use crate::pick::Pick;
use crate::{Backend, Network, ProgramId, Step, TokenId};

/// Where a backend rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Matrix operands may be f16.
    Half,
    /// Activations are int8 against quantized weights, and f32 otherwise.
    Int8,
}

/// The coarsest rounding that a case passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sensitivity {
    /// f32 throughout.
    Exact,
    FloatWeights,
    QuantizedWeights,
    HalfCache,
    CompressedCache,
    /// Several layers of all of these.
    Network,
}

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The limit for a row's `‖found - expected‖ / ‖expected‖`.
    pub relative: f32,
    /// A narrower row can be near zero by chance, and its errors do not average out, so the whole
    /// value counts as one row.
    pub narrowest_row: usize,
}

impl Arithmetic {
    pub fn tolerance(self, sensitivity: Sensitivity) -> Tolerance {
        // Sums of thousands of f32 in another order, and approximate exponentials.
        const SINGLE: f32 = 1e-4;
        // Each f16 operand is off by about 2e-4. A gate multiplies two such products, and the
        // worst of hundreds of rows is a few times the typical one.
        const HALF: f32 = 2e-3;
        // A uniform block rounded to 254 steps is off by 4e-3, with the same margins.
        const INT8: f32 = 2e-2;
        let relative = match (sensitivity, self) {
            (Sensitivity::Exact, _) | (Sensitivity::FloatWeights, Self::Int8) => SINGLE,
            (Sensitivity::FloatWeights | Sensitivity::QuantizedWeights, Self::Half) => HALF,
            (Sensitivity::QuantizedWeights, Self::Int8) => INT8,
            // The scores have a deviation of 2, and the softmax turns their error into a ratio.
            (Sensitivity::HalfCache, _) => 2.0 * HALF,
            // Queries may be int8, and a number on a border may take the neighbouring code.
            (Sensitivity::CompressedCache, _) => 1.5 * INT8,
            (Sensitivity::Network, Self::Half) => 4.0 * HALF,
            (Sensitivity::Network, Self::Int8) => 3.0 * INT8,
        };
        Tolerance { relative, narrowest_row: 16 }
    }
}

/// All that a step shows: its tokens, its returned logits and its kept values.
#[derive(Default)]
pub struct Observation {
    tokens: Vec<TokenId>,
    /// Numbers and their row width.
    values: Vec<(Vec<f32>, usize)>,
}

impl Observation {
    pub fn of(
        backend: &mut dyn Backend,
        network: &Network,
        (program, step, picks): &(ProgramId, Step, Vec<Pick>),
    ) -> crate::Result<Self> {
        let mut seen = Self::default();
        backend.forward(*program, step)?;
        if network.picks_after(*program) {
            backend.pick(picks)?;
            let picked = backend.wait()?;
            seen.tokens = picked.tokens.to_vec();
            seen.values.push((picked.logits.to_vec(), network.vocabulary().max(1)));
        }
        for &value in &network.program(*program).kept {
            seen.values.push((backend.read(*program, value)?, value.width));
        }
        Ok(seen)
    }

    /// The worst error as a share of the tolerance, or the first thing that is too far off.
    pub fn compare(&self, expected: &Self, tolerance: Tolerance) -> Result<f32, String> {
        let mut tokens = self.tokens.iter().zip(&expected.tokens).enumerate();
        if let Some((row, (found, expected))) = tokens.find(|(_, (a, b))| a != b) {
            return Err(format!("row {row}: picked {}, not {}", found.0, expected.0));
        }
        if self.tokens.len() != expected.tokens.len() {
            return Err(format!("{} tokens, not {}", self.tokens.len(), expected.tokens.len()));
        }
        let mut values = self.values.iter().zip(&expected.values).enumerate();
        values.try_fold(0.0, |worst, (value, ((found, _), (expected, width)))| {
            let width = if *width < tolerance.narrowest_row { expected.len() } else { *width };
            let share = rows(found, expected, width.max(1), tolerance.relative);
            share.map(|share| share.max(worst)).map_err(|what| format!("value {value}, {what}"))
        })
    }
}

fn rows(found: &[f32], expected: &[f32], width: usize, tolerance: f32) -> Result<f32, String> {
    /// How many times the tolerance a single number may be off, so that none hides in a wide row.
    const SINGLE_NUMBER: f64 = 8.0;
    if found.len() != expected.len() {
        return Err(format!("{} numbers, not {}", found.len(), expected.len()));
    }
    let mut worst: f64 = 0.0;
    for (row, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
        let scale = rms(expected.iter().copied()).max(1e-20);
        for (column, (&found, &expected)) in found.iter().zip(expected).enumerate() {
            let limit = SINGLE_NUMBER * f64::from(tolerance) * (scale + f64::from(expected.abs()));
            if !found.is_finite() || f64::from(found - expected).abs() > limit {
                return Err(format!("row {row}, column {column}: {found}, not {expected}"));
            }
        }
        let error = rms(found.iter().zip(expected).map(|(a, b)| a - b)) / scale;
        if error.is_nan() || error > f64::from(tolerance) {
            return Err(format!("row {row}: relative error {error:.2e}, above {tolerance:.0e}"));
        }
        worst = worst.max(error);
    }
    Ok(worst as f32 / tolerance)
}

fn rms(numbers: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = numbers.len().max(1) as f64;
    (numbers.map(|x| f64::from(x).powi(2)).sum::<f64>() / count).sqrt()
}

#[cfg(test)]
mod tests {
    use super::rows;

    #[test]
    fn faults_are_found_wherever_they_hide() {
        let mut expected = vec![1.0; 8192];
        expected[..4096].fill(1e5);
        let with = |index: usize, number: f32| {
            let mut found = expected.clone();
            found[index] = number;
            rows(&found, &expected, 4096, 0.02)
        };
        assert!(with(5000, 1.01).is_ok());
        assert!(
            with(5000, 0.0).is_err(),
            "one unwritten number, in a small row beside a large one"
        );
        assert!(with(7, f32::NAN).is_err());
        let shrunk: Vec<_> = expected.iter().map(|x| 0.97 * x).collect();
        assert!(rows(&shrunk, &expected, 4096, 0.02).is_err());
        assert!(rows(&expected[..4096], &expected, 4096, 0.02).is_err());
    }
}
