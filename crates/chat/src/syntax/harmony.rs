//! gpt-oss's `<|channel|>commentary to=functions.name<|message|>{…}`
//!
//! Its reply is a series of messages, each with a header that names a channel and perhaps a
//! recipient, in either order.

use super::call_syntax::{CallSyntax, Framing, Reading, Sample};
use crate::grammar::{Expression, HeldTool, Lark, any_tool, quoted};
use crate::parse::{Calls, Fault, Reader};

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";
pub(crate) const MESSAGE_ENDS: [&str; 3] = [END, CALL, RETURN];
pub(crate) const NEXT_MESSAGE: &str = "<|start|>assistant";
pub(crate) const ANALYSIS: &str = "<|channel|>analysis<|message|>";
pub(crate) const ANSWER: &str = "<|channel|>final<|message|>";
pub(crate) const COMMENTARY: &str = "<|channel|>commentary";
const RECIPIENT: &str = "to=";
const NAMESPACE: &str = "functions.";

#[derive(Debug)]
pub(crate) struct Harmony;

/// What the start of a header says of its message.
#[derive(PartialEq, Eq)]
pub(crate) enum Message {
    Thinking,
    Text,
    /// The reader stands at the recipient.
    Call,
}

/// Reads a header, if one comes next, up to its recipient or else to its end.
pub(crate) async fn read_header(reader: &Reader, reads_calls: bool) -> Message {
    let start = reader.position();
    if !reader.sees_any(&[START, CHANNEL, RECIPIENT]).await {
        return Message::Text;
    }
    loop {
        // One token may hold the `=` and what follows it.
        reader.text_before(&[MESSAGE, "to", "\n"]).await;
        let header = reader.since(start);
        if reader.eat_repeated(MESSAGE).await {
            let is_thinking = header.contains(ANALYSIS.trim_end_matches(MESSAGE));
            return if is_thinking { Message::Thinking } else { Message::Text };
        }
        let starts_word =
            !header.ends_with(char::is_alphanumeric) || header.ends_with("commentary");
        if reads_calls && starts_word && reader.looking_at("to").await {
            return Message::Call;
        }
        let goes_on = reader.eat("to").await || header.trim().is_empty() && reader.eat("\n").await;
        if !goes_on {
            // The header never ended, so it has run into the message.
            reader.rewind(start);
            return Message::Text;
        }
    }
}

impl CallSyntax for Harmony {
    fn is_shown_by(&self, sample: &Sample) -> bool {
        sample.has(&[RECIPIENT, NAMESPACE, sample.name])
    }

    fn markers(&self) -> &'static [&'static str] {
        &[CHANNEL, START, CONSTRAIN, MESSAGE, END, CALL, RETURN]
    }

    fn unmarked_start(&self, _: &str) -> String {
        RECIPIENT.into()
    }

    fn has_channels(&self) -> bool {
        true
    }

    fn end_token(&self) -> Option<&'static str> {
        Some(CALL)
    }

    /// Reads from the recipient on.
    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a> {
        Box::pin(async {
            let reader = calls.reader;
            calls.open_body();
            reader.expect(RECIPIENT).await?;
            let name = calls.name().await;
            let rest = reader.text_before(&[MESSAGE, "{", "\n"]).await;
            if !reader.eat_repeated(MESSAGE).await
                || !rest.starts_with([' ', '<']) && !rest.is_empty()
            {
                calls.note_slip();
            }
            if rest.contains(RECIPIENT) {
                return Err(Fault::Malformed);
            }
            let is_offered = calls.tool(&name).is_some();
            let name = name.strip_prefix(NAMESPACE).filter(|_| !is_offered).unwrap_or(&name);
            calls.object_call(name).await
        })
    }

    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression {
        let [channel, constrain, message] =
            [CHANNEL, CONSTRAIN, MESSAGE].map(|it| lark.literal(it));
        let any_order = format!(
            r#"" "? ({channel} ("commentary" | "analysis") " "?)? {constrain}? ("json" | "code")?"#
        );
        let rest = lark.tolerate(&format!(r#"" " {constrain} "json""#), &any_order);
        let rest = lark.rule(&format!("{rest} {message}"));
        let call = any_tool(lark, tools, |lark, tool| {
            let name = quoted(&format!("{RECIPIENT}{NAMESPACE}{}", tool.name));
            let name = lark.tolerate(&name, &quoted(&format!("{RECIPIENT}{}", tool.name)));
            Ok(format!("{name} {rest} {}", tool.json(lark)?))
        })?;
        Ok(call)
    }

    fn framing(&self) -> Framing {
        Framing { before_first: format!("{COMMENTARY} "), ..Framing::default() }
    }
}
