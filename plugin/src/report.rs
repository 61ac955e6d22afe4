//! Tells people and the scheduler how the node stands: through labels, Events, metrics, the log and `status`.

pub mod events;
pub mod grant;
pub mod labels;
pub mod metrics;
pub mod node_status;
pub mod readiness;
