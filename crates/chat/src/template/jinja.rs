//! Runs a Jinja template in the surroundings that transformers gives it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::{Map, Value as Json};

use crate::Tokenizer;
use crate::dumps::{self, to_list, to_value};
use crate::watch::WatchedText;

const NAME: &str = "chat template";
/// Instructions for one rendering. Some templates take quadratic time in the number of messages.
const FUEL: u64 = 100_000_000;

#[derive(Debug)]
pub(super) struct Jinja(Environment<'static>);

/// What a template is given.
#[derive(Clone, Debug, Default)]
pub(super) struct Inputs {
    pub messages: Vec<Json>,
    pub tools: Vec<Json>,
    pub variables: Map<String, Json>,
    pub generation_prompt: bool,
}

impl Jinja {
    pub fn compile(source: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        // Debug information would copy the conversation into error messages.
        environment.set_debug(false);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", dumps::tojson);
        // These differ from Jinja's in minijinja, and real templates depend on the difference.
        environment.add_test("iterable", is_collection);
        environment.add_test("sequence", is_collection);
        environment.add_filter("string", dumps::python_str);
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_global("documents", ());
        for (name, text) in tokenizer.named_tokens() {
            environment.add_global(name.clone(), text);
        }
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }

    pub fn render(&self, inputs: &Inputs) -> Result<String, Error> {
        let tools = (!inputs.tools.is_empty()).then(|| to_list(&inputs.tools));
        let fixed = [
            ("messages", to_list(&inputs.messages)),
            ("tools", tools.into()),
            ("add_generation_prompt", inputs.generation_prompt.into()),
        ];
        let variables = inputs.variables.iter().map(|(name, value)| (&**name, to_value(value)));
        let (context, mut text) =
            (Value::from_pairs(variables.chain(fixed)), WatchedText::default());
        self.0.get_template(NAME)?.render_captured_to(context, &mut text)?;
        Ok(text.into_string())
    }
}

/// The local time, in the notation of C's `strftime`.
fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

/// `{% generation %}` marks the text that training scores, and renders as its body.
fn without_generation_tags(source: &str) -> String {
    let pieces = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").filter(|_| index > 0).map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+', ' ']) {
            "generation" => piece.replacen("generation", "with", 1),
            "endgeneration" => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.to_owned(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}
