//! Turns Responses' items into messages.

use kiln::{ChatOptions, Message, Part, Role, ToolCall};
use serde_json::Value;

use super::kinds::ToolKind;
use super::toolbox::{Toolbox, qualified};
use crate::error::Result;
use crate::json::{Field, Object};
use crate::request::{Place, Reader, note_skipped, system_parts, text_of};

pub struct Conversation {
    pub messages: Vec<Message>,
    pub options: ChatOptions,
    pub toolbox: Toolbox,
}

impl Conversation {
    /// Returns those of the request's tools that the model will see.
    pub fn add_tools(&mut self, request: &Object) -> Result<Vec<Value>> {
        let mut shown = Vec::new();
        for tool in request.or_default::<Vec<Object>>("tools")? {
            let functions = self.toolbox.add(&tool, None)?;
            shown.extend((!functions.is_empty()).then(|| tool.to_value()));
            self.options.tools.extend(functions);
        }
        Ok(shown)
    }

    /// Adds the tools that an item brings, unless they are there already, and returns their names.
    fn load_tools(&mut self, item: &Object) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for tool in item.or_default::<Vec<Object>>("tools")? {
            for function in self.toolbox.add(&tool, None)? {
                names.push(function.name.clone());
                match self.options.tools.iter_mut().find(|known| known.name == function.name) {
                    Some(known) => *known = function,
                    None => self.options.tools.push(function),
                }
            }
        }
        Ok(names)
    }

    /// An item of an unknown type adds nothing.
    pub fn add(&mut self, reader: &mut Reader, item: &Object, is_newest: bool) -> Result<()> {
        match item.optional("type")?.unwrap_or("message") {
            "message" => self.add_message(reader, item, is_newest)?,
            "reasoning" => self.add_reasoning(item)?,
            "additional_tools" => drop(self.load_tools(item)?),
            other => match (ToolKind::of_call(other), ToolKind::of_result(other)) {
                (Some(kind), _) => self.add_call(item, kind)?,
                (_, Some(kind)) => self.add_result(reader, item, kind)?,
                _ => note_skipped("input item", other),
            },
        }
        Ok(())
    }

    fn add_message(&mut self, reader: &mut Reader, item: &Object, is_newest: bool) -> Result<()> {
        let roles = ["system", "developer", "user", "assistant"];
        let role = item.required::<Field>("role")?.one_of(&roles)?;
        let place = if role == "user" { Place::of_user(is_newest) } else { Place::TextOnly };
        let parts = reader.content(Some(item.required("content")?), place)?;
        match role {
            "user" => self.messages.push(Message::new(Role::User, parts)),
            "assistant" => self.assistant_turn().parts.extend(parts),
            _ => {
                let role = if role == "system" { Role::System } else { Role::Developer };
                let parts = system_parts(parts);
                self.messages.extend((!parts.is_empty()).then(|| Message::new(role, parts)));
            }
        }
        Ok(())
    }

    fn add_result(&mut self, reader: &mut Reader, item: &Object, kind: ToolKind) -> Result<()> {
        let text = match kind {
            ToolKind::ToolSearch => Some(match self.load_tools(item)?.join(", ") {
                names if names.is_empty() => "No tools were found.".into(),
                names => format!("These tools can now be called: {names}"),
            }),
            _ => kind.read_result(item)?,
        };
        let parts = match text {
            Some(text) => vec![Part::Text(text)],
            None => reader.content(item.field("output"), Place::History)?,
        };
        let mut result = Message::new(Role::Tool, parts);
        result.tool_call_id = item.any_field(&["call_id", "id"]).map(|id| id.read()).transpose()?;
        self.messages.push(result);
        Ok(())
    }

    fn add_reasoning(&mut self, item: &Object) -> Result<()> {
        let mut text = text_of(&item.or_default::<Vec<_>>("content")?)?;
        if text.is_empty() {
            text = text_of(&item.or_default::<Vec<_>>("summary")?)?;
        }
        if !text.is_empty() {
            self.assistant_turn().reasoning.get_or_insert_default().push_str(&text);
        }
        Ok(())
    }

    fn add_call(&mut self, item: &Object, kind: ToolKind) -> Result<()> {
        let (id, name): (&str, _) = match kind.fixed_name() {
            Some(name) => (item.or_default("call_id")?, name.into()),
            None => (
                item.required("call_id")?,
                qualified(item.optional("namespace")?, item.required("name")?),
            ),
        };
        let call = ToolCall::new(id, name, kind.read_call(item)?);
        self.assistant_turn().tool_calls.push(call);
        Ok(())
    }

    /// Thinking, text and calls are separate items here, and one message in a template.
    fn assistant_turn(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != Role::Assistant) {
            self.messages.push(Message::new(Role::Assistant, Vec::new()));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }
}
