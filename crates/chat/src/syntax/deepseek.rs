//! `name<｜tool▁sep｜>{…}` between markers; before V3.1 the JSON is in a code fence.

use serde_json::Value;

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::dumps::dumps;
use crate::grammar::{Expression, HeldTool, Lark, any_tool, quoted};
use crate::parse::Calls;

const CALLS: &str = "<｜tool▁calls▁begin｜>";
const CALLS_END: &str = "<｜tool▁calls▁end｜>";
const CALL: &str = "<｜tool▁call▁begin｜>";
const CALL_END: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const FENCE: &str = "```";

#[derive(Debug)]
pub(crate) struct DeepSeek {
    pub is_fenced: bool,
}

impl DeepSeek {
    /// The text before and after a call's name.
    fn around_name(&self) -> [String; 2] {
        match self.is_fenced {
            true => [format!("function{SEPARATOR}"), format!("\n{FENCE}json\n")],
            false => [String::new(), SEPARATOR.into()],
        }
    }
}

impl CallSyntax for DeepSeek {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        match self.is_fenced {
            true => sample.has(&[SEPARATOR, sample.name, FENCE]),
            false => sample.has(&[sample.name, SEPARATOR]),
        }
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CALLS, CALLS_END, CALL, CALL_END, SEPARATOR]
    }

    fn unmarked_start(&self, _: &str) -> String {
        CALL.into()
    }

    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            let reader = calls.reader;
            if !reader.eat_spaced(CALL).await {
                calls.note_slip();
            }
            loop {
                calls.open_body();
                while reader.eat(CALL).await {
                    calls.open_body();
                }
                let mut name = calls.leading_name().await;
                if !reader.eat_repeated(SEPARATOR).await {
                    calls.note_slip();
                }
                if name == "function" && !calls.at_object().await {
                    name = calls.name().await;
                }
                if reader.eat_spaced(FENCE).await {
                    reader.eat("json").await;
                }
                calls.object_call(&name).await?;
                reader.eat_spaced(FENCE).await;
                calls.close(CALL_END).await;
                if !reader.eat_spaced(CALL).await {
                    calls.close(CALLS_END).await;
                    return Ok(());
                }
            }
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let [before, after] = self.around_name().map(|text| lark.literal(&text));
        let call = any_tool(lark, tools, |lark, tool| {
            Ok(format!("{} {after} {}", quoted(tool.name), tool.json(lark)?))
        })?;
        Ok(lark.or_prose(&format!("{before} {call}")))
    }

    fn framing(&self) -> Framing {
        let (fence, gap) = if self.is_fenced { ("\n```", "\n") } else { ("", "") };
        Framing {
            before_first: [CALLS, CALL].concat(),
            between: Some([fence, CALL_END, gap, CALL].concat()),
            after_last: [fence, CALL_END, CALLS_END].concat(),
        }
    }

    fn write(&self, calls: &[(&str, Value)]) -> Option<String> {
        let ([before, after], framing) = (self.around_name(), self.framing());
        let write = |(name, arguments): &(&str, Value)| {
            format!("{before}{name}{after}{}", dumps(arguments))
        };
        let calls = calls.iter().map(write).collect::<Vec<_>>().join(&framing.between?);
        Some([framing.before_first, calls, framing.after_last].concat())
    }
}
