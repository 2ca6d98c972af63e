//! Images in chats: from the files in the messages to the engine's media spans.
//!
//! [`Vision::expand`] reads only the files' headers, which is enough to count the tokens and to
//! refuse what is too large or too many. [`Vision::prompt`] then decodes those that are new.

mod allowance;
mod expand;
mod prepare;
mod store;

pub(crate) use allowance::Allowance;

use crate::{ChatOptions, Error, Message, Part, Result};
use kiln_chat::ChatTemplate;
use kiln_engine::{EncoderJob, MediaSpan, Positions, Prompt};
use kiln_models::Model as Built;
use kiln_models::vision::{NoTower, Reading, Size, Tower, cells};
use kiln_program::PAGE_TOKENS;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use {expand::Expanded, store::Store};

/// The most images in one request.
const MAX_IMAGES: usize = 100;

/// A loaded tower, and the images that it was lately given.
pub(crate) struct Vision {
    tower: Arc<Tower>,
    store: Store,
}

/// Whether the chat template can put an image in a prompt.
pub(crate) fn places_images(template: Option<&ChatTemplate>, tower: &Tower) -> bool {
    let (probe, chat) = ([Message::user("?").with_image([])], ChatOptions::default());
    let rendered = template.and_then(|template| template.prompt(&probe, &chat).ok());
    rendered.is_some_and(|rendered| rendered.tokens.contains(&tower.placeholder.0))
}

/// Refuses images that the model cannot take, or too many. `None` if there are none.
pub(crate) fn needed_for<'a>(
    messages: &[Message],
    vision: &'a Result<Vision, NoTower>,
) -> Result<Option<&'a Vision>> {
    let parts = messages.iter().flat_map(|message| &message.parts);
    match (parts.filter(|part| matches!(part, Part::Image(_))).count(), vision) {
        (0, _) => Ok(None),
        (_, Err(cause)) => Err(refusal(format!("this model takes no images: {cause}"))),
        (1..=MAX_IMAGES, Ok(vision)) => Ok(Some(vision)),
        (count, Ok(_)) => {
            Err(refusal(format!("too many images: {count}, and the limit is {MAX_IMAGES}")))
        }
    }
}

impl Vision {
    /// `ceiling` is the part of the memory plan's that other models leave.
    pub fn new(built: &Built, ceiling: u64) -> Result<Self, NoTower> {
        Ok(Self { tower: built.vision.clone()?, store: Store::new(Allowance::new(built, ceiling)) })
    }

    /// Gives the tokens of each view their pixels, and the job that encodes those.
    pub fn prompt(&self, expanded: Expanded, context: usize) -> Result<Prompt> {
        let Expanded { mut tokens, mut snapshots, images } = expanded;
        if tokens.len() >= context {
            return Err(kiln_engine::Refusal::TooLong { tokens: tokens.len(), context }.into());
        }
        let prepared = self.store.prepare(&images, self.tower.pixels.resampling)?;
        let (mut media, mut grids) = (Vec::new(), Vec::new());
        for (image, prepared) in images.iter().zip(prepared) {
            for (index, (span, view)) in image.spans.iter().zip(image.layout.views()).enumerate() {
                tokens[span.clone()].fill(self.tower.row_token);
                grids.push((span.clone(), self.tower.token_grid(view.size)));
                let (tower, prepared) = (self.tower.clone(), prepared.clone());
                let hash = prepared.views[index].hash;
                let step = Arc::new(move || {
                    let (picture, pixels) = (&prepared.views[index].picture, tower.pixels);
                    let patches = picture.patches(tower.encoder.patch, pixels.scale, pixels.offset);
                    tower.step(view.size, patches)
                });
                media.push(MediaSpan {
                    tokens: span.clone(),
                    hash,
                    two_way: self.tower.reading == Reading::TwoWay,
                    jobs: vec![EncoderJob { program: self.tower.encoder.program, step }],
                });
            }
        }
        // Snapshots are rounded down to a page, which after a short question is inside the image.
        let after_images = media.last().map_or(0, |span| span.tokens.end);
        let whole_pages = after_images.next_multiple_of(PAGE_TOKENS);
        if whole_pages < tokens.len() && snapshots.last() < Some(&whole_pages) {
            snapshots.push(whole_pages);
        }
        let on_grid = self.tower.reading == Reading::OnGrid;
        let positions = on_grid.then(|| grid_positions(tokens.len(), grids));
        Ok(Prompt { snapshot_points: snapshots, media, positions, ..tokens.into() })
    }
}

/// M-RoPE: an image's tokens share a time, and count their rows and columns from it. The text after
/// it goes on from the largest of those.
fn grid_positions(length: usize, grids: Vec<(Range<usize>, Size)>) -> Positions {
    let (mut positions, mut next) = (Vec::with_capacity(length), 0);
    for (span, grid) in grids.into_iter().chain([(length..length, [0, 0])]) {
        let start = next + (span.start - positions.len()) as u32;
        positions.extend((next..start).map(|position| [position; 3]));
        let place = |[column, row]: Size| [start, start + row as u32, start + column as u32];
        positions.extend(cells(grid).map(place));
        next = start + grid[0].max(grid[1]) as u32;
    }
    Positions { prompt: positions.into(), next }
}

fn refusal(reason: String) -> Error {
    Error::invalid("messages", reason)
}

/// `index` counts the images of the prompt from 0.
fn bad_image(index: usize, fault: impl Display) -> Error {
    refusal(format!("image {} {fault}", index + 1))
}

#[cfg(test)]
mod tests;
