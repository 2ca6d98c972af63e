//! Cuts a reply's events into blocks, which Anthropic's API and Responses both open and close.

use kiln::{Event, FinishReason};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Thinking,
    Text,
    /// With the tool's name.
    Call(String),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Block {
    /// Its place in the reply.
    pub index: usize,
    pub kind: Kind,
    /// The text so far, or a call's arguments.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Whole,
    /// By the token limit.
    CutShort,
    /// A call that turned out not to parse. Its text follows as text, so a reply that has not been
    /// sent yet leaves the call out.
    Malformed,
}

/// What an API does with each step of a block.
pub trait Writer {
    fn open(&mut self, block: &Block);
    fn grow(&mut self, block: &Block, delta: &str);
    fn close(&mut self, block: Block, ending: Ending);
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
    opened: usize,
}

impl Blocks {
    pub fn push(&mut self, event: &Event, writer: &mut impl Writer) {
        let (kind, delta) = match event {
            Event::Thinking(text) => (Some(Kind::Thinking), text),
            Event::Text(text) => (Some(Kind::Text), text),
            Event::ToolCallArguments(text) => (None, text),
            Event::ToolCallStart(name) => return self.start(Kind::Call(name.clone()), writer),
            Event::ToolCallEnd => return self.close(Ending::Whole, writer),
            Event::Finished(FinishReason::Length, _) => {
                return self.close(Ending::CutShort, writer);
            }
            Event::ToolCallBroken => return self.close(Ending::Malformed, writer),
            Event::Finished(..) => return self.close(Ending::Whole, writer),
            _ => return,
        };
        if let Some(kind) = kind.filter(|kind| self.open.as_ref().is_none_or(|it| it.kind != *kind))
        {
            self.start(kind, writer);
        }
        if let Some(block) = &mut self.open {
            block.text.push_str(delta);
            writer.grow(block, delta);
        }
    }

    fn start(&mut self, kind: Kind, writer: &mut impl Writer) {
        self.close(Ending::Whole, writer);
        writer.open(self.open.insert(Block { index: self.opened, kind, text: String::new() }));
        self.opened += 1;
    }

    fn close(&mut self, ending: Ending, writer: &mut impl Writer) {
        if let Some(block) = self.open.take() {
            writer.close(block, ending);
        }
    }
}

#[cfg(test)]
mod tests {
    use kiln::Usage;

    use super::*;

    impl Writer for String {
        fn open(&mut self, block: &Block) {
            *self += &format!("<{} {:?}>", block.index, block.kind);
        }

        fn grow(&mut self, _: &Block, delta: &str) {
            *self += delta;
        }

        fn close(&mut self, block: Block, ending: Ending) {
            *self += &format!("</{} {ending:?}>", block.text.len());
        }
    }

    #[test]
    fn each_change_of_kind_and_each_call_is_a_block() {
        let events = [
            Event::Thinking("a".into()),
            Event::Thinking("b".into()),
            Event::ToolCallStart("f".into()),
            Event::ToolCallBroken,
            Event::Text("c".into()),
            Event::ToolCallStart("f".into()),
            Event::ToolCallArguments("{}".into()),
            Event::ToolCallEnd,
            Event::ToolCallStart("f".into()),
            Event::ToolCallArguments("{".into()),
            Event::Finished(FinishReason::Length, Usage::default()),
        ];
        let (mut blocks, mut trace) = (Blocks::default(), String::new());
        events.iter().for_each(|event| blocks.push(event, &mut trace));
        let expected = [
            r#"<0 Thinking>ab</2 Whole><1 Call("f")></0 Malformed><2 Text>c</1 Whole>"#,
            r#"<3 Call("f")>{}</2 Whole><4 Call("f")>{</1 CutShort>"#,
        ];
        assert_eq!(trace, expected.concat());
    }
}
