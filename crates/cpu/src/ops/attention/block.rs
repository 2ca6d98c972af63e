//! The partial softmax of a team of queries over one block of tokens: all scores, their
//! exponentials, then the weighted values.
//!
//! Whole pages are multiplied, and a token that a query does not see gets a weight of exactly zero.
//! Pages hold only finite numbers, so such a token changes no bit of the result.
//!
//! Codes of fewer than 8 bits are looked up into bytes a few pages at a time, which stay in the
//! first-level cache.

use crate::cache::{Layout, PagedCache, Sheet};
use crate::kernels::floats::{Arrangement, Encoding, Piece, Product};
use crate::kernels::steps::PANEL;
use crate::kernels::{Kernels, Sums};
use crate::memory::{LINE_FLOATS, carve, carved};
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

/// The pages in one product. The same number of sheets are prefetched meanwhile.
const AT_ONCE: usize = 4;

/// The pages that a team reads.
#[derive(Clone)]
pub struct Track<'a> {
    pub head: usize,
    /// The sequence's page table, or the pages that a row selected.
    pub table: &'a [PageId],
    /// The entries that any query sees. The others may be stale.
    pub entries: Range<usize>,
}

impl<'a> Track<'a> {
    fn within(&self, block: usize) -> Self {
        let start = self.entries.start.max(block * BLOCK_PAGES);
        Self { entries: start..self.entries.end.min((block + 1) * BLOCK_PAGES), ..self.clone() }
    }

    /// Lists its sheets of one kind at the start of `list`, as far as they fit.
    fn list(&self, cache: &'a PagedCache, sheet: &Sheet, list: &mut [&'a [u8]]) {
        for (bytes, entry) in list.iter_mut().zip(self.entries.clone()) {
            *bytes = cache.sheet(sheet, self.table[entry], self.head);
        }
    }
}

pub struct Reader<'a> {
    pub kernels: &'a dyn Kernels,
    pub cache: &'a PagedCache,
    pub track: Track<'a>,
    /// What this thread will probably read next.
    pub next_track: Track<'a>,
    /// Prepared and scaled, each as wide as a sheet.
    pub queries: &'a [f32],
    pub count: usize,
    pub visible: [Range<usize>; TEAM],
    /// For each entry of the track, the tokens that its queries see, if not all in `visible`.
    pub masks: Option<&'a [u16]>,
    pub soft_cap: Option<f32>,
}

/// The scores, and the unpacked numbers of one product.
fn scratch_parts(layout: &Layout) -> [usize; 2] {
    [TEAM * SCORES_STRIDE, AT_ONCE * PAGE_TOKENS * layout.keys.width]
}

