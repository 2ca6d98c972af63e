//! `{"name": …, "parameters": …}`, as the whole reply.

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Expression, HeldTool, Lark, json_calls};
use crate::parse::Calls;

const CALL: &str = "<|python_tag|>";

#[derive(Debug)]
pub(crate) struct Llama;

impl CallSyntax for Llama {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&["{\"name\":\"", sample.name, "\",\"parameters\""])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALL]
    }

    fn unmarked_start(&self, _: &str) -> String {
        "{".into()
    }

    fn is_marker_optional(&self) -> bool {
        true
    }

    fn end_token(&self) -> Option<&'static str> {
        Some("<|eom_id|>")
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            loop {
                calls.json_call(None).await?;
                calls.reader.eat_spaced(";").await;
                calls.reader.eat_spaced(CALL).await;
                if !calls.at_object().await {
                    return Ok(());
                }
            }
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        json_calls(lark, tools, "parameters", false)
    }

    fn framing(&self) -> Framing {
        Framing::default()
    }
}
