//! Sends Kiln's log lines to standard error.

use std::fmt;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

pub fn start(verbose: bool) {
    let ours = Targets::new().with_target("kiln", if verbose { Level::DEBUG } else { Level::INFO });
    let lines = tracing_subscriber::fmt::layer().event_format(Plain).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// The message alone, or behind `warning:` or `error:`.
struct Plain;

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
        match *event.metadata().level() {
            Level::ERROR => line.write_str("error: ")?,
            Level::WARN => line.write_str("warning: ")?,
            _ => {}
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
