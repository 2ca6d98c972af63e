//! `<minimax:tool_call><invoke name="name"><parameter name="key">value</parameter></invoke>…`

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Arguments, Expression, HeldTool, Lark, Notation, any_tool, quoted};
use crate::parse::{ArgumentTags, Calls};

const CALLS: &str = "<minimax:tool_call>";
const CALLS_END: &str = "</minimax:tool_call>";
const INVOKE: &str = "<invoke name=\"";
const INVOKE_END: &str = "</invoke>";
const NAME_END: &str = "\">";
const TAGS: ArgumentTags = ArgumentTags {
    key: "<parameter name=\"",
    key_end: NAME_END,
    value: "",
    value_end: "</parameter>",
    padding: "",
    gap: "\n",
    openers: &[INVOKE, CALLS],
    closers: &[INVOKE_END, CALLS_END],
};

#[derive(Debug)]
pub(crate) struct MiniMax;

impl CallSyntax for MiniMax {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[CALLS, "<invokename=\"", sample.name])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALLS, CALLS_END, INVOKE_END, TAGS.value_end]
    }

    fn unmarked_start(&self, _: &str) -> String {
        INVOKE.into()
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            let reader = calls.reader;
            loop {
                reader.skip_space().await;
                if reader.looking_at("<invoke").await {
                    calls.open_body();
                }
                reader.expect(INVOKE).await?;
                let name = calls.name().await;
                reader.expect(NAME_END).await?;
                TAGS.read(calls, &name).await?;
                if calls.is_closed || !reader.sees_any(&["<invoke"]).await {
                    return Ok(());
                }
            }
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let gap = lark.gap("\n");
        let call = any_tool(lark, tools, |lark, tool| {
            let arguments = match tool.arguments(lark, &Notation::Tagged(&TAGS))? {
                Arguments::Native(arguments) => arguments,
                Arguments::Json(object) => format!("{object} {gap}"),
            };
            Ok(format!("{} {gap} {arguments}", quoted(&[tool.name, NAME_END].concat())))
        })?;
        let close = lark.tolerate(&lark.literal(INVOKE_END), &lark.literal(CALLS_END));
        Ok(format!("{} {call} {close}", lark.literal(INVOKE)))
    }

    fn framing(&self) -> Framing {
        Framing {
            before_first: format!("{CALLS}\n"),
            between: Some("\n".into()),
            after_last: format!("\n{CALLS_END}"),
        }
    }
}
