//! Finds the server that an agent is to use, or starts one.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

/// One model on one server.
pub struct Endpoint {
    pub url: String,
    pub key: Option<String>,
    pub model: String,
    pub context_length: u64,
    pub takes_images: bool,
}

impl Endpoint {
    /// With no `model`, the server's first that chats.
    pub fn find(url: &str, key: Option<&str>, model: Option<&str>) -> Result<Self> {
        let url = url.trim_end_matches('/').trim_end_matches("/v1");
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let listing =
            list_models(&url, key).with_context(|| format!("no server answers at {url}"))?;
        let chats = |entry: &&Value| entry["kiln"]["chats"] == true;
        let entries: Vec<&Value> =
            listing["data"].as_array().into_iter().flatten().filter(chats).collect();
        let Some(entry) = entries.iter().find(|entry| model.is_none_or(|name| entry["id"] == name))
        else {
            let names: Vec<&str> =
                entries.iter().filter_map(|entry| entry["id"].as_str()).collect();
            bail!(
                "the server at {url} has no such model that chats; it has [{}]",
                names.join(", ")
            );
        };
        Ok(Self {
            key: key.map(String::from),
            model: entry["id"].as_str().unwrap_or_default().into(),
            context_length: entry["max_model_len"]
                .as_u64()
                .context("the server gives no context length")?,
            takes_images: entry["kiln"]["takes_images"] == true,
            url,
        })
    }
}

fn list_models(url: &str, key: Option<&str>) -> Result<Value> {
    let config =
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(5)));
    let mut request = config.build().new_agent().get(format!("{url}/v1/models"));
    if let Some(key) = key {
        request = request.header("x-api-key", key);
    }
    match request.call() {
        Err(ureq::Error::StatusCode(401)) => bail!("it wants its key, in --api-key"),
        response => Ok(serde_json::from_reader(response?.into_body().into_reader())?),
    }
}

/// A `kiln serve` that stops when this is dropped. Its log would garble the agent's screen, so it
/// goes to a file.
pub struct OwnServer {
    process: Child,
    url: String,
    key: Option<String>,
    log: NamedTempFile,
}

impl OwnServer {
    pub fn start(model: &str, flags: &[OsString], key: Option<&str>) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let log = tempfile::Builder::new().prefix("kiln-").suffix(".log").tempfile()?;
        tracing::info!("starting a server for {model}; its log is {}", log.path().display());
        let process = Command::new(std::env::current_exe()?)
            .args(["serve", model, "--port", &port.to_string()])
            .args(flags)
            .envs(key.map(|key| ("KILN_API_KEY", key)))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.as_file().try_clone()?)
            // Out of reach of the Ctrl-C that is meant for the agent.
            .process_group(0)
            .spawn()?;
        Ok(Self {
            process,
            url: format!("http://127.0.0.1:{port}"),
            key: key.map(String::from),
            log,
        })
    }

    /// Shows its log until it is ready.
    pub fn wait(&mut self, is_interrupted: impl Fn() -> bool) -> Result<Endpoint> {
        let mut log = File::open(self.log.path())?;
        loop {
            let found = Endpoint::find(&self.url, self.key.as_deref(), None);
            let has_exited = self.process.try_wait()?.is_some();
            io::copy(&mut log, &mut io::stderr())?;
            ensure!(!has_exited, "the server did not start");
            ensure!(!is_interrupted(), "interrupted");
            match found {
                Err(error) if error.is::<ureq::Error>() => {
                    std::thread::sleep(Duration::from_millis(100))
                }
                found => return found,
            }
        }
    }
}

impl Drop for OwnServer {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            // SAFETY: the call touches no memory, and the id is a child's that was not yet reaped.
            unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
            drop(self.process.wait());
        }
    }
}
