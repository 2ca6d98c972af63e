//! Downloads images, from the allowed hosts only.

use std::fmt::Display;
use std::io::Read;
use std::time::Instant;

use axum::http::{Uri, header};
use kiln_runtime::{Account, Charge};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::error::{Result, excerpt};
use crate::json::Field;
use crate::limits;
use crate::memory::RequestMemory;

const CHUNK_BYTES: usize = 16 << 10;

pub struct Fetcher {
    hosts: Vec<String>,
    agent: Agent,
}

/// What one request has fetched so far.
pub struct Downloads {
    files: usize,
    bytes: usize,
    deadline: Instant,
    account: Account,
    charges: Vec<Charge>,
}

impl Downloads {
    pub fn new(account: Account) -> Self {
        let deadline = Instant::now() + limits::FETCH_TIME;
        Self { files: 0, bytes: 0, deadline, account, charges: Vec::new() }
    }
}

impl Fetcher {
    pub fn new(hosts: &[String]) -> Self {
        let provider =
            if cfg!(target_os = "macos") { TlsProvider::NativeTls } else { TlsProvider::Rustls };
        let tls = TlsConfig::builder().provider(provider).root_certs(RootCerts::PlatformVerifier);
        // Redirects are followed in `fetch`, so that each hop is checked.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .max_redirects(0)
            .input_buffer_size(2 * CHUNK_BYTES)
            .output_buffer_size(CHUNK_BYTES)
            .user_agent(concat!("kiln/", env!("CARGO_PKG_VERSION")));
        Self { hosts: hosts.to_vec(), agent: config.build().into() }
    }

    pub fn fetch(
        &self,
        url: &Field,
        downloads: &mut Downloads,
        memory: &RequestMemory,
    ) -> Result<Vec<u8>> {
        downloads.files += 1;
        if downloads.files > limits::FETCHED_IMAGES {
            let most = limits::FETCHED_IMAGES;
            return Err(url.invalid(format!("too many images: a request may fetch {most}")));
        }
        let response = self.get(url.read()?, downloads.deadline);
        let mut body = response.map_err(|reason| url.invalid(reason))?.into_reader();
        let mut file = Vec::new();
        let mut chunk = [0; CHUNK_BYTES];
        let mut charge = downloads.account.charge(0)?;
        loop {
            if downloads.account.is_abandoned() {
                return Err(url.invalid(failed("the client has left")));
            }
            let read = body.read(&mut chunk);
            let bytes = read.map_err(|reason| url.invalid(failed(reason)))?;
            if bytes == 0 {
                downloads.charges.push(charge);
                return Ok(file);
            }
            downloads.bytes += bytes;
            let limit = memory.body_limit();
            if downloads.bytes > limit {
                return Err(url.invalid(format!("the images are over the limit of {limit} bytes")));
            }
            charge.resize(file.len() + bytes)?;
            file.extend(&chunk[..bytes]);
        }
    }

    fn get(&self, url: &str, deadline: Instant) -> Result<ureq::Body, String> {
        let mut url = url.to_owned();
        for _ in 0..=limits::REDIRECTS {
            let uri = self.allowed(&url)?;
            let time_left = deadline.saturating_duration_since(Instant::now());
            let request = self.agent.get(&uri).config().timeout_global(Some(time_left)).build();
            let response = request.call().map_err(failed)?;
            if !response.status().is_redirection() {
                return Ok(response.into_body());
            }
            let location = response.headers().get(header::LOCATION).and_then(|it| it.to_str().ok());
            url = resolve(&uri, location.ok_or_else(|| failed("a redirect has no location"))?);
        }
        Err(failed("too many redirects"))
    }

    fn allowed(&self, url: &str) -> Result<Uri, String> {
        let not_web =
            || "an image must be a data URL, or an HTTP URL of an allowed host".to_owned();
        let uri: Uri = url.parse().map_err(|_| not_web())?;
        let (host, default_port) = match (uri.host(), uri.scheme_str()) {
            (Some(host), Some("http")) => (host, 80),
            (Some(host), Some("https")) => (host, 443),
            _ => return Err(not_web()),
        };
        let with_port = format!("{host}:{}", uri.port_u16().unwrap_or(default_port));
        let matches = |entry: &String| {
            entry.eq_ignore_ascii_case(host) || entry.eq_ignore_ascii_case(&with_port)
        };
        if self.hosts.iter().any(matches) {
            return Ok(uri);
        }
        Err(format!(
            "fetching an image from the host '{}' is not allowed; \
             send a data URL, or start the server with --allow-media-host",
            excerpt(host)
        ))
    }
}

fn failed(reason: impl Display) -> String {
    format!("cannot fetch the image: {reason}")
}

/// The URL that a redirect from `base` leads to.
fn resolve(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    match location.find([':', '/', '?']).map(|at| (at, &location[at..])) {
        Some((_, rest)) if rest.starts_with(':') => location.into(),
        Some((0, rest)) if rest.starts_with("//") => format!("{scheme}:{location}"),
        Some((0, rest)) if rest.starts_with('/') => format!("{scheme}://{authority}{location}"),
        Some((0, _query)) => format!("{scheme}://{authority}{}{location}", base.path()),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Answers one request on loopback with this status line and header.
    fn serve_once(head: String) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 {head}\r\ncontent-length: 4\r\n\r\nfile").unwrap();
        });
        address
    }

    fn fetch(hosts: &[String], address: &str) -> Result<Vec<u8>> {
        let url = Field { value: &format!("http://{address}/a").into(), path: "url".into() };
        Fetcher::new(hosts).fetch(
            &url,
            &mut Downloads::new(Account::default()),
            &RequestMemory::new(&crate::Options::default()),
        )
    }

    #[test]
    fn a_redirect_is_followed_only_to_an_allowed_host() {
        let target = serve_once("200 OK".into());
        let redirect = || serve_once(format!("302 Found\r\nlocation: http://{target}/b"));
        let first = redirect();
        let error = fetch(std::slice::from_ref(&first), &first).unwrap_err();
        assert!(error.message.contains("not allowed"), "{error:?}");
        let first = redirect();
        assert_eq!(fetch(&[first.clone(), target.clone()], &first).unwrap(), b"file");
    }

    #[test]
    fn a_url_must_name_a_listed_host_exactly() {
        let fetcher = Fetcher::new(&["a.test".into(), "b.test:443".into()]);
        for url in ["http://a.test/x", "https://A.test:8443/x", "https://b.test/x"] {
            assert!(fetcher.allowed(url).is_ok(), "{url}");
        }
        let others = ["http://a.test.c.test/", "http://a.test@c.test/", "http://b.test/"];
        for url in others.into_iter().chain(["file:///a.png", "/a.png", "ftp://a.test/x"]) {
            assert!(fetcher.allowed(url).is_err(), "{url}");
        }
    }

    #[test]
    fn locations_resolve_as_in_rfc_3986() {
        let base = Uri::from_static("http://a/b/c/d;p?q");
        for (location, url) in [
            ("g:h", "g:h"),
            ("g", "http://a/b/c/g"),
            ("g/", "http://a/b/c/g/"),
            ("/g", "http://a/g"),
            ("//g", "http://g"),
            ("?y", "http://a/b/c/d;p?y"),
        ] {
            assert_eq!(resolve(&base, location), url);
        }
    }
}
