/// How the rows of a text become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    First,
    Mean,
    Max,
    Last,
}

/// The pool of the rows that have come so far.
#[derive(Clone, Debug)]
pub struct Pooled {
    pooling: Pooling,
    pub vector: Vec<f32>,
    skipped: usize,
    seen: usize,
}

impl Pooled {
    /// The first `skipped` rows, which are a prompt's, stay out of it.
    pub fn new(pooling: Pooling, width: usize, skipped: usize) -> Self {
        Self { pooling, vector: vec![0.0; width], skipped, seen: 0 }
    }

    pub fn add(&mut self, rows: &[f32]) {
        for row in rows.chunks(self.vector.len()) {
            self.seen += 1;
            let count = self.seen.saturating_sub(self.skipped);
            let pairs = self.vector.iter_mut().zip(row);
            match (self.pooling, count) {
                (_, 0) | (Pooling::First, 2..) => {}
                (_, 1) | (Pooling::Last, _) => self.vector.copy_from_slice(row),
                (Pooling::Mean, _) => {
                    pairs.for_each(|(mean, x)| *mean += (x - *mean) / count as f32)
                }
                (Pooling::Max, _) => pairs.for_each(|(most, x)| *most = most.max(*x)),
            }
        }
    }
}
