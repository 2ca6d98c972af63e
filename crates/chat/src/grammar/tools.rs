//! The offered tools, as a syntax's grammar holds calls to them.

use serde_json::{Value, json};

use super::lark::{Expression, Lark, Spelling, quoted};
use super::notation::Notation;
use super::relax::{LeftFree, relax};
use super::schema::{self, Unenforceable};
use super::{exact, tolerant};
use crate::Tool;

/// How much of a tool's schema its calls are held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// All of it, or the request is refused.
    Strict,
    /// What a grammar can enforce.
    Lenient,
    NameOnly,
}

pub(crate) struct HeldTool<'a> {
    pub name: &'a str,
    pub hold: Hold,
    pub left_free: LeftFree,
    parameters: Value,
}

pub(crate) enum Arguments {
    Native(String),
    /// For a schema that the syntax's own notation cannot keep. Every parser takes an object.
    Json(String),
}

impl Arguments {
    pub fn expression(self) -> String {
        let (Self::Native(expression) | Self::Json(expression)) = self;
        expression
    }
}

impl<'a> HeldTool<'a> {
    pub fn new(tool: &'a Tool, hold: Hold) -> Self {
        let (mut parameters, left_free) = match hold {
            Hold::Strict => (tool.parameters.clone(), LeftFree::default()),
            Hold::Lenient => relax(&tool.parameters),
            Hold::NameOnly => (json!({"additionalProperties": true}), LeftFree::default()),
        };
        parameters["type"] = "object".into();
        // `{"type": "object"}` takes anything, but no schema at all takes nothing.
        let is_unlisted = !tool.parameters.is_null() && parameters.get("properties").is_none();
        if schema::only_lists_properties(&parameters) && (hold == Hold::Strict || !is_unlisted) {
            parameters["additionalProperties"] = false.into();
        }
        Self { name: &tool.name, hold, left_free, parameters }
    }

    /// The arguments as a JSON object.
    pub fn json(&self, lark: &mut Lark) -> Expression {
        schema::check(&self.parameters)?;
        if self.is_tolerant(lark) {
            let object = tolerant::json(lark, &self.parameters)?;
            return Ok(format!("{} {object}", lark.gap("")));
        }
        lark.json(&self.parameters, self.keywords())
    }

    pub fn arguments(&self, lark: &mut Lark, notation: &Notation) -> Result<Arguments, String> {
        schema::check(&self.parameters)?;
        let native = match self.is_tolerant(lark) {
            true => Some(tolerant::arguments(lark, notation, &self.parameters)?),
            false => exact::arguments(lark, notation, &self.parameters, self.keywords())?,
        };
        native.map_or_else(|| self.json(lark).map(Arguments::Json), |it| Ok(Arguments::Native(it)))
    }

    fn is_tolerant(&self, lark: &Lark) -> bool {
        lark.spelling == Spelling::Tolerant && self.hold != Hold::Strict
    }

    fn keywords(&self) -> Unenforceable {
        if self.hold == Hold::Strict { Unenforceable::Refuse } else { Unenforceable::Ignore }
    }

    fn needs_no_arguments(&self) -> bool {
        self.parameters["required"].as_array().is_none_or(Vec::is_empty)
    }
}

/// A rule for a call of any of `tools`.
pub(crate) fn any_tool(
    lark: &mut Lark,
    tools: &[HeldTool],
    call: impl Fn(&mut Lark, &HeldTool) -> Expression,
) -> Expression {
    let options = tools.iter().map(|tool| {
        call(lark, tool).map_err(|reason| format!("the parameters of {:?}: {reason}", tool.name))
    });
    let options = options.collect::<Result<Vec<_>, _>>()?;
    Ok(lark.rule(&options.join(" | ")))
}

/// `{"name": …, KEY: …}`, which several syntaxes share.
pub(crate) fn json_calls(
    lark: &mut Lark,
    tools: &[HeldTool],
    key: &str,
    may_have_id: bool,
) -> Expression {
    let (tight, space) = (lark.gap(""), lark.gap(" "));
    let label = |key: &str| format!(r#"{} {tight} ":" {space}"#, quoted(&quoted(key)));
    let other_key = if key == "arguments" { "parameters" } else { "arguments" };
    let arguments = lark.tolerate(&label(key), &label(other_key));
    let arguments = lark.rule(&format!(r#""," {space} {arguments}"#));
    let call = any_tool(lark, tools, |lark, tool| {
        let after = if tool.is_tolerant(lark) { &tight } else { "" };
        let rest = format!("{arguments} {} {after}", tool.json(lark)?);
        let rest = if tool.needs_no_arguments() { lark.droppable(&rest) } else { rest };
        Ok(format!("{} {tight} {rest}", quoted(&quoted(tool.name))))
    })?;
    let kind = format!(r#"{} "\"function\"" "," {space}"#, label("type"));
    let kind = lark.tolerate("\"\"", &kind);
    let id = format!(r#""," {space} {} /"[a-zA-Z0-9_-]{{1,64}}"/ {tight} "}}""#, label("id"));
    let end = if may_have_id { lark.tolerate("\"}\"", &id) } else { "\"}\"".into() };
    Ok(format!(r#""{{" {tight} {kind} {} {call} {end}"#, label("name")))
}
