use kiln_models::Model as Built;
use kiln_models::embedding::Output;

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// It chats and completes text.
    Text,
    /// It turns speech into text.
    Speech,
    /// It turns text into vectors.
    Embedding,
    /// It scores documents against a query.
    Reranking,
}

impl Work {
    pub(crate) fn of(built: &Built) -> Self {
        match built.embedder.as_ref().map(|embedder| embedder.output) {
            Some(Output::Score) => Self::Reranking,
            Some(Output::Vector) => Self::Embedding,
            None if built.speech.is_some() => Self::Speech,
            None => Self::Text,
        }
    }
}
