//! Learns what a template can do by rendering small conversations with it.

use serde_json::{Value, json};

use super::effort::Efforts;
use super::jinja::{Inputs, Jinja};
use crate::Tokenizer;
use crate::syntax::{self, CallSyntax, Harmony, Hermes, JsonList, Python, Syntax, ThinkingMarkers};

const QUESTION: &str = "probe-question";
const ANSWER: &str = "probe-answer";
const RULES: &str = "probe-rules";
const LATER: &str = "probe-later";
const RESULT: &str = "probe-result";
const LISTED_TOOL: &str = "probe_listed";
const CALLED_TOOLS: [&str; 2] = ["probe_first", "probe_second"];

#[derive(Clone, Debug)]
pub(super) struct Abilities {
    pub content: ContentForms,
    /// The tokens that stand for an image; `None` if the template shows no images.
    pub image_tokens: Option<Vec<String>>,
    pub system: SystemMessages,
    /// Whether a system message is rendered with no message after it.
    pub lone_system: bool,
    /// Whether a result is rendered with no call before it.
    pub stray_results: bool,
    pub tools: ToolAbilities,
    pub thinking: Option<ThinkingMarkers>,
    pub efforts: Efforts,
    pub end_tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ContentForms {
    String,
    Parts,
    Either,
}

/// Where a system message reaches the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SystemMessages {
    Nowhere,
    First,
    Anywhere,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ToolAbilities {
    pub syntax: Syntax,
    /// Whether the template shows the model its tools.
    pub lists: bool,
    /// How the template wants calls; `None` if it does not render them.
    pub calls: Option<CallForm>,
    /// Whether it has a role for results.
    pub results: bool,
    pub images_in_results: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallForm {
    /// Arguments are JSON text rather than a mapping.
    pub text_arguments: bool,
    /// A message with only calls has null content rather than an empty string.
    pub null_content: bool,
    /// Ids must be nine letters or digits, as Mistral's are.
    pub short_ids: bool,
    /// One message can hold several calls.
    pub parallel: bool,
    /// Calls are also rendered in a message that has text.
    pub beside_text: bool,
}

struct Prober<'a> {
    jinja: &'a Jinja,
    tokenizer: &'a Tokenizer,
    content: ContentForms,
}

impl Abilities {
    pub fn probe(jinja: &Jinja, source: &str, tokenizer: &Tokenizer) -> Self {
        let mut prober = Prober { jinja, tokenizer, content: ContentForms::String };
        prober.content = prober.content_forms();
        let thinking = ThinkingMarkers::find(source);
        let mut tools = prober.tools(source);
        if thinking == Some(ThinkingMarkers::HARMONY) {
            tools.syntax = &Harmony;
        }
        let stray = [prober.say("user", QUESTION), prober.say("tool", RESULT)];
        Self {
            content: prober.content,
            image_tokens: prober.image_tokens(),
            system: prober.system_messages(),
            lone_system: prober.render(&[prober.say("system", RULES)], &[]).contains(RULES),
            stray_results: prober.render(&stray, &[]).contains(RESULT),
            tools,
            thinking,
            efforts: Efforts::probe(jinja, prober.say("user", QUESTION), tools.syntax),
            end_tokens: prober.end_tokens(tools.syntax),
        }
    }
}

impl Prober<'_> {
    /// Empty if the template refuses.
    fn render(&self, messages: &[Value], tools: &[Value]) -> String {
        let inputs = Inputs { messages: messages.into(), tools: tools.into(), ..Inputs::default() };
        self.jinja.render(&inputs).unwrap_or_default()
    }

    fn say(&self, role: &str, text: &str) -> Value {
        match self.content {
            ContentForms::Parts => with_parts(role, text, 0),
            _ => json!({"role": role, "content": text}),
        }
    }

    fn content_forms(&self) -> ContentForms {
        let string = self.render(&[self.say("user", QUESTION)], &[]);
        let parts = self.render(&[with_parts("user", QUESTION, 0)], &[]);
        let is_dumped = parts.contains("'text'") || parts.contains("\"text\"");
        match (string.contains(QUESTION), parts.contains(QUESTION) && !is_dumped) {
            (true, true) => ContentForms::Either,
            (false, true) => ContentForms::Parts,
            (_, false) => ContentForms::String,
        }
    }

    fn image_tokens(&self) -> Option<Vec<String>> {
        let [without, with] =
            [0, 1].map(|images| self.render(&[with_parts("user", QUESTION, images)], &[]));
        let texts = self.tokenizer.markers().iter().map(|marker| &marker.text);
        let tokens: Vec<String> = texts
            .filter(|text| with.contains(*text) && !without.contains(*text))
            .cloned()
            .collect();
        (self.content != ContentForms::String && !tokens.is_empty()).then_some(tokens)
    }

    fn system_messages(&self) -> SystemMessages {
        let (rules, question) = (self.say("system", RULES), self.say("user", QUESTION));
        let opening = [rules, question.clone()];
        let rest = [self.say("assistant", ANSWER), self.say("system", LATER), question];
        let long = self.render(&[&opening[..], &rest].concat(), &[]);
        if long.contains(RULES) && long.contains(LATER) {
            SystemMessages::Anywhere
        } else if self.render(&opening, &[]).contains(RULES) {
            SystemMessages::First
        } else {
            SystemMessages::Nowhere
        }
    }

