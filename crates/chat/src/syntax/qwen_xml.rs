//! `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`

use super::call_syntax::{CALL, CALL_END, CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Arguments, Expression, HeldTool, Lark, Notation, any_tool, quoted};
use crate::parse::{ArgumentTags, Calls};

const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const TAGS: ArgumentTags = ArgumentTags {
    key: "<parameter=",
    key_end: ">",
    value: "",
    value_end: "</parameter>",
    padding: "\n",
    gap: "\n",
    openers: &[FUNCTION, CALL],
    closers: &[FUNCTION_END, CALL_END],
};

#[derive(Debug)]
pub(crate) struct QwenXml;

impl CallSyntax for QwenXml {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[CALL, FUNCTION, sample.name, ">"])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALL, CALL_END, FUNCTION_END, TAGS.value_end]
    }

    fn barred_in_values(&self) -> &'static [&'static str] {
        &[]
    }

    fn unmarked_start(&self, _: &str) -> String {
        FUNCTION.into()
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            let reader = calls.reader;
            reader.skip_space().await;
            // One token often holds the `=` and the start of the name.
            if reader.looking_at(FUNCTION.trim_end_matches('=')).await {
                calls.open_body();
            }
            reader.expect(FUNCTION).await?;
            let name = calls.name().await;
            reader.expect(">").await?;
            TAGS.read(calls, &name).await
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let gap = lark.gap("\n");
        let call = any_tool(lark, tools, |lark, tool| {
            let arguments = match tool.arguments(lark, &Notation::Tagged(&TAGS))? {
                Arguments::Native(arguments) => arguments,
                Arguments::Json(object) => format!("{object} {gap}"),
            };
            Ok(format!("{} {gap} {arguments}", quoted(&format!("{}>", tool.name))))
        })?;
        let close = lark.tolerate(&lark.literal(FUNCTION_END), &lark.literal(CALL_END));
        Ok(format!("{} {call} {close}", lark.literal(FUNCTION)))
    }

    fn framing(&self) -> Framing {
        Framing {
            before_first: format!("{CALL}\n"),
            between: Some(format!("\n{CALL_END}\n{CALL}\n")),
            after_last: format!("\n{CALL_END}"),
        }
    }
}
