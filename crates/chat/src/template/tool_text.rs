//! Tools, calls and results as plain text, for templates that do not render them.

use serde_json::{Map, Value, json};

use super::dumps::dumps;
use crate::ToolCall;
use crate::syntax::{CallSyntax, deepseek, python, tags};

/// A call's arguments as the mapping that templates want. Any other text is kept under one key.
pub(super) fn arguments(call: &ToolCall) -> Value {
    match serde_json::from_str::<Map<String, Value>>(&call.arguments) {
        Ok(members) => members.into(),
        Err(_) if call.arguments.trim().is_empty() => json!({}),
        Err(_) => json!({"arguments": call.arguments}),
    }
}

/// Instructions that list `tools` and show how to call one.
pub(super) fn describe(tools: &[Value], syntax: CallSyntax) -> String {
    let list: Vec<String> = tools.iter().map(dumps).collect();
    let example = write_calls(&[ToolCall::new("", "tool_name", r#"{"key": "value"}"#)], syntax);
    format!(
        "You can use these tools, each described in JSON:\n{}\n\n\
         To call a tool, write its name and arguments in exactly this form:\n{example}",
        list.join("\n")
    )
}

pub(super) fn write_calls(calls: &[ToolCall], syntax: CallSyntax) -> String {
    let each = |write: &dyn Fn(&str, Value) -> String, separator: &str| {
        let written = calls.iter().map(|call| write(&call.name, arguments(call)));
        written.collect::<Vec<_>>().join(separator)
    };
    match syntax {
        CallSyntax::Python => {
            format!("{}[{}]{}", python::CALLS, each(&python_call, ", "), python::CALLS_END)
        }
        CallSyntax::DeepSeek { fenced } => {
            let write = |name: &str, arguments| deepseek_call(name, &dumps(&arguments), fenced);
            let calls = each(&write, if fenced { "\n" } else { "" });
            format!("{}{calls}{}", deepseek::CALLS, deepseek::CALLS_END)
        }
        _ => each(&hermes_call, "\n"),
    }
}

fn hermes_call(name: &str, arguments: Value) -> String {
    let call = dumps(&json!({"name": name, "arguments": arguments}));
    format!("{}\n{call}\n{}", tags::CALL, tags::CALL_END)
}

fn deepseek_call(name: &str, arguments: &str, fenced: bool) -> String {
    use deepseek::{CALL, CALL_END, SEPARATOR};
    if fenced {
        format!("{CALL}function{SEPARATOR}{name}\n```json\n{arguments}\n```{CALL_END}")
    } else {
        format!("{CALL}{name}{SEPARATOR}{arguments}{CALL_END}")
    }
}

fn python_call(name: &str, arguments: Value) -> String {
    let members = arguments.as_object().into_iter().flatten().map(|(key, value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(true) => format!("{key}=True"),
        Value::Bool(false) => format!("{key}=False"),
        other => format!("{key}={}", dumps(other)),
    });
    format!("{name}({})", members.collect::<Vec<_>>().join(", "))
}

/// What goes before and after a result that a user message carries.
pub(super) const RESULT_TAGS: [&str; 2] = ["<tool_response>\n", "\n</tool_response>"];
