//! The grammar of tool calls, in each family's syntax.

use serde_json::{Map, Value, json};

use super::lark::{ANY_TEXT, Lark, quoted};
use super::schema::{self, DEFINITIONS, Unenforceable, has_only};
use crate::reply::{Plan, is_bare_key};
use crate::syntax::{CallSyntax, deepseek, gemma, glm, harmony, mistral, python, tags, xml};
use crate::types::Types;
use crate::{Error, Tool};

type Expression = Result<String, String>;

/// Enough for any real turn, and an end for a model that repeats itself.
const MAX_CALLS: usize = 32;

/// How a syntax other than JSON writes one argument.
struct Layout {
    /// Around the key.
    key: [String; 2],
    /// Around a string that is written as it is; `None` if strings are written as in JSON.
    string: Option<[&'static str; 2]>,
    /// After any other value.
    value_end: &'static str,
    /// After a string or a value.
    end: &'static str,
    separator: &'static str,
}

impl Layout {
    fn of(syntax: CallSyntax) -> Option<Self> {
        let (key, string, value_end, end, separator) = match syntax {
            CallSyntax::QwenXml => {
                let close = "\n</parameter>";
                ([xml::PARAMETER.into(), ">\n".into()], Some(["", close]), close, "\n", "")
            }
            CallSyntax::Glm { line_breaks } => {
                let gap = if line_breaks { "\n" } else { "" };
                let key = [glm::KEY.into(), format!("{}{gap}{}", glm::KEY_END, glm::VALUE)];
                (key, Some(["", glm::VALUE_END]), glm::VALUE_END, gap, "")
            }
            CallSyntax::Gemma => {
                ([String::new(), ":".into()], Some([gemma::QUOTE; 2]), "", "", ",")
            }
            CallSyntax::Python => ([String::new(), "=".into()], None, "", "", ", "),
            _ => return None,
        };
        Some(Self { key, string, value_end, end, separator })
    }
}

/// An expression for one call, or for several, and for text before them, as the plan allows.
pub(super) fn expression(lark: &mut Lark, plan: &Plan) -> crate::Result<String> {
    let mut options = Vec::new();
    for tool in &plan.tools {
        let is_held = tool.strict || !plan.has_free_text();
        let parameters = if is_held { parameters(tool) } else { outline(tool) };
        options.push(call(lark, plan.syntax, tool, &parameters).map_err(|reason| {
            Error::request("tools", format!("the parameters of {:?}: {reason}", tool.name))
        })?);
    }
    let call = lark.rule(&options.join(" | "));
    let marker = plan.syntax.opening();
    let opening = if plan.has_free_text() {
        let text = lark.free_text(plan);
        lark.text_then(&text, marker)
    } else {
        lark.literal(marker)
    };
    let (open, separator, close): (_, String, String) = match plan.syntax {
        // These models make one call in a turn.
        CallSyntax::Llama if plan.has_free_text() => return Ok(format!("({opening})? {call}")),
        CallSyntax::Llama | CallSyntax::Harmony => return Ok(call),
        CallSyntax::MistralList => ("[", ", ".into(), "]".into()),
        CallSyntax::DeepSeek { fenced } => {
            ("", if fenced { "\n" } else { "" }.into(), deepseek::CALLS_END.into())
        }
        CallSyntax::Python => ("[", ", ".into(), format!("]{}", python::CALLS_END)),
        CallSyntax::Hermes | CallSyntax::QwenXml | CallSyntax::Glm { line_breaks: true } => {
            ("", format!("\n{marker}"), String::new())
        }
        _ => ("", marker.into(), String::new()),
    };
    let [open, separator, close] = [open, &separator, &close].map(|text| lark.literal(text));
    let more = if plan.single_call {
        String::new()
    } else {
        format!("({separator} {call}){{0,{}}}", MAX_CALLS - 1)
    };
    Ok(format!("{opening} {open} {call} {more} {close}"))
}

/// One call, without the syntax's opening marker.
fn call(lark: &mut Lark, syntax: CallSyntax, tool: &Tool, parameters: &Value) -> Expression {
    let name = &tool.name;
    schema::check(parameters)?;
    let keywords = if tool.strict { Unenforceable::Refuse } else { Unenforceable::Ignore };
    let native = native_arguments(lark, syntax, parameters, keywords)?;
    // The parser takes a JSON object in every syntax, for schemas that the native form cannot keep.
    let pick = |native_text, json_text| if native.is_some() { native_text } else { json_text };
    let object = |key: &str| format!("{{\"name\": \"{name}\", \"{key}\": ");
    let (open, close) = match syntax {
        CallSyntax::Hermes => {
            (format!("\n{}", object("arguments")), format!("}}\n{}", tags::CALL_END))
        }
        CallSyntax::Llama => (object("parameters"), "}".into()),
        CallSyntax::MistralList => (object("arguments"), "}".into()),
        CallSyntax::Mistral { .. } => (name.clone(), String::new()),
        CallSyntax::QwenXml => (
            format!("\n{}{name}>\n", xml::FUNCTION),
            format!("{}{}\n{}", pick("", "\n"), xml::FUNCTION_END, tags::CALL_END),
        ),
        CallSyntax::Glm { line_breaks } => {
            let gap = if line_breaks { "\n" } else { "" };
            (format!("{name}{gap}"), tags::CALL_END.into())
        }
        CallSyntax::Gemma => (
            format!("call:{name}{}", pick("{", "")),
            format!("{}{}", pick("}", ""), gemma::CALL_END),
        ),
        CallSyntax::DeepSeek { fenced: true } => (
            format!("{}function{}{name}\n```json\n", deepseek::CALL, deepseek::SEPARATOR),
            format!("\n```{}", deepseek::CALL_END),
        ),
        CallSyntax::DeepSeek { fenced: false } => {
            (format!("{}{name}{}", deepseek::CALL, deepseek::SEPARATOR), deepseek::CALL_END.into())
        }
        CallSyntax::Python => (format!("{name}({}", pick("", "**")), ")".into()),
        CallSyntax::Harmony => {
            use harmony::{CHANNEL, CONSTRAIN, MESSAGE};
            let header =
                format!("{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}");
            (header, String::new())
        }
    };
    let mut open = lark.literal(&open);
    if let CallSyntax::Mistral { ids } = syntax {
        if ids {
            open += &format!(" {} /[a-zA-Z0-9]{{9}}/", lark.literal(mistral::ID));
        }
        open += &format!(" {}", lark.literal(mistral::ARGUMENTS));
    }
    let arguments = match native {
        Some(native) => native,
        None => lark.json(parameters, keywords)?,
    };
    Ok(format!("{open} {arguments} {}", lark.literal(&close)))
}

/// A tool's schema, held to an object and, where it lists its arguments, to those.
fn parameters(tool: &Tool) -> Value {
    let mut schema = tool.parameters.clone();
    schema["type"] = "object".into();
    if schema::only_lists_properties(&schema) {
        schema["additionalProperties"] = false.into();
    }
    schema
}

/// Only the names of a tool's arguments, and which are strings. Nothing else in the schema of a tool
/// that merely stands beside a strict one can then get a request refused.
fn outline(tool: &Tool) -> Value {
    let Some(listed) = tool.parameters["properties"].as_object() else {
        return json!({"type": "object"});
    };
    let property = |key: &String| {
        let is_string = Types::of_argument(&tool.parameters, key) == Types::STRING;
        (key.clone(), if is_string { json!({"type": "string"}) } else { json!({}) })
    };
    let properties: Map<_, _> = listed.keys().map(property).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// The arguments in a syntax's own notation; `None` if that is JSON or cannot keep the schema.
fn native_arguments(
    lark: &mut Lark,
    syntax: CallSyntax,
    parameters: &Value,
    keywords: Unenforceable,
) -> Result<Option<String>, String> {
    let plain = ["type", "properties", "required", "additionalProperties"];
    let is_plain = has_only(parameters, &plain)
        && parameters["additionalProperties"] == false
        && !refers_past_definitions(parameters);
    let Some(layout) = Layout::of(syntax).filter(|_| is_plain) else { return Ok(None) };

    let mut properties: Vec<_> =
        parameters["properties"].as_object().into_iter().flatten().collect();
    if syntax == CallSyntax::Gemma {
        properties.sort_by_key(|(key, _)| key.to_lowercase());
    }
    let required = parameters["required"].as_array().map_or(&[][..], Vec::as_slice);
    if !required.iter().all(|name| properties.iter().any(|(key, _)| name == *key)) {
        return Ok(None);
    }
    // Built from the last argument back: what may come first, and what may follow an argument.
    let (mut first, mut following) = (quoted(""), quoted(""));
    for (key, schema) in properties.into_iter().rev() {
        let value = value(lark, &layout, schema, parameters, keywords)?;
        let Some(value) = value.filter(|_| is_bare_key(key)) else { return Ok(None) };
        let [before, after] = &layout.key;
        let label = lark.literal(&format!("{before}{key}{after}"));
        let from_here = lark.rule(&format!("{label} {value} {} {following}", quoted(layout.end)));
        let after_another = format!("{} {from_here}", quoted(layout.separator));
        (first, following) = if required.iter().any(|name| name == key) {
            (from_here, lark.rule(&after_another))
        } else {
            let first = lark.rule(&format!("{from_here} | {first}"));
            (first, lark.rule(&format!("{after_another} | {following}")))
        };
    }
    Ok(Some(first))
}

/// Whether a reference would point elsewhere once an argument's schema stands alone.
fn refers_past_definitions(schema: &Value) -> bool {
    let is_definition = |target: &str| {
        DEFINITIONS.iter().any(|section| target.starts_with(&format!("#/{section}/")))
    };
    match schema {
        Value::Array(items) => items.iter().any(refers_past_definitions),
        Value::Object(members) => {
            schema["$ref"].as_str().is_some_and(|target| !is_definition(target))
                || members.values().any(refers_past_definitions)
        }
        _ => false,
    }
}

fn value(
    lark: &mut Lark,
    layout: &Layout,
    schema: &Value,
    parameters: &Value,
    keywords: Unenforceable,
) -> Result<Option<String>, String> {
    if !schema.is_object() {
        return Ok(None);
    }
    match (Types::of(schema, parameters), layout.string) {
        (Types::STRING, Some(marks)) => Ok(bare_string(lark, schema, marks)),
        (Types::BOOLEAN, None) if has_only(schema, &["type"]) => {
            Ok(Some(r#"("True" | "False")"#.into()))
        }
        _ => {
            let mut alone = schema.clone();
            for section in DEFINITIONS {
                if let Some(definitions) = parameters.get(section) {
                    alone[section] = json!(definitions);
                }
            }
            let json = lark.json(&alone, keywords)?;
            Ok(Some(format!("{json} {}", lark.literal(layout.value_end))))
        }
    }
}

/// A string without escapes: any text, or one of an `enum`.
fn bare_string(lark: &mut Lark, schema: &Value, marks: [&str; 2]) -> Option<String> {
    let [open, close] = marks;
    if !has_only(schema, &["type", "enum"]) {
        return None;
    }
    let Some(options) = schema.get("enum") else {
        return Some(format!("{} {}", lark.literal(open), lark.text_then(ANY_TEXT, close)));
    };
    let options: Vec<String> =
        options.as_array()?.iter().filter_map(Value::as_str).map(quoted).collect();
    let (open, close) = (lark.literal(open), lark.literal(close));
    (!options.is_empty()).then(|| format!("{open} ({}) {close}", options.join(" | ")))
}
