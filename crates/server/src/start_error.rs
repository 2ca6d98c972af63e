use std::io;
use std::net::SocketAddr;

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    #[error("cannot find the host '{0}'; give --host an address of this machine")]
    UnknownHost(String),
    #[error(
        "--host {0} lets other machines use this server; \
         set --api-key, or pass --allow-no-api-key if the network is trusted"
    )]
    OpenBind(String),
    #[error("port {0} is already in use; stop what uses it, or choose another --port")]
    PortInUse(u16),
    #[error("cannot listen on {address}: {reason}; choose another --host or --port")]
    Listen { address: SocketAddr, reason: io::Error },
    #[error("{flag} must be {expected}")]
    BadOption { flag: &'static str, expected: &'static str },
    #[error("cannot start the server: {0}")]
    System(io::Error),
}
