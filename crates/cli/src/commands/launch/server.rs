//! Finds the server that an agent is to use, or starts one.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use crate::commands::remote::ServerArgs;

pub const PAUSE: Duration = Duration::from_millis(100);

/// One model on one server.
pub struct Endpoint {
    pub url: String,
    pub key: Option<String>,
    pub model: String,
    pub context_length: u64,
    pub takes_images: bool,
}

impl Endpoint {
    /// With no `model`, the server's default.
    pub fn find(server: &ServerArgs, model: Option<&str>) -> Result<Self> {
        let url = server.base()?;
        let entry = match model {
            Some(name) => server.call(&format!("/v1/models/{}", name.replace(' ', "%20")), None)?,
            None => {
                let listing = server.call("/v1/models", None)?;
                let mut entries = listing["data"].as_array().into_iter().flatten();
                entries.find(|entry| entry["kiln"]["chats"] == true).cloned().unwrap_or_default()
            }
        };
        if let Some(cause) = entry["kiln"]["error"].as_str() {
            bail!("the server at {url} cannot load that model: {cause}");
        }
        ensure!(entry["kiln"]["chats"] == true, "the server at {url} has no such model that chats");
        Ok(Self {
            key: server.api_key.clone(),
            model: entry["id"].as_str().unwrap_or_default().into(),
            context_length: entry["max_model_len"]
                .as_u64()
                .context("the server gives no context length")?,
            takes_images: entry["kiln"]["takes_images"] == true,
            url,
        })
    }
}

/// A `kiln serve` that stops when this is dropped. Its log would garble the agent's screen, so it
/// goes to a file.
pub struct OwnServer {
    process: Child,
    address: ServerArgs,
    log: NamedTempFile,
}

impl OwnServer {
    pub fn start(model: &str, flags: &[OsString], key: Option<&str>) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let log = tempfile::Builder::new().prefix("kiln-").suffix(".log").tempfile()?;
        tracing::info!("starting a server for {model}; its log is {}", log.path().display());
        let process = Command::new(std::env::current_exe()?)
            .args(["serve", model, "--host", "127.0.0.1", "--port", &port.to_string()])
            .args(flags)
            .envs(key.map(|key| ("KILN_API_KEY", key)))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.as_file().try_clone()?)
            // Out of reach of the Ctrl-C that is meant for the agent.
            .process_group(0)
            .spawn()?;
        let address = ServerArgs {
            url: Some(format!("http://127.0.0.1:{port}")),
            api_key: key.map(String::from),
        };
        Ok(Self { process, address, log })
    }

    /// Shows its log until it is ready.
    pub fn wait(&mut self, is_interrupted: impl Fn() -> bool) -> Result<Endpoint> {
        let mut log = File::open(self.log.path())?;
        // Its port takes connections during the load, and answers them only afterwards.
        let address = self.address.clone();
        let probe = std::thread::spawn(move || {
            while address.call("/health", None).is_err() {
                std::thread::sleep(PAUSE);
            }
        });
        loop {
            let (is_ready, has_exited) = (probe.is_finished(), self.process.try_wait()?.is_some());
            io::copy(&mut log, &mut io::stderr())?;
            ensure!(!has_exited, "the server did not start");
            ensure!(!is_interrupted(), "interrupted");
            if is_ready {
                return Endpoint::find(&self.address, None);
            }
            std::thread::sleep(PAUSE);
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
