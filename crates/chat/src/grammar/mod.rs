//! What the grammars of all tool syntaxes and output formats are built from.

mod exact;
pub(crate) mod gbnf;
mod lark;
mod notation;
mod relax;
pub(crate) mod schema;
mod tolerant;
mod tools;
mod vocabulary;

pub(crate) use lark::{ANY_TEXT, Expression, Lark, Spelling, quoted};
pub(crate) use notation::{Keywords, Notation};
pub(crate) use relax::relax;
pub(crate) use tools::{Arguments, HeldTool, Hold, any_tool, json_calls};
pub(crate) use vocabulary::Vocabulary;
