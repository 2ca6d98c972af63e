//! Small tokenizers and templates, and a way to collect a reply.

use kiln_chat::{
    ChatOptions, ChatTemplate, Message, Prompt, ReplyEnd, ReplyEvent, ReplyParser, ReplyPlan,
    Tokenizer, Tool,
};
use kiln_checkpoint::{Templates, TokenizerSource};
use serde_json::{Map, Value, json};
use std::path::Path;
use tempfile::TempDir;

const SPECIAL: &str = "<s> </s> <|turn|> <|over|> <|picture|> <|python_tag|> [TOOL_CALLS] [ARGS] \
    [CALL_ID] [THINK] [/THINK] <|tool_call> <tool_call|> <|\"|> <|channel> <channel|> <|start|> \
    <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|> <|tool_call_start|> \
    <|tool_call_end|> <|observation|> <|tool_call|>";
const PLAIN: &str = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> \
    </arg_value> <｜User｜> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> \
    <｜tool▁call▁end｜> <｜tool▁sep｜> \n</parameter> <minimax:tool_call> </minimax:tool_call>";
const MERGES: [(&str, &str); 4] = [(">", "{"), ("\"", "}"), ("Ġ", "a"), ("a", "b")];

pub fn folder(files: &[(&str, String)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

pub fn tokenizer_in(folder: &Path) -> kiln_chat::Result<Tokenizer> {
    Tokenizer::new(&TokenizerSource::read(folder)?)
}

pub fn template_in(folder: &Path, tokenizer: &Tokenizer) -> kiln_chat::Result<ChatTemplate> {
    ChatTemplate::new(&Templates::read(folder)?, tokenizer)
}

/// GPT-2's vocabulary of bytes, in which byte `n` has id `n`, and then the merged tokens.
pub fn byte_vocabulary() -> Map<String, Value> {
    let mut stand_ins = '\u{100}'..;
    let bytes = (0..=255u8).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    numbered(bytes.chain(MERGES.map(|(left, right)| format!("{left}{right}"))))
}

pub fn numbered(entries: impl Iterator<Item = String>) -> Map<String, Value> {
    entries.enumerate().map(|(id, entry)| (entry, id.into())).collect()
}

pub fn added_token(id: usize, text: &str, special: bool) -> Value {
    json!({"id": id, "content": text, "special": special, "single_word": false, "lstrip": false,
           "rstrip": false, "normalized": false})
}

/// A byte-level `tokenizer.json`, with or without a token for each family's markers.
pub fn byte_tokenizer(with_markers: bool) -> String {
    let vocabulary = byte_vocabulary();
    let special = SPECIAL.split(' ').map(|text| (text, true));
    let markers = special.chain(PLAIN.split(' ').map(|text| (text, false)));
    let added: Value = (markers.take(if with_markers { usize::MAX } else { 4 }).enumerate())
        .map(|(index, (text, special))| added_token(vocabulary.len() + index, text, special))
        .collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                       "use_regex": true});
    json!({"added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
           "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES}})
    .to_string()
}

pub struct Model {
    pub tokenizer: Tokenizer,
    pub template: ChatTemplate,
}

impl Model {
    pub fn new(template: &str) -> Self {
        Self::with_tokenizer(template, byte_tokenizer(true))
    }

    pub fn with_tokenizer(template: &str, tokenizer: String) -> Self {
        let config = json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template});
        let files = [("tokenizer.json", tokenizer), ("tokenizer_config.json", config.to_string())];
        let folder = folder(&files);
        let tokenizer = tokenizer_in(folder.path()).unwrap();
        Self { template: template_in(folder.path(), &tokenizer).unwrap(), tokenizer }
    }

    pub fn prompt(&self, messages: &[Message], options: &ChatOptions) -> Prompt {
        self.template.prompt(messages, options).unwrap()
    }

    pub fn plan(&self, options: &ChatOptions) -> ReplyPlan {
        self.prompt(&[Message::user("Hi")], options).plan
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode_bare(text).unwrap()
    }

    /// Parses `text` as the tokenizer cuts it and cut at every byte, which must agree.
    pub fn parse(&self, options: &ChatOptions, text: &str) -> Reply {
        let plan = self.plan(options);
        let reply = Reply::parse(&plan, &[], &self.encode(text));
        assert_eq!(reply, Reply::parse(&plan, &[], &bytes(text)), "{text}");
        reply
    }
}

pub fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub fn options(change: impl FnOnce(&mut ChatOptions)) -> ChatOptions {
    let mut options = ChatOptions::default();
    change(&mut options);
    options
}

/// A template that knows only turns.
pub const TURNS: &str = "{% for m in messages %}<|turn|>{{ m.role + ':' + m.content }}<|over|>\
    {% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}";

