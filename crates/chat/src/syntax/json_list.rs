//! A marker and then `[{"name": …, "arguments": …}]`, as Granite 3 and Nemotron Nano 2 write.

use serde_json::Value;

use super::call_syntax::{CallSyntax, Framing, Reading, Sample, json_call};
use crate::dumps::dumps;
use crate::grammar::{Expression, HeldTool, Lark, json_calls};
use crate::parse::{Calls, Parsed};

/// The opening marker, and any closing one.
#[derive(Debug)]
pub(crate) struct JsonList(&'static [&'static str]);

impl JsonList {
    pub const GRANITE: Self = Self(&["<|tool_call|>"]);
    pub const NEMOTRON: Self = Self(&["<TOOLCALL>", "</TOOLCALL>"]);
}

pub(super) async fn read_list(calls: &mut Calls<'_>) -> Parsed {
    calls.reader.expect("[").await?;
    loop {
        calls.json_call(None).await?;
        if !calls.reader.eat_spaced(",").await {
            calls.reader.eat_spaced("]").await;
            return Ok(());
        }
    }
}

impl CallSyntax for JsonList {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[self.opening(), "[{\"name\":\"", sample.name])
    }

    fn markers(&self) -> &'static [&'static str] {
        self.0
    }

    fn unmarked_start(&self, _: &str) -> String {
        "[{".into()
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            read_list(calls).await?;
            if let Some(closer) = self.0.get(1) {
                calls.close(closer).await;
            }
            Ok(())
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        json_calls(lark, tools, "arguments", false)
    }

    fn framing(&self) -> Framing {
        Framing {
            before_first: format!("{}[", self.opening()),
            between: Some(", ".into()),
            after_last: format!("]{}", self.0[1..].concat()),
        }
    }

    fn write(&self, calls: &[(&str, Value)]) -> Option<String> {
        let list = calls.iter().map(|(name, arguments)| json_call(name, arguments)).collect();
        Some([self.opening(), &dumps(&list), &self.0[1..].concat()].concat())
    }
}
