//! What the pages of a sequence depend on, and where it may be cut.

use crate::{ContentHash, MediaSpan, Prompt};
use kiln_program::{PAGE_TOKENS, TokenId};
use std::ops::Range;

/// With the pages before it, this decides all that a page holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PageKey {
    tokens: [TokenId; PAGE_TOKENS],
    media: Vec<MediaKey>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum MediaKey {
    Salt(ContentHash),
    Source(ContentHash),
    Span { hash: ContentHash, tokens: Range<usize>, two_way: bool },
}

impl MediaSpan {
    fn key(&self) -> MediaKey {
        MediaKey::Span { hash: self.hash, tokens: self.tokens.clone(), two_way: self.two_way }
    }
}

impl Prompt {
    pub(super) fn page_key(&self, page: usize) -> PageKey {
        let tokens = page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS;
        let whole = [self.salt.map(MediaKey::Salt), self.source_hash().map(MediaKey::Source)];
        let spans = self.media[self.spans_in(tokens.clone())].iter().map(MediaSpan::key);
        PageKey {
            tokens: std::array::from_fn(|index| self.tokens[tokens.start + index]),
            media: whole.into_iter().flatten().filter(|_| page == 0).chain(spans).collect(),
        }
    }

    /// The indices of the media spans that overlap those tokens.
    pub(crate) fn spans_in(&self, tokens: Range<usize>) -> Range<usize> {
        let first = self.media.partition_point(|span| span.tokens.end <= tokens.start);
        first..self.media.partition_point(|span| span.tokens.start < tokens.end)
    }

    /// The two-way span that a cut after so many tokens would split.
    pub(crate) fn split_span(&self, cut: usize) -> Option<Range<usize>> {
        let split = self.media[self.spans_in(cut..cut)].first();
        split.filter(|span| span.two_way).map(|span| span.tokens.clone())
    }

    /// The last page boundary within so many tokens that splits no two-way span.
    pub(crate) fn boundary(&self, tokens: usize) -> usize {
        let cut = tokens / PAGE_TOKENS * PAGE_TOKENS;
        self.split_span(cut).map_or(cut, |span| self.boundary(span.start))
    }

    /// How many leading tokens the model reads alike in both.
    pub(crate) fn shared_tokens(&self, other: &Self) -> usize {
        if (self.salt, self.source_hash()) != (other.salt, other.source_hash()) {
            return 0;
        }
        let tokens = self.tokens.iter().zip(&other.tokens).take_while(|(a, b)| a == b).count();
        let spans = self.media.iter().zip(&other.media).take_while(|(a, b)| a.key() == b.key());
        let alike = spans.count();
        let unlike = self.media.get(alike).into_iter().chain(other.media.get(alike));
        unlike.map(|span| span.tokens.start).fold(tokens, usize::min)
    }

    fn source_hash(&self) -> Option<ContentHash> {
        self.source.as_ref().map(|source| source.hash)
    }
}
