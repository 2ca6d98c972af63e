//! How each agent is pointed at a server: by its environment and arguments, and never its files.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::server::Endpoint;

/// A long prompt takes a local model minutes.
const TIMEOUT_MS: u64 = 3_000_000;
const MAX_OUTPUT_TOKENS: u64 = 32_000;
/// Where an agent that takes no key directly finds it.
const KEY_VARIABLE: &str = "KILN_API_KEY";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Agent {
    /// Claude Code
    Claude,
    /// Codex
    Codex,
    /// OpenCode
    Opencode,
}

impl Agent {
    /// Its program, on the `PATH`.
    pub fn find(self) -> Result<PathBuf> {
        let (name, package) = match self {
            Self::Claude => ("claude", "@anthropic-ai/claude-code"),
            Self::Codex => ("codex", "@openai/codex"),
            Self::Opencode => ("opencode", "opencode-ai"),
        };
        let is_program = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let found =
            std::env::split_paths(&folders).map(|folder| folder.join(name)).find(is_program);
        found.with_context(|| {
            format!("`{name}` is not on the PATH; `npm install -g {package}` installs it")
        })
    }

    pub fn command(self, program: &Path, endpoint: &Endpoint) -> Command {
        let mut command = Command::new(program);
        // Each agent wants some key, even for a server that has none.
        let key = endpoint.key.as_deref().unwrap_or("none");
        match self {
            Self::Claude => claude(command.env("ANTHROPIC_AUTH_TOKEN", key), endpoint),
            Self::Codex => codex(command.env(KEY_VARIABLE, key), endpoint),
            Self::Opencode => opencode(command.env(KEY_VARIABLE, key), endpoint),
        }
        command
    }
}

fn max_output(endpoint: &Endpoint) -> u64 {
    MAX_OUTPUT_TOKENS.min(endpoint.context_length / 4)
}

fn claude(command: &mut Command, endpoint: &Endpoint) {
    let context = endpoint.context_length.to_string();
    // Its side requests would otherwise name other models.
    let models = [
        "ANTHROPIC_MODEL",
        "ANTHROPIC_DEFAULT_OPUS_MODEL",
        "ANTHROPIC_DEFAULT_SONNET_MODEL",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL",
        "CLAUDE_CODE_SUBAGENT_MODEL",
    ];
    command.envs(models.map(|name| (name, &endpoint.model))).envs([
        ("ANTHROPIC_BASE_URL", endpoint.url.as_str()),
        ("ANTHROPIC_API_KEY", ""),
        ("API_TIMEOUT_MS", &TIMEOUT_MS.to_string()),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context),
        ("CLAUDE_CODE_AUTO_COMPACT_WINDOW", &context),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &max_output(endpoint).to_string()),
        ("CLAUDE_CODE_ATTRIBUTION_HEADER", "0"),
        ("CLAUDE_CODE_TOTAL_TOKENS_REMINDER", "off"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ]);
    // Each of these would send the conversation to a cloud instead.
    for provider in ["BEDROCK", "VERTEX", "FOUNDRY"] {
        command.env_remove(format!("CLAUDE_CODE_USE_{provider}"));
    }
}

fn codex(command: &mut Command, endpoint: &Endpoint) {
    // A JSON string or number is a TOML one too.
    let settings: [(&str, Value); 9] = [
        ("model", json!(endpoint.model)),
        ("model_context_window", json!(endpoint.context_length)),
        ("model_provider", json!("kiln")),
        ("model_providers.kiln.name", json!("Kiln")),
        ("model_providers.kiln.base_url", json!(format!("{}/v1", endpoint.url))),
        ("model_providers.kiln.wire_api", json!("responses")),
        ("model_providers.kiln.env_key", json!(KEY_VARIABLE)),
        ("model_providers.kiln.stream_idle_timeout_ms", json!(TIMEOUT_MS)),
        ("web_search", json!("disabled")),
    ];
    for (name, value) in settings {
        command.arg("-c").arg(format!("{name}={value}"));
    }
}

fn opencode(command: &mut Command, endpoint: &Endpoint) {
    let Endpoint { url, model, context_length, takes_images, .. } = endpoint;
    let inputs = if *takes_images { &["text", "image"][..] } else { &["text"] };
    let description = json!({
        "limit": {"context": context_length, "output": max_output(endpoint)},
        "modalities": {"input": inputs, "output": ["text"]},
    });
    let provider = json!({
        "name": "Kiln",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": format!("{url}/v1"), "apiKey": format!("{{env:{KEY_VARIABLE}}}")},
        "models": {model: description},
    });
    let name = format!("kiln/{model}");
    let config = json!({"model": name, "small_model": name, "provider": {"kiln": provider}});
    command.env("OPENCODE_CONFIG_CONTENT", config.to_string());
}
