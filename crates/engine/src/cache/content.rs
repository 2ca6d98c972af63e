//! What the pages of a sequence depend on, and where it may be cut.

use crate::{ContentHash, MediaSpan, Prompt};
use kiln_program::{PAGE_TOKENS, TokenId};
use sha2::{Digest, Sha256};
use std::ops::Range;

/// Names a prefix of whole pages in any process: a hash of its last page's key, and of the name
/// before it. The default names the empty prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PrefixName(pub [u8; 32]);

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

impl PageKey {
    pub fn name_after(&self, parent: PrefixName) -> PrefixName {
        let mut hash = Sha256::new_with_prefix(parent.0);
        hash.update(self.tokens.map(|token| token.0.to_le_bytes()).as_flattened());
        for key in &self.media {
            let (kind, content, tokens) = match key {
                MediaKey::Salt(hash) => (0, hash, &(0..0)),
                MediaKey::Source(hash) => (1, hash, &(0..0)),
                MediaKey::Span { hash, tokens, two_way } => {
                    (2 + usize::from(*two_way), hash, tokens)
                }
            };
            hash.update(
                [kind, tokens.start, tokens.end].map(|n| (n as u64).to_le_bytes()).concat(),
            );
            hash.update(content.0);
        }
        PrefixName(hash.finalize().into())
    }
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

    /// The name of the prefix that each of the first so many pages ends.
    pub(crate) fn prefix_names(&self, pages: usize) -> Vec<PrefixName> {
        let mut name = PrefixName::default();
        let next = |page| {
            name = self.page_key(page).name_after(name);
            name
        };
        (0..pages).map(next).collect()
    }

    /// Where to keep snapshots for prompts that part from this one after so many tokens: at the
    /// last boundary before. That may lose a whole picture, which the next boundary saves if the
    /// prompts still agree.
    pub(crate) fn cuts(&self, tokens: usize) -> impl Iterator<Item = usize> {
        let split = self.split_span(tokens / PAGE_TOKENS * PAGE_TOKENS);
        let after = split.map(|span| self.boundary(span.end.next_multiple_of(PAGE_TOKENS)));
        [self.boundary(tokens)].into_iter().chain(after)
    }

    /// The point that serves a repeat of a prompt of that length, unless one of its own does.
    pub(crate) fn point_for_a_repeat(&self, length: usize) -> Option<usize> {
        const NEAR_THE_END: usize = 2 * PAGE_TOKENS;
        self.snapshot_points.iter().all(|point| point + NEAR_THE_END < length).then(|| length - 1)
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
