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
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Connect,
    Tls,
    Timeout,
    Unauthorized,
    Status,
    #[strum(serialize = "nodata")]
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
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// Makes a failure of this cause. An error's whole chain goes into the message.
    pub fn because(self, message: impl std::fmt::Display) -> Failure {
        Failure { cause: self, message: format!("{message:#}"), needs_restart: false }
    }
}
