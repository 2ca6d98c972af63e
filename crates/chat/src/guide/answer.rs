//! Writes the grammar that a plan calls for.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use crate::grammar::schema::{self, Unenforceable};
use crate::grammar::{
    ANY_TEXT, Expression, HeldTool, Lark, Spelling, Vocabulary, gbnf, quoted, relax,
};
use crate::plan::{Plan, Start};
use crate::syntax::harmony;
use crate::{Error, OutputFormat, Result};

/// Enough for any real turn, and an end for a model that repeats itself.
const MAX_CALLS: usize = 32;
/// The name under which a request's own grammar is included.
const INCLUDED: &str = "included";

/// The request's field that a fault of the whole grammar is blamed on.
pub(super) fn field(plan: &Plan) -> &'static str {
    if plan.must_call || plan.format.is_none() { "tools" } else { "response_format" }
}

pub(super) fn grammar(
    plan: &Plan,
    tools: &[HeldTool],
    vocabulary: &Vocabulary,
) -> Result<TopLevelGrammar> {
    if plan.is_enforced() {
        return whole_reply(plan, tools, vocabulary);
    }
    // One call, from where it opens. The token that ends it may go on into free text.
    let mut lark = Lark::new(vocabulary, Spelling::Tolerant);
    let call = plan.syntax.grammar(&mut lark, tools);
    let text = call.and_then(|call| lark.finish(&format!("{call} {ANY_TEXT}")));
    text.map(TopLevelGrammar::from_lark).map_err(|reason| Error::request("tools", reason))
}

/// Thinking is left out: one token that no model has stands for all of it, up to and including
/// the closing marker.
fn whole_reply(
    plan: &Plan,
    tools: &[HeldTool],
    vocabulary: &Vocabulary,
) -> Result<TopLevelGrammar> {
    let refuse = |reason| Error::request(field(plan), reason);
    let mut lark = Lark::new(vocabulary, Spelling::Exact);
    let has_channels = plan.syntax.has_channels();
    let (mut answers, mut included) = (Vec::new(), None);
    if let Some(format) = plan.format.as_ref().filter(|_| !plan.must_call) {
        let header = lark.literal(if has_channels { harmony::ANSWER } else { "" });
        let body = formatted(&mut lark, format, &mut included).map_err(refuse)?;
        answers.push(format!("{header} {body}"));
    }
    if !tools.is_empty() {
        answers.push(calls(&mut lark, plan, tools).map_err(|why| Error::request("tools", why))?);
    }
    let answer = lark.rule(&answers.join(" | "));

    let gap = if has_channels { lark.literal(harmony::NEXT_MESSAGE) } else { r"/\n{1,2}/?".into() };
    let thought = format!("<[{}]> {gap}", vocabulary.thought_token());
    let start = match (plan.start, plan.thinking) {
        (Start::Thinking | Start::MidThinking, _) => format!("{thought} {answer}"),
        (Start::Turn, Some(markers)) => {
            // GLM-4.5 puts a line break before its marker.
            let open = format!("\"\\n\"? {}", lark.literal(markers.open));
            format!("({open} {thought})? {answer}")
        }
        _ => answer,
    };
    let mut grammar = TopLevelGrammar::from_lark(lark.finish(&start).map_err(refuse)?);
    if let Some(text) = included {
        let included = GrammarWithLexer::from_lark(text);
        grammar.grammars.push(GrammarWithLexer { name: Some(INCLUDED.into()), ..included });
    }
    Ok(grammar)
}

fn calls(lark: &mut Lark, plan: &Plan, tools: &[HeldTool]) -> Expression {
    let (call, framing) = (plan.syntax.grammar(lark, tools)?, plan.syntax.framing());
    let call = lark.rule(&call);
    let more = framing.between.filter(|_| !plan.single_call).map_or(String::new(), |between| {
        format!("({} {call}){{0,{}}}", lark.literal(&between), MAX_CALLS - 1)
    });
    let [before, after] = [framing.before_first, framing.after_last].map(|it| lark.literal(&it));
    Ok(format!("{before} {call} {more} {after}"))
}

/// A grammar of the request's own goes to `included`.
fn formatted(lark: &mut Lark, format: &OutputFormat, included: &mut Option<String>) -> Expression {
    let grammar = match format {
        OutputFormat::JsonObject => {
            return lark.json(&json!({"type": "object"}), Unenforceable::Refuse);
        }
        OutputFormat::JsonSchema(schema) => return lark.json(schema, Unenforceable::Refuse),
        OutputFormat::LenientJsonSchema(schema) => {
            let (schema, left_free) = relax(schema);
            if !left_free.is_empty() {
                tracing::info!("left free in the schema of a reply: {left_free}");
            }
            return lark.json(&schema, Unenforceable::Ignore);
        }
        OutputFormat::Regex(pattern) => {
            // As in a schema's patterns, `\d` and `\w` are ASCII and not all of Unicode.
            return Ok(lark.rule(&format!("/{}/", llguidance::regex_to_lark(pattern, "dw"))));
        }
        OutputFormat::Choice(choices) if choices.is_empty() => {
            return Err("it has no choices".into());
        }
        OutputFormat::Choice(choices) => {
            // As one terminal, any number of choices is one item to the parser.
            let choices: Vec<String> = choices.iter().map(|choice| quoted(choice)).collect();
            return Ok(lark.terminal(&choices.join(" | ")));
        }
        OutputFormat::Gbnf(grammar) => {
            lark.check_size(grammar.len())?;
            gbnf::to_lark(grammar)?
        }
        OutputFormat::Lark(grammar) => {
            lark.check_size(grammar.len())?;
            for inline in grammar.split("%json").skip(1) {
                let mut values = serde_json::Deserializer::from_str(inline).into_iter::<Value>();
                values.next().and_then(|value| value.ok()).iter().try_for_each(schema::check)?;
            }
            grammar.clone()
        }
    };
    *included = Some(grammar);
    Ok(format!("@{INCLUDED}"))
}
