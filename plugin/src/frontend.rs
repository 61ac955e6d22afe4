//! Holds the front ends: the device plugin API, the writer of the Node, and the client of KubeShare's
//! protocol. Each reads the inventory, and owns its state and its wire types.

pub mod device_plugin;
pub mod kubeshare;
pub mod node;

use anyhow::Result;
use linkmap::resource::Resource;

/// Fails if some front end cannot offer `resource` beside the `others`.
pub fn validate(resource: &Resource, others: &[&Resource]) -> Result<()> {
    device_plugin::device_list::check_size(resource)?;
    node::annotation::check(resource, others)
}
