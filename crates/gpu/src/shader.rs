//! Turns a kernel's template and its constants into WGSL.

use crate::registry::Optional;
use kiln_program::turbo::SIGMA_TRIALS;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};
use std::collections::{BTreeMap, BTreeSet};

macro_rules! sources {
    ($($name:literal)*) => {
        [$((concat!($name, ".wgsl"), include_str!(concat!("../kernels/", $name, ".wgsl"))),)*]
    };
}

pub const SOURCES: &[(&str, &str)] = &sources! {
    "attention" "carry" "chunked_delta" "combine" "convolution" "delta" "elementwise" "embed"
    "finish_matmul" "include/delta_inputs"
    "formats/affine" "formats/codebook" "formats/float" "formats/ggml" "formats/half_runs"
    "formats/microscaled" "gather_rows" "group_experts"
    "half_matvec" "include/activation" "include/cache" "include/cache_read" "include/cache_write"
    "include/heads" "include/linear_input" "include/linear_output" "include/loops"
    "include/matvec_rows" "include/prelude" "include/reduce" "include/step" "include/tiles"
    "include/visibility" "include/weights" "matmul" "matvec" "merge_attention" "norm" "pack"
    "peak_copy" "peak_multiply" "pick" "route" "row_attention" "save_tentative" "splice_media"
    "store_kv" "store_media" "tally" "scan" "store_index" "index_scores" "select_groups"
    "include/index" "include/ngrams" "merge_streams" "spread_streams"
    "include/matvec_sums" "tile_matvec" "save_delta"
};

/// Known when a kernel is compiled. Templates see it by name; WGSL sees numbers in upper case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Flag,
    Number(usize),
    FloatBits(u32),
    Text(&'static str),
    Levels(&'static [i8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub name: &'static str,
    pub access: Access,
    /// The WGSL type of the array's elements.
    pub element: &'static str,
}

/// Everything that decides a pipeline. Sizes are arguments where they can be, so that few are needed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    pub kernel: &'static str,
    pub constants: BTreeMap<String, Constant>,
    pub bindings: Vec<Binding>,
    /// Names and WGSL types.
    pub arguments: Vec<(String, &'static str)>,
    /// Activations that it reads through `NAME_at(row, column)`.
    pub operands: Vec<&'static str>,
    /// Small weights that it reads through `NAME_at(index)`.
    pub vectors: Vec<String>,
    pub relies_on: BTreeSet<Optional>,
}

impl Variant {
    /// The constants that tell it from other variants of its kernel.
    pub fn summary(&self) -> String {
        let bound = |name: &str| self.bindings.iter().any(|binding| binding.name == name);
        let words = self.constants.iter().filter_map(|(name, constant)| match constant {
            Constant::Flag if !bound(name) || self.operands.contains(&name.as_str()) => {
                Some(name.clone())
            }
            Constant::Number(number) => Some(format!("{name}={number}")),
            Constant::Text(text) => Some(format!("{name}={text}")),
            _ => None,
        });
        words.collect::<Vec<_>>().join(" ")
    }
}

pub struct Templates(Environment<'static>);

impl Templates {
    /// `sources` are file names and their text, as in [`SOURCES`].
    pub fn new(sources: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the default delimiters are valid"));
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        for (name, source) in sources {
            environment.add_template_owned(name, source).expect("the kernels' templates parse");
        }
        environment.add_global("sigma_trials", list(SIGMA_TRIALS.map(|trial| trial.to_string())));
        Self(environment)
    }

    pub fn render(&self, variant: &Variant) -> Result<String, String> {
        // Globals, because imported macros do not see a template's context.
        let mut environment = self.0.clone();
        let mut literals = Vec::new();
        for (name, &constant) in &variant.constants {
            let (value, literal): (Value, _) = match constant {
                Constant::Flag => (true.into(), None),
                Constant::Number(number) => (number.into(), Some(format!("{number}u"))),
                Constant::FloatBits(bits) => {
                    (true.into(), Some(format!("{:e}f", f32::from_bits(bits))))
                }
                Constant::Text(text) => (text.into(), None),
                Constant::Levels(levels) => (list(levels.iter().map(|&l| i64::from(l))), None),
            };
            environment.add_global(name.clone(), value);
            literals.extend(literal.map(|literal| list([name.clone(), literal])));
        }
        let bindings = variant.bindings.iter().map(|binding| {
            let access = if binding.access == Access::Read { "read" } else { "read_write" };
            list([binding.name, access, binding.element])
        });
        let arguments = variant.arguments.iter().map(|(name, kind)| list([name.as_str(), kind]));
        environment.add_global("literals", list(literals));
        environment.add_global("bindings", list(bindings));
        environment.add_global("arguments", list(arguments));
        environment.add_global("operands", list(variant.operands.iter().copied()));
        environment.add_global("vector_names", list(&variant.vectors));
        let render = |name: &str| {
            let text = environment.get_template(name).and_then(|template| template.render(()));
            text.map_err(|error| format!("{error:#}"))
        };
        Ok(render("include/prelude.wgsl")? + "\n" + &render(&format!("{}.wgsl", variant.kernel))?)
    }
}

impl Default for Templates {
    fn default() -> Self {
        Self::new(SOURCES.iter().map(|&(name, source)| (name, source.to_owned())))
    }
}

fn list<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Value {
    items.into_iter().collect()
}
