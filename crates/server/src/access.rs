//! Who may use the server: the API key, the `Host` and `Origin` checks, and CORS.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};
use crate::exchange::REQUEST_ID;
use crate::{Options, StartError, body};

const ANY: &str = "*";

pub struct Access {
    key: Option<String>,
    /// Whether the server listens beyond loopback.
    open: bool,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Access {
    pub fn new(options: &Options, address: IpAddr) -> Result<Self, StartError> {
        let key = options.api_key.clone();
        let sendable = |key: &String| !key.is_empty() && key.bytes().all(|b| b.is_ascii_graphic());
        if !key.iter().all(sendable) {
            let expected = "one or more ASCII characters, with no spaces";
            return Err(StartError::BadOption { flag: "--api-key", expected });
        }
        let open = !address.to_canonical().is_loopback();
        if open && key.is_none() && !options.allow_open_bind {
            return Err(StartError::OpenBind(options.host.clone()));
        }
        let origins: Vec<_> = options
            .cors_origins
            .iter()
            .map(|origin| origin.trim_end_matches('/').to_ascii_lowercase())
            .collect();
        if !origins.iter().all(|origin| origin == ANY || origin_authority(origin).is_some()) {
            let expected = "an origin such as http://localhost:3000, or *";
            return Err(StartError::BadOption { flag: "--cors-origin", expected });
        }
        let names = options.allowed_hosts.iter().chain([&options.host]);
        let hosts = names.map(|name| host_name(name).unwrap_or_else(|| name.clone())).collect();
        Ok(Self { key, open, hosts, origins })
    }

    pub fn cors(&self) -> Option<CorsLayer> {
        let origins = self.origins.clone();
        if origins.is_empty() {
            return None;
        }
        let allowed =
            move |origin: &HeaderValue, _: &_| origin.to_str().is_ok_and(|it| listed(&origins, it));
        let layer = CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(allowed))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([header::RETRY_AFTER, REQUEST_ID])
            .max_age(Duration::from_secs(600));
        Some(layer)
    }

    fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = &self.key else { return Ok(()) };
        let bearer = text(headers, header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim());
        let offered = [bearer, text(headers, HeaderName::from_static("x-api-key"))];
        if offered.into_iter().flatten().any(|offer| equal_in_constant_time(offer, key)) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as a Bearer token or in x-api-key";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
    }

    /// A web page can reach loopback under its own origin, or under a name that it has rebound.
    /// It cannot know a key, so a server with one needs neither check.
    fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        if self.key.is_some() {
            return Ok(());
        }
        let refuse = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        let host = text(headers, header::HOST);
        if host.is_some_and(|host| !self.knows_host(host)) {
            return refuse("this Host is not allowed; use --allow-host NAME or --api-key");
        }
        let Some(origin) = text(headers, header::ORIGIN) else { return Ok(()) };
        let own = origin_authority(origin).zip(host).is_some_and(|(origin, host)| origin == host);
        if own || listed(&self.origins, origin) {
            return Ok(());
        }
        refuse("this Origin is not allowed; use --cors-origin ORIGIN")
    }

    fn knows_host(&self, host: &str) -> bool {
        let Some(name) = host_name(host) else { return false };
        // An address cannot be rebound.
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        address.is_ok_and(|address| self.open || address.to_canonical().is_loopback())
            || name == "localhost"
            || name.ends_with(".localhost")
            || listed(&self.hosts, &name)
    }
}

pub async fn require_key(access: State<Arc<Access>>, request: Request, next: Next) -> Response {
    admit(access.check_key(request.headers()), request, next).await
}

pub async fn require_site(access: State<Arc<Access>>, request: Request, next: Next) -> Response {
    admit(access.check_site(request.headers()), request, next).await
}

async fn admit(verdict: Result<()>, request: Request, next: Next) -> Response {
    match verdict {
        Ok(()) => next.run(request).await,
        Err(error) => {
            body::discard(request.into_body().into_data_stream());
            error.into_response()
        }
    }
}

/// A header that is not ASCII reads as empty, which matches nothing.
fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// `scheme://*` stands for all origins of a scheme, since an editor's web views make theirs up.
fn listed(list: &[String], name: &str) -> bool {
    let any_host = name.split_once("://").map(|(scheme, _)| format!("{scheme}://{ANY}"));
    let mut spellings = [ANY, name].into_iter().chain(any_host.as_deref());
    spellings.any(|it| list.iter().any(|entry| entry.eq_ignore_ascii_case(it)))
}

fn host_name(authority: &str) -> Option<String> {
    let parsed = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@'))?;
    Some(parsed.host().to_ascii_lowercase())
}

fn origin_authority(origin: &str) -> Option<Authority> {
    let uri =
        origin.parse::<Uri>().ok().filter(|uri| uri.scheme().is_some() && uri.path() == "/")?;
    uri.into_parts().authority
}

fn equal_in_constant_time(offer: &str, key: &str) -> bool {
    let difference = offer.bytes().zip(key.bytes()).fold(0, |bits, (a, b)| bits | (a ^ b));
    std::hint::black_box(difference) == 0 && offer.len() == key.len()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
    const EVERYWHERE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn an_open_bind_needs_a_key_or_the_opt_out() {
        let starts = |options| Access::new(&options, EVERYWHERE).is_ok();
        assert!(!starts(Options::default()));
        assert!(!starts(Options { api_key: Some(String::new()), ..Options::default() }));
        assert!(starts(Options { api_key: Some("key".into()), ..Options::default() }));
        assert!(starts(Options { allow_open_bind: true, ..Options::default() }));
    }

    #[test]
    fn only_the_whole_key_passes() {
        let options = Options { api_key: Some("secret".into()), ..Options::default() };
        let access = Access::new(&options, LOOPBACK).unwrap();
        let passes = |pairs: &[_]| access.check_key(&headers(pairs)).is_ok();
        assert!(passes(&[("authorization", "bearer secret")]));
        assert!(passes(&[("authorization", "Bearer other"), ("x-api-key", "secret")]));
        for wrong in ["", "secre", "secrets", "Secret"] {
            assert!(!passes(&[("x-api-key", wrong)]), "{wrong}");
        }
        assert!(!passes(&[("authorization", "Basic secret")]));
        assert!(!passes(&[]));
    }

    #[test]
    fn a_host_is_loopback_or_listed() {
        let options =
            Options { allowed_hosts: vec!["Studio.test:80".into()], ..Options::default() };
        let access = Access::new(&options, LOOPBACK).unwrap();
        for host in ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000", "studio.test:9"] {
            assert!(access.knows_host(host), "{host}");
        }
        for host in ["a.test", "localhost.a.test", "127.0.0.1.a.test", "a@localhost", "192.0.2.1"] {
            assert!(!access.knows_host(host), "{host}");
        }
    }

    #[test]
    fn an_origin_is_the_servers_own_or_listed() {
        let options =
            Options { cors_origins: vec!["https://ui.test/".into()], ..Options::default() };
        let access = Access::new(&options, LOOPBACK).unwrap();
        let passes = |origin| {
            access.check_site(&headers(&[("host", "localhost:8000"), ("origin", origin)])).is_ok()
        };
        assert!(passes("http://localhost:8000") && passes("https://ui.test"));
        for origin in ["null", "http://localhost:3000", "http://ui.test", "https://ui.test.a.test"]
        {
            assert!(!passes(origin), "{origin}");
        }
    }
}
