//! `kiln ps` and `kiln stop`, which ask a running server.

use crate::columns;
use anyhow::{Context, anyhow, bail};
use jiff::SignedDuration;
use kiln_tools::format_bytes;
use serde_json::{Value, json};
use std::io::{self, Write};
use std::time::Duration;

#[derive(Clone, clap::Args)]
pub struct ServerArgs {
    /// The server's address [default: this machine, at the port in config.toml or 8000]
    #[arg(long, env = "KILN_URL")]
    pub url: Option<String>,
    /// The server's key
    #[arg(long, value_name = "KEY", env = "KILN_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
}

#[derive(clap::Args)]
pub struct PsArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// A name that the server knows; its running requests finish first
    model: String,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn ps(args: PsArgs) -> anyhow::Result<()> {
    let reply = args.server.call("/models/loaded", None)?;
    if args.json {
        return Ok(writeln!(io::stdout(), "{reply}")?);
    }
    let models = reply["models"].as_array().context("the server is not Kiln")?;
    if models.is_empty() {
        tracing::info!("no model is loaded");
        return Ok(());
    }
    let row = |model: &Value| {
        let stays = match (model["expires_in_seconds"].as_i64(), model["pinned"] == true) {
            (_, true) => "pinned".into(),
            (Some(seconds), _) => format!("{:#}", SignedDuration::from_secs(seconds)),
            (None, _) => "-".into(),
        };
        let [name, device] = ["id", "device"].map(|key| model[key].as_str().unwrap_or("-").into());
        let memory = format_bytes(model["memory_bytes"].as_u64().unwrap_or(0));
        vec![
            name,
            memory,
            model["context_length"].to_string(),
            model["requests"].to_string(),
            stays,
            device,
        ]
    };
    let heads =
        ["MODEL", "MEMORY", "CONTEXT", "REQUESTS", "STAYS", "DEVICE"].map(String::from).into();
    Ok(columns::print([heads].into_iter().chain(models.iter().map(row)))?)
}

pub fn stop(args: StopArgs) -> anyhow::Result<()> {
    let reply = args.server.call("/models/unload", Some(json!({"model": args.model})))?;
    let outcome = if reply["was_loaded"] == true { "is unloaded" } else { "was not loaded" };
    tracing::info!("{} {outcome}", reply["id"].as_str().unwrap_or(&args.model));
    Ok(())
}

impl ServerArgs {
    pub fn base(&self) -> anyhow::Result<String> {
        let Some(url) = &self.url else {
            let port =
                crate::config::Config::read()?.port.unwrap_or(kiln_server::Options::default().port);
            return Ok(format!("http://127.0.0.1:{port}"));
        };
        // People paste the base URL that their OpenAI client has.
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        Ok(if url.contains("://") { url.into() } else { format!("http://{url}") })
    }

    pub fn call(&self, path: &str, body: Option<Value>) -> anyhow::Result<Value> {
        let base = self.base()?;
        let settings = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = settings.timeout_connect(Some(Duration::from_secs(10))).build().new_agent();
        let (url, key) = (format!("{base}{path}"), self.api_key.as_deref().unwrap_or_default());
        let sent = match body {
            Some(body) => agent.post(url).header("x-api-key", key).send(body.to_string()),
            None => agent.get(url).header("x-api-key", key).call(),
        };
        let mut response = sent.map_err(|cause| {
            anyhow!(
                "no server answers at {base} ({cause}); start one with `kiln serve`, or give --url"
            )
        })?;
        let reply = serde_json::from_slice::<Value>(&response.body_mut().read_to_vec()?);
        let reply = reply.map_err(|_| anyhow!("the server at {base} is not Kiln"))?;
        if !response.status().is_success() {
            bail!(
                "{base} answered {}: {}",
                response.status(),
                reply["error"]["message"].as_str().unwrap_or("-")
            );
        }
        Ok(reply)
    }
}
