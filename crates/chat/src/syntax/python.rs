//! LFM2's `<|tool_call_start|>[name(key="value")]<|tool_call_end|>`

use serde_json::Value;

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::dumps::dumps;
use crate::grammar::{Arguments, Expression, HeldTool, Keywords, Lark, Notation, any_tool, quoted};
use crate::parse::{Calls, Parsed, Place};

const CALLS: &str = "<|tool_call_start|>";
const CALLS_END: &str = "<|tool_call_end|>";
const KEYWORDS: Keywords =
    Keywords { assign: "=", separator: ", ", raw_quote: None, is_sorted: false };

#[derive(Debug)]
pub(crate) struct Python;

impl CallSyntax for Python {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[CALLS, "[", sample.name, "("])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALLS, CALLS_END]
    }

    fn unmarked_start(&self, name: &str) -> String {
        format!("[{name}(")
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            let reader = calls.reader;
            // One token may hold the bracket and the start of the name.
            calls.open_body();
            reader.expect("[").await?;
            loop {
                if calls.at_object().await {
                    // LFM2 writes JSON calls when its instructions ask for them.
                    calls.release();
                    calls.setting.may_be_held = false;
                    calls.json_call(None).await?;
                } else {
                    read_call(calls).await?;
                }
                if !reader.sees_any(&[","]).await {
                    reader.eat_spaced("]").await;
                    calls.close(CALLS_END).await;
                    return Ok(());
                }
                reader.skip_space().await;
                calls.open_body();
                reader.eat(",").await;
            }
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let gap = lark.gap("");
        let call = any_tool(lark, tools, |lark, tool| {
            let arguments = match tool.arguments(lark, &Notation::Keywords(&KEYWORDS))? {
                Arguments::Native(arguments) => arguments,
                Arguments::Json(object) => format!("\"**\" {object}"),
            };
            Ok(format!("{} {gap} {arguments} \")\"", quoted(&format!("{}(", tool.name))))
        })?;
        let as_it_comes = format!(r#"{gap} ("[" | ",") {gap} ({call} | "{{") | /[ `'".)]/"#);
        Ok(lark.tolerate(&call, &as_it_comes))
    }

    fn framing(&self) -> Framing {
        Framing {
            before_first: format!("{CALLS}["),
            between: Some(", ".into()),
            after_last: format!("]{CALLS_END}"),
        }
    }

    fn write(&self, calls: &[(&str, Value)]) -> Option<String> {
        let calls: Vec<String> = calls.iter().map(write_call).collect();
        Some(format!("{CALLS}[{}]{CALLS_END}", calls.join(", ")))
    }
}

async fn read_call(calls: &mut Calls<'_>) -> Parsed {
    let (reader, name) = (calls.reader, calls.name().await);
    reader.expect("(").await?;
    let mut arguments = calls.start(&name)?;
    if reader.eat("**").await {
        arguments.object().await?;
        reader.expect(")").await?;
    } else {
        arguments.keywords(Place::KeywordArgument).await?;
    }
    calls.finish(arguments)
}

fn write_call((name, arguments): &(&str, Value)) -> String {
    let members = arguments.as_object().into_iter().flatten().map(|(key, value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(true) => format!("{key}=True"),
        Value::Bool(false) => format!("{key}=False"),
        other => format!("{key}={}", dumps(other)),
    });
    format!("{name}({})", members.collect::<Vec<_>>().join(", "))
}
