//! Which kernel multiplies so many rows by a matrix, and at what size.

use super::{Optional, Registry, Tiles, Tuning, tuning};
use crate::weights::{BAND, is_affine4};
use kiln_program::Format;
use std::ops::Range;

/// What decides a linear's kernels.
#[derive(Clone, Copy, Debug)]
pub struct LinearShape {
    pub format: Format,
    pub runs: usize,
    /// The weight rows that one token meets, over all its heads or chosen experts.
    pub rows_per_token: usize,
    /// How many experts there are, and how many a token chooses.
    pub experts: Option<[usize; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub enum LinearKernel {
    Matvec(MatvecKernel),
    Matmul(tuning::Matmul, Tiles),
}

#[derive(Clone, Copy, Debug)]
pub struct MatvecKernel {
    pub tokens: usize,
    pub bands: usize,
    pub threads: usize,
    pub multiplier: Multiplier,
}

/// What a matvec multiplies.
#[derive(Clone, Copy, Debug)]
pub enum Multiplier {
    F32,
    F16Pairs,
    Tiles(Tiles),
}

impl MatvecKernel {
    /// The weight rows of a workgroup.
    pub fn rows(&self) -> usize {
        BAND * self.bands
    }

    /// The tiles of that side that each team hands in at a time.
    pub fn gathered_bands(&self, side: usize) -> usize {
        self.bands.min(768 / (side * side))
    }

    fn workgroup_bytes(&self, lanes: usize) -> usize {
        let Self { tokens, threads, .. } = *self;
        let (teams, sums) = (threads / lanes, 4 * tokens * self.rows());
        let own = match self.multiplier {
            Multiplier::F32 => threads * (16 * tokens + 2) + teams * sums,
            Multiplier::F16Pairs => threads * (36 * tokens.div_ceil(2) + 4) + teams * sums,
            Multiplier::Tiles(Tiles { side, .. }) => {
                let results = 4 * side * side * self.gathered_bands(side);
                teams * (64 * lanes + 16 * side + results + 4 * tokens + 4) + sums
            }
        };
        own + teams * 4 * tokens
    }
}

impl Registry {
    /// The kernel for each range of row counts. Together they cover every count.
    pub fn linear(&self, shape: LinearShape) -> Vec<(Range<usize>, LinearKernel)> {
        let first = self.tuning.matvec[0];
        let single = self.matvec(first, shape, Multiplier::F32);
        let mut kernels = vec![(1, LinearKernel::Matvec(single))];
        if shape.experts.is_some() {
            let rows_per_token = shape.rows_per_token * self.tuning.expert_tokens;
            let kernel =
                self.matvec(first, LinearShape { rows_per_token, ..shape }, Multiplier::F32);
            kernels.push((2, LinearKernel::Matvec(kernel)));
        } else if self.allows(Optional::BatchedMatvec) {
            kernels.extend(self.batched_matvecs(shape));
        }
        if self.allows(Optional::Matmul) {
            let tiles = self.tiles(Optional::CooperativeMatmul);
            let tuning = self.matmul_tuning();
            let matmul = |tuned| LinearKernel::Matmul(whole_tiles(tuned, tiles.side), tiles);
            if let Some([experts, chosen]) = shape.experts {
                kernels[1].0 = (tuning.rows_per_expert * experts / chosen).max(1);
                kernels.push((usize::MAX, matmul(tuning.expert_matmul)));
            } else {
                kernels.extend(tuning.matmul.iter().map(|&tuned| (tuned.tokens, matmul(tuned))));
            }
        }
        let (last, mut start) = (kernels.len() - 1, 1);
        let ranged = kernels.into_iter().enumerate().map(|(index, (most, kernel))| {
            let end = if index == last { usize::MAX } else { start.max(most + 1) };
            (std::mem::replace(&mut start, end)..end, kernel)
        });
        ranged.filter(|(rows, _)| !rows.is_empty()).collect()
    }

    /// Each with the most rows that it serves.
    fn batched_matvecs(&self, shape: LinearShape) -> Vec<(usize, LinearKernel)> {
        let Tuning { matvec, half_matvec, tile_matvec, tile_tokens, .. } = &self.tuning;
        let in_pairs = self.allows(Optional::HalfMatvec)
            && !half_matvec.is_empty()
            && is_affine4(shape.format);
        let (plain, multiplier) = if in_pairs {
            (&half_matvec[..], Multiplier::F16Pairs)
        } else {
            (&matvec[1..], Multiplier::F32)
        };
        let sized = |tuned: &tuning::Matvec, multiplier| {
            (tuned.tokens, LinearKernel::Matvec(self.matvec(*tuned, shape, multiplier)))
        };
        let mut kernels = Vec::from_iter(plain.iter().map(|tuned| sized(tuned, multiplier)));
        let tiles = self.tiles(Optional::CooperativeMatmul);
        if tiles.cooperative.is_some()
            && tiles.side <= self.lanes
            && self.allows(Optional::TileMatvec)
        {
            if !in_pairs {
                kernels.iter_mut().for_each(|(most, _)| *most = (*most).min(tile_tokens - 1));
            }
            let later = tile_matvec.iter().filter(|tuned| tuned.tokens >= *tile_tokens);
            kernels.extend(later.map(|tuned| sized(tuned, Multiplier::Tiles(tiles))));
        }
        kernels
    }

    /// The sizes that leave each thread the least to do, while all of them run at once.
    fn matvec(
        &self,
        tuned: tuning::Matvec,
        shape: LinearShape,
        multiplier: Multiplier,
    ) -> MatvecKernel {
        let tuning::Matvec { tokens, busy_threads, .. } = tuned;
        // Wide formats fill a thread's registers with fewer rows.
        let most_bands = (tuned.bands * 8 / shape.format.bits().max(8)).max(1);
        // For a matrix that takes several rounds of the device. Single teams of several tokens
        // are too few and too slow to share out evenly.
        let teams = match multiplier {
            Multiplier::F32 if tokens == 1 => 1,
            Multiplier::F32 => 4,
            Multiplier::F16Pairs | Multiplier::Tiles(_) => 2,
        };
        let threads = tuned.threads.min(teams * self.lanes);
        let fewest = MatvecKernel { tokens, bands: most_bands, threads, multiplier };
        let thread_counts = (self.lanes.ilog2()..=tuned.threads.ilog2()).map(|power| 1 << power);
        let sizes = thread_counts.flat_map(|threads| {
            (1..=most_bands).map(move |bands| MatvecKernel { bands, threads, ..fewest })
        });
        let fits = |kernel: &MatvecKernel| {
            shape.rows_per_token.div_ceil(kernel.rows()) * kernel.threads <= busy_threads
                && kernel.workgroup_bytes(self.lanes) <= self.workgroup_bytes
        };
        // Fetching the input costs about as much as one more band.
        let work = |k: &MatvecKernel| shape.runs.div_ceil(k.threads / BAND) * (k.bands + 1);
        sizes.filter(fits).min_by_key(work).unwrap_or(fewest)
    }
}

fn whole_tiles(tuned: tuning::Matmul, side: usize) -> tuning::Matmul {
    let tokens = tuned.tokens.max(tuned.token_teams * side);
    tuning::Matmul { tokens, rows: tuned.rows.max(tuned.row_teams * side), ..tuned }
}