/// A template that lists tools and writes each call as `call` says, from `name` and `arguments`.
pub fn calling_template(call: &str) -> String {
    let each = "{% for c in m.tool_calls or [] %}{% set name = c.function.name %}\
        {% set arguments = c.function.arguments %}";
    let turns = TURNS.replace("<|over|>", &format!("{each}{call}{{% endfor %}}<|over|>"));
    format!("{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}{turns}")
}

pub const HERMES: &str =
    "<tool_call>\n{{ {'name': name, 'arguments': arguments} | tojson }}\n</tool_call>";

/// A template for each syntax. Each shows just enough of a call to be told from the others.
pub fn syntax_template(syntax: &str) -> String {
    calling_template(match syntax {
        "hermes" => HERMES,
        "xml" => "<tool_call>\n<function={{ name }}>",
        "llama" => "{{ {'name': name, 'parameters': arguments} | tojson }}",
        "mistral list" => "[TOOL_CALLS]{{ [{'name': name}] | tojson }}",
        "mistral" => "[TOOL_CALLS]{{ name }}[ARGS]",
        "mistral ids" => "[TOOL_CALLS]{{ name }}[CALL_ID]",
        "gemma" => "<|channel>thought<channel|><|tool_call>call:{{ name + '{' }}",
        "glm" => "<tool_call>{{ name }}<arg_key>",
        "glm lines" => "<tool_call>{{ name }}\n<arg_key>",
        "deepseek" => "{{ name }}<｜tool▁sep｜>",
        "deepseek fenced" => "function<｜tool▁sep｜>{{ name }}\n```json",
        "python" => "<|tool_call_start|>[{{ name }}(",
        "minimax" => "<minimax:tool_call>\n<invoke name=\"{{ name }}\">",
        "nemotron" => "<TOOLCALL>{{ [{'name': name}] | tojson }}",
        "granite" => "<|tool_call|>{{ [{'name': name}] | tojson }}",
        "harmony" => "to=functions.{{ name }}<|channel|>commentary<|message|>",
        other => panic!("no template for {other}"),
    })
}

pub fn with_tools() -> ChatOptions {
    let properties = json!({
        "city": {"type": "string"},
        "zip": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "area": {"$ref": "#/$defs/area"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    });
    let area = json!({"type": "array", "items": {"enum": [1.5, "n", null]}, "maxItems": 3});
    let schema = json!({"type": "object", "properties": properties, "required": ["city", "days"],
                        "$defs": {"area": area}});
    options(|options| {
        options.tools = vec![Tool::new("weather", "", schema), Tool::new("now", "", Value::Null)];
    })
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub thinking: String,
    pub text: String,
    /// The name and arguments of each complete call.
    pub calls: Vec<(String, Value)>,
    /// The arguments of a call that has no end.
    pub unfinished: Option<String>,
    /// How many calls broke after they began to stream.
    pub broken: usize,
    pub end: Option<ReplyEnd>,
}

impl Reply {
    pub fn of(thinking: &str, text: &str) -> Self {
        Self { thinking: thinking.into(), text: text.into(), ..Self::default() }
    }

    pub fn parse(plan: &ReplyPlan, stops: &[String], tokens: &[u32]) -> Self {
        Self::read(plan, stops, tokens, ReplyParser::finish)
    }

    /// Of a reply that the token limit has ended.
    pub fn cut_short(plan: &ReplyPlan, tokens: &[u32]) -> Self {
        Self::read(plan, &[], tokens, ReplyParser::cut_short)
    }

    fn read(
        plan: &ReplyPlan,
        stops: &[String],
        tokens: &[u32],
        end: fn(&mut ReplyParser) -> Vec<ReplyEvent>,
    ) -> Self {
        let mut parser = ReplyParser::new(plan, stops);
        let mut events: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
        events.extend(end(&mut parser));
        let (mut reply, mut called) = (Self::default(), String::new());
        for event in events {
            match event {
                ReplyEvent::Thinking(text) => reply.thinking += &text,
                ReplyEvent::Text(text) => reply.text += &text,
                ReplyEvent::ToolCallStart { name } => {
                    (called, reply.unfinished) = (name, Some("".into()))
                }
                ReplyEvent::ToolCallArguments(text) => *reply.unfinished.as_mut().unwrap() += &text,
                ReplyEvent::ToolCallBroken => {
                    reply.unfinished.take().unwrap();
                    reply.broken += 1;
                }
                ReplyEvent::ToolCallEnd => {
                    let arguments = serde_json::from_str(&reply.unfinished.take().unwrap());
                    reply.calls.push((called.clone(), arguments.unwrap()));
                }
            }
        }
        assert_eq!(parser.tool_calls(), reply.calls.len());
        Self { end: parser.ended().cloned(), ..reply }
    }
}
