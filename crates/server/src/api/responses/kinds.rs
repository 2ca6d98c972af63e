//! Responses' kinds of tool that the client runs. The model sees each as a plain function, and
//! its calls and their results are translated to and from the items of that kind.

use kiln::Tool;
use serde_json::{Value, json};

use crate::error::Result;
use crate::json::{Field, Object};
use crate::request::{custom_arguments, custom_input, custom_tool, function_tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    Custom,
    Shell,
    LocalShell,
    ApplyPatch,
    ToolSearch,
}

const PATCH_FORMAT: &str = "For create_file, every line of the file after a `+`. For update_file, \
    hunks that each start with a line `@@`, and then lines after a space (unchanged), `-` \
    (removed) or `+` (added).";

impl ToolKind {
    const ALL: [Self; 6] = [
        Self::Function,
        Self::Custom,
        Self::Shell,
        Self::LocalShell,
        Self::ApplyPatch,
        Self::ToolSearch,
    ];

    /// Its `type` as a tool, as a call and as a result, and the start of a call's id.
    fn names(self) -> [&'static str; 4] {
        match self {
            Self::Function => ["function", "function_call", "function_call_output", "fc_"],
            Self::Custom => ["custom", "custom_tool_call", "custom_tool_call_output", "ctc_"],
            Self::Shell => ["shell", "shell_call", "shell_call_output", "sh_"],
            Self::LocalShell => {
                ["local_shell", "local_shell_call", "local_shell_call_output", "lsh_"]
            }
            Self::ApplyPatch => {
                ["apply_patch", "apply_patch_call", "apply_patch_call_output", "apc_"]
            }
            Self::ToolSearch => ["tool_search", "tool_search_call", "tool_search_output", "ts_"],
        }
    }

    /// `None` for a tool that OpenAI would run itself.
    pub fn of_tool(tool: &Object) -> Result<Option<Self>> {
        let name: &str = tool.required("type")?;
        let environment = tool.map.get("environment").and_then(|it| it["type"].as_str());
        let runs_here = |kind: &Self| match kind {
            Self::Shell => environment.is_none_or(|place| place == "local"),
            Self::ToolSearch => tool.map.get("execution").is_some_and(|place| place == "client"),
            _ => true,
        };
        Ok(Self::ALL.into_iter().find(|kind| kind.names()[0] == name).filter(runs_here))
    }

