//! A hub on loopback with one repository, whose weights lie in a store on another port.

use sha1::Sha1;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

pub const MODEL: &str = "owner/model";

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// The token that the repository's files need.
    pub gate: Option<String>,
    /// The store hangs up at this place in a file.
    pub cut_at: Option<usize>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    /// What the hub sends, last first, before it answers properly. Nothing is a silence.
    pub hiccups: Vec<&'static str>,
    pub requests: Vec<Request>,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub start: usize,
    pub end: Option<usize>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state =
            Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let store = listen(&state, |state, request| state.store(request));
        Self { endpoint: listen(&state, move |state, request| state.hub(request, &store)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Where each transfer of a file from the store started.
    pub fn transfers(&self, file: &str) -> Vec<usize> {
        let is_transfer = |request: &&Request| {
            request.method == "GET" && request.path == format!("/store/{file}")
        };
        self.state().requests.iter().filter(is_transfer).map(|request| request.start).collect()
    }
}

impl State {
    fn hub(&self, request: &Request, store: &str) -> Vec<u8> {
        let refuse =
            |status, code| reply(request, status, &format!("X-Error-Code: {code}\r\n"), b"");
        if let Some(revision) = request.path.strip_prefix(&format!("/api/models/{MODEL}/revision/"))
        {
            if revision != "main" && revision != self.commit {
                return refuse(404, "RevisionNotFound");
            }
            let siblings: Vec<_> =
                self.files.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
            let info = serde_json::json!({"sha": self.commit, "siblings": siblings});
            return reply(request, 200, "", info.to_string().as_bytes());
        }
        let Some(name) = request.path.strip_prefix(&format!("/{MODEL}/resolve/{}/", self.commit))
        else {
            return refuse(401, "RepoNotFound");
        };
        if self.gate.is_some() && self.gate != request.token {
            return refuse(401, "GatedRepo");
        }
        let bytes = &self.files[name];
        if name.ends_with(".safetensors") || name.ends_with(".gguf") {
            let (tag, size) = (hex(&Sha256::digest(bytes)), bytes.len());
            let headers = format!(
                "Location: {store}/store/{name}\r\n\
                 X-Linked-Etag: \"{tag}\"\r\nX-Linked-Size: {size}\r\n"
            );
            return reply(request, 302, &headers, b"");
        }
        let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
        reply(request, 200, &format!("ETag: \"{}\"\r\n", hex(&Sha1::digest(object))), bytes)
    }

    fn store(&self, request: &Request) -> Vec<u8> {
        // Its links are signed for one method.
        if request.method != "GET" {
            return reply(request, 403, "", b"");
        }
        let mut bytes = self.files[&request.path["/store/".len()..]].clone();
        bytes[0] ^= u8::from(self.corrupts);
        let size = bytes.len();
        let (mut response, end) = match request.end.filter(|_| !self.ignores_ranges) {
            None => (reply(request, 200, "ETag: \"the-store's-own\"\r\n", &bytes), size),
            Some(end) => {
                let range =
                    format!("Content-Range: bytes {}-{}/{size}\r\n", request.start, end - 1);
                (reply(request, 206, &range, &bytes[request.start..end]), end)
            }
        };
        if let Some(cut) = self.cut_at {
            response.truncate(response.len() - end.saturating_sub(cut.max(request.start)));
        }
        response
    }
}

fn listen(
    state: &Arc<Mutex<State>>,
    answer: impl Fn(&State, &Request) -> Vec<u8> + Send + 'static,
) -> String {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let (request, mut state) = (read_request(&stream), state.lock().unwrap());
            let hiccup = state.hiccups.pop();
            if hiccup == Some("") {
                silent.push(stream);
                continue;
            }
            let response = hiccup.map_or_else(
                || answer(&state, &request),
                |head| {
                    format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                        .into()
                },
            );
            state.requests.push(request);
            drop(state);
            // A client that wants only a header hangs up early.
            _ = stream.write_all(&response);
        }
    });
    address
}

fn read_request(stream: &TcpStream) -> Request {
    let mut request = Request::default();
    for line in
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty())
    {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [method, path, "HTTP/1.1"] => {
                (request.method, request.path) = (method.into(), path.into())
            }
            ["authorization:", "Bearer", token] => request.token = Some(token.into()),
            ["range:", range] => {
                let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
                (request.start, request.end) =
                    (first.parse().unwrap(), last.parse().ok().map(|last: usize| last + 1));
            }
            _ => {}
        }
    }
    request
}

fn reply(request: &Request, status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    [head.as_bytes(), if request.method == "HEAD" { &[] } else { body }].concat()
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
