//! The partial softmax of a team of queries over one block of tokens: all scores, their
//! exponentials, then the weighted values.
//!
//! Whole pages are multiplied, and a token that a query does not see gets a weight of exactly zero.
//! Pages hold only finite numbers, so such a token changes no bit of the result.
//!
//! Codes of fewer than 8 bits are looked up into bytes a page at a time, which never leave the
//! first-level cache.

use crate::cache::{Layout, PagedCache, Sheet};
use crate::kernels::floats::{Encoding, PANEL, Panel, Product};
use crate::kernels::{Kernels, Sums, TILE};
use crate::memory::{LINE_FLOATS, carve, carved};
use kiln_program::turbo::GROUP;
use kiln_program::{Activation, FloatType, PAGE_TOKENS, PageId};
use std::array::from_fn;
use std::ops::Range;

/// The most queries in a team.
pub const TEAM: usize = 24;

pub const BLOCK_TOKENS: usize = 256;
const BLOCK_PAGES: usize = BLOCK_TOKENS / PAGE_TOKENS;

/// Not a power of two, so that the rows of scores fall into different sets of the cache.
const SCORES_STRIDE: usize = BLOCK_TOKENS + LINE_FLOATS;
const SCORE_STARTS: [usize; TEAM] = {
    let (mut starts, mut query) = ([0; TEAM], 0);
    while query < TEAM {
        starts[query] = query * SCORES_STRIDE;
        query += 1;
    }
    starts
};

/// How many sheets ahead of the one in use are prefetched.
const LOOKAHEAD: usize = 2;

/// The most tiles of values in one product.
const TILES_AT_ONCE: usize = 8;

pub struct Reader<'a> {
    pub kernels: &'a dyn Kernels,
    pub cache: &'a PagedCache,
    pub head: usize,
    /// The sequence's page table.
    pub pages: &'a [PageId],
    /// What any query sees. Other entries of the table may be stale.
    pub tokens: Range<usize>,
    /// Prepared and scaled, each as wide as a sheet.
    pub queries: &'a [f32],
    pub count: usize,
    pub visible: [Range<usize>; TEAM],
    pub soft_cap: Option<f32>,
    pub scratch: &'a mut [f32],
}

/// The scores, one page of unpacked numbers, and its scales.
fn scratch_parts(layout: &Layout) -> [usize; 3] {
    let page = PAGE_TOKENS * layout.keys.width;
    [TEAM * SCORES_STRIDE, page, page / GROUP]
}

impl<'a> Reader<'a> {
    pub fn scratch(layout: &Layout) -> usize {
        carved(&scratch_parts(layout))
    }

    /// Writes a partial for each query. One that sees nothing of the block has a sum of zero.
    pub fn attend(&mut self, block: usize, partials: &mut [f32]) {
        let (layout, scratch) = (&self.cache.layout, std::mem::take(&mut self.scratch));
        let [scores, unpacked, scales] = carve(scratch, scratch_parts(layout));
        let pages = self.pages_of(block);

        // The sheets in the order of their use, and then the first ones of the next block.
        let mut sheets: [&[u8]; 2 * BLOCK_PAGES + LOOKAHEAD] = [&[]; _];
        let keys = pages.clone().map(|page| (&layout.keys, page));
        let values =
            layout.values.iter().flat_map(|sheet| pages.clone().map(move |page| (sheet, page)));
        let next = self.pages_of(block + 1).map(|page| (&layout.keys, page));
        for (bytes, (sheet, page)) in sheets.iter_mut().zip(keys.chain(values).chain(next)) {
            *bytes = self.cache.sheet(sheet, self.pages[page], self.head);
        }

        self.score(&sheets, pages.len(), scores, bytemuck::cast_slice_mut(unpacked));
        let (width, stride) = (layout.value_width(), super::partial_width(layout));
        let (first, end) = (pages.start * PAGE_TOKENS, pages.end * PAGE_TOKENS);
        let rows = scores.chunks_mut(SCORES_STRIDE).zip(partials.chunks_mut(stride));
        for ((scores, partial), visible) in rows.zip(&self.visible[..self.count]) {
            let scores = &mut scores[..end - first];
            if let Some(cap) = self.soft_cap {
                self.kernels.activate(Activation::SoftCap(cap), scores);
            }
            let [start, end] =
                [visible.start, visible.end].map(|token| token.clamp(first, end) - first);
            (partial[width], partial[width + 1]) = self.kernels.exponentiate(scores, start..end);
        }

        for page in 0..pages.len() {
            let index = if layout.values.is_some() { pages.len() + page } else { page };
            let (encoding, values) = self.values(sheets[index], unpacked, scales);
            let upcoming = if layout.values.is_some() { sheets[index + LOOKAHEAD] } else { &[] };
            let weights = &scores[page * PAGE_TOKENS..];
            self.add_values(encoding, Panel { upcoming, ..values }, weights, page > 0, partials);
        }
        self.scratch = scratch;
    }

