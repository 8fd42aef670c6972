//! The log on standard error: text on a terminal, and JSON Lines anywhere else.

use std::io::IsTerminal;

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Past this many unread lines the newest are dropped, so that a stalled reader cannot stall requests.
const BUFFERED_LINES: usize = 8192;

/// The last lines are written when the result is dropped.
pub fn start() -> Result<WorkerGuard> {
    let level = std::env::var("EDIC_LOG").map_or(Ok(LevelFilter::INFO), |level| level.parse()).context("EDIC_LOG")?;
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    let layer = match std::io::stderr().is_terminal() {
        true => layer.boxed(),
        false => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    // Libraries log the text that they handle, so they stay silent.
    tracing_subscriber::registry().with(layer.with_filter(Targets::new().with_target("edic", level))).init();
    // A panic's message can quote it too, as that of a bad slice of a string does.
    std::panic::set_hook(Box::new(|panic| tracing::error!(at = panic.location().map(ToString::to_string), "a panic")));
    Ok(guard)
}
