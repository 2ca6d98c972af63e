//! Maps the names that the model sees back to the client's tools.

use std::collections::HashMap;

use kiln::Tool;

use super::kinds::ToolKind;
use crate::error::Result;
use crate::json::Object;
use crate::request::note_skipped;

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Identity {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
}

#[derive(Default)]
pub struct Toolbox(HashMap<String, Identity>);

impl Toolbox {
    /// The functions that `tool` stands for: none, if it is of a kind that OpenAI runs itself.
    pub fn add(&mut self, tool: &Object, namespace: Option<&str>) -> Result<Vec<Tool>> {
        let type_name = tool.required("type")?;
        if type_name == "namespace" {
            let (name, members): (_, Vec<Object>) =
                (tool.required("name")?, tool.required("tools")?);
            let functions = members.iter().map(|member| self.add(member, Some(name)));
            return Ok(functions.collect::<Result<Vec<_>>>()?.concat());
        }
        let Some(kind) = ToolKind::of_tool(tool)? else {
            note_skipped("tool", type_name);
            return Ok(Vec::new());
        };
        let mut function = kind.function(tool)?;
        let name = function.name;
        function.name = qualified(namespace, &name);
        let namespace = namespace.map(String::from);
        self.0.insert(function.name.clone(), Identity { name, namespace, kind });
        Ok(vec![function])
    }

    pub fn identify(&self, name: &str) -> Identity {
        let unknown = || Identity { name: name.into(), namespace: None, kind: ToolKind::Function };
        self.0.get(name).cloned().unwrap_or_else(unknown)
    }
}

pub fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}
