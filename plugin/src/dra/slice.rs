//! Decides what the node's ResourceSlice says. No I/O.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{
    model::{Degradation, Device, Graph, PartKind, Policy, Resource, Sharing},
    pick::{
        groups::Grouping,
        share::{self, UnitCounts},
    },
};
use linkmap_k8s::resource_slice::{Attribute, Capacity, GROUP, MEMORY, Size, SliceDevice, Taint};

use super::offer::{DeviceState, Offer, OfferedDevice, OfferedResource};

const MAX_DEVICES: usize = 128;
/// From Kubernetes 1.35, a slice with any taint may have only this many devices.
const MAX_DEVICES_WITH_TAINTS: usize = 64;
/// A device may have this many attributes and capacities together.
const MAX_ATTRIBUTES: usize = 32;
/// One that is in a group of every size can have three too many. It then goes without the widths of these sizes.
const RARE_SIZES: [usize; 3] = [7, 5, 3];
const MAX_STRING_BYTES: usize = 64;
/// A quantity is at most 2^63 - 1 bytes.
const MAX_MIB: u64 = i64::MAX as u64 >> 20;

/// Says what a cluster can do beyond the DRA of Kubernetes 1.34 with no feature gate.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Features {
    pub has_consumable_capacity: bool,
    pub has_taints: bool,
    /// Is false if the scheduler may be that of 1.34, which places a share only if it also fits the slice's first device.
    pub can_pack: bool,
}

/// Fails if the API server would refuse a slice with `resource` and the `others`.
pub fn check(resource: &Resource, others: &[&Resource]) -> Result<()> {
    let name = &resource.name;
    let all = others.iter().chain([&resource]).filter(|resource| resource.allocation.is_dra());
    let count = all.flat_map(|resource| resource.all_handed_out()).filter(|device| !device.is_gone).count();
    ensure!(
        count <= MAX_DEVICES,
        "with {name}, the node's ResourceSlice would have {count} devices, over the limit of {MAX_DEVICES}; \
         offer fewer, or use `api: device-plugin`"
    );
    Ok(())
}

/// Removes the devices that a slice cannot describe, and returns the reason for each.
pub fn remove_unusable(resource: &mut Resource) -> Vec<String> {
    let devices = std::mem::take(&mut resource.devices);
    let fault = |device: &Device| {
        let id = &device.info.id;
        if id.len() > MAX_STRING_BYTES {
            return Some(format!(
                "with `api: dra`, an id may have {MAX_STRING_BYTES} bytes, and {id:?} has more"
            ));
        }
        let is_too_large = resource.memory_mib(device) > Some(MAX_MIB);
        is_too_large.then(|| format!("{id:?} has more memory than a ResourceSlice can state"))
    };
    let (usable, reasons) = devices
        .into_iter()
        .map(|card| resource.handed_out(&card).iter().find_map(fault).map_or(Ok(card), Err))
        .partition_result();
    resource.devices = usable;
    reasons
}

/// Says whether the cluster can be offered the resource.
pub fn is_supported(resource: &Resource, features: Features) -> bool {
    features.has_consumable_capacity || resource.allocation.memory().is_none()
}

/// Lists the slice's devices, in the order in which the scheduler is to try them.
pub fn devices(offer: &Offer, features: Features) -> Vec<SliceDevice> {
    let is_listed = |(offered, device): &(&OfferedResource, &OfferedDevice)| {
        matches!(device.state, DeviceState::Healthy | DeviceState::Unhealthy) && !offered.is_cordoned(device)
    };
    let has_taints =
        features.has_taints && offer.devices().filter(is_listed).count() <= MAX_DEVICES_WITH_TAINTS;
    // With consumable capacity, the scheduler of 1.34 also tries each request on the slice's first devices.
    let resources = offer.resources.iter().filter(|offered| is_supported(&offered.resource, features));
    let resources = resources.sorted_by_key(|OfferedResource { resource, .. }| {
        let memory = resource.devices.iter().filter_map(|device| resource.memory_mib(device)).max();
        (resource.allocation.memory().is_some(), Reverse(memory))
    });

    let mut listed = Vec::new();
    let mut last_group = 0;
    for offered in resources {
        let in_service = || offered.devices.iter().filter(|device| !offered.is_cordoned(device));
        let healthy = in_service().filter(|device| device.state == DeviceState::Healthy);
        let (free, full): (Vec<_>, Vec<_>) = healthy.partition(|device| offered.free_units(device) > 0);
        listed.extend(match offered.resource.allocation.sharing() {
            Sharing::Whole => whole_devices(offered, &free, &mut last_group),
            Sharing::Sriov { .. } => functions(offered, free),
            Sharing::Memory(_) | Sharing::Replicas { .. } => shared_devices(offered, free, features),
        });
        // The scheduler would take these for free, and give them to a pod that could not start.
        let full = full.into_iter().filter(|device| !device.is_being_released);
        listed.extend(full.map(|device| describe(offered, device)));
        let unhealthy = in_service().filter(|device| has_taints && device.state == DeviceState::Unhealthy);
        let tainted = |device| SliceDevice { taints: vec![Taint::unhealthy()], ..describe(offered, device) };
        listed.extend(unhealthy.map(tainted));
    }
    // The resource of a replaced rule can linger beside those that the plan has made to fit.
    listed.truncate(MAX_DEVICES);
    listed
}

