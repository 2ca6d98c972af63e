//! `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`
//!
//! Gemma also puts namespaces before the name, and slips into Python's notation.

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Arguments, Expression, HeldTool, Keywords, Lark, Notation, any_tool, quoted};
use crate::parse::{Calls, Place, RAW_QUOTE};

const CALL: &str = "<|tool_call>";
const CALL_END: &str = "<tool_call|>";
const PREFIX: &str = "call:";
const NAMESPACES: &str = r"/([a-zA-Z0-9_-]{1,20}[:.]){0,2}/";
const KEYWORDS: Keywords =
    Keywords { assign: ":", separator: ",", raw_quote: Some(RAW_QUOTE), is_sorted: true };

#[derive(Debug)]
pub(crate) struct Gemma;

impl CallSyntax for Gemma {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[CALL, PREFIX, sample.name, "{"])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALL, CALL_END, RAW_QUOTE]
    }

    fn unmarked_start(&self, _: &str) -> String {
        PREFIX.into()
    }

    fn end_token(&self) -> Option<&'static str> {
        Some("<|tool_response>")
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            let reader = calls.reader;
            reader.skip_space().await;
            // One token may hold the colon and the start of the name.
            if reader.looking_at(PREFIX.trim_end_matches(':')).await {
                calls.open_body();
            }
            if !reader.eat(PREFIX).await {
                calls.release();
                calls.note_slip();
            }
            let name = calls.name().await;
            let mut arguments = calls.start(&name)?;
            if reader.eat_spaced("(").await {
                arguments.keywords(Place::Anywhere).await?;
            } else {
                arguments.object().await?;
            }
            calls.finish(arguments)?;
            calls.close(CALL_END).await;
            Ok(())
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let gap = lark.gap("");
        let call = any_tool(lark, tools, |lark, tool| {
            let name = quoted(tool.name);
            let name = lark.terminal(&lark.tolerate(&name, &format!("{NAMESPACES} {name}")));
            let arguments = match tool.arguments(lark, &Notation::Keywords(&KEYWORDS))? {
                Arguments::Native(inner) => {
                    let within = |open, close| format!("\"{open}\" {gap} {inner} \"{close}\"");
                    lark.tolerate(&within('{', '}'), &within('(', ')'))
                }
                Arguments::Json(object) => object,
            };
            Ok(format!("{name} {arguments}"))
        })?;
        Ok(format!("{} {call}", quoted(PREFIX)))
    }

    fn framing(&self) -> Framing {
        Framing {
            before_first: CALL.into(),
            between: Some([CALL_END, CALL].concat()),
            after_last: CALL_END.into(),
        }
    }
}
