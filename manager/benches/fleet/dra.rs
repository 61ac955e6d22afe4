//! Models the scheduler's DRA allocator on the slices that the plugin's own code makes.

use std::sync::Arc;

use itertools::Itertools;
use linkmap::model::{CardId, ContainerEdits, Device, DeviceInfo, Graph, Link, LinkmapVariable, Resource};
use linkmap_k8s::{
    resource_claim::{AllocatedDevice, ResourceClaim},
    resource_slice::SliceDevice,
};
use linkmap_plugin::{
    config::Config,
    dra::{
        offer::Offer,
        slice::{self, Features},
    },
    inventory::Inventory,
};

use crate::{CARDS, GPU};

/// One node's inventory, and the free devices of its slice. A device's name is the number of its card.
pub struct DraNode {
    inventory: Inventory,
    free: Vec<SliceDevice>,
}

impl DraNode {
    pub fn new(graph: &Graph) -> Self {
        let rule =
            Config::parse("resources: [{source: intel, api: dra}]", "".as_ref()).unwrap().rules.remove(0);
        let card = |at: usize| {
            let info = DeviceInfo { numa: Some(at as u32 / 4), ..DeviceInfo::new(at.to_string()) };
            Device::new(info, CardId::Uuid(at.to_string()), ContainerEdits::default())
        };
        let resource = Resource {
            devices: (0..CARDS).map(card).collect(),
            links: graph
                .links()
                .map(|(a, b, lanes)| Link::new(a.to_string(), b.to_string(), lanes))
                .collect(),
            ..rule.common.resource(GPU.into(), &LinkmapVariable)
        };
        let inventory = Inventory { resources: vec![Arc::new(resource)], ..Inventory::default() };
        let mut node = Self { inventory, free: Vec::new() };
        node.publish(&(0..CARDS).collect_vec());
        node
    }

    /// Makes the slice anew, with every other card allocated.
    pub fn publish(&mut self, free: &[usize]) {
        let held = (0..CARDS).filter(|card| !free.contains(card));
        let devices =
            held.map(|card| AllocatedDevice { name: card.to_string(), ..AllocatedDevice::default() });
        let claims = [ResourceClaim { devices: devices.collect(), ..ResourceClaim::default() }];
        self.free =
            slice::devices(&Offer::new(&self.inventory, &[], &[], Some(&claims)), Features::default());
        self.free.retain(|device| free.contains(&card_of(device)));
    }

    /// Returns what first fit gives a claim without constraints.
    pub fn any(&self, size: usize) -> Option<Vec<usize>> {
        Some(self.free.get(..size)?.iter().map(card_of).collect())
    }

    /// Returns what first fit gives a claim with `matchAttribute: linkmap/group<size>`.
    pub fn linked(&self, size: usize) -> Option<Vec<usize>> {
        let name = format!("group{size}");
        let first = self.free.iter().find_map(|device| device.attributes.get(&name))?;
        Some(
            self.free
                .iter()
                .filter(|device| device.attributes.get(&name) == Some(first))
                .map(card_of)
                .collect(),
        )
    }
}

fn card_of(device: &SliceDevice) -> usize {
    device.name.parse().unwrap()
}
