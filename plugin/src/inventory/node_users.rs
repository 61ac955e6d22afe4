//! Finds which devices have a device node, and so tells a device's own nodes from those that several share. No I/O.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use itertools::Itertools;
use linkmap::model::{CardId, Device, Resource, ResourceKind};

/// Maps some node ids to the devices that have them, and to how many those are. Tiles of one card count as one.
pub struct NodeUsers<'a>(HashMap<Cow<'a, str>, (Vec<User<'a>>, usize)>);

type User<'a> = (&'a Resource, &'a Device);

impl<'a> NodeUsers<'a> {
    pub fn find(resources: &'a [Arc<Resource>], ids: impl Iterator<Item = Cow<'a, str>>) -> Self {
        let mut users: HashMap<_, (Vec<User>, _)> = ids.map(|id| (id, Default::default())).collect();
        if !users.is_empty() {
            for (resource, device) in present(resources) {
                for id in node_ids(device) {
                    users.get_mut(&id).into_iter().for_each(|(users, _)| users.push((resource, device)));
                }
            }
        }
        for (users, count) in users.values_mut() {
            *count = users.iter().map(|(_, device)| device.physical.without_tile()).unique().count();
        }
        Self(users)
    }

    /// Finds the users of every id of the devices that share any of these ids.
    pub fn of_sharers(&self, resources: &'a [Arc<Resource>]) -> Self {
        let sharers = self.0.values().filter(|(_, count)| *count > 1).flat_map(|(users, _)| users);
        Self::find(resources, sharers.flat_map(|(_, device)| node_ids(device)))
    }

    pub fn of(&self, id: &str) -> &[User<'a>] {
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

/// Lists the devices that are there to be held.
pub fn present(resources: &[Arc<Resource>]) -> impl Iterator<Item = User<'_>> {
    let resources = resources.iter().filter(|resource| resource.kind != ResourceKind::Monitoring);
    resources.flat_map(|resource| {
        resource.all_handed_out().filter(|device| !device.is_gone).map(|device| (&**resource, device))
    })
}

/// Lists what a device can be recognised by, apart from its physical id.
pub fn node_ids(device: &Device) -> impl Iterator<Item = Cow<'_, str>> {
    device.nodes.iter().flat_map(|node| node.ids()).map(Into::into).chain(address_id(device).map(Into::into))
}

pub fn address_id(device: &Device) -> Option<String> {
    device.info.pci.map(|address| format!("pci {address}"))
}
