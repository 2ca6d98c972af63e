//! The ways in which model families write thinking and tool calls. Each syntax has one file, with
//! its parser and its grammar side by side, and a place in [`ALL`].

mod call_syntax;
mod deepseek;
mod gemma;
mod glm;
pub(crate) mod harmony;
mod hermes;
mod json_list;
mod llama;
mod minimax;
mod mistral;
mod python;
mod qwen_xml;
mod thinking;

pub(crate) use call_syntax::CallSyntax;
use call_syntax::Sample;
pub(crate) use harmony::Harmony;
pub(crate) use hermes::Hermes;
pub(crate) use json_list::JsonList;
pub(crate) use python::Python;
pub(crate) use thinking::ThinkingMarkers;

pub(crate) type Syntax = &'static dyn CallSyntax;

/// A template has the first of these that it shows.
const ALL: [Syntax; 16] = [
    &Harmony,
    &qwen_xml::QwenXml,
    &glm::Glm::COMPACT,
    &glm::Glm::ON_LINES,
    &Hermes,
    &gemma::Gemma,
    &mistral::Mistral::List,
    &mistral::Mistral::NamedWithId,
    &mistral::Mistral::Named,
    &deepseek::DeepSeek { is_fenced: true },
    &deepseek::DeepSeek { is_fenced: false },
    &Python,
    &minimax::MiniMax,
    &JsonList::NEMOTRON,
    &JsonList::GRANITE,
    &llama::Llama,
];

/// The syntax in which a template has rendered a call of the tool `name`.
pub(crate) fn recognise(text: &str, name: &str) -> Option<Syntax> {
    let sample = Sample { text, compact: text.split_whitespace().collect(), name };
    ALL.into_iter().find(|syntax| syntax.is_shown_by(&sample))
}

/// The syntaxes that open with the same marker as `own`. Models mix them up.
pub(crate) fn relatives(own: Syntax) -> impl Iterator<Item = Syntax> {
    let is_other = move |other: &Syntax| other.unmarked_start("") != own.unmarked_start("");
    ALL.into_iter().filter(move |other| other.opening() == own.opening()).filter(is_other)
}

/// Whether some family writes this tag around its thinking or its calls.
pub(crate) fn is_reply_tag(text: &str) -> bool {
    ALL.iter().any(|syntax| syntax.markers().contains(&text))
        || ThinkingMarkers::TAGS.iter().any(|tags| [tags.open, tags.close].contains(&text))
}
