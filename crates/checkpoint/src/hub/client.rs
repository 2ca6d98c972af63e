//! The hub's HTTP API.

use super::Hub;
use super::name::{ModelName, is_plain};
use crate::files::COMPANIONS;
use crate::{Error, Result};
use serde::Deserialize;
use std::collections::BTreeSet;
use std::time::Duration;
use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body};

pub(super) type Response = ureq::http::Response<Body>;

const MAX_REDIRECTS: usize = 10;
/// Tries of a request that the hub answers with a passing failure.
const TRIES: u32 = 3;

pub(super) struct Client<'a> {
    pub name: &'a ModelName,
    hub: &'a Hub,
    agent: Agent,
}

/// The files at the top of a commit, and its companions in folders.
pub(super) struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
}

pub(super) struct RemoteFile {
    pub file: String,
    pub url: String,
    /// The file's entity tag, which on the hub is its hash.
    pub blob: String,
    pub size: u64,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, name: &'a ModelName) -> Self {
        let provider =
            if cfg!(target_os = "macos") { TlsProvider::NativeTls } else { TlsProvider::Rustls };
        let tls = TlsConfig::builder().provider(provider).root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kiln/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(hub.timeout))
            .timeout_per_read(Some(hub.timeout));
        Self { name, hub, agent: config.build().into() }
    }

    pub fn listing(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let (repository, revision) =
            (&self.name.repository, self.name.revision.replace('/', "%2F"));
        let url = format!("{}/api/models/{repository}/revision/{revision}", self.endpoint());
        let mut response = self.request(Method::GET, &url, None, |_| false)?;
        let body = response.body_mut().read_to_vec().map_err(|cause| self.unreachable(&cause))?;
        let info = serde_json::from_slice::<Info>(&body).ok().filter(|info| is_plain(&info.sha));
        let info =
            info.ok_or_else(|| self.name.error(format!("{url} did not answer as a hub does")))?;
        let files = info.siblings.into_iter().map(|sibling| sibling.rfilename);
        let usable = |file: &String| is_plain(file) || COMPANIONS.contains(&file.as_str());
        Ok(Listing { commit: info.sha, files: files.filter(usable).collect() })
    }

    pub fn describe(&self, commit: &str, file: &str) -> Result<RemoteFile> {
        let url = format!("{}/{}/resolve/{commit}/{file}", self.endpoint(), self.name.repository);
        // The hub describes a large file as it redirects to a store, which has tags of its own.
        let (mut tag, mut size) = (None, None);
        let last = self.request(Method::HEAD, &url, None, |response| {
            tag = tag.take().or(header(response, "x-linked-etag").map(String::from));
            size = size.or(header(response, "x-linked-size").and_then(|size| size.parse().ok()));
            tag.is_some() && size.is_some()
        })?;
        let tag = tag.as_deref().or(header(&last, "etag"));
        let blob = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = size.or(header(&last, "content-length").and_then(|size| size.parse().ok()));
        match (blob.filter(|blob| is_plain(blob)), size) {
            (Some(blob), Some(size)) => {
                Ok(RemoteFile { file: file.into(), url, blob: blob.into(), size })
            }
            _ => Err(self.name.error(format!("the hub gave no size or hash for {file}"))),
        }
    }

    /// Asks for a file from `start` on. The server may send all of it instead.
    pub fn get(&self, url: &str, start: u64) -> Result<Response> {
        self.request(Method::GET, url, (start > 0).then_some(start), |_| false)
    }

    /// Follows redirects until one `suffices`. That is done by hand, so that only the hub gets the
    /// token.
    fn request(
        &self,
        method: Method,
        url: &str,
        start: Option<u64>,
        mut suffices: impl FnMut(&Response) -> bool,
    ) -> Result<Response> {
        let mut url = url.to_string();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_with_retries(&method, &url, start)?;
            let status = response.status();
            if status.as_u16() < 400 && suffices(&response) {
                return Ok(response);
            }
            match header(&response, "location").filter(|_| status.is_redirection()) {
                Some(path) if path.starts_with('/') => url = origin(&url) + path,
                Some(location) => url = location.into(),
                None if status.is_success() => return Ok(response),
                None => return Err(self.refusal(&response)),
            }
        }
        Err(self.name.error("the hub redirects in a loop"))
    }

    fn send_with_retries(
        &self,
        method: &Method,
        url: &str,
        start: Option<u64>,
    ) -> Result<Response> {
        let passing =
            |response: &Response| response.status().is_server_error() || response.status() == 429;
        for attempt in 1..TRIES {
            match self.send(method, url, start) {
                Ok(response) if !passing(&response) => return Ok(response),
                Err(cause @ ureq::Error::Timeout(_)) => return Err(self.unreachable(&cause)),
                _ => std::thread::sleep(Duration::from_millis(200) * attempt * attempt),
            }
        }
        self.send(method, url, start).map_err(|cause| self.unreachable(&cause))
    }

    fn send(
        &self,
        method: &Method,
        url: &str,
        start: Option<u64>,
    ) -> Result<Response, ureq::Error> {
        let mut request =
            Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) =
            self.hub.token.as_ref().filter(|_| origin(url) == origin(self.endpoint()))
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(start) = start {
            request = request.header("range", format!("bytes={start}-"));
        }
        self.agent.run(request.body(())?)
    }

    fn refusal(&self, response: &Response) -> Error {
        let status = response.status();
        let token = match self.hub.token {
            Some(_) => "check that your token (HF_TOKEN) has access",
            None => "set HF_TOKEN to an access token",
        };
        self.name.error(match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                let page = format!("{}/{}", self.endpoint(), self.name.repository);
                format!("it is gated; accept its terms at {page}, and {token}")
            }
            (Some("RevisionNotFound"), _) => {
                format!("the revision `{}` was not found", self.name.revision)
            }
            (Some("RepoNotFound"), _) | (_, 404) => format!(
                "it was not found, as a folder or on the hub; \
                 check the name, or if it is private {token}"
            ),
            (_, 401 | 403) => format!(
                "the hub answered {status}: it was not found, or is gated or private; \
                 check the name, or {token}"
            ),
            _ => format!("the hub answered {status}; try again later"),
        })
    }

    fn unreachable(&self, cause: &ureq::Error) -> Error {
        let endpoint = self.endpoint();
        self.name
            .error(format!("cannot reach {endpoint} ({cause}); check the network and HF_ENDPOINT"))
    }

    fn endpoint(&self) -> &str {
        self.hub.endpoint.trim_end_matches('/')
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> String {
    let parts = url.parse::<Uri>().unwrap_or_default().into_parts();
    parts
        .scheme
        .zip(parts.authority)
        .map(|(scheme, host)| format!("{scheme}://{host}"))
        .unwrap_or_default()
}
