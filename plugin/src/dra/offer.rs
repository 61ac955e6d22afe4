//! Works out which devices are offered through DRA, under which names, and how far claims have taken each. No I/O.

use std::{collections::HashSet, sync::Arc};

use itertools::Itertools;
use linkmap::model::{Device, Resource};
use linkmap_k8s::resource_claim::{AllocatedDevice, ResourceClaim};

use crate::{
    holders::{Holding, PreparedClaim, Snapshot, claimed_units},
    inventory::{Inventory, dra_names},
};

/// The resources that have `api: dra`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub resources: Vec<OfferedResource>,
    /// Is true once every rule has been scanned.
    pub is_scanned: bool,
    /// Is true once the claims of the node's pods have been read, so that a device that seems free is.
    pub knows_claims: bool,
}

/// A resource, with what it hands out. No two devices of an offer have one name.
#[derive(Debug, PartialEq, Eq)]
pub struct OfferedResource {
    pub resource: Arc<Resource>,
    pub devices: Vec<OfferedDevice>,
}

/// Represents a card, a tile, a virtual function or a node under /dev.
#[derive(Debug, PartialEq, Eq)]
pub struct OfferedDevice {
    pub name: String,
    /// The position of its card among the resource's devices.
    pub card: usize,
    /// Its position among what that card hands out.
    part: usize,
    /// Counts the units that claims have. A device that is not shared has one.
    pub used: u32,
    /// Is true if a claim has some of it that is still prepared, though the scheduler no longer counts that claim.
    pub is_being_released: bool,
    pub state: DeviceState,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DeviceState {
    Healthy,
    Unhealthy,
    Gone,
    /// A pod holds it in a way that the scheduler does not count. The text says how.
    Withheld(String),
}

impl Offer {
    /// Makes the offer that is published.
    pub fn of(now: &Snapshot) -> Self {
        Self::with_allocated(now, now.allocated.as_deref().map(Vec::as_slice))
    }

    /// Does the same as if the scheduler had allocated only these claims beside the prepared ones.
    pub fn with_allocated(now: &Snapshot, allocated: Option<&[ResourceClaim]>) -> Self {
        let conflicts = now.conflicts().filter(|held| held.holder.owner.state().may_be_alive());
        Self::new(now.inventory(), &conflicts.collect_vec(), &now.claims().collect_vec(), allocated)
    }

    /// Makes the offer. A device is taken from when the scheduler allocates it until the kubelet has its claim
    /// unprepared, which after a forced deletion is later than the scheduler thinks.
    pub fn new(
        inventory: &Inventory,
        conflicts: &[Holding],
        prepared: &[&PreparedClaim],
        allocated: Option<&[ResourceClaim]>,
    ) -> Self {
        let is_prepared = |claim: &ResourceClaim| prepared.iter().any(|record| record.is_of(claim));
        let unprepared = allocated.into_iter().flatten().filter(|claim| !is_prepared(claim));
        let claims = prepared.iter().map(|record| &record.claim).chain(unprepared);
        let taken =
            claims.flat_map(|claim| &claim.devices).filter(|device| !device.has_admin_access).collect_vec();

        let is_counted = |record: &PreparedClaim, claim: &ResourceClaim| {
            record.is_of(claim) || record.may_be(claim) && claim.devices.is_empty()
        };
        let released = prepared
            .iter()
            .filter(|record| allocated.is_some_and(|all| !all.iter().any(|claim| is_counted(record, claim))));
        let being_released: HashSet<_> = released.flat_map(|record| record.held.keys()).collect();

        let offered = |resource| OfferedResource::new(resource, prepared, conflicts, &taken);
        let mut resources = inventory.dra_resources().map(offered).collect_vec();
        remove_repeated_names(&mut resources);
        for device in resources.iter_mut().flat_map(|resource| &mut resource.devices) {
            device.is_being_released = being_released.contains(&device.name);
        }
        Self { resources, is_scanned: inventory.is_complete, knows_claims: allocated.is_some() }
    }

    pub fn devices(&self) -> impl Iterator<Item = (&OfferedResource, &OfferedDevice)> {
        self.resources
            .iter()
            .flat_map(|resource| resource.devices.iter().map(move |device| (resource, device)))
    }

    pub fn find(&self, name: &str) -> Option<(&OfferedResource, &OfferedDevice)> {
        self.devices().find(|(_, device)| device.name == name)
    }
}

impl OfferedResource {
    fn new(
        resource: &Arc<Resource>,
        prepared: &[&PreparedClaim],
        conflicts: &[Holding],
        taken: &[&AllocatedDevice],
    ) -> Self {
        let offered = |((at, part), name): ((usize, usize), String)| {
            let card = &resource.devices[at];
            let device = &resource.handed_out(card)[part];
            // The scheduler counts a device as taken only under the name that its claim has.
            let name =
                prepared.iter().find_map(|claim| claim.name_of(resource, device)).map_or(name, str::to_owned);
            let shares = taken.iter().filter(|share| share.name == name);
            let is_here = |Holding { resource: other, key, .. }: &&Holding| {
                other.name == resource.name && (key.device.card, key.device.part) == (at, part)
            };
            let state = match conflicts.iter().find(is_here) {
                Some(conflict) => DeviceState::Withheld(conflict.describe()),
                None if device.is_gone => DeviceState::Gone,
                None if device.info.healthy && card.info.healthy => DeviceState::Healthy,
                None => DeviceState::Unhealthy,
            };
            let used =
                shares.map(|share| claimed_units(resource, device, share)).fold(0, u32::saturating_add);
            let offered = OfferedDevice { name, card: at, part, used, is_being_released: false, state };
            (resource.shares_of(device) > 0).then_some(offered)
        };
        let devices = resource.positions().zip(dra_names::of_devices(resource)).filter_map(offered).collect();
        Self { resource: resource.clone(), devices }
    }

    /// Returns what a container with this device is given.
    pub fn handed_out(&self, device: &OfferedDevice) -> &Device {
        &self.resource.handed_out(&self.resource.devices[device.card])[device.part]
    }

    pub fn is_cordoned(&self, device: &OfferedDevice) -> bool {
        self.resource.devices[device.card].is_cordoned
    }

    /// Counts the device's units that no claim has.
    pub fn free_units(&self, device: &OfferedDevice) -> u32 {
        self.resource.shares_of(self.handed_out(device)).saturating_sub(device.used)
    }
}

/// Leaves each name to the device that can best use it. A device may have the name of one that has gone, or of one
/// whose place it has taken.
fn remove_repeated_names(resources: &mut [OfferedResource]) {
    let is_usable =
        |device: &OfferedDevice| matches!(device.state, DeviceState::Healthy | DeviceState::Unhealthy);
    let devices = resources.iter().flat_map(|resource| &resource.devices);
    let usable: HashSet<_> =
        devices.filter(|device| is_usable(device)).map(|device| device.name.clone()).collect();
    let mut seen = HashSet::new();
    for resource in resources {
        let keeps_name = |device: &OfferedDevice| is_usable(device) || !usable.contains(&device.name);
        resource.devices.retain(|device| keeps_name(device) && seen.insert(device.name.clone()));
    }
}
