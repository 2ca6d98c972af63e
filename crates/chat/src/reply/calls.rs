//! Reads tool calls, in each family's syntax.

use serde_json::Value;

use super::ReplyEvent;
use super::arguments::Arguments;
use super::literals::Place;
use super::plan::Plan;
use super::reader::{Fault, HeldCall, Parsed, Reader};
use crate::syntax::{CallSyntax, deepseek, gemma, glm, llama, mistral, python, tags, xml};

const MAX_NAME_BYTES: usize = 256;

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

/// Whether every syntax can carry this name.
pub(crate) fn is_tool_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character)
}

pub(super) struct Calls<'a> {
    reader: &'a Reader,
    plan: &'a Plan,
    /// Where the text starts that is not yet part of a finished call.
    unfinished: usize,
}

impl<'a> Calls<'a> {
    pub fn new(reader: &'a Reader, plan: &'a Plan) -> Self {
        Self { reader, plan, unfinished: reader.position() }
    }

    /// Reads a call, or a group of calls, from its opening marker. What does not parse is left
    /// unread.
    pub async fn read(mut self) -> Parsed {
        self.reader.eat(self.plan.syntax.opening()).await;
        let outcome = match self.plan.syntax {
            CallSyntax::Hermes | CallSyntax::QwenXml | CallSyntax::Glm { .. } => {
                self.tagged().await
            }
            CallSyntax::Llama => self.llama().await,
            CallSyntax::MistralList | CallSyntax::Mistral { .. } => self.mistral().await,
            CallSyntax::Gemma => self.gemma().await,
            CallSyntax::DeepSeek { .. } => self.deepseek().await,
            CallSyntax::Python => self.python().await,
            // Its calls are named by a message's header, not opened by a marker.
            CallSyntax::Harmony => Err(Fault::Malformed),
        };
        self.settle(outcome)
    }

    /// Reads the arguments of a call whose name is already known.
    pub async fn read_arguments_of(mut self, name: &str) -> Parsed {
        let outcome = self.json_arguments(name).await.map(|()| self.finish());
        self.settle(outcome)
    }

    fn settle(self, outcome: Parsed) -> Parsed {
        let Err(fault) = outcome else { return Ok(()) };
        let mut tape = self.reader.tape();
        let was_held = tape.held.take().is_some();
        let was_sent = !was_held && tape.call_is_open;
        tape.call_is_open = false;
        let end = tape.text.len();
        drop(tape);
        if was_sent && fault == Fault::CutShort {
            // The client has this text already, as the start of a call.
            self.reader.rewind(end);
            return Ok(());
        }
        self.reader.rewind(self.unfinished);
        Err(fault)
    }