impl Reader<'_> {
    pub fn scratch(layout: &Layout) -> usize {
        carved(&scratch_parts(layout))
    }

    /// Writes a partial for each query. One that sees nothing of the block has a sum of zero.
    pub fn attend(&self, block: usize, partials: &mut [f32], scratch: &mut [f32]) {
        let (layout, track) = (&self.cache.layout, self.track.within(block));
        let [scores, room] = carve(scratch, scratch_parts(layout));
        let pages = track.entries.len();

        // The sheets in the order of their use, and then the first ones after this block.
        let mut sheets: [&[u8]; 2 * BLOCK_PAGES + AT_ONCE] = [&[]; _];
        track.list(self.cache, &layout.keys, &mut sheets);
        track.list(
            self.cache,
            layout.values.as_ref().unwrap_or(&layout.keys),
            &mut sheets[pages..],
        );
        let next = Some(self.track.within(block + 1)).filter(|next| !next.entries.is_empty());
        let after = &mut sheets[2 * pages..][..AT_ONCE];
        after.fill(&self.cache.bytes[..layout.keys.bytes]);
        next.as_ref().unwrap_or(&self.next_track).list(self.cache, &layout.keys, after);

        for first in (0..pages).step_by(AT_ONCE) {
            let scores = &mut scores[first * PAGE_TOKENS..];
            self.score(&sheets[first..], AT_ONCE.min(pages - first), scores, room);
        }
        self.weigh(
            track.entries.start * PAGE_TOKENS..track.entries.end * PAGE_TOKENS,
            scores,
            partials,
        );
        for first in (0..pages).step_by(AT_ONCE) {
            let (sheets, count) = (&sheets[pages + first..], AT_ONCE.min(pages - first));
            let (encoding, pieces) = self.open_values(sheets, count, room);
            let product = Product {
                encoding,
                arrangement: Arrangement::Pages {
                    panels: layout.value_width() / PANEL,
                    resume: first > 0,
                },
                pieces: &pieces[..count],
                inputs: &scores[first * PAGE_TOKENS..],
                starts: &SCORE_STARTS[..self.count],
            };
            self.kernels.multiply_floats(
                &product,
                Sums { numbers: partials, stride: super::partial_width(layout) },
            );
        }
    }

    fn score(&self, sheets: &[&[u8]], count: usize, scores: &mut [f32], room: &mut [f32]) {
        let keys = &self.cache.layout.keys;
        let (encoding, pieces) = self.open(keys, sheets, count, room);
        let product = Product {
            encoding,
            arrangement: Arrangement::Panels { steps: keys.width },
            pieces: &pieces[..count],
            inputs: self.queries,
            starts: &from_fn::<_, TEAM, _>(|query| query * keys.width)[..self.count],
        };
        self.kernels.multiply_floats(&product, Sums { numbers: scores, stride: SCORES_STRIDE });
    }

    /// Turns the scores of some tokens into weights, and notes their peak and sum in the partials.
    fn weigh(&self, tokens: Range<usize>, scores: &mut [f32], partials: &mut [f32]) {
        let layout = &self.cache.layout;
        let (width, stride) = (layout.value_width(), super::partial_width(layout));
        let rows = scores.chunks_mut(SCORES_STRIDE).zip(partials.chunks_mut(stride));
        let place = |token: usize| token.clamp(tokens.start, tokens.end) - tokens.start;
        for ((scores, partial), visible) in rows.zip(&self.visible[..self.count]) {
            let scores = &mut scores[..tokens.len()];
            if let Some(cap) = self.soft_cap {
                self.kernels.activate(Activation::SoftCap(cap), scores);
            }
            if let Some(masks) = self.masks {
                let masks = &masks[tokens.start / PAGE_TOKENS..];
                for (scores, mask) in scores.chunks_mut(PAGE_TOKENS).zip(masks) {
                    let hidden =
                        scores.iter_mut().enumerate().filter(|(at, _)| mask >> at & 1 == 0);
                    hidden.for_each(|(_, score)| *score = f32::NEG_INFINITY);
                }
            }
            let visible = place(visible.start)..place(visible.end);
            (partial[width], partial[width + 1]) = self.kernels.exponentiate(scores, visible);
        }
    }

    /// The first `count` sheets as f16 or as signed bytes, for which `room` may be needed.
    fn open<'b>(
        &self,
        sheet: &Sheet,
        sheets: &[&'b [u8]],
        count: usize,
        mut room: &'b mut [f32],
    ) -> (Encoding, [Piece<'b>; AT_ONCE]) {
        let mut pieces = [Piece::default(); AT_ONCE];
        for (index, piece) in pieces[..count].iter_mut().enumerate() {
            let (mut codes, scales) = sheets[index].split_at(sheet.code_bytes);
            if let Some(bits @ ..8) = sheet.bits {
                let levels;
                (levels, room) = room.split_at_mut(PAGE_TOKENS * sheet.width / size_of::<f32>());
                self.kernels.unpack_levels(bits, codes, bytemuck::cast_slice_mut(levels));
                codes = bytemuck::cast_slice(levels);
            }
            *piece = Piece { codes, scales, upcoming: sheets[index + AT_ONCE] };
        }
        (sheet.bits.map_or(Encoding::Float(FloatType::F16), |_| Encoding::Levels), pieces)
    }

    /// As [`Reader::open`]. Values that are part of the keys are turned into `room`.
    fn open_values<'b>(
        &self,
        sheets: &[&'b [u8]],
        count: usize,
        room: &'b mut [f32],
    ) -> (Encoding, [Piece<'b>; AT_ONCE]) {
        let layout = &self.cache.layout;
        if let Some(values) = &layout.values {
            return self.open(values, sheets, count, room);
        }
        let (encoding, mut pieces) = self.open(&layout.keys, sheets, count, &mut []);
        let rooms = room.chunks_mut(PAGE_TOKENS * layout.value_width());
        for (piece, tiles) in pieces[..count].iter_mut().zip(rooms) {
            self.kernels.transpose(encoding, piece, tiles);
            piece.codes = bytemuck::cast_slice(tiles);
        }
        (Encoding::Float(FloatType::F32), pieces)
    }
}
