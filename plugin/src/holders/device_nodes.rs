//! Finds which devices have a device node, and so tells a device's own nodes from those that several share. No I/O.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use itertools::Itertools;
use linkmap::model::{CardId, Device, Resource, ResourceKind};

/// Maps some node ids to the devices that have them, and to how many those are. Tiles of one card count as one.
pub struct DevicesByNode<'a>(HashMap<Cow<'a, str>, (Vec<Located<'a>>, usize)>);

/// Identifies a device that containers are given, by its place in a list of resources.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceIndex {
    pub resource: usize,
    /// Gives the position of its card among the resource's devices.
    pub card: usize,
    /// Gives its position among what that card hands out.
    pub part: usize,
}

/// Joins a device to its resource and its index.
#[derive(Clone, Copy)]
pub struct Located<'a> {
    pub index: DeviceIndex,
    pub resource: &'a Resource,
    pub device: &'a Device,
}

impl DeviceIndex {
    pub fn locate(self, resources: &[Arc<Resource>]) -> Located<'_> {
        let resource = &resources[self.resource];
        Located {
            index: self,
            resource,
            device: &resource.handed_out(&resource.devices[self.card])[self.part],
        }
    }
}

impl<'a> DevicesByNode<'a> {
    pub fn find(resources: &'a [Arc<Resource>], ids: impl Iterator<Item = Cow<'a, str>>) -> Self {
        let mut users: HashMap<_, (Vec<Located>, _)> = ids.map(|id| (id, Default::default())).collect();
        if !users.is_empty() {
            for located in handed_out(resources).filter(|located| !located.device.is_gone) {
                for id in node_ids(located.device) {
                    users.get_mut(&id).into_iter().for_each(|(users, _)| users.push(located));
                }
            }
        }
        for (users, count) in users.values_mut() {
            *count = users.iter().map(|user| user.device.physical.without_tile()).unique().count();
        }
        Self(users)
    }

    /// Finds the users of every id of the devices that share any of these ids.
    pub fn of_sharers(&self, resources: &'a [Arc<Resource>]) -> Self {
        let sharers = self.0.values().filter(|(_, count)| *count > 1).flat_map(|(users, _)| users);
        Self::find(resources, sharers.flat_map(|sharer| node_ids(sharer.device)))
    }

    pub fn of(&self, id: &str) -> &[Located<'a>] {
        self.0.get(id).map_or(&[], |(users, _)| users)
    }

    pub fn count(&self, id: &str) -> usize {
        self.0.get(id).map_or(0, |(_, count)| *count)
    }

    /// Counts the users of the device's least shared node. It is 1 if anything tells the device from the others.
    pub fn fewest(&self, device: &Device) -> usize {
        let counts = device.nodes.iter().map(|node| self.count(&node.number));
        let is_known_hardware = matches!(device.physical.card, CardId::Uuid(_) | CardId::Pci(_));
        counts.min().filter(|_| !is_known_hardware).unwrap_or(1).max(1)
    }
}

/// Lists the devices that can be held, with those that have gone.
pub fn handed_out(resources: &[Arc<Resource>]) -> impl Iterator<Item = Located<'_>> {
    let held = resources.iter().enumerate().filter(|(_, resource)| resource.kind != ResourceKind::Monitoring);
    held.flat_map(move |(at, resource)| {
        resource
            .positions()
            .map(move |(card, part)| DeviceIndex { resource: at, card, part }.locate(resources))
    })
}

/// Lists what a device can be recognised by, apart from its physical id.
pub fn node_ids(device: &Device) -> impl Iterator<Item = Cow<'_, str>> {
    device.nodes.iter().flat_map(|node| node.ids()).map(Into::into).chain(address_id(device).map(Into::into))
}

pub fn address_id(device: &Device) -> Option<String> {
    device.info.pci.map(|address| format!("pci {address}"))
}