    fn tools(&self, source: &str) -> ToolAbilities {
        let listing = self.render(&[self.say("user", QUESTION)], &[listed_tool()]);
        let lists = listing.contains(LISTED_TOOL);
        let found = self.call_form().filter(|(syntax, _)| {
            // A template that lists no tools leaves it to us to explain its calls.
            lists || syntax.write(&[]).is_some()
        });
        let (syntax, calls) = match found {
            Some((syntax, form)) => (syntax, Some(form)),
            // LFM2 knows tools, but its first templates leave the writing of calls to the client.
            None if lists
                && (source.contains("List of tools: ")
                    || self.tokenizer.token_id(Python.opening()).is_some()) =>
            {
                (&Python as Syntax, None)
            }
            None if lists && listing.contains(JsonList::GRANITE.opening()) => {
                (&JsonList::GRANITE as Syntax, None)
            }
            None if lists && listing.contains(Hermes.opening()) => (&Hermes as Syntax, None),
            None => {
                let (syntax, lists, results) = (&Hermes, false, false);
                return ToolAbilities {
                    syntax,
                    lists,
                    calls: None,
                    results,
                    images_in_results: false,
                };
            }
        };
        let form = calls.unwrap_or_default();
        let [text, image] =
            [0, 1].map(|images| self.exchange(form, 1, "", &with_parts("tool", RESULT, images)));
        let images_in_results = self.image_tokens().is_some_and(|tokens| {
            tokens.iter().all(|token| image.matches(token).count() > text.matches(token).count())
        });
        let results = self.exchange(form, 1, "", &self.say("tool", RESULT)).contains(RESULT);
        ToolAbilities { syntax, lists, calls, results, images_in_results }
    }

    /// The first form of a call that the template renders in a known syntax, without a stray null.
    fn call_form(&self) -> Option<(Syntax, CallForm)> {
        let result = self.say("tool", RESULT);
        let [first, second] = CALLED_TOOLS;
        let nulls = |text: &str| text.matches("None").count() + text.matches("null").count();
        (0..4).find_map(|choice| {
            let (text_arguments, short_ids) = (choice & 1 != 0, choice & 2 != 0);
            let mut form = CallForm { text_arguments, short_ids, ..CallForm::default() };
            let empty = self.exchange(form, 1, "", &result);
            let null = self.exchange(CallForm { null_content: true, ..form }, 1, "", &result);
            form.null_content = null.contains(first) && nulls(&null) <= nulls(&empty);
            let syntax = syntax::recognise(if form.null_content { &null } else { &empty }, first)?;
            form.parallel = self.exchange(form, 2, "", &result).contains(second);
            form.beside_text = self.exchange(form, 1, ANSWER, &result).contains(first);
            Some((syntax, form))
        })
    }

    /// Renders a question, a message with `text` and `count` calls, and `result` for each call.
    fn exchange(&self, form: CallForm, count: usize, text: &str, result: &Value) -> String {
        let arguments = json!({"key": "value"});
        let arguments = if form.text_arguments { arguments.to_string().into() } else { arguments };
        let mut messages = vec![self.say("user", QUESTION), self.say("assistant", text)];
        let mut calls = Vec::new();
        for (index, name) in CALLED_TOOLS.iter().take(count).enumerate() {
            let id = format!("{}{index}", if form.short_ids { "probe000" } else { "call_" });
            let function = json!({"name": name, "arguments": arguments});
            calls.push(json!({"id": id, "type": "function", "function": function}));
            let mut result = result.clone();
            result["tool_call_id"] = id.into();
            messages.push(result);
        }
        messages[1]["tool_calls"] = calls.into();
        if text.is_empty() && form.null_content {
            messages[1]["content"] = Value::Null;
        }
        self.render(&messages, &[listed_tool()])
    }

    /// What the template puts right after an answer ends one, whatever the model's config says.
    fn end_tokens(&self, syntax: Syntax) -> Vec<u32> {
        let question = self.say("user", QUESTION);
        let messages = [question.clone(), self.say("assistant", ANSWER), question];
        let after_answer = [2, 3].into_iter().find_map(|count| {
            let text = self.render(&messages[..count], &[]);
            self.tokenizer.leading_marker(text.split_once(ANSWER)?.1.trim_start())
        });
        let after_call = syntax.end_token().and_then(|text| self.tokenizer.token_id(text));
        let ends = [after_answer.map(|marker| marker.id), after_call, self.tokenizer.end_token()];
        let mut tokens: Vec<u32> = ends.into_iter().flatten().collect();
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }
}

fn with_parts(role: &str, text: &str, images: usize) -> Value {
    let mut parts = vec![json!({"type": "image"}); images];
    parts.push(json!({"type": "text", "text": text}));
    json!({"role": role, "content": parts})
}

fn listed_tool() -> Value {
    let properties = json!({"key": {"type": "string", "description": "A key."}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["key"]});
    let function = json!({"name": LISTED_TOOL, "description": "A tool.", "parameters": parameters});
    json!({"type": "function", "function": function})
}
