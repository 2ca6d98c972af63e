//! One connection: it tells a client that has left from one that has only finished sending, and
//! drops one that has stopped reading.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::{Frame, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, interval};

use crate::{limits, patience};

/// How often a connection whose client has finished sending is checked for a reset.
const RESET_CHECK: Duration = Duration::from_millis(20);

/// When its client leaves, hyper drops the handler or the response's stream, and with it the work.
pub async fn serve(stream: TcpStream, router: Router, mut closing: watch::Receiver<()>) {
    // An error here or below means that the client has gone, which its request's log line says.
    stream.set_nodelay(true).ok();
    let (activity, router) = (Arc::<Activity>::default(), TowerToHyperService::new(router));
    let service = service_fn(|request| {
        let answering = Answering::begin(&activity);
        let watched = |body| Watched { body, _answering: answering };
        router.call(request).map(|response| response.map(|response| response.map(watched)))
    });
    let socket =
        Socket { stream, activity: activity.clone(), is_ahead: false, checks: None, stall: None };
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits::HEAD_TIME)
            .max_buf_size(limits::HEAD_BYTES)
            .serve_connection(TokioIo::new(socket), service)
    );
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    // Half a header is no request to wait for.
    if activity.is_busy() {
        connection.await.ok();
    }
}

#[derive(Default)]
struct Activity {
    /// From a request's head to the end of its response's body.
    is_answering: AtomicBool,
    /// Until the first byte of that response.
    is_silent: AtomicBool,
    /// Bytes wait for the client to read.
    is_blocked: AtomicBool,
}

impl Activity {
    fn is_busy(&self) -> bool {
        self.is_answering.load(Ordering::Relaxed) || self.is_blocked.load(Ordering::Relaxed)
    }
}

struct Answering(Arc<Activity>);

impl Answering {
    fn begin(activity: &Arc<Activity>) -> Self {
        activity.is_answering.store(true, Ordering::Relaxed);
        activity.is_silent.store(true, Ordering::Relaxed);
        Self(activity.clone())
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.is_answering.store(false, Ordering::Relaxed);
    }
}

struct Watched {
    body: Body,
    _answering: Answering,
}

impl HttpBody for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

struct Socket {
    stream: TcpStream,
    activity: Arc<Activity>,
    /// The next response's first byte has been sent ahead of it.
    is_ahead: bool,
    /// Once the client has finished sending.
    checks: Option<Interval>,
    /// Runs out while the client reads nothing.
    stall: Option<BoxFuture<'static, ()>>,
}

impl Socket {
    /// A client that has closed and one that has half-closed look alike, until they are sent a byte:
    /// the first answers with a reset. Every response starts with the same one.
    fn poll_for_reset(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Activity { is_silent, is_blocked, .. } = &*self.activity;
        if !is_blocked.load(Ordering::Relaxed) && is_silent.swap(false, Ordering::Relaxed) {
            self.is_ahead = self.stream.try_write(b"H").is_ok_and(|sent| sent == 1);
        }
        let checks = self.checks.get_or_insert_with(|| interval(RESET_CHECK));
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ready!(checks.poll_tick(context));
            if let Some(reset) = self.stream.take_error()? {
                return Poll::Ready(Err(reset));
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let has_ended = room > 0 && buffer.remaining() == room;
        if has_ended && self.activity.is_busy() {
            return self.poll_for_reset(context);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.activity.is_silent.store(false, Ordering::Relaxed);
        if std::mem::take(&mut self.is_ahead) {
            return Poll::Ready(Ok(1));
        }
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, buffers);
        self.activity.is_blocked.store(written.is_pending(), Ordering::Relaxed);
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        let stall =
            self.stall.get_or_insert_with(|| patience::run_out(limits::UNREAD_TIME).boxed());
        stall.poll_unpin(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