/// Describes free devices with their groups, which are numbered on from `last_group`.
fn whole_devices(
    offered: &OfferedResource,
    free: &[&OfferedDevice],
    last_group: &mut i64,
) -> Vec<SliceDevice> {
    let mut described: BTreeMap<_, _> =
        free.iter().map(|device| (device.card, describe(offered, device))).collect();
    let cards = described.keys().copied().collect_vec();
    let Grouping { groups, order } = Grouping::new(&Graph::new(&offered.resource.topology()), &cards);
    for group in groups {
        *last_group += 1;
        let size = group.devices.len();
        let figures = [("lanes", group.rating.lanes), ("width", group.rating.width)];
        let figures = figures.map(|(name, value)| (format!("{name}{size}"), Attribute::Int(value as i64)));
        for card in &group.devices {
            described.entry(*card).and_modify(|device| {
                device.attributes.insert(format!("{GROUP}{size}"), Attribute::Int(*last_group));
                device.attributes.extend(figures.iter().filter(|_| size > 1).cloned());
            });
        }
    }
    for SliceDevice { attributes, capacity, .. } in described.values_mut() {
        let excess = (attributes.len() + capacity.len()).saturating_sub(MAX_ATTRIBUTES);
        RARE_SIZES.iter().take(excess).for_each(|size| drop(attributes.remove(&format!("width{size}"))));
    }
    order.iter().filter_map(|card| described.remove(card)).collect()
}

/// Describes free virtual functions, in the order in which the rule's policy takes them.
fn functions(offered: &OfferedResource, mut free: Vec<&OfferedDevice>) -> Vec<SliceDevice> {
    let resource = &offered.resource;
    let counts = resource.devices.iter().enumerate().map(|(at, card)| {
        let free = free.iter().filter(|function| function.card == at).count() as u32;
        UnitCounts { free, used: resource.units_of(card) - free, taken: 0 }
    });
    let mut counts = counts.collect_vec();
    let graph = Graph::new(&resource.topology());
    let next = || {
        let before = counts.clone();
        share::take(&graph, resource.allocation.policy(), &mut counts, 1, false);
        let at = free.iter().position(|function| counts[function.card] != before[function.card])?;
        Some(describe(offered, free.remove(at)))
    };
    std::iter::from_fn(next).collect()
}

/// Describes cards with free memory, in the order in which the rule's policy tries them.
fn shared_devices(
    offered: &OfferedResource,
    mut free: Vec<&OfferedDevice>,
    features: Features,
) -> Vec<SliceDevice> {
    let packs = features.can_pack && offered.resource.allocation.policy() == Policy::FullestCard;
    free.sort_by_key(|device| {
        let is_degraded = offered.resource.devices[device.card].info.degradation() == Degradation::Card;
        let room = i64::from(offered.free_units(device)) * if packs { 1 } else { -1 };
        // The scheduler of 1.34 needs the emptiest card first, even if that is degraded.
        (is_degraded && features.can_pack, room, is_degraded)
    });
    free.into_iter().map(|device| describe(offered, device)).collect()
}

/// Describes a device, without its groups.
fn describe(offered: &OfferedResource, offered_device: &OfferedDevice) -> SliceDevice {
    let resource = &offered.resource;
    let device = offered.handed_out(offered_device);
    let (info, card) = (&device.info, &resource.devices[offered_device.card].info);
    let text = |text: &str| Attribute::String(text[..text.floor_char_boundary(MAX_STRING_BYTES)].into());
    // Cambricon's library gives a virtual function the address of its card.
    let address = info.pci.filter(|_| resource.allocation.functions().is_none() || info.pci != card.pci);
    let root = info.pcie.first().filter(|root| root.starts_with("pci"));
    let attributes = [
        ("resource", Some(text(&resource.name))),
        ("id", Some(text(&info.id))),
        ("source", Some(text(resource.source.name))),
        ("kind", Some(text(kind(resource, device)))),
        ("model", info.model.as_deref().or(card.model.as_deref()).map(text)),
        ("degraded", Some(Attribute::Bool(info.degraded || card.degraded))),
        ("resource.kubernetes.io/pcieRoot", root.map(|root| text(root))),
        ("resource.kubernetes.io/pciBusID", address.map(|address| text(&address.to_string()))),
        ("resource.kubernetes.io/numaNode", info.numa.map(|node| Attribute::Int(node.into()))),
    ];
    let memory = match resource.unit_mib() {
        Some(unit) => Some(Capacity::of_units(unit, resource.shares_of(device))),
        None => info.memory_mib.map(|mib| Capacity { value: Size(mib), request_policy: None }),
    };
    SliceDevice {
        name: offered_device.name.clone(),
        attributes: attributes.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
        capacity: memory.map(|memory| (MEMORY.into(), memory)).into_iter().collect(),
        allow_multiple_allocations: resource.unit_mib().is_some(),
        taints: Vec::new(),
    }
}

/// Says what a claim gets with the device, so that a DeviceClass can select whole cards.
fn kind(resource: &Resource, device: &Device) -> &'static str {
    match device.physical.parts().last().map(|part| part.kind) {
        _ if resource.unit_mib().is_some() => "share",
        Some(PartKind::Tile) => "tile",
        Some(PartKind::Function) => "function",
        Some(PartKind::Partition) => "partition",
        None if resource.source.has_cards => "card",
        None => "node",
    }
}

#[cfg(test)]
mod tests;
