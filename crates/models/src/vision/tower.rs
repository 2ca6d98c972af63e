//! A built tower: which tokens an image becomes, and the steps that encode it.

use super::Pixels;
use crate::blocks::encoder::Heads;
use kiln_program::op::RowTable;
use kiln_program::{ProgramId, Step, TokenId};
use std::fmt::Debug;

/// For each token, the patches that it is made of.
pub(super) const MERGED_PATCHES: RowTable = RowTable::Given(0);
/// For each token, its row of the media store.
pub(super) const STORED_ROWS: RowTable = RowTable::Given(1);

/// A width and a height.
pub type Size = [usize; 2];

#[derive(Debug)]
pub struct Tower {
    /// What the chat template writes for an image.
    pub placeholder: TokenId,
    /// What the decoder embeds before an image's row takes its place.
    pub row_token: TokenId,
    pub reading: Reading,
    pub pixels: Pixels,
    /// The most tokens that the views of one image have.
    pub most_tokens: usize,
    pub encoder: Encoder,
    pub(super) geometry: Box<dyn Geometry>,
}

/// How the decoder reads the tokens of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    AsText,
    /// They see each other both ways.
    TwoWay,
    /// Their positions are their rows and columns: M-RoPE.
    OnGrid,
}

/// The program of a tower. One step encodes one view.
#[derive(Clone, Copy, Debug)]
pub struct Encoder {
    pub program: ProgramId,
    pub(super) cache: Heads,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of a token, in patches.
    pub(super) merge: usize,
}

/// What a family's processor makes of an image's size, and how its tower places the patches.
pub(super) trait Geometry: Debug + Send + Sync {
    fn layout(&self, size: Size) -> Result<Layout, Unfit>;

    /// Completes a step whose positions are the column and row of each patch in a grid.
    fn place(&self, _grid: Size, _step: &mut Step) {}
}

/// Why a tower cannot take an image of some shape. The message follows the name of the image.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("is more than {0} times as long as it is wide, which this model does not take")]
    TooNarrow(usize),
    #[error("would be {patches} patches long, and this model has positions for {most}")]
    TooLong { patches: usize, most: usize },
}

/// What takes the place of an image's placeholder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The image is resized to the first, that to the second, and so on.
    pub sizes: Vec<Size>,
    /// The views come in the order of the sizes that they are cut from.
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Token(TokenId),
    /// To be tokenized, control tokens included.
    Text(String),
    View(View),
}

/// A part of a resized image that the tower sees at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// Which of [`Layout::sizes`] it is cut from.
    pub resized: usize,
    pub corner: Size,
    pub size: Size,
}

impl View {
    pub(super) fn whole(resized: usize, size: Size) -> Self {
        Self { resized, corner: [0, 0], size }
    }
}

impl Layout {
    pub fn views(&self) -> impl Iterator<Item = View> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::View(view) => Some(*view),
            _ => None,
        })
    }
}

impl Tower {
    /// For an upright image of that size.
    pub fn layout(&self, size: Size) -> Result<Layout, Unfit> {
        self.geometry.layout(size)
    }

    /// The columns and rows of the tokens that a view of that size has.
    pub fn token_grid(&self, size: Size) -> Size {
        size.map(|length| length / self.token_side())
    }

    /// In pixels.
    pub fn token_side(&self) -> usize {
        self.encoder.patch * self.encoder.merge
    }

    /// Encodes a view of that size. Its patches come row by row, and so do their RGB pixels.
    pub fn step(&self, size: Size, patches: Vec<f32>) -> Step {
        let Encoder { cache, patch, merge, .. } = self.encoder;
        let (grid, tokens) = (size.map(|length| length / patch), self.token_grid(size));
        let (rows, token_count) = (grid[0] * grid[1], tokens[0] * tokens[1]);
        let patches_of = |[left, top]: Size| {
            let index = move |[x, y]: Size| (top * merge + y) * grid[0] + left * merge + x;
            cells([merge; 2]).map(move |cell| index(cell) as u32)
        };
        // The tower is the last program, so no pool comes after its own.
        let pools = cache.pool.index() + 1;
        let mut step = Step {
            positions: cells(grid).map(|[column, row]| [column as u32, row as u32, 0]).collect(),
            sequences: vec![cache.sequence(rows, pools)],
            inputs: vec![patches],
            extra_rows: vec![token_count],
            tables: vec![
                cells(tokens).flat_map(patches_of).collect(),
                (0..token_count as u32).collect(),
            ],
            ..Step::default()
        };
        self.geometry.place(grid, &mut step);
        step
    }
}

/// The column and row of each cell of a grid, row by row.
pub fn cells([columns, rows]: Size) -> impl Iterator<Item = Size> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| [column, row]))
}
