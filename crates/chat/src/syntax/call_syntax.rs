//! What a tool syntax has to say of itself.

use std::fmt::Debug;
use std::pin::Pin;

use serde_json::{Value, json};

use crate::grammar::{Expression, HeldTool, Lark};
use crate::parse::{Calls, Parsed};

pub(crate) type Reading<'a> = Pin<Box<dyn Future<Output = Parsed> + Send + Sync + 'a>>;

/// A call as a template has rendered it.
pub(crate) struct Sample<'a> {
    pub text: &'a str,
    /// Without any white space.
    pub compact: String,
    /// The tool that it calls.
    pub name: &'a str,
}

impl Sample<'_> {
    /// Whether the compact text has these pieces in a row.
    pub fn has(&self, pieces: &[&str]) -> bool {
        self.compact.contains(&pieces.concat())
    }
}

/// The text around the bodies of a reply's calls, when a grammar has to write all of it.
#[derive(Default)]
pub(crate) struct Framing {
    pub before_first: String,
    /// `None` for models that make one call in a turn.
    pub between: Option<String>,
    pub after_last: String,
}

/// How a model family writes a call.
pub(crate) trait CallSyntax: Debug + Sync {
    fn is_shown_by(&self, sample: &Sample) -> bool;

    /// Every marker that the parser has to see. The first opens a call, or a group of calls.
    fn markers(&self) -> &'static [&'static str];

    fn opening(&self) -> &'static str {
        self.markers()[0]
    }

    /// The markers that inside a value would only be a slip, which a grammar prevents.
    fn barred_in_values(&self) -> &'static [&'static str] {
        self.markers()
    }

    /// How a call of the tool `name` starts when the model has dropped the opening marker.
    fn unmarked_start(&self, name: &str) -> String;

    /// Whether the model is trained to leave the marker out when a call is its whole reply.
    fn is_marker_optional(&self) -> bool {
        false
    }

    /// Whether a reply is a series of messages, each with a header that says what it is.
    fn has_channels(&self) -> bool {
        false
    }

    /// The token with which a model waits for results, where that is not its usual end token.
    fn end_token(&self) -> Option<&'static str> {
        None
    }

    /// Reads a call, or a group of calls, after the opening marker.
    fn read<'a>(&'a self, calls: &'a mut Calls<'_>) -> Reading<'a>;

    /// The grammar of one call, from where the parser opens its body to the end of its arguments.
    fn grammar(&self, lark: &mut Lark, tools: &[HeldTool]) -> Expression;

    fn framing(&self) -> Framing;

    /// Writes calls, each a name and its arguments, for a template that renders none. `None` if a
    /// model of this syntax would not learn it from a description.
    fn write(&self, _calls: &[(&str, Value)]) -> Option<String> {
        None
    }
}

/// Hermes' tags, which Qwen's XML and GLM use too.
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const CALL_END: &str = "</tool_call>";

pub(super) fn json_call(name: &str, arguments: &Value) -> Value {
    json!({"name": name, "arguments": arguments})
}