    fn start(&self, name: &str) -> Parsed<Arguments<'a>> {
        let tool = self.plan.tool(name);
        // Llama's calls have no marker, so only the name tells one from an answer in JSON.
        if !is_tool_name(name) || (tool.is_none() && self.plan.syntax == CallSyntax::Llama) {
            return Err(Fault::Malformed);
        }
        let mut tape = self.reader.tape();
        tape.call_is_open = true;
        if !self.plan.must_call {
            tape.held = Some(HeldCall { start: self.unfinished, events: Vec::new() });
        }
        drop(tape);
        self.reader.emit(ReplyEvent::ToolCallStart { name: name.to_owned() });
        Ok(Arguments::new(self.reader, tool.map_or(&Value::Null, |tool| &tool.parameters)))
    }

    fn finish(&mut self) {
        self.unfinished = self.reader.position();
        self.reader.emit(ReplyEvent::ToolCallEnd);
        let mut tape = self.reader.tape();
        tape.call_is_open = false;
        tape.release_held();
    }

    async fn name(&self) -> String {
        self.reader.skip_space().await;
        self.reader.take_while(is_name_character).await
    }

    async fn json_arguments(&self, name: &str) -> Parsed {
        let mut arguments = self.start(name)?;
        arguments.object().await?;
        arguments.close();
        Ok(())
    }

    async fn at_object(&self) -> bool {
        self.reader.skip_space().await;
        self.reader.looking_at("{").await
    }

    /// `{"name": …, "arguments": …}`, with its members in any order.
    async fn json_call(&mut self) -> Parsed {
        let reader = self.reader;
        reader.expect("{").await?;
        let (mut name, mut early_arguments, mut is_read, mut is_first) = (None, None, false, true);
        while reader.has_item("}", std::mem::take(&mut is_first)).await? {
            match (reader.key(":").await?.as_str(), &name) {
                ("name", None) => name = Some(reader.whole_string(Place::Anywhere).await?),
                ("arguments" | "parameters", Some(name)) if !is_read => {
                    self.json_arguments(name).await?;
                    is_read = true;
                }
                (key, _) => {
                    if matches!(key, "arguments" | "parameters") {
                        early_arguments = Some(reader.position());
                    } else if !matches!(key, "type" | "id") {
                        return Err(Fault::Malformed);
                    }
                    reader.value(Place::Anywhere, &mut |_| {}).await?;
                }
            }
        }
        let (name, end) = (name.ok_or(Fault::Malformed)?, reader.position());
        match early_arguments {
            _ if is_read => {}
            Some(position) => {
                reader.rewind(position);
                self.json_arguments(&name).await?;
                reader.rewind(end);
            }
            None => self.start(&name)?.close(),
        }
        self.finish();
        Ok(())
    }

    /// The three syntaxes inside `<tool_call>`. Models mix them up, so any is accepted.
    async fn tagged(&mut self) -> Parsed {
        if self.at_object().await {
            self.json_call().await?;
        } else if self.reader.eat(xml::FUNCTION).await {
            self.xml_call().await?;
        } else {
            self.glm_call().await?;
        }
        self.reader.eat_spaced(tags::CALL_END).await;
        Ok(())
    }

    async fn xml_call(&mut self) -> Parsed {
        let (reader, name) = (self.reader, self.name().await);
        reader.expect(">").await?;
        let mut arguments = self.start(&name)?;
        if self.at_object().await {
            arguments.object().await?;
        }
        while reader.eat_spaced(xml::PARAMETER).await {
            let key = reader.text_before(&[">"]).await;
            reader.expect(">").await?;
            // One line break on each side belongs to the tags.
            reader.eat("\n").await;
            let on_next_line = format!("\n{}", xml::PARAMETER_END);
            arguments.bare_member(&key, &[&on_next_line, xml::PARAMETER_END]).await;
            reader.expect(xml::PARAMETER_END).await?;
        }
        reader.expect(xml::FUNCTION_END).await?;
        arguments.close();
        self.finish();
        Ok(())
    }

    async fn glm_call(&mut self) -> Parsed {
        let (reader, name) = (self.reader, self.name().await);
        let mut arguments = self.start(&name)?;
        if self.at_object().await {
            arguments.object().await?;
        }
        while reader.eat_spaced(glm::KEY).await {
            let key = reader.text_before(&[glm::KEY_END]).await;
            reader.expect(glm::KEY_END).await?;
            reader.expect(glm::VALUE).await?;
            arguments.bare_member(&key, &[glm::VALUE_END]).await;
            reader.expect(glm::VALUE_END).await?;
        }
        reader.expect(tags::CALL_END).await?;
        arguments.close();
        self.finish();
        Ok(())
    }

    async fn llama(&mut self) -> Parsed {
        loop {
            self.json_call().await?;
            self.reader.eat_spaced(";").await;
            self.reader.eat_spaced(llama::CALL).await;
            if !self.at_object().await {
                return Ok(());
            }
        }
    }

    async fn mistral(&mut self) -> Parsed {
        let reader = self.reader;
        if reader.eat_spaced("[").await {
            self.json_call().await?;
            while reader.eat_spaced(",").await {
                self.json_call().await?;
            }
            reader.eat_spaced("]").await;
            return Ok(());
        }
        let name = self.name().await;
        if reader.eat(mistral::ID).await {
            self.name().await;
        }
        reader.eat(mistral::ARGUMENTS).await;
        self.json_arguments(&name).await?;
        self.finish();
        Ok(())
    }

    async fn gemma(&mut self) -> Parsed {
        self.reader.expect("call:").await?;
        self.json_arguments(&self.name().await).await?;
        self.finish();
        self.reader.eat_spaced(gemma::CALL_END).await;
        Ok(())
    }

    async fn deepseek(&mut self) -> Parsed {
        let reader = self.reader;
        reader.expect(deepseek::CALL).await?;
        loop {
            let mut name = self.name().await;
            reader.expect(deepseek::SEPARATOR).await?;
            if !self.at_object().await {
                // That was the word `function`.
                name = self.name().await;
                reader.expect("```").await?;
                reader.eat("json").await;
            }
            self.json_arguments(&name).await?;
            self.finish();
            reader.eat_spaced("```").await;
            reader.eat_spaced(deepseek::CALL_END).await;
            self.unfinished = reader.position();
            if !reader.eat_spaced(deepseek::CALL).await {
                reader.eat_spaced(deepseek::CALLS_END).await;
                return Ok(());
            }
        }
    }

    async fn python(&mut self) -> Parsed {
        let reader = self.reader;
        reader.expect("[").await?;
        loop {
            if self.at_object().await {
                // LFM2 writes JSON calls when its instructions ask for them.
                self.json_call().await?;
            } else {
                self.python_call().await?;
            }
            if !reader.eat_spaced(",").await {
                reader.eat_spaced("]").await;
                reader.eat_spaced(python::CALLS_END).await;
                return Ok(());
            }
        }
    }

    async fn python_call(&mut self) -> Parsed {
        let name = self.name().await;
        self.reader.expect("(").await?;
        let mut arguments = self.start(&name)?;
        if self.reader.eat("**").await {
            arguments.object().await?;
            self.reader.expect(")").await?;
        } else {
            arguments.keywords().await?;
        }
        arguments.close();
        self.finish();
        Ok(())
    }
}
