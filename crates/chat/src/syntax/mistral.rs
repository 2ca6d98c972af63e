//! `[TOOL_CALLS]name[ARGS]{…}`, and before that `[TOOL_CALLS][{"name": …, "arguments": …}]`.

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Expression, HeldTool, Lark, any_tool, json_calls, quoted};
use crate::parse::{Calls, Parsed};

const CALLS: &str = "[TOOL_CALLS]";
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Mistral {
    List,
    Named,
    /// With `[CALL_ID]id` after the name.
    NamedWithId,
}

impl Mistral {
    async fn read_named(&self, calls: &mut Calls<'_>) -> Parsed {
        let reader = calls.reader;
        let name = calls.leading_name().await;
        let has_id = reader.eat_repeated(ID).await;
        if has_id {
            calls.name().await;
        }
        if !reader.eat_repeated(ARGUMENTS).await || has_id != (*self == Self::NamedWithId) {
            calls.note_slip();
        }
        calls.object_call(&name).await
    }
}

impl CallSyntax for Mistral {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        match self {
            Self::List => sample.has(&[CALLS, "[{\"name\":\"", sample.name]),
            Self::Named => sample.has(&[sample.name, ARGUMENTS]),
            Self::NamedWithId => sample.has(&[sample.name, ID]),
        }
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALLS, ID, ARGUMENTS]
    }

    fn unmarked_start(&self, name: &str) -> String {
        match self {
            Self::List => "[{".into(),
            Self::Named => [name, ARGUMENTS].concat(),
            Self::NamedWithId => [name, ID].concat(),
        }
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            if *self == Self::List {
                return super::json_list::read_list(calls).await;
            }
            calls.open_body();
            self.read_named(calls).await
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        if *self == Self::List {
            return json_calls(lark, tools, "arguments", true);
        }
        let id = format!("{} /[a-zA-Z0-9]{{9}}/", lark.literal(ID));
        let id = if *self == Self::NamedWithId { lark.droppable(&id) } else { String::new() };
        let opening = lark.droppable(&lark.literal(ARGUMENTS));
        let call = any_tool(lark, tools, |lark, tool| {
            Ok(format!("{} {id} {opening} {}", quoted(tool.name), tool.json(lark)?))
        })?;
        Ok(lark.or_prose(&call))
    }

    fn framing(&self) -> Framing {
        let [before_first, between, after_last] = match self {
            Self::List => [&format!("{CALLS}["), ", ", "]"].map(String::from),
            _ => [CALLS, CALLS, ""].map(String::from),
        };
        Framing { before_first, between: Some(between), after_last }
    }
}
