//! Says why a reading is not used.

/// Describes a reading that is not used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
    /// Is true if only a new process can be expected to get a good reading.
    pub needs_restart: bool,
}

/// Classifies a failure, for the metrics and the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Connect,
    Tls,
    Timeout,
    Unauthorized,
    Status,
    NoData,
    Cut,
    TooLarge,
    NotMetrics,
    NoTopology,
    Malformed,
    Incomplete,
    File,
    Driver,
}

impl Cause {
    /// Lists every cause with its name in the metrics.
    pub const ALL: [(Self, &str); 14] = [
        (Self::Connect, "connect"),
        (Self::Tls, "tls"),
        (Self::Timeout, "timeout"),
        (Self::Unauthorized, "unauthorized"),
        (Self::Status, "status"),
        (Self::NoData, "nodata"),
        (Self::Cut, "cut"),
        (Self::TooLarge, "too_large"),
        (Self::NotMetrics, "not_metrics"),
        (Self::NoTopology, "no_topology"),
        (Self::Malformed, "malformed"),
        (Self::Incomplete, "incomplete"),
        (Self::File, "file"),
        (Self::Driver, "driver"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL.iter().find(|(cause, _)| *cause == self).map_or("", |(_, name)| name)
    }

    /// Makes a failure of this cause. An error's whole chain goes into the message.
    pub fn because(self, message: impl std::fmt::Display) -> Failure {
        Failure { cause: self, message: format!("{message:#}"), needs_restart: false }
    }
}
