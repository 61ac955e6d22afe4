//! Sets up logging, and keeps it quiet while nothing changes.

use std::collections::BTreeSet;

use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Says how log lines are written.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Sends log lines to standard error. As with klog, a `verbosity` of 3 or more adds debug lines.
pub fn init(format: Format, verbosity: i32) {
    let level = if verbosity >= 3 { Level::DEBUG } else { Level::INFO };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Libraries would repeat on every retry what we report once.
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("linkmap", level)).init();
}

/// Logs each standing warning once, when it starts to apply.
#[derive(Debug, Default)]
pub struct WarningLog {
    standing: BTreeSet<String>,
}

impl WarningLog {
    pub fn set(&mut self, warnings: impl IntoIterator<Item = String>) {
        let now: BTreeSet<_> = warnings.into_iter().collect();
        for warning in now.difference(&self.standing) {
            tracing::warn!("{warning}");
        }
        self.standing = now;
    }
}
