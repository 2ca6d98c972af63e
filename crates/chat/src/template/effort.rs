//! Fits a request's wishes about thinking to those that a template takes.

use serde_json::{Map, Value};

use super::jinja::{Inputs, Jinja};
use crate::syntax::Syntax;

const EFFORT: &str = "reasoning_effort";
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
/// Least first.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Clone, Debug)]
pub(super) struct Efforts {
    /// The places in [`LEVELS`] of those that the template takes while it thinks.
    taken: Vec<usize>,
    /// Whether it refuses to have thinking switched off.
    pub always_thinks: bool,
    /// Whether it takes the effort `none` beside that switch.
    takes_none: bool,
}

impl Efforts {
    pub fn probe(jinja: &Jinja, question: Value, syntax: Syntax) -> Self {
        let renders = |thinks: Option<bool>, effort: Option<&str>| {
            let mut variables = Map::new();
            variables
                .extend(thinks.iter().flat_map(|&on| SWITCHES.map(|it| (it.into(), on.into()))));
            variables.extend(effort.map(|effort| (EFFORT.into(), effort.into())));
            let messages = vec![question.clone()];
            jinja
                .render(&Inputs { messages, tools: Vec::new(), variables, generation_prompt: true })
                .is_ok()
        };
        // gpt-oss's template takes anything, but the model knows three levels and always thinks.
        let is_known = |level: &str| !syntax.has_channels() || LEVELS[2..=4].contains(&level);
        let is_taken =
            |&level: &usize| is_known(LEVELS[level]) && renders(Some(true), Some(LEVELS[level]));
        Self {
            taken: (1..LEVELS.len()).filter(is_taken).collect(),
            always_thinks: syntax.has_channels()
                || renders(None, None) && !renders(Some(false), None),
            takes_none: renders(Some(false), Some(LEVELS[0])),
        }
    }

    /// Changes only what the template would refuse. Between two levels, the higher is taken.
    pub fn fit(&self, variables: &mut Map<String, Value>) {
        let is_off = |variables: &Map<_, _>, switch: &str| {
            variables.get(switch) == Some(&Value::Bool(false))
        };
        if self.always_thinks && SWITCHES.iter().any(|switch| is_off(variables, switch)) {
            variables.extend(SWITCHES.map(|switch| (switch.into(), true.into())));
            variables.entry(EFFORT).or_insert(LEVELS[0].into());
        }
        let asked =
            variables.get(EFFORT).and_then(|asked| LEVELS.iter().position(|it| asked == it));
        let Some(asked) =
            asked.filter(|&asked| asked > 0 || self.always_thinks || !self.takes_none)
        else {
            return;
        };
        match self.taken.iter().rev().min_by_key(|level| level.abs_diff(asked)) {
            Some(&nearest) => variables.insert(EFFORT.into(), LEVELS[nearest].into()),
            None => variables.shift_remove(EFFORT),
        };
    }
}