    pub fn of_call(item_type: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.names()[1] == item_type)
    }

    pub fn of_result(item_type: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.names()[2] == item_type)
    }

    /// The name of the one tool of this kind; `None` if each has its own.
    pub fn fixed_name(self) -> Option<&'static str> {
        (!matches!(self, Self::Function | Self::Custom)).then(|| self.names()[0])
    }

    pub fn function(self, tool: &Object) -> Result<Tool> {
        let field =
            |kind: &str, description: &str| json!({"type": kind, "description": description});
        let strings = |description: &str| json!({"type": "array", "items": {"type": "string"}, "description": description});
        let timeout = field("integer", "The most milliseconds to wait.");
        let (description, properties, required) = match self {
            Self::Function => return function_tool(tool, "parameters"),
            Self::Custom => return custom_tool(tool),
            Self::Shell => (
                "Runs shell commands, and returns their output.",
                json!({"commands": strings("Command lines, run in turn."), "timeout_ms": timeout}),
                json!(["commands"]),
            ),
            Self::LocalShell => (
                "Runs a program, and returns its output.",
                json!({
                    "command": strings("The program, and then its arguments."),
                    "working_directory": field("string", "Where to run it."),
                    "timeout_ms": timeout,
                }),
                json!(["command"]),
            ),
            Self::ApplyPatch => (
                "Creates, changes or deletes one file.",
                json!({
                    "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
                    "path": field("string", "The file."),
                    "diff": field("string", PATCH_FORMAT),
                }),
                json!(["type", "path"]),
            ),
            Self::ToolSearch => (
                tool.optional("description")?
                    .unwrap_or("Finds more tools, which can then be called."),
                json!({"query": field("string", "What the tool should do.")}),
                json!(["query"]),
            ),
        };
        let own = tool.optional::<Object>("parameters")?.filter(|_| self == Self::ToolSearch);
        let usual = json!({"type": "object", "properties": properties, "required": required});
        Ok(Tool::new(self.names()[0], description, own.map_or(usual, |own| own.to_value())))
    }

    pub fn id_prefix(self) -> &'static str {
        self.names()[3]
    }

    /// Writes a call's type and its arguments, as far as they have come, into its item.
    pub fn write_call(self, item: &mut Value, arguments: &str) {
        let given = Value::Object(serde_json::from_str(arguments).unwrap_or_default());
        let or = |key: &str, default| given.get(key).cloned().unwrap_or(default);
        item["type"] = self.names()[1].into();
        match self {
            Self::Function => item["arguments"] = arguments.into(),
            Self::Custom => item["input"] = custom_input(arguments).into(),
            Self::Shell => {
                item["action"] = json!({
                    "commands": or("commands", json!([])),
                    "timeout_ms": given["timeout_ms"],
                    "max_output_length": null,
                });
                item["environment"] = json!({"type": "local"});
            }
            Self::LocalShell => {
                item["action"] = json!({
                    "type": "exec",
                    "command": or("command", json!([])),
                    "env": {},
                    "working_directory": given["working_directory"],
                    "timeout_ms": given["timeout_ms"],
                });
            }
            Self::ApplyPatch => {
                item["operation"] = json!({"type": or("type", json!("update_file")), "path": or("path", json!(""))});
                if given["type"] != "delete_file" {
                    item["operation"]["diff"] = or("diff", json!(""));
                }
            }
            Self::ToolSearch => {
                item["execution"] = "client".into();
                item["arguments"] = given;
            }
        }
    }

    /// The arguments of an earlier call, as the model wrote them.
    pub fn read_call(self, item: &Object) -> Result<String> {
        let (holder, keys): (_, &[&str]) = match self {
            Self::Function => return item.required("arguments"),
            Self::Custom => return Ok(custom_arguments(item.required("input")?)),
            Self::ToolSearch => {
                let arguments = item.required::<Field>("arguments")?.value;
                return Ok(arguments.as_str().map_or_else(|| arguments.to_string(), String::from));
            }
            Self::Shell => ("action", &["commands", "timeout_ms"]),
            Self::LocalShell => ("action", &["command", "working_directory", "timeout_ms"]),
            Self::ApplyPatch => ("operation", &["type", "path", "diff"]),
        };
        let holder: Object = item.required(holder)?;
        let given = keys.iter().filter_map(|&key| Some((key, holder.field(key)?.value.clone())));
        Ok(given.collect::<Value>().to_string())
    }

    /// A result in words; `None` if its `output` is content like a message's.
    pub fn read_result(self, item: &Object) -> Result<Option<String>> {
        Ok(Some(match self {
            Self::Shell => {
                let outputs = item.or_default::<Vec<Object>>("output")?;
                outputs.iter().map(shell_output).collect::<Result<Vec<_>>>()?.join("\n\n")
            }
            Self::ApplyPatch => {
                let (status, output): (&str, &str) =
                    (item.or_default("status")?, item.or_default("output")?);
                format!("{status}\n{output}").trim().into()
            }
            _ => return Ok(None),
        }))
    }
}

fn shell_output(output: &Object) -> Result<String> {
    let outcome = output.map.get("outcome").unwrap_or(&Value::Null);
    let ending = match outcome["exit_code"].as_i64() {
        Some(code) => format!("Exit code: {code}"),
        None if outcome["type"] == "timeout" => "It timed out.".into(),
        None => String::new(),
    };
    let lines = [output.or_default("stdout")?, output.or_default("stderr")?, ending.as_str()];
    Ok(lines
        .into_iter()
        .map(str::trim_end)
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join("\n"))
}
