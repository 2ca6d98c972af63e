//! Replaces each image's placeholder by the tokens that the family's processor would write.

use super::{Vision, bad_image, refusal};
use crate::Result;
use kiln_chat::Tokenizer;
use kiln_media::image::Header;
use kiln_models::vision::{Layout, Piece};
use kiln_program::TokenId;
use std::ops::Range;
use std::sync::Arc;

/// A prompt at its full length, whose images are not decoded yet.
pub(crate) struct Expanded {
    pub tokens: Vec<TokenId>,
    pub(super) snapshots: Vec<usize>,
    pub(super) images: Vec<Placed>,
}

pub(super) struct Placed {
    pub file: Arc<[u8]>,
    pub header: Header,
    pub layout: Layout,
    /// The tokens of each of the layout's views.
    pub spans: Vec<Range<usize>>,
}

impl Vision {
    pub fn expand(&self, rendered: &kiln_chat::Prompt, tokenizer: &Tokenizer) -> Result<Expanded> {
        let texts: Vec<_> =
            rendered.tokens.split(|&token| token == self.tower.placeholder.0).collect();
        let (files, placeholders) = (&rendered.images, texts.len() - 1);
        if placeholders != files.len() {
            let count = files.len();
            return Err(refusal(format!(
                "the model's chat template wrote {placeholders} placeholders for {count} images"
            )));
        }
        let mut tokens = Vec::new();
        let (mut images, mut snapshots) = (Vec::new(), Vec::new());
        let mut start = 0;
        for (index, text) in texts.into_iter().enumerate() {
            let within = |point: &&usize| (start..=start + text.len()).contains(point);
            let points = rendered.snapshots.iter().filter(within);
            snapshots.extend(points.map(|point| point - start + tokens.len()));
            start += text.len() + 1;
            tokens.extend(text.iter().copied().map(TokenId));
            if let Some(file) = files.get(index) {
                let header = Header::read(file).map_err(|fault| bad_image(index, fault))?;
                let layout =
                    self.tower.layout(header.size).map_err(|fault| bad_image(index, fault))?;
                let spans = self.append(&layout, tokenizer, &mut tokens)?;
                images.push(Placed { file: file.clone(), header, layout, spans });
            }
        }
        Ok(Expanded { tokens, snapshots, images })
    }

    /// Appends an image's tokens, and returns where those of each view are.
    fn append(
        &self,
        layout: &Layout,
        tokenizer: &Tokenizer,
        tokens: &mut Vec<TokenId>,
    ) -> Result<Vec<Range<usize>>> {
        let mut spans = Vec::new();
        for piece in &layout.pieces {
            match piece {
                Piece::Token(token) => tokens.push(*token),
                Piece::Text(text) => {
                    tokens.extend(tokenizer.encode_bare(text)?.into_iter().map(TokenId));
                }
                Piece::View(view) => {
                    let [columns, rows] = self.tower.token_grid(view.size);
                    let span = tokens.len()..tokens.len() + columns * rows;
                    tokens.resize(span.end, self.tower.placeholder);
                    spans.push(span);
                }
            }
        }
        Ok(spans)
    }
}
