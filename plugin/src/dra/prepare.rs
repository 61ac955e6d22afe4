//! Works out what the containers of a claim get, through the same preparation as under the device plugin API.

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    host::Host,
    model::{ContainerEdits, Selection},
};

use super::admit::AdmittedDevice;
use crate::{
    hash,
    holders::{KubeletDevice, PreparedClaim},
    prepare::{ContainerIdentity, add_limit, combine, has_order, override_order, release_containers},
};

/// No request can have this name. The kubelet gives such a device only to a container that names no request.
pub const ALL_REQUESTS: &str = "*";

/// Fills in the claim's CDI spec and what the kubelet is told, and sets up a sharing runtime's files.
///
/// Of two CDI devices that set one variable, the last wins. So each has the edits of its whole request, and a claim
/// with several requests ends with one that has those of all. Each card, and each share of one, has its own. The
/// kubelet reports health under that name, and the API server refuses a pod's status that repeats one.
pub fn prepare(prepared: &mut PreparedClaim, devices: &[AdmittedDevice], host: &Host) -> Result<()> {
    let uid = prepared.claim.uid.clone();
    let requests = devices.iter().map(|given| given.allocated.request.as_str()).unique().collect_vec();
    for &request in &requests {
        let of_request =
            devices.iter().filter(|given| given.allocated.request == request).copied().collect_vec();
        let edits = edits(&of_request, &[], host)?;
        for (at, AdmittedDevice { allocated, resource, device, .. }) in of_request.iter().enumerate() {
            let is_repeated = of_request[..at].iter().any(|earlier| earlier.device.name == device.name);
            let share = if is_repeated { format!("_{at}") } else { String::new() };
            let name = prepared.spec.add(&format!("{uid}_{request}_{}{share}", device.name), &edits, host);
            let of_vendor = resource.handed_out(device).edits.cdi_devices.clone();
            prepared.kubelet_devices.push(KubeletDevice {
                request: request.into(),
                name: device.name.clone(),
                share_id: allocated.share_id.clone(),
                cdi_devices: name.into_iter().chain(of_vendor).collect(),
            });
        }
    }

    // If the requests clash, the claim is refused once a container uses them together.
    if let ([_, _, ..], [first, ..]) = (&requests[..], devices)
        && let Ok(edits) = edits(devices, &[], host)
    {
        prepared.kubelet_devices.extend(prepared.spec.add(&uid, &edits, host).map(|name| KubeletDevice {
            request: ALL_REQUESTS.into(),
            name: first.device.name.clone(),
            share_id: None,
            cdi_devices: vec![name],
        }));
    }
    Ok(())
}

/// Removes the sharing runtime's files of the claim with this UID.
pub fn release(uid: &str, host: &Host) -> Result<()> {
    release_containers(host, |id| id >> 64 == container_id(uid, "") >> 64)
}

/// Returns the id of the containers that use these requests. Its upper half stands for the claim.
fn container_id(uid: &str, requests: &str) -> u128 {
    u128::from(hash::number(uid)) << 64 | u128::from(hash::number(requests))
}

/// Returns what a container gets for these devices together, `beside` those that it has through the device plugin API.
pub fn edits(devices: &[AdmittedDevice], beside: &[Selection], host: &Host) -> Result<ContainerEdits> {
    let by_card =
        devices.iter().sorted_by_key(|given| (given.resource_name(), given.device.card, &given.device.name));
    let sorted = by_card.collect_vec();
    let by_resource = || sorted.chunk_by(|a, b| a.resource_name() == b.resource_name());
    let all = beside.iter().cloned().chain(by_resource().map(selection)).collect_vec();
    let mut edits = combine(&all)?;
    let by_request = sorted
        .iter()
        .copied()
        .into_group_map_by(|given| (given.claim, &given.allocated.request, given.resource_name()));
    // What the device plugin API has set went by the links of that time, so any order is possible there.
    let may_have_order =
        |part: &&Selection| part.resource.allocation.orders_by_links() && part.devices.len() > 2;
    let requests = by_request.values().map(|given| selection(given)).filter(has_order);
    for part in requests.chain(beside.iter().filter(may_have_order).cloned()) {
        override_order(&part, &all, &mut edits);
    }
    for shares in by_resource().filter(|given| given[0].resource.resource.allocation.limit().is_some()) {
        let requests =
            shares.iter().map(|share| (share.claim, &share.allocated.request)).sorted().dedup().collect_vec();
        let uid = requests[0].0;
        let name = |(claim, request): &(&str, &String)| {
            format!("{}{request}", if *claim == uid { "" } else { claim })
        };
        let container =
            ContainerIdentity { id: container_id(uid, &requests.iter().map(name).join(" ")), pod: None };
        add_limit(selection(shares), container, host, &mut edits)?;
    }
    Ok(edits)
}

/// Describes some devices of one resource, which are sorted by card. Two shares of a card make one larger share.
fn selection(devices: &[&AdmittedDevice]) -> Selection {
    let offered = devices[0].resource;
    let resource = offered.resource.clone();
    let by_card = || devices.chunk_by(|a, b| a.device.card == b.device.card);
    let has_functions = resource.allocation.functions().is_some();
    let functions = devices.iter().filter(|_| has_functions).unique_by(|given| &given.device.name);
    let units = |shares: &[&AdmittedDevice]| {
        let all = resource.units_of(&resource.devices[shares[0].device.card]);
        shares.iter().map(|share| share.units).fold(0, u32::saturating_add).min(all)
    };
    Selection {
        devices: by_card().map(|shares| resource.devices[shares[0].device.card].clone()).collect(),
        functions: functions.map(|given| offered.handed_out(given.device).clone()).collect(),
        units: by_card().map(units).collect(),
        resource,
    }
}
