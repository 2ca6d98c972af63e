//! `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`

use super::call_syntax::{CALL, CALL_END, CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Expression, HeldTool, Lark, Notation, any_tool, quoted};
use crate::parse::{ArgumentTags, Calls, Fault};

const TAGS: ArgumentTags = ArgumentTags {
    key: "<arg_key>",
    key_end: "</arg_key>",
    value: "<arg_value>",
    value_end: "</arg_value>",
    padding: "",
    gap: "",
    openers: &[CALL],
    closers: &[CALL_END],
};

#[derive(Debug)]
pub(crate) struct Glm(ArgumentTags);

impl Glm {
    pub const COMPACT: Self = Self(TAGS);
    /// Before GLM-4.7, each tag has a line of its own.
    pub const ON_LINES: Self = Self(ArgumentTags { gap: "\n", ..TAGS });
}

impl CallSyntax for Glm {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        let has_lines = sample.text.contains(&format!("{}\n", sample.name));
        sample.has(&[CALL, sample.name, TAGS.key]) && has_lines != self.0.gap.is_empty()
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALL, CALL_END, TAGS.key, TAGS.key_end, TAGS.value, TAGS.value_end]
    }

    fn unmarked_start(&self, name: &str) -> String {
        [name, self.0.gap, TAGS.key].concat()
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            calls.open_body();
            let name = calls.leading_name().await;
            // A word after the marker is not yet a call.
            if !calls.reader.sees_any(&[TAGS.key, CALL_END, "{"]).await {
                return Err(Fault::Malformed);
            }
            self.0.read(calls, &name).await
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let gap = lark.gap(self.0.gap);
        let call = any_tool(lark, tools, |lark, tool| {
            let arguments = tool.arguments(lark, &Notation::Tagged(&self.0))?.expression();
            Ok(format!("{} {gap} {arguments}", quoted(tool.name)))
        })?;
        Ok(lark.or_prose(&format!("{call} {}", lark.literal(CALL_END))))
    }

    fn framing(&self) -> Framing {
        let between = Some([self.0.gap, CALL].concat());
        Framing { before_first: CALL.into(), between, ..Framing::default() }
    }
}
