//! Runs the sources, and decides which resource has which device. It knows nothing of holders.
//!
//! A [`worker`] scans for each rule, the [`plan`] combines their scans, and [`cordons`] take devices out of service.
//! [`units`] and [`dra_names`] give the devices their ids under each API. Only `provision` ever changes hardware.

pub mod cordons;
pub mod dra_names;
mod nodes;
mod ownership;
pub mod plan;
mod provision;
mod rdma;
pub mod units;
mod vendor_specs;
pub mod worker;

use std::{collections::BTreeMap, sync::Arc};

use linkmap::model::Resource;

/// All that the front ends know of the node's devices.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    pub resources: Vec<Arc<Resource>>,
    /// Has a resource without devices for each name that a rule has, and that the device plugin API does not offer now.
    pub unoffered: Vec<Arc<Resource>>,
    /// Is true once every rule has been scanned, and its hardware provisioned.
    pub is_complete: bool,
    /// Is true if no config was given, so that another plugin may be meant to serve a resource.
    pub is_default_config: bool,
    /// Is true if the flags or the config call for the pod watch.
    pub needs_pods: bool,
    /// Is true if a rule has `api: dra`, whether or not it finds a device.
    pub uses_dra: bool,
    /// Maps each source that should work to the reason why its driver does not answer, if so.
    pub outages: BTreeMap<&'static str, Option<String>>,
    /// Names the sources whose drivers have yet to say where some ports lead.
    pub unknown_links: Vec<&'static str>,
    /// Names the source of each rule.
    pub sources: Vec<&'static str>,
    /// Names the rights without which some devices cannot be listed.
    pub missing_rights: Vec<String>,
    /// Counts the bad files, clashes, overflows and missing rights that are being worked around.
    pub errors: usize,
    /// Describes those, and all else that is amiss apart from the outages.
    pub warnings: Vec<String>,
}

impl Inventory {
    pub fn dra_resources(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.resources.iter().filter(|resource| resource.allocation.is_dra())
    }

    pub fn device_plugin_resources(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.resources.iter().filter(|resource| !resource.allocation.is_dra())
    }
}
