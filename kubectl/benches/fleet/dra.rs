//! Models the scheduler's DRA allocator on the slices that the plugin's own code makes.

use std::sync::Arc;

use anyhow::Result;
use kubectl_linkmap::simulation::{self, Chooser, Machine, choosers::RESOURCE};
use linkmap::model::{CardId, ContainerEdits, Device, DeviceInfo, Link, LinkmapVariable, Resource};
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

/// Says what a job's claim asks for. The scheduler of Kubernetes 1.34 does not rank nodes by their devices.
#[derive(PartialEq)]
pub enum Dra {
    Count,
    Prefer,
    Require,
}

impl Chooser for Dra {
    type Score = u64;

    fn offer(
        &mut self,
        machine: &Machine,
        free: &[usize],
        size: usize,
    ) -> Result<Option<simulation::Offer<u64>>> {
        let devices = free_devices(machine, free);
        // The allocator takes the first devices that fit, with `matchAttribute: linkmap/group<size>` or without.
        let name = format!("group{size}");
        let group =
            devices.iter().find_map(|device| device.attributes.get(&name)).filter(|_| *self != Self::Count);
        let fitting =
            devices.iter().filter(|device| group.is_none() || device.attributes.get(&name) == group);
        let cards = Some(fitting.take(size).map(card_of).collect());
        Ok((group.is_some() || *self != Self::Require).then_some(simulation::Offer { score: 0, cards }))
    }
}

/// Makes a node's slice, and returns its free devices. A device's name is the number of its card.
fn free_devices(machine: &Machine, free: &[usize]) -> Vec<SliceDevice> {
    let rule = Config::parse("resources: [{source: intel, api: dra}]", "".as_ref()).unwrap().rules.remove(0);
    let card = |(at, info): (usize, &DeviceInfo)| {
        let info = DeviceInfo { id: at.to_string(), ..info.clone() };
        Device::new(info, CardId::Uuid(at.to_string()), ContainerEdits::default())
    };
    let resource = Resource {
        devices: machine.topology.devices.iter().enumerate().map(card).collect(),
        links: machine
            .graph
            .links()
            .map(|(a, b, lanes)| Link::new(a.to_string(), b.to_string(), lanes))
            .collect(),
        ..rule.common.resource(RESOURCE.into(), &LinkmapVariable)
    };
    let inventory = Inventory { resources: vec![Arc::new(resource)], ..Inventory::default() };
    let held = machine.healthy.iter().filter(|card| !free.contains(card));
    let held = held.map(|card| AllocatedDevice { name: card.to_string(), ..AllocatedDevice::default() });
    let claims = [ResourceClaim { devices: held.collect(), ..ResourceClaim::default() }];
    let mut devices = slice::devices(&Offer::new(&inventory, &[], &[], Some(&claims)), Features::default());
    devices.retain(|device| free.contains(&card_of(device)));
    devices
}

fn card_of(device: &SliceDevice) -> usize {
    device.name.parse().unwrap()
}
