//! The text around a model's thinking.

use super::harmony;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThinkingMarkers {
    pub open: &'static str,
    pub close: &'static str,
}

impl ThinkingMarkers {
    pub const HARMONY: Self = Self { open: harmony::ANALYSIS, close: harmony::END };
    pub(super) const TAGS: [Self; 3] = [
        Self { open: "<|channel>thought", close: "<channel|>" },
        Self { open: "[THINK]", close: "[/THINK]" },
        Self { open: "<think>", close: "</think>" },
    ];

    /// The markers that a template's source uses.
    pub fn find(source: &str) -> Option<Self> {
        if source.contains(harmony::CHANNEL) && source.contains(harmony::MESSAGE) {
            return Some(Self::HARMONY);
        }
        Self::TAGS
            .into_iter()
            .find(|tags| source.contains(tags.open) || source.contains(tags.close))
    }
}
