//! How a layer's paged keys and values lie in memory.
//!
//! A sheet is the keys, or the values, of one head in one page. It is a series of tiles of sixteen
//! tokens by sixteen numbers of the head: `[number][token]` for keys and `[token][number]` for
//! values. So a sheet of keys is one panel of the float kernel with a step for each number, and a
//! tile of values is one with a step for each token.
//!
//! Tiles hold f16, or TurboQuant codes as [`planes`]. A compressed sheet ends with its f16 scales,
//! as `[group][token]`.
//!
//! Sheets lie as `[slab][keys, values][head][page of the slab]`. Consecutive pages of a head
//! stream well, and a short context touches only the start of the allocation.

use crate::kernels::steps::PANEL;
use crate::kernels::{Kernels, TILE};
use crate::memory::Region;
use crate::planes::{self, VECTOR};
use kiln_program::turbo::{Codec, GROUP};
use kiln_program::{Cache, CachedValue, KvFormat, Network, PAGE_TOKENS, PageId, Pool};

const _: () = assert!(PAGE_TOKENS == PANEL, "a page's tokens are the outputs of one panel");

const SLAB_PAGES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Keys,
    Values,
}

/// The shape of a sheet.
#[derive(Clone, Copy)]
pub struct Sheet {
    side: Side,
    /// Of a code, or `None` for f16.
    pub bits: Option<u8>,
    /// A head's numbers, padded with zeros to whole tiles.
    pub width: usize,
    pub code_bytes: usize,
    /// With the scales.
    pub bytes: usize,
}

impl Sheet {
    fn new(side: Side, bits: Option<u8>, width: usize) -> Self {
        let code_bytes = PAGE_TOKENS * width * bits.map_or(16, usize::from) / 8;
        let bytes = code_bytes + bits.map_or(0, |_| 2 * PAGE_TOKENS * width / GROUP);
        Self { side, bits, width, code_bytes, bytes }
    }

    /// Writes one token's head, padded and rotated.
    pub fn write(&self, kernels: &dyn Kernels, sheet: &mut [u8], token: usize, head: &[f32]) {
        let (codes, scales) = sheet.split_at_mut(self.code_bytes);
        let Some(bits) = self.bits else {
            const AT_ONCE: usize = 8 * PANEL;
            let runs = codes.as_chunks_mut().0.chunks_mut(AT_ONCE * PAGE_TOKENS);
            for (tiles, numbers) in runs.zip(head.chunks(AT_ONCE)) {
                let mut halves = [[0; 2]; AT_ONCE];
                kernels.narrow_to_f16(numbers, halves.as_flattened_mut());
                self.place(tiles, token, &halves);
            }
            return;
        };
        let groups = codes.chunks_exact_mut(GROUP * PAGE_TOKENS * usize::from(bits) / 8);
        let scales = scales.as_chunks_mut().0.chunks_exact_mut(PAGE_TOKENS);
        for ((group, tiles), scales) in head.as_chunks().0.iter().zip(groups).zip(scales) {
            let (scale, codes) = kernels.encode(bits, group);
            scales[token] = scale.to_le_bytes();
            match bits {
                2 => self.place_codes::<2>(tiles, token, &codes),
                3 => self.place_codes::<3>(tiles, token, &codes),
                4 => self.place_codes::<4>(tiles, token, &codes),
                5 => self.place_codes::<5>(tiles, token, &codes),
                _ => self.place(tiles, token, &codes),
            }
        }
    }

    /// Puts a token's numbers into whole tiles.
    fn place<T: Copy>(&self, tiles: &mut [T], token: usize, numbers: &[T]) {
        let tiles = tiles.as_chunks_mut::<PANEL>().0.as_chunks_mut::<PANEL>().0;
        for (tile, numbers) in tiles.iter_mut().zip(numbers.as_chunks::<PANEL>().0) {
            match self.side {
                Side::Keys => tile.iter_mut().zip(numbers).for_each(|(step, x)| step[token] = *x),
                Side::Values => tile[token] = *numbers,
            }
        }
    }

    /// As [`Sheet::place`], for codes that share their bytes with others.
    fn place_codes<const BITS: usize>(&self, tiles: &mut [u8], token: usize, codes: &[u8; GROUP]) {
        for (tile, codes) in
            tiles.chunks_exact_mut(TILE * BITS / 8).zip(codes.as_chunks::<PANEL>().0)
        {
            let mut set = |place: usize, codes: &[u8]| {
                planes::set(tile, BITS, TILE / VECTOR, place / VECTOR, place % VECTOR, codes);
            };
            match self.side {
                Side::Keys => (0..PANEL).for_each(|step| set(step * PANEL + token, &[codes[step]])),
                Side::Values => set(token * PANEL, codes),
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub shape: Cache,
    pub pool: Pool,
    pub codec: Option<Codec>,
    pub keys: Sheet,
    /// Absent where the value is a prefix of the key.
    pub values: Option<Sheet>,
}

impl Layout {
    pub fn new(shape: &Cache, network: &Network, format: KvFormat) -> Self {
        let pool = network.pool(shape.pool);
        let codec = format.codec(shape, pool);
        let width = codec.map_or(shape.key_width.next_multiple_of(PANEL), |codec| codec.width);
        let keys = Sheet::new(Side::Keys, codec.map(|codec| codec.key_bits), width);
        let values = Sheet::new(Side::Values, codec.map(|codec| codec.value_bits), width);
        let values = (shape.value == CachedValue::Separate).then_some(values);
        Self { shape: *shape, pool, codec, keys, values }
    }

    /// A value's numbers, padded to whole tiles.
    pub fn value_width(&self) -> usize {
        self.values.map_or(self.shape.value_width().next_multiple_of(PANEL), |sheet| sheet.width)
    }

    pub fn page_bytes(&self) -> usize {
        self.shape.heads * (self.keys.bytes + self.values.map_or(0, |sheet| sheet.bytes))
    }

    /// Where a sheet starts in a cache of that many pages.
    pub fn start(&self, sheet: &Sheet, pages: usize, page: PageId, head: usize) -> usize {
        let first = page.index() / SLAB_PAGES * SLAB_PAGES;
        let slab_pages = SLAB_PAGES.min(pages - first);
        let keys = if sheet.side == Side::Values { self.keys.bytes } else { 0 };
        first * self.page_bytes()
            + slab_pages * self.shape.heads * keys
            + (head * slab_pages + page.index() - first) * sheet.bytes
    }
}

pub struct PagedCache {
    pub layout: Layout,
    pub pages: usize,
    pub bytes: Region<u8>,
}

impl PagedCache {
    pub fn sheet(&self, sheet: &Sheet, page: PageId, head: usize) -> &[u8] {
        &self.bytes[self.layout.start(sheet, self.pages, page, head)..][..sheet.bytes]
    }
}
