//! The socket, its connections and the shutdown.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::access::Access;
use crate::state::App;
use crate::{Models, Options, StartError, connection, limits, routes};

/// A server that has its address. It refuses connections until it also has a model.
pub struct Server {
    socket: TcpSocket,
    address: SocketAddr,
    access: Access,
    options: Options,
}

impl Server {
    /// Checks the options and takes the port. Call it first, because a model loads slowly.
    pub fn bind(options: Options) -> Result<Self, StartError> {
        let address = resolve(&options)?;
        let access = Access::new(&options, address.ip())?;
        let socket = bound_socket(address).map_err(|reason| listen_error(address, reason))?;
        let address = socket.local_addr().map_err(StartError::System)?;
        Ok(Self { socket, address, access, options })
    }

    /// Serves until SIGINT or SIGTERM, and then until the running requests have finished or a
    /// second signal comes.
    pub fn serve(self, models: Models) -> Result<(), StartError> {
        // The cores belong to the engine; these threads only move bytes.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            // Memory bounds the work, so that no request waits for a thread behind a slow one.
            .max_blocking_threads(limits::CONNECTIONS)
            .thread_name("kiln-http")
            // Schemas and templates are compiled by recursion.
            .thread_stack_size(16 << 20)
            .enable_all()
            .build()
            .map_err(StartError::System)?;
        let outcome = runtime.block_on(self.run(models));
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    }

    async fn run(self, models: Models) -> Result<(), StartError> {
        let Self { socket, address, access, options } = self;
        let mut signals = Signals::new().map_err(StartError::System)?;
        let backlog = limits::CONNECTIONS as u32;
        let listener = socket.listen(backlog).map_err(|reason| listen_error(address, reason))?;
        let entries = models.refreshed().await.unwrap_or_default();
        let served = match &entries[..] {
            [only] => only.offer().name.clone(),
            several => format!("{} models", several.len()),
        };
        tracing::info!("serving {served} at http://{address}");
        if entries.is_empty() {
            tracing::warn!(
                "there is no model yet; in another terminal, run \
                 `kiln pull HuggingFaceTB/SmolLM2-135M-Instruct` or any other, and it is served at once"
            );
        }
        models.load_pinned();
        let app = App::new(models, &options);
        let (models, router) = (app.models.clone(), routes::router(app, access));

        let places = Arc::new(Semaphore::new(limits::CONNECTIONS));
        let closing = watch::Sender::new(());
        loop {
            tokio::select! {
                (stream, place) = accept(&listener, &places) => {
                    let served = connection::serve(stream, router.clone(), closing.subscribe());
                    tokio::spawn(served.map(|()| drop(place)));
                }
                () = signals.next() => break,
            }
        }

        drop(listener);
        tracing::info!("stopping when the running requests finish; signal again to stop now");
        closing.send_replace(());
        tokio::select! {
            () = closing.closed() => {}
            () = signals.next() => return Ok(()),
            () = tokio::time::sleep(limits::SHUTDOWN_TIME) => {}
        }
        // Each writes its latest conversations to the disk cache as it stops.
        let loaded = models.entries().into_iter().filter_map(|entry| entry.history().loaded);
        let stops = loaded.map(|model| tokio::task::spawn_blocking(move || model.shut_down()));
        tokio::select! {
            _ = futures_util::future::join_all(stops) => {}
            () = signals.next() => {}
        }
        Ok(())
    }
}

fn resolve(options: &Options) -> Result<SocketAddr, StartError> {
    let host = options.host.trim_matches(['[', ']']);
    // `localhost` is also ::1, but clients are usually pointed at 127.0.0.1.
    let address = (host, options.port).to_socket_addrs().ok();
    address
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6))
        .ok_or_else(|| StartError::UnknownHost(options.host.clone()))
}

fn bound_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn listen_error(address: SocketAddr, reason: io::Error) -> StartError {
    match reason.kind() {
        io::ErrorKind::AddrInUse => StartError::PortInUse(address.port()),
        _ => StartError::Listen { address, reason },
    }
}

async fn accept(
    listener: &TcpListener,
    places: &Arc<Semaphore>,
) -> (TcpStream, OwnedSemaphorePermit) {
    let place = places.clone().acquire_owned().await.expect("the semaphore is never closed");
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return (stream, place),
            // Out of file descriptors, most likely, until another connection closes.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn new() -> io::Result<Self> {
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self { interrupt, terminate: signal(SignalKind::terminate())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_port_is_named() {
        let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = holder.local_addr().unwrap().port();
        let error = Server::bind(Options { port, ..Options::default() }).err().unwrap();
        assert!(error.to_string().starts_with(&format!("port {port} is already in use")));
    }
}
