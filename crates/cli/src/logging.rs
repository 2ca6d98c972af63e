//! Sends Kiln's log lines to standard error.

use crate::log_queue::LogQueue;
use std::fmt;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// A server's lines have a time, and go through a [`LogQueue`], which is emptied when it is dropped.
pub fn start(verbose: bool, is_server: bool) -> Option<LogQueue> {
    let queue = is_server.then(LogQueue::start).flatten();
    let writer = match &queue {
        Some(queue) => BoxMakeWriter::new(queue.writer()),
        None => BoxMakeWriter::new(std::io::stderr),
    };
    let ours = Targets::new().with_target("kiln", if verbose { Level::DEBUG } else { Level::INFO });
    let lines = tracing_subscriber::fmt::layer()
        .event_format(Plain { has_time: is_server })
        .with_writer(writer);
    tracing_subscriber::registry().with(lines).with(ours).init();
    queue
}

/// The message alone, or behind `warning:` or `error:`.
struct Plain {
    has_time: bool,
}

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if self.has_time {
            write!(line, "{} ", jiff::Zoned::now().strftime("%Y-%m-%dT%H:%M:%S%.3f%:z"))?;
        }
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
