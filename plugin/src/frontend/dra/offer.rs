//! Works out which devices are offered through DRA, under which names, and how far claims have taken each. No I/O.

use std::{collections::HashSet, sync::Arc};

use itertools::Itertools;
use linkmap::model::{Device, Resource};
use linkmap_k8s::resource_claim::{AllocatedDevice, ResourceClaim};
use tokio::sync::watch;

use super::{names, prepared::PreparedClaim};
use crate::inventory::{
    Inventory,
    holders::{self, Holder, Holding},
};

/// Holds the resources that have `api: dra`.
#[derive(Debug, Default, PartialEq)]
pub struct Offer {
    pub resources: Vec<OfferedResource>,
    /// Is true once every rule has been scanned.
    pub is_scanned: bool,
    /// Is true once the claims of the node's pods have been read, so that a device that seems free is.
    pub knows_claims: bool,
}

/// Holds a resource, with what it hands out. No two devices of an offer have one name.
#[derive(Debug, PartialEq)]
pub struct OfferedResource {
    pub resource: Arc<Resource>,
    pub devices: Vec<OfferedDevice>,
}

/// Represents a card, a tile, a virtual function or a node under /dev.
#[derive(Debug, PartialEq)]
pub struct OfferedDevice {
    pub name: String,
    /// Holds the position of its card among the resource's devices.
    pub card: usize,
    /// Holds its position among what that card hands out.
    part: usize,
    /// Counts the units that claims have. A device that is not shared has one.
    pub used: u32,
    /// Is true if a claim has some of it that is still prepared, though the scheduler no longer counts that claim.
    pub is_being_released: bool,
    pub state: DeviceState,
}

#[derive(Debug, PartialEq)]
pub enum DeviceState {
    Healthy,
    Unhealthy,
    Gone,
    /// A pod holds it in a way that the scheduler does not count. The text says how.
    Withheld(String),
}

/// Follows all that the offer depends on.
#[derive(Clone)]
pub struct OfferInputs {
    pub inventory: watch::Receiver<Arc<Inventory>>,
    pub container_holders: watch::Receiver<Arc<Vec<Holder>>>,
    pub prepared: watch::Receiver<Arc<Vec<PreparedClaim>>>,
    /// Lists the claims of the node's live pods, once they have been read.
    pub allocated: watch::Receiver<Option<Arc<Vec<ResourceClaim>>>>,
}

impl OfferInputs {
    /// Makes the offer as it is now.
    pub fn offer(&mut self) -> Offer {
        let inventory = self.inventory.borrow_and_update().clone();
        let holders = self.container_holders.borrow_and_update().clone();
        let prepared = self.prepared.borrow_and_update().clone();
        let allocated = self.allocated.borrow_and_update().clone();
        Offer::new(&inventory, &holders, &prepared, allocated.as_deref().map(Vec::as_slice))
    }

    /// Waits until any input has changed.
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.inventory.changed() => {}
            _ = self.container_holders.changed() => {}
            _ = self.prepared.changed() => {}
            _ = self.allocated.changed() => {}
        }
    }
}

impl Offer {
    /// Makes the offer. A device is taken from when the scheduler allocates it until the kubelet has its claim
    /// unprepared, which after a forced deletion is later than the scheduler thinks.
    pub fn new(
        inventory: &Inventory,
        container_holders: &[Holder],
        prepared: &[PreparedClaim],
        allocated: Option<&[ResourceClaim]>,
    ) -> Self {
        let holders =
            container_holders.iter().cloned().chain(prepared.iter().flat_map(PreparedClaim::holders));
        let holders = holders.collect_vec();
        let mut conflicts = holders::conflicts(&inventory.resources, &holders);
        conflicts.retain(|held| held.holder.state.may_be_alive());
        let unprepared =
            allocated.into_iter().flatten().filter(|claim| !prepared.iter().any(|own| own.is_of(claim)));
        let claims = prepared.iter().map(|own| &own.claim).chain(unprepared);
        let taken =
            claims.flat_map(|claim| &claim.devices).filter(|device| !device.has_admin_access).collect_vec();

        let is_counted = |own: &PreparedClaim, claim: &ResourceClaim| {
            own.is_of(claim) || own.may_be(claim) && claim.devices.is_empty()
        };
        let released = prepared
            .iter()
            .filter(|own| allocated.is_some_and(|all| !all.iter().any(|claim| is_counted(own, claim))));
        let being_released: HashSet<_> = released.flat_map(|own| own.held.keys()).collect();

        let resources = inventory
            .dra_resources()
            .map(|resource| OfferedResource::new(resource, prepared, &conflicts, &taken));
        let mut resources = resources.collect_vec();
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
        prepared: &[PreparedClaim],
        conflicts: &[Holding],
        taken: &[&AllocatedDevice],
    ) -> Self {
        let places = resource.devices.iter().enumerate();
        let places =
            places.flat_map(|(at, card)| (0..resource.handed_out(card).len()).map(move |part| (at, part)));
        let offered = |((at, part), name): ((usize, usize), String)| {
            let card = &resource.devices[at];
            let device = &resource.handed_out(card)[part];
            // The scheduler counts a device as taken only under the name that its claim has.
            let name =
                prepared.iter().find_map(|claim| claim.name_of(resource, device)).map_or(name, str::to_owned);
            let shares = taken.iter().filter(|share| share.name == name);
            let state = match conflicts.iter().find(|held| std::ptr::eq(held.device, device)) {
                Some(conflict) => DeviceState::Withheld(conflict.describe()),
                None if device.is_gone => DeviceState::Gone,
                None if device.info.healthy && card.info.healthy => DeviceState::Healthy,
                None => DeviceState::Unhealthy,
            };
            let used = shares.map(|share| units(resource, device, share)).fold(0, u32::saturating_add);
            (resource.shares_of(device) > 0).then_some(OfferedDevice {
                name,
                card: at,
                part,
                used,
                is_being_released: false,
                state,
            })
        };
        Self {
            resource: resource.clone(),
            devices: places.zip(names::of_devices(resource)).filter_map(offered).collect(),
        }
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

/// Counts the units of a device that an allocation has. One without an amount of memory has all of them.
pub fn units(resource: &Resource, device: &Device, allocated: &AllocatedDevice) -> u32 {
    match resource.unit_mib().zip(allocated.memory_bytes) {
        Some((unit, bytes)) => bytes.div_ceil(1 << 20).div_ceil(unit).max(1).try_into().unwrap_or(u32::MAX),
        None => resource.shares_of(device),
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
