//! Holds the front ends: the device plugin API, DRA, the writer of the Node, and the client of KubeShare's
//! protocol. Each reads the inventory, and owns its state and its wire types.
//!
//! The first two hand out devices. `free_mesh`, `sweep`, `usage` and `events` go by what both have handed out.

pub mod device_plugin;
pub mod dra;
pub mod events;
pub mod free_mesh;
pub mod grant;
pub mod kubeshare;
pub mod metrics;
pub mod node;
pub mod socket;
pub mod sweep;
pub mod usage;

use anyhow::Result;
use linkmap::model::Resource;

use crate::inventory::plan::Limits;

/// Says what the front ends can offer.
pub const LIMITS: Limits = Limits { remove_unusable, validate };

fn remove_unusable(resource: &mut Resource) -> Vec<String> {
    let mut reasons = crate::prepare::remove_unusable(resource);
    if resource.allocation.is_dra() {
        reasons.extend(dra::slice::remove_unusable(resource));
    }
    reasons
}

fn validate(resource: &Resource, others: &[&Resource]) -> Result<()> {
    if resource.allocation.is_dra() {
        return dra::slice::check(resource, others);
    }
    device_plugin::device_list::check_size(resource)?;
    node::annotation::check(resource, others)
}
