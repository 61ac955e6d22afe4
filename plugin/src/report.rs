//! Tells people and the scheduler how the node stands: through labels, Events, metrics, the log and `status`.

pub mod events;
pub mod grant;
pub mod labels;
pub mod metrics;
pub mod node_status;
pub mod readiness;

use crate::inventory::Inventory;

/// Names each source whose driver does not answer, with the cause.
fn outages(inventory: &Inventory) -> impl Iterator<Item = String> {
    inventory.outages.iter().filter_map(|(source, cause)| Some(format!("{source}: {}", cause.as_ref()?)))
}
