//! `<tool_call>{"name": …, "arguments": …}</tool_call>`

use serde_json::Value;

use super::call_syntax::{CALL, CALL_END, CallSyntax, Framing, Reading, Sample, json_call};
use crate::dumps::dumps;
use crate::grammar::{Expression, HeldTool, Lark, json_calls};
use crate::parse::Calls;

#[derive(Debug)]
pub(crate) struct Hermes;

impl Hermes {
    pub fn text(calls: &[(&str, Value)]) -> String {
        let write = |(name, arguments): &(&str, Value)| {
            format!("{CALL}\n{}\n{CALL_END}", dumps(&json_call(name, arguments)))
        };
        calls.iter().map(write).collect::<Vec<_>>().join("\n")
    }
}

impl CallSyntax for Hermes {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[CALL, "{\"name\":\"", sample.name])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALL, CALL_END]
    }

    fn unmarked_start(&self, _: &str) -> String {
        "{".into()
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            calls.json_call(Some(CALL_END)).await?;
            calls.close(CALL_END).await;
            Ok(())
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        json_calls(lark, tools, "arguments", false)
    }

    fn framing(&self) -> Framing {
        Framing {
            before_first: format!("{CALL}\n"),
            between: Some(format!("\n{CALL_END}\n{CALL}\n")),
            after_last: format!("\n{CALL_END}"),
        }
    }

    fn write(&self, calls: &[(&str, Value)]) -> Option<String> {
        Some(Self::text(calls))
    }
}
