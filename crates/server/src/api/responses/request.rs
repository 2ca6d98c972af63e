//! Reads a Responses request.

use kiln::{ChatOptions, GenerateOptions, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::reply::ResponseReply;
use super::toolbox::{Toolbox, custom_arguments, qualified};
use crate::error::Result;
use crate::job::{Input, Job};
use crate::json::{Field, Object};
use crate::request::{
    Reader, Unsupported, apply_verbosity, logprob_count, non_empty_list, read_template_options,
    read_tool_choice, refuse_unsupported, system_parts, text_of,
};

const STATELESS: &str = "this server stores no responses, so send the whole conversation as input";

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported("previous_response_id", "null", STATELESS),
    Unsupported("conversation", "null", STATELESS),
    Unsupported("prompt", "null", "this server stores no prompts"),
    Unsupported("background", "false", "use stream"),
    Unsupported("truncation", r#""disabled""#, "shorten the input"),
    Unsupported("context_management", "null", "shorten the input"),
    Unsupported("n", "1", "a response has one reply"),
];

pub fn read(reader: &mut Reader, request: &Object) -> Result<Job> {
    refuse_unsupported(request, UNSUPPORTED)?;
    reader.spellings.note("messages", "input");
    let max_tokens = request.within("max_output_tokens", 1..=usize::MAX)?;
    let mut options = reader.generate_options(request, max_tokens)?;
    let top = logprob_count(request, "top_logprobs")?.unwrap_or(0);
    let included: Vec<&str> = request.or_default("include")?;
    options.logprobs =
        (top > 0 || included.contains(&"message.output_text.logprobs")).then_some(top);

    let mut conversation = Conversation {
        messages: Vec::from_iter(request.optional::<&str>("instructions")?.map(Message::system)),
        options: read_template_options(request)?,
        toolbox: Toolbox::default(),
    };
    let tools = conversation.add_tools(request)?;
    let input: Field = request.required("input")?;
    match input.value.as_str() {
        Some(text) => conversation.messages.push(Message::user(text)),
        None => {
            non_empty_list(&input)?.iter().try_for_each(|item| conversation.add(reader, item))?
        }
    }
    let Conversation { mut messages, options: mut chat, toolbox } = conversation;
    read_tool_choice(request, &mut chat)?;
    let text = request.optional::<Object>("text")?;
    chat.format = reader.format(request, text.as_ref().and_then(|text| text.field("format")))?;
    if let Some(text) = &text {
        apply_verbosity(text, &mut messages)?;
    }
    let settings = settings(request, &options, &chat, tools)?;
    let reply = Box::new(ResponseReply::new(reader.served, settings, toolbox));
    Ok(Job { input: Input::Chat(messages, chat), options, reply })
}

/// The fields of a response that repeat its request.
fn settings(
    request: &Object,
    options: &GenerateOptions,
    chat: &ChatOptions,
    tools: Vec<Value>,
) -> Result<Value> {
    let sent = |key| request.field(key).map(|field| field.value.clone());
    Ok(json!({
        "instructions": sent("instructions"),
        "max_output_tokens": options.max_tokens,
        "metadata": request.optional::<Object>("metadata")?.map_or(json!({}), |it| it.to_value()),
        "parallel_tool_calls": !chat.single_tool_call,
        "previous_response_id": null,
        "reasoning": {"effort": chat.reasoning_effort, "summary": null},
        "store": false,
        "temperature": sent("temperature").unwrap_or(json!(options.sampling.temperature)),
        "text": sent("text").unwrap_or(json!({"format": {"type": "text"}})),
        "tool_choice": sent("tool_choice").unwrap_or(json!("auto")),
        "tools": tools,
        "top_p": sent("top_p").unwrap_or(json!(options.sampling.top_p)),
        "truncation": "disabled",
    }))
}

struct Conversation {
    messages: Vec<Message>,
    options: ChatOptions,
    toolbox: Toolbox,
}

impl Conversation {
    /// Returns those of the holder's tools that the model will see.
    fn add_tools(&mut self, holder: &Object) -> Result<Vec<Value>> {
        let mut shown = Vec::new();
        for tool in holder.or_default::<Vec<Object>>("tools")? {
            let functions = self.toolbox.add(&tool, None)?;
            shown.extend((!functions.is_empty()).then(|| tool.to_value()));
            self.options.tools.extend(functions);
        }
        Ok(shown)
    }

    /// An item of an unknown type adds nothing.
    fn add(&mut self, reader: &mut Reader, item: &Object) -> Result<()> {
        match item.optional("type")?.unwrap_or("message") {
            "message" => self.add_message(reader, item)?,
            "reasoning" => self.add_reasoning(item)?,
            "function_call" => self.add_call(item, item.required("arguments")?)?,
            "custom_tool_call" => self.add_call(item, custom_arguments(item.required("input")?))?,
            "function_call_output" | "custom_tool_call_output" => {
                let mut result = Message::new(Role::Tool, reader.content(item.field("output"))?);
                result.tool_call_id = item.optional("call_id")?;
                self.messages.push(result);
            }
            "additional_tools" => drop(self.add_tools(item)?),
            "item_reference" => {
                return Err(
                    item.invalid("type", format!("item_reference is not supported; {STATELESS}"))
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn add_message(&mut self, reader: &mut Reader, item: &Object) -> Result<()> {
        let parts = reader.content(Some(item.required("content")?))?;
        let roles = ["system", "developer", "user", "assistant"];
        match item.required::<Field>("role")?.one_of(&roles)? {
            "system" => self.messages.push(Message::new(Role::System, system_parts(parts))),
            "developer" => self.messages.push(Message::new(Role::Developer, parts)),
            "user" => self.messages.push(Message::new(Role::User, parts)),
            _ => self.assistant_turn().parts.extend(parts),
        }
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

    fn add_call(&mut self, item: &Object, arguments: String) -> Result<()> {
        let name = qualified(item.optional("namespace")?, item.required("name")?);
        let call = ToolCall::new(item.required::<&str>("call_id")?, name, arguments);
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
