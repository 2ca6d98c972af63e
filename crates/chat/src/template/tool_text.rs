//! Tools, calls and results as plain text, for templates that do not render them.

use serde_json::{Map, Value, json};

use super::abilities::ToolAbilities;
use crate::ToolCall;
use crate::dumps::dumps;
use crate::syntax::{Hermes, Syntax};

/// A call's arguments as the mapping that templates want. Any other text is kept under one key.
pub(super) fn arguments(call: &ToolCall) -> Value {
    match serde_json::from_str::<Map<String, Value>>(&call.arguments) {
        Ok(members) => members.into(),
        Err(_) if call.arguments.trim().is_empty() => json!({}),
        Err(_) => json!({"arguments": call.arguments}),
    }
}

/// Instructions that list `tools`, show how to call one, and say what comes of it.
pub(super) fn describe(tools: &[Value], syntax: Syntax) -> String {
    let list: Vec<String> = tools.iter().map(dumps).collect();
    let example = write_calls(&[ToolCall::new("", "tool_name", r#"{"key": "value"}"#)], syntax);
    format!(
        "You can use these tools, each described in JSON:\n{}\n\n\
         To call a tool, write its name and arguments in exactly this form:\n{example}\n\n\
         Call a tool only when the request needs one. Otherwise answer in plain words. \
         After a call you are given its result. Then use that result to answer in plain words.",
        list.join("\n")
    )
}

pub(super) fn write_calls(calls: &[ToolCall], syntax: Syntax) -> String {
    let calls: Vec<_> = calls.iter().map(|call| (call.name.as_str(), arguments(call))).collect();
    syntax.write(&calls).unwrap_or_else(|| Hermes::text(&calls))
}

/// What goes before and after a result that a user message carries.
pub(super) const RESULT_TAGS: [&str; 2] = ["<tool_response>\n", "\n</tool_response>"];

/// A model whose template knows no tools has not learnt those tags, and copies them into its answer.
pub(super) fn result_frame(tools: ToolAbilities) -> [&'static str; 2] {
    match tools.lists || tools.calls.is_some() {
        true => RESULT_TAGS,
        false => ["The tool returned:\n", ""],
    }
}
