//! The hub's HTTP API.

use super::name::{ModelName, is_plain};
use crate::{Error, Result};
use fluent_uri::UriRef;
use serde::Deserialize;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;
use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body};

pub(super) type Response = ureq::http::Response<Body>;

const MAX_REDIRECTS: usize = 10;
/// Tries of a request that the hub answers with a passing failure.
const TRIES: u32 = 5;
/// The hub's rate limits are counted over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// How a hub is reached.
#[derive(Clone)]
pub struct Connection {
    pub endpoint: String,
    pub token: Option<String>,
    /// The longest silence.
    pub timeout: Duration,
    /// A large file is fetched in pieces of this size, several at once.
    pub piece_bytes: u64,
}

pub(super) struct Client<'a> {
    pub name: &'a ModelName,
    pub hub: &'a Connection,
    agent: Agent,
}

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
    pub fn new(hub: &'a Connection, name: &'a ModelName) -> Self {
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
        let (mut response, _) = self.request(Method::GET, &url, None, |_| false)?;
        let body = response.body_mut().read_to_vec().map_err(|cause| self.unreachable(&cause))?;
        let info = serde_json::from_slice::<Info>(&body).ok().filter(|info| is_plain(&info.sha));
        let info =
            info.ok_or_else(|| self.name.error(format!("{url} did not answer as a hub does")))?;
        let files = info.siblings.into_iter().map(|sibling| sibling.rfilename);
        let usable = |file: &String| file.split('/').all(is_plain);
        Ok(Listing { commit: info.sha, files: files.filter(usable).collect() })
    }

    pub fn describe(&self, commit: &str, file: &str) -> Result<RemoteFile> {
        let url = format!("{}/{}/resolve/{commit}/{file}", self.endpoint(), self.name.repository);
        // The hub describes a large file as it redirects to a store, which has tags of its own.
        let (mut tag, mut size) = (None, None);
        let (last, _) = self.request(Method::HEAD, &url, None, |response| {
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

    /// Asks for some bytes of a file. The server may send all of it instead. Also returns the URL
    /// that answered.
    pub fn get(&self, url: &str, range: Range<u64>) -> Result<(Response, String)> {
        self.request(Method::GET, url, Some(range).filter(|range| !range.is_empty()), |_| false)
    }

    /// Follows redirects until one `suffices`. That is done by hand, so that only the hub gets the
    /// token.
    fn request(
        &self,
        method: Method,
        url: &str,
        range: Option<Range<u64>>,
        mut suffices: impl FnMut(&Response) -> bool,
    ) -> Result<(Response, String)> {
        let mut url = url.to_string();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_with_retries(&method, &url, &range)?;
            let status = response.status();
            if status.as_u16() < 400 && suffices(&response) {
                return Ok((response, url));
            }
            match header(&response, "location").filter(|_| status.is_redirection()) {
                Some(location) => url = resolve(&url, location).unwrap_or(location.into()),
                None if status.is_success() => return Ok((response, url)),
                None => return Err(self.refusal(&response)),
            }
        }
        Err(self.name.error("the hub redirects in a loop"))
    }

    fn send_with_retries(
        &self,
        method: &Method,
        url: &str,
        range: &Option<Range<u64>>,
    ) -> Result<Response> {
        let passing =
            |response: &Response| response.status().is_server_error() || response.status() == 429;
        let mut failures = 0;
        for attempt in 1..TRIES {
            let pause = Duration::from_millis(200) * attempt * attempt;
            std::thread::sleep(match self.send(method, url, range) {
                Ok(response) if !passing(&response) => return Ok(response),
                Ok(response) => asked_wait(&response).map_or(pause, |wait| {
                    tracing::warn!("the hub asks to wait for {} s", wait.as_secs());
                    wait.min(LONGEST_WAIT)
                }),
                // A machine that is offline should soon say so.
                Err(cause) if failures == 2 => return Err(self.unreachable(&cause)),
                Err(_) => {
                    failures += 1;
                    pause
                }
            });
        }
        self.send(method, url, range).map_err(|cause| self.unreachable(&cause))
    }

    fn send(
        &self,
        method: &Method,
        url: &str,
        range: &Option<Range<u64>>,
    ) -> Result<Response, ureq::Error> {
        let mut request =
            Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) =
            self.hub.token.as_ref().filter(|_| origin(url) == origin(self.endpoint()))
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(Range { start, end }) = range {
            request = request.header("range", format!("bytes={start}-{}", end - 1));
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

/// How long a rate limit asks to wait: `Retry-After: 7`, or `RateLimit: "api";r=0;t=7`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let until_reset = || {
        header(response, "ratelimit")?
            .split([';', ','])
            .find_map(|part| part.trim().strip_prefix("t="))
    };
    let retry_after =
        header(response, "retry-after").and_then(|seconds| seconds.trim().parse().ok());
    retry_after
        .or_else(|| until_reset().filter(|_| response.status() == 429)?.parse().ok())
        .map(Duration::from_secs)
}

/// The URL that a `Location` stands for.
fn resolve(base: &str, location: &str) -> Option<String> {
    let base = fluent_uri::Uri::parse(base).ok()?;
    Some(UriRef::parse(location).ok()?.resolve_against(&base).ok()?.into_string())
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
