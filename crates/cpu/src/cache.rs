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

use crate::kernels::floats::PANEL;
use crate::kernels::{Kernels, TILE};
use crate::memory::Region;
use crate::planes::{self, VECTOR};
use kiln_program::turbo::{self, Codec, GROUP};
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
}

impl Sheet {
    pub fn code_bytes(&self) -> usize {
        PAGE_TOKENS * self.width * self.bits.map_or(16, usize::from) / 8
    }

    pub fn bytes(&self) -> usize {
        self.code_bytes() + self.bits.map_or(0, |_| 2 * PAGE_TOKENS * self.width / GROUP)
    }

    /// Writes one token's head, padded and rotated.
    pub fn write(&self, kernels: &dyn Kernels, sheet: &mut [u8], token: usize, head: &[f32]) {
        let (first, stride) = match self.side {
            Side::Keys => (token, PANEL),
            Side::Values => (token * PANEL, 1),
        };
        let (codes, scales) = sheet.split_at_mut(self.code_bytes());
        let Some(bits) = self.bits else {
            let tiles = codes.as_chunks_mut::<2>().0.as_chunks_mut::<TILE>().0;
            for (tiles, numbers) in tiles.chunks_mut(8).zip(head.chunks(8 * PANEL)) {
                let mut halves = [[[0; 2]; PANEL]; 8];
                kernels.narrow_to_f16(numbers, halves.as_flattened_mut().as_flattened_mut());
                for (tile, halves) in tiles.iter_mut().zip(halves) {
                    for (index, half) in halves.into_iter().enumerate() {
                        tile[first + index * stride] = half;
                    }
                }
            }
            return;
        };
        let tile_bytes = TILE * usize::from(bits) / 8;
        for (index, group) in head.as_chunks().0.iter().enumerate() {
            let (scale, group) = turbo::encode(bits, group);
            scales.as_chunks_mut().0[index * PAGE_TOKENS + token] = scale.to_le_bytes();
            let tiles = codes[index * GROUP / PANEL * tile_bytes..].chunks_mut(tile_bytes);
            for (tile, codes) in tiles.zip(group.chunks(PANEL)) {
                for (index, &code) in codes.iter().enumerate() {
                    let (place, count) = (first + index * stride, TILE / VECTOR);
                    planes::set(tile, bits.into(), count, place / VECTOR, place % VECTOR, code);
                }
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
        let keys = Sheet { side: Side::Keys, bits: codec.map(|codec| codec.key_bits), width };
        let values = Sheet { side: Side::Values, bits: codec.map(|codec| codec.value_bits), width };
        let values = (shape.value == CachedValue::Separate).then_some(values);
        Self { shape: *shape, pool, codec, keys, values }
    }

    /// A value's numbers, padded to whole tiles.
    pub fn value_width(&self) -> usize {
        self.values.map_or(self.shape.value_width().next_multiple_of(PANEL), |sheet| sheet.width)
    }

    pub fn page_bytes(&self) -> usize {
        self.shape.heads * (self.keys.bytes() + self.values.map_or(0, |sheet| sheet.bytes()))
    }

    /// Where a sheet starts in a cache of that many pages.
    pub fn start(&self, sheet: &Sheet, pages: usize, page: PageId, head: usize) -> usize {
        let first = page.index() / SLAB_PAGES * SLAB_PAGES;
        let slab_pages = SLAB_PAGES.min(pages - first);
        let keys = if sheet.side == Side::Values { self.keys.bytes() } else { 0 };
        first * self.page_bytes()
            + slab_pages * self.shape.heads * keys
            + (head * slab_pages + page.index() - first) * sheet.bytes()
    }
}

pub struct PagedCache {
    pub layout: Layout,
    pub pages: usize,
    pub bytes: Region<u8>,
}

impl PagedCache {
    pub fn sheet(&self, sheet: &Sheet, page: PageId, head: usize) -> &[u8] {
        &self.bytes[self.layout.start(sheet, self.pages, page, head)..][..sheet.bytes()]
    }
}
