//! What a reply is made of.

/// A piece of a reply. Calls never interleave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    /// More of the model's thinking.
    Thinking(String),
    /// More of the answer.
    Text(String),
    /// A call begins.
    ToolCallStart {
        /// The tool's name.
        name: String,
    },
    /// More of the JSON object that holds the call's arguments.
    ToolCallArguments(String),
    /// The call is complete. One that the token limit cuts short has no end.
    ToolCallEnd,
    /// The call turned out malformed after it began to stream. All its text follows as
    /// [`Self::Text`].
    ToolCallBroken,
}

/// Why a reply ended before the model ended it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEnd {
    /// The answer reached this stop string.
    StopString(String),
    /// The one call that was allowed is complete.
    ToolCall,
}
