//! What a generation reports as it runs.

use kiln_engine::{ScoredToken, Usage};

/// One event of one choice.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// Counts the choices of the first prompt, then those of the second, and so on.
    pub choice: usize,
    /// What happened.
    pub event: Event,
}

/// A step of one choice's reply. The first is [`Event::Started`], and the last
/// [`Event::Finished`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The engine has begun on the prompt. Only its two counts are set so far.
    Started(Usage),
    /// Every token of the prompt, if they were asked for. Comes before any new token.
    PromptLogprobs(Vec<ScoredToken>),
    /// A new token, if logprobs were asked for. Comes before any text that it completes. The end
    /// token that closes a reply is not reported.
    Logprobs(ScoredToken),
    /// More of the model's thinking.
    Thinking(String),
    /// More of the answer. A character is never split.
    Text(String),
    /// A call of the tool with this name begins. Calls do not overlap.
    ToolCallStart(String),
    /// More of the current call's arguments, which add up to a JSON object.
    ToolCallArguments(String),
    /// The current call is whole. One that the token limit cuts short has no end.
    ToolCallEnd,
    /// The current call turned out malformed, and is no call. All its text follows as text.
    ToolCallBroken,
    /// The reply is over.
    Finished(FinishReason, Usage),
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn.
    EndOfTurn,
    /// The model ended its turn after calling tools.
    ToolCalls,
    /// The reply reached this stop string, which is not part of it.
    StopString(String),
    /// The reply reached its token limit or the end of the context.
    Length,
}
