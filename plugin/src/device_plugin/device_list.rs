//! Builds the list that ListAndWatch sends, and checks that the kubelet would take it.

use std::{collections::BTreeSet, ops::Range};

use anyhow::{Result, bail};
use linkmap::model::{Device, Resource};
use prost::Message;

use crate::{
    inventory::units::{Unit, UnitTable},
    kubelet::proto::v1beta1::{self, ListAndWatchResponse, NumaNode, TopologyInfo},
};

/// The kubelet drops a longer list, and only its own log says why.
const MAX_BYTES: u64 = 4 << 20;
const HEALTHY: &str = "Healthy";

/// Builds the list. The `spared` ids are healthy in it, and are added if the table lacks them and there is room.
pub(super) fn build(table: &UnitTable, spared: &BTreeSet<String>) -> ListAndWatchResponse {
    let listed = |unit: &Unit| {
        let healthy = unit.healthy || spared.contains(&unit.id);
        entry(unit.id.clone(), healthy, &table.resource, &table.resource.devices[unit.device])
    };
    let unlisted = spared.iter().filter(|id| table.unit(id).is_none());
    let unlisted =
        unlisted.map(|id| v1beta1::Device { id: id.clone(), health: HEALTHY.into(), topology: None });
    let mut list = ListAndWatchResponse { devices: table.units.iter().map(listed).chain(unlisted).collect() };
    if list.devices.len() > table.units.len() && list.encoded_len() as u64 > MAX_BYTES {
        list.devices.truncate(table.units.len());
    }
    list
}

/// Fails if the resource's list could be too long, and then names the finest sharing that fits.
pub fn check_size(resource: &Resource) -> Result<()> {
    let fits = |units: &dyn Fn(&Device) -> u32| {
        resource.devices.iter().map(|device| worst_bytes(resource, device, 0..units(device))).sum::<u64>()
            <= MAX_BYTES
    };
    if fits(&|device| resource.units_of(device)) {
        return Ok(());
    }
    let remedy = if resource.allocation.memory().is_some() {
        let units = |device: &Device, mib: u32| {
            resource.memory_mib(device).map_or(0, |all| (all / u64::from(mib)).try_into().unwrap_or(u32::MAX))
        };
        format!("the smallest unit that fits is {}Mi", first_number(|mib| fits(&|device| units(device, mib))))
    } else {
        format!("at most {} replicas fit", first_number(|count| !fits(&|_| count)) - 1)
    };
    bail!("the device list of {} would be over the kubelet's limit of 4 MiB; {remedy}", resource.name)
}

fn entry(id: String, healthy: bool, resource: &Resource, device: &Device) -> v1beta1::Device {
    let numa = device.info.numa.filter(|_| resource.allocation.sends_numa_hints());
    let topology = numa.map(|node| TopologyInfo { nodes: vec![NumaNode { id: node.into() }] });
    v1beta1::Device { id, health: if healthy { HEALTHY } else { "Unhealthy" }.into(), topology }
}

/// Returns the bytes that a range of a device's shares takes when they are unhealthy, which is the most.
/// Ids only grow with their number, so a range whose ends are equally long need not be spelled out.
fn worst_bytes(resource: &Resource, device: &Device, Range { start, end }: Range<u32>) -> u64 {
    if start == end {
        return 0;
    }
    let one = |share| {
        let entry =
            entry(resource.conventions.unit_id(device.offered_id(), Some(share)), false, resource, device);
        ListAndWatchResponse { devices: vec![entry] }.encoded_len() as u64
    };
    if one(start) == one(end - 1) {
        return one(start) * u64::from(end - start);
    }
    let middle = start.midpoint(end);
    worst_bytes(resource, device, start..middle) + worst_bytes(resource, device, middle..end)
}

/// Returns the first number from 1 on for which `holds`, given that it holds for all later ones.
fn first_number(holds: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (1, u32::MAX);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle) { (low, middle) } else { (middle + 1, high) };
    }
    low
}
