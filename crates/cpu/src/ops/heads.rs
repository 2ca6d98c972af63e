//! What happens to a query, key or value head before attention: its norm and rotations.

use crate::kernels::Kernels;
use crate::memory::Region;
use crate::threads::Threads;
use kiln_program::op::{HeadNorm, NormKind, Op, Rope};
use kiln_program::turbo::Codec;
use kiln_program::{Program, Result};
use std::sync::Arc;

/// The sines and cosines of a step, which all layers with the same RoPE share.
pub struct Angles {
    tables: Vec<Table>,
}

pub struct Table {
    /// Equal ones.
    ropes: Vec<Arc<Rope>>,
    runs: Vec<Run>,
    /// For each row, a cosine for each rotation and then a sine.
    numbers: Region<f32>,
}

/// Consecutive rotations that turn two runs of consecutive numbers.
struct Run {
    rotation: usize,
    first: usize,
    second: usize,
    length: usize,
}

/// The RoPEs of a program, in sets of equal ones.
fn rope_sets(program: &Program) -> Vec<Vec<Arc<Rope>>> {
    let mut sets: Vec<Vec<Arc<Rope>>> = Vec::new();
    let ropes = program.nodes.iter().filter_map(|node| match &node.op {
        Op::StoreKv(op) => op.rope.as_ref(),
        Op::Attention(op) => op.rope.as_ref(),
        _ => None,
    });
    for rope in ropes.filter(|rope| !rope.rotations.is_empty()) {
        match sets.iter_mut().find(|set| set[0] == *rope) {
            Some(set) if set.iter().any(|known| Arc::ptr_eq(known, rope)) => {}
            Some(set) => set.push(rope.clone()),
            None => sets.push(vec![rope.clone()]),
        }
    }
    sets
}

impl Angles {
    pub fn bytes(program: &Program, rows: usize) -> usize {
        let table = |set: &Vec<Arc<Rope>>| 2 * rows * set[0].rotations.len() * size_of::<f32>();
        rope_sets(program).iter().map(|set| table(set) + crate::memory::REGION_SLACK).sum()
    }

    pub fn new(program: &Program, rows: usize) -> Result<Self> {
        let table = |ropes: Vec<Arc<Rope>>| {
            let numbers = Region::new(2 * rows * ropes[0].rotations.len())?;
            Ok(Table { runs: runs(&ropes[0]), ropes, numbers })
        };
        Ok(Self { tables: rope_sets(program).into_iter().map(table).collect::<Result<_>>()? })
    }

    pub fn update(&mut self, positions: &[[u32; 3]], threads: &mut Threads) {
        for Table { ropes, numbers, .. } in &mut self.tables {
            let (rope, width) = (&ropes[0], 2 * ropes[0].rotations.len());
            threads.for_rows(&mut numbers[..positions.len() * width], width, &|row, out, _| {
                let (cosines, sines) = out.split_at_mut(width / 2);
                for ((cosine, sine), rotation) in cosines.iter_mut().zip(sines).zip(&rope.rotations)
                {
                    let (sin, cos) =
                        (positions[row][rotation.axis] as f32 * rotation.frequency).sin_cos();
                    (*cosine, *sine) = (rope.scale * cos, rope.scale * sin);
                }
            });
        }
    }

    /// `None` if nothing is rotated.
    pub fn table(&self, rope: Option<&Arc<Rope>>) -> Option<&Table> {
        let rope = rope?;
        self.tables.iter().find(|table| table.ropes.iter().any(|known| Arc::ptr_eq(known, rope)))
    }
}

fn runs(rope: &Rope) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (index, rotation) in rope.rotations.iter().enumerate() {
        let (first, second) = (rotation.first, rotation.second);
        match runs.last_mut() {
            Some(run) if [first, second] == [run.first + run.length, run.second + run.length] => {
                run.length += 1;
            }
            _ => runs.push(Run { rotation: index, first, second, length: 1 }),
        }
    }
    runs
}

impl Table {
    fn rotate(&self, kernels: &dyn Kernels, row: usize, head: &mut [f32]) {
        let count = self.ropes[0].rotations.len();
        let (cosines, sines) = self.numbers[2 * row * count..].split_at(count);
        for run in &self.runs {
            let halves = [run.first, run.second].map(|start| start..start + run.length);
            let [first, second] = head.get_disjoint_mut(halves).expect("the builder checked RoPE");
            kernels.rotate(first, second, &cosines[run.rotation..], &sines[run.rotation..]);
        }
    }
}

/// The treatment of all query, key or value heads of an op.
pub struct Preparation<'a> {
    pub norm: Option<&'a HeadNorm>,
    pub angles: Option<&'a Table>,
    pub codec: Option<Codec>,
}

impl Preparation<'_> {
    /// Fills `padded`, which is as wide as a sheet, from one head of that row.
    pub fn apply(&self, kernels: &dyn Kernels, row: usize, head: &[f32], padded: &mut [f32]) {
        let (numbers, padding) = padded.split_at_mut(head.len());
        numbers.copy_from_slice(head);
        padding.fill(0.0);
        if let Some(HeadNorm { width, weight, eps }) = self.norm {
            kernels.normalize(&mut numbers[..*width], NormKind::Rms, *eps, weight.as_deref());
        }
        if let Some(angles) = self.angles {
            angles.rotate(kernels, row, numbers);
        }
        if let Some(codec) = self.codec {
            kernels.spread(codec, padded);
        }
    }
}
