//! A backend whose pages, slots and media rows hold hashes of all that went into them, so that
//! any stale or foreign entry changes every later logit.

use kiln_program::op::{Op, StoreMedia};
use kiln_program::pick::{self, HostPicks, Pick, Picked};
use kiln_program::{
    Backend, Capacity, Limits, NO_ROW, Network, PAGE_TOKENS, ProgramId, Random, Result, Step,
    Token, Value,
};
use std::collections::HashSet;

pub fn fake(network: &Network, limits: &Limits, capacity: &Capacity) -> Box<dyn Backend> {
    let cells = |cache: &kiln_program::Cache| capacity.pages[cache.pool.index()] * PAGE_TOKENS;
    Box::new(Fake {
        caches: network.caches.iter().map(|cache| vec![0; cells(cache)]).collect(),
        slots: vec![Slot::default(); capacity.slots],
        media: vec![0; capacity.media_rows],
        network: network.clone(),
        limits: *limits,
        capacity: capacity.clone(),
        rows: Vec::new(),
        outputs: Vec::new(),
        picks: HostPicks::default(),
    })
}

struct Fake {
    network: Network,
    limits: Limits,
    capacity: Capacity,
    caches: Vec<Vec<u64>>,
    slots: Vec<Slot>,
    media: Vec<u64>,
    /// The latest step's rows.
    rows: Vec<u64>,
    outputs: Vec<u32>,
    picks: HostPicks,
}

#[derive(Clone, Default)]
struct Slot {
    state: u64,
    tentative: Vec<u64>,
}

fn mix(hash: u64, value: u64) -> u64 {
    Random::new(hash.rotate_left(17) ^ value).bits()
}

impl Fake {
    fn inputs(&self, step: &Step) -> Vec<u64> {
        let row = |(row, position): (usize, &[u32; 3])| {
            let numbers = step.inputs.iter().flat_map(|input| {
                let width = input.len() / step.positions.len();
                input[row * width..][..width].iter().map(|number| number.to_bits())
            });
            let token = step.tokens.get(row).map(|token| match *token {
                Token::Known(token) => token.0,
                Token::Picked(pick) => self.picks.latest()[pick as usize].0,
            });
            numbers.chain(token).chain(*position).map(u64::from).fold(1, mix)
        };
        step.positions.iter().enumerate().map(row).collect()
    }

    fn recur(&mut self, step: &Step, rows: &mut [u64]) {
        let uses: Vec<_> = step.sequences.iter().filter_map(|s| s.recurrence).collect();
        for (index, (sequence, own)) in step.sequences.iter().zip(&uses).enumerate() {
            let mut others = uses[..index].iter().chain(&uses[index + 1..]);
            let clash = others.any(|other| {
                [own.source, Some(own.destination)].contains(&Some(other.destination))
            });
            assert!(!clash, "a slot is written by another sequence of the step: {uses:?}");
            let source =
                own.source.map(|slot| self.slots[slot.index()].clone()).unwrap_or_default();
            let mut state = source.tentative[..own.replay].iter().copied().fold(source.state, mix);
            let rows = &mut rows[sequence.rows.clone()];
            let (committed, tentative) = rows.split_at(rows.len() - own.tentative);
            self.slots[own.destination.index()] = Slot {
                state: committed.iter().copied().fold(state, mix),
                tentative: tentative.to_vec(),
            };
            for row in rows {
                state = mix(state, *row);
                *row = state;
            }
        }
    }
}

impl Backend for Fake {
    fn forward(&mut self, program: ProgramId, step: &Step) -> Result<()> {
        let network = self.network.clone();
        step.validate(&network, program, &self.limits, &self.capacity, self.picks.latest().len())?;
        let mut rows = self.inputs(step);
        let each_row = || step.sequences.iter().flat_map(|s| s.rows.clone().map(move |r| (s, r)));
        for node in &network.program(program).nodes {
            match &node.op {
                Op::StoreKv(op) => {
                    let mut written = HashSet::new();
                    for (sequence, row) in each_row() {
                        let pool = network.cache(op.cache).pool;
                        let place = sequence.place(pool, sequence.token_of(row));
                        assert!(written.insert(place), "two rows write one place");
                        self.caches[op.cache.index()][place] = rows[row];
                    }
                }
                Op::Attention(op) => {
                    let (pool, cells) =
                        (network.cache(op.cache).pool, &self.caches[op.cache.index()]);
                    for (sequence, row) in each_row() {
                        let visible = sequence.visible(row, network.pool(pool), op.visibility);
                        rows[row] =
                            visible.map(|t| cells[sequence.place(pool, t)]).fold(rows[row], mix);
                    }
                }
                Op::GatedDelta(_) => self.recur(step, &mut rows),
                Op::StoreMedia(StoreMedia { table, .. }) => {
                    for (&place, &row) in step.table(*table).iter().zip(&rows) {
                        self.media[place as usize] = row;
                    }
                }
                Op::SpliceMedia(_) => {
                    for (row, &place) in rows.iter_mut().zip(&step.media_rows) {
                        if place != NO_ROW {
                            *row = mix(*row, self.media[place as usize]);
                        }
                    }
                }
                _ => {}
            }
        }
        (self.rows, self.outputs) = (rows, step.outputs.clone());
        Ok(())
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        let vocabulary = self.network.vocabulary();
        pick::validate(picks, self.outputs.len(), vocabulary)?;
        let (tokens, returned) = self.picks.start()?;
        for (pick, &row) in picks.iter().zip(&self.outputs) {
            let mut logits =
                Random::new(self.rows[row as usize]).vector(vocabulary, 0.0, 2.0).to_vec();
            if pick.return_logits {
                returned.extend(&logits);
            }
            tokens.push(pick.choose(&mut logits));
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.picks.wait()
    }

    fn read(&mut self, _: ProgramId, value: Value) -> Result<Vec<f32>> {
        Ok(self.rows.iter().flat_map(|&row| vec![(row >> 48) as f32; value.width]).collect())
    }
}