    /// The entries of the page table that a block needs.
    fn pages_of(&self, block: usize) -> Range<usize> {
        let start = (self.tokens.start / PAGE_TOKENS).max(block * BLOCK_PAGES);
        start..self.tokens.end.div_ceil(PAGE_TOKENS).min((block + 1) * BLOCK_PAGES)
    }

    /// A sheet's numbers as f16 or as signed bytes, for which `room` may be needed, and its scales.
    fn open<'b>(&self, sheet: &Sheet, bytes: &'b [u8], room: &'b mut [u8]) -> Panel<'b> {
        let (mut codes, scales) = bytes.split_at(sheet.code_bytes());
        if let Some(bits @ ..8) = sheet.bits {
            self.kernels.unpack_levels(bits, codes, room);
            codes = &room[..PAGE_TOKENS * sheet.width];
        }
        Panel { codes, scales, upcoming: &[] }
    }

    fn key_encoding(&self) -> Encoding {
        self.cache.layout.codec.map_or(Encoding::Float(FloatType::F16), |_| Encoding::KeyLevels)
    }

    fn score(&self, sheets: &[&[u8]], pages: usize, scores: &mut [f32], room: &mut [u8]) {
        let keys = &self.cache.layout.keys;
        let starts: [usize; TEAM] = from_fn(|query| query * keys.width);
        for first in (0..pages).step_by(2) {
            let (mut pair, count) = ([Panel::default(); 2], 2.min(pages - first));
            let rooms = room.chunks_mut(PAGE_TOKENS * keys.width);
            for ((panel, room), page) in pair.iter_mut().zip(rooms).zip(first..pages) {
                let upcoming = sheets[page + LOOKAHEAD];
                *panel = Panel { upcoming, ..self.open(keys, sheets[page], room) };
            }
            let product = Product {
                encoding: self.key_encoding(),
                panels: &pair[..count],
                steps: keys.width,
                inputs: self.queries,
                starts: &starts[..self.count],
                accumulate: false,
            };
            let numbers = &mut scores[first * PAGE_TOKENS..];
            self.kernels.multiply_floats(&product, Sums { numbers, stride: SCORES_STRIDE });
        }
    }

    /// All tiles of a page's values, from a sheet of them or from one of keys that they are part of.
    fn values<'b>(
        &self,
        bytes: &'b [u8],
        room: &'b mut [f32],
        scales: &'b mut [f32],
    ) -> (Encoding, Panel<'b>) {
        let layout = &self.cache.layout;
        let Some(sheet) = &layout.values else {
            let tiles = &mut room[..PAGE_TOKENS * layout.value_width()];
            let keys = self.open(&layout.keys, bytes, &mut []);
            self.kernels.transpose(self.key_encoding(), &keys, tiles);
            let panel = Panel { codes: bytemuck::cast_slice(tiles), ..Panel::default() };
            return (Encoding::Float(FloatType::F32), panel);
        };
        let panel = self.open(sheet, bytes, bytemuck::cast_slice_mut(room));
        if sheet.bits.is_none() {
            return (Encoding::Float(FloatType::F16), panel);
        }
        self.kernels.widen_f16(panel.scales, scales);
        (Encoding::ValueLevels, Panel { scales: bytemuck::cast_slice(scales), ..panel })
    }

    fn add_values(
        &self,
        encoding: Encoding,
        page: Panel,
        weights: &[f32],
        accumulate: bool,
        partials: &mut [f32],
    ) {
        let layout = &self.cache.layout;
        let tiles = PAGE_TOKENS * layout.value_width() / TILE;
        let (tile_bytes, upcoming_bytes) = (page.codes.len() / tiles, page.upcoming.len() / tiles);
        let group_bytes = if page.scales.is_empty() { 0 } else { PAGE_TOKENS * size_of::<f32>() };
        for first in (0..tiles).step_by(TILES_AT_ONCE) {
            let mut panels = [Panel::default(); TILES_AT_ONCE];
            for (panel, tile) in panels.iter_mut().zip(first..tiles) {
                panel.codes = &page.codes[tile * tile_bytes..];
                panel.scales = &page.scales[tile * PANEL / GROUP * group_bytes..];
                panel.upcoming = &page.upcoming[tile * upcoming_bytes..][..upcoming_bytes];
            }
            let product = Product {
                encoding,
                panels: &panels[..TILES_AT_ONCE.min(tiles - first)],
                steps: PAGE_TOKENS,
                inputs: weights,
                starts: &SCORE_STARTS[..self.count],
                accumulate,
            };
            let (numbers, stride) = (&mut partials[first * PANEL..], super::partial_width(layout));
            self.kernels.multiply_floats(&product, Sums { numbers, stride });
        }
    }
}
