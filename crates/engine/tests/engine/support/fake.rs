//! A backend whose pages, slots and media rows hold hashes of all that went into them, so that
//! any stale or foreign entry changes every later logit.

use kiln_program::op::{Op, StoreMedia};
use kiln_program::pick::{self, HostPicks, Pick, Picked};
use kiln_program::transfer::{Extent, HostStaging, HostUnits, Transfers, Unit, UnitLayout};
use kiln_program::{
    Backend, Capacity, Limits, MAX_TENTATIVE, NO_ROW, Network, PAGE_TOKENS, ProgramId, Random,
    Result, Step, Token, Value,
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
        staging: HostStaging::default(),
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
    staging: HostStaging,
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

/// A slot's bytes start with so much padding, which makes it several blocks of a file.
const SLOT_PADDING: usize = 300_000;

impl HostUnits for Fake {
    fn unit_layout(&self) -> UnitLayout {
        let mut page_bytes = vec![0; self.network.pools.len()];
        self.network.caches.iter().for_each(|it| page_bytes[it.pool.index()] += 8 * PAGE_TOKENS);
        let slot_bytes = self.slots.len().min(1) * (SLOT_PADDING + 8 * (1 + MAX_TENTATIVE));
        UnitLayout { name: "fake".into(), page_bytes, slot_bytes }
    }

    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn staging(&mut self) -> &mut HostStaging {
        &mut self.staging
    }

    fn visit(&mut self, extent: &Extent, visitor: &mut dyn FnMut(&mut [u8])) {
        let (padding, cells): (_, Vec<&mut u64>) = match extent.unit {
            Unit::Page(pool, page) => {
                let caches = self.network.caches.iter().zip(&mut self.caches);
                let caches = caches.filter(|(shape, _)| shape.pool == pool);
                let start = page.index() * PAGE_TOKENS;
                (0, caches.flat_map(|(_, cells)| &mut cells[start..][..PAGE_TOKENS]).collect())
            }
            Unit::Slot(slot) => {
                let Slot { state, tentative } = &mut self.slots[slot.index()];
                tentative.resize(MAX_TENTATIVE, 0);
                (SLOT_PADDING, tentative.iter_mut().chain([state]).collect())
            }
        };
        let mut bytes = vec![0; padding];
        bytes.extend(cells.iter().flat_map(|cell| cell.to_le_bytes()));
        visitor(&mut bytes[extent.bytes.clone()]);
        for (cell, bytes) in cells.into_iter().zip(bytes[padding..].as_chunks().0) {
            *cell = u64::from_le_bytes(*bytes);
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

    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        Some(self)
    }

    fn read(&mut self, _: ProgramId, value: Value) -> Result<Vec<f32>> {
        Ok(self.rows.iter().flat_map(|&row| vec![(row >> 48) as f32; value.width]).collect())
    }
}
