//! The tools that Anthropic defines and the client runs. A request gives only their type, because
//! Claude knows them; any other model has to be told.

use kiln::Tool;
use serde_json::{Value, json};

/// The tool of a dated type, such as `bash_20250124`.
pub fn client_tool(kind: &str, name: &str) -> Option<Tool> {
    let text = |description: &str| json!({"type": "string", "description": description});
    let mut files = json!({
        "path": text("The file or directory."),
        "view_range": {"type": "array", "items": {"type": "integer"},
                       "description": "For view: the first and last line, from 1; -1 is the end."},
        "file_text": text("For create: the whole file."),
        "old_str": text("For str_replace: the exact text, which must occur once."),
        "new_str": text("For str_replace: what takes its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line to follow; 0 is the top."},
        "insert_text": text("For insert: the new lines."),
    });
    let mut commands = vec!["view", "create", "str_replace", "insert"];
    let (description, required) = match kind.rsplit_once('_')? {
        ("bash", _) => {
            let restart =
                json!({"type": "boolean", "description": "Starts a new session instead."});
            let properties = json!({"command": text("The command to run."), "restart": restart});
            let description = "Runs a command in a bash session, which keeps its state.";
            return Some(Tool::new(name, description, object(properties, &[])));
        }
        ("text_editor", date) => {
            // The first versions can undo, and take an insertion's text in `new_str`.
            if date < "20250429" {
                commands.push("undo_edit");
                files.as_object_mut()?.shift_remove("insert_text");
                files["new_str"] = text("For str_replace and insert: the new text.");
            }
            ("Views, creates and edits text files.", &["command", "path"][..])
        }
        ("memory", _) => {
            commands.extend(["delete", "rename"]);
            files["old_path"] = text("For rename: the present path.");
            files["new_path"] = text("For rename: the new path.");
            ("Keeps notes between conversations, as files under /memories.", &["command"][..])
        }
        _ => return None,
    };
    let mut properties = json!({"command": {"type": "string", "enum": commands}});
    properties.as_object_mut()?.append(files.as_object_mut()?);
    Some(Tool::new(name, description, object(properties, required)))
}

fn object(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}
