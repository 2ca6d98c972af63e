//! How a server is set up.

use crate::limits;

/// Where a server listens, and whom it serves.
#[derive(Clone)]
pub struct Options {
    /// An address or a host name.
    pub host: String,
    /// 0 takes any free port.
    pub port: u16,
    /// What requests must send as a Bearer token or in `x-api-key`.
    pub api_key: Option<String>,
    /// Allows a bind beyond loopback with no key.
    pub allow_open_bind: bool,
    /// The origins whose web pages may call the server. `*` is all of them.
    pub cors_origins: Vec<String>,
    /// More names that `Host` may have when there is no key. `*` is all of them.
    pub allowed_hosts: Vec<String>,
    /// The hosts, each with an optional port, that images may be fetched from.
    pub allowed_media_hosts: Vec<String>,
    /// Leaves unconstrained the calls that a model chooses to make, except those of strict tools.
    pub free_tool_calls: bool,
    /// The limit on the memory of the whole process, if there is one.
    pub memory_ceiling: Option<u64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8000,
            api_key: None,
            allow_open_bind: false,
            cors_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            allowed_media_hosts: Vec::new(),
            free_tool_calls: false,
            memory_ceiling: None,
        }
    }
}

impl Options {
    /// All the memory that a plan should set aside for the server.
    pub fn reserved_bytes(&self) -> u64 {
        self.request_bytes() + self.stored_bytes()
    }

    /// The memory for stored responses.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.request_bytes() / 8
    }

    /// The memory for requests that are being received and read.
    pub fn request_bytes(&self) -> u64 {
        let (least, most) = limits::REQUEST_MEMORY.into_inner();
        self.memory_ceiling.map_or(most, |ceiling| (ceiling / 12).clamp(least, most))
    }
}
