//! Works out which devices some ids stand for, also where this plugin did not give them out. No I/O.
//!
//! A pod may hold one of our ids under another resource's name. It counts as that device's holder if it was given the
//! device's own node, or if the id is a UUID and it was not given another card's node instead. Otherwise the id may
//! match by chance, and only draws a warning.

use std::collections::HashSet;

use itertools::Itertools;
use linkmap::{
    model::{CardId, Device, DeviceNode, Resource, ResourceKind},
    source::intel::is_monitoring_resource,
};

use super::other_plugins::{card_named_by, is_id_of};
use crate::{
    holders::{
        checkpoint::Entry,
        holder::{HeldUnit, Holder, UnitIndex},
    },
    inventory::units::{Served, Unit, UnitTable},
};

/// Returns a holder for each device that these ids belong to.
pub fn holders_of(served: &Served, table: &UnitTable, ids: &[String]) -> Vec<Holder> {
    let units = ids
        .iter()
        .filter_map(|id| table.position(id))
        .filter(|_| table.resource.kind != ResourceKind::Monitoring);
    let units = units.sorted_unstable().rev().map(|at| &table.units[at]);
    let highest = units.dedup_by(|a, b| (a.device, a.part) == (b.device, b.part));
    let held = |unit: &Unit| {
        (table.handed_out(unit), HeldUnit { index: UnitIndex::At(unit.index), id: unit.id.clone() })
    };
    Holder::of_each(&served.resources, &table.resource, &highest.map(held).collect_vec())
}

/// Describes the holder of one of `resource`'s devices, which an entry has by an id that is none of its units.
fn foreign_holder(
    entry: &Entry,
    id: &str,
    served: &Served,
    resource: &Resource,
    device: &Device,
) -> Option<Holder> {
    let unit = HeldUnit { index: UnitIndex::Foreign, id: id.into() };
    let holder = Holder::of_each(&served.resources, resource, &[(device, unit)]).pop()?;
    Some(Holder { resource: entry.resource.clone(), ..holder })
}

/// Works out the holders of an entry that this plugin has no record of, as after an upgrade or a reboot.
pub fn adopt(entry: &Entry, served: &Served, table: &UnitTable) -> Vec<Holder> {
    let resource = &table.resource;
    if resource.kind == ResourceKind::Monitoring {
        return Vec::new();
    }
    let mut holders = holders_of(served, table, &entry.ids);
    // One id stands for all of a device's. The longest is that of the highest unit.
    let unknown =
        entry.ids.iter().filter(|id| table.unit(id).is_none()).sorted_by_key(|id| (id.len(), *id)).rev();
    for id in unknown.unique_by(|id| {
        id.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(['-', ':']).unwrap_or(id)
    }) {
        let card = card_named_by(resource, id).filter(|card| may_have_got(entry, card));
        let holder =
            card.and_then(|card| foreign_holder(entry, id, served, resource, card)).unwrap_or_else(|| {
                let (device, index) = split_id(resource, id).unwrap_or((id, UnitIndex::Foreign));
                let unit = HeldUnit { index, id: id.clone() };
                Holder {
                    resource: resource.name.clone(),
                    device: device.into(),
                    unit,
                    unit_mib: resource.unit_mib(),
                    ..Holder::default()
                }
            });
        holders.retain(|other| other.device != holder.device);
        holders.push(holder);
    }

    // The container may have been given other paths than its devices have now. Those that many have are not theirs.
    let paths = entry.nodes.iter().chain(&entry.mounts).filter(|path| path.starts_with("/dev/"));
    let known: HashSet<_> = holders.iter().flat_map(|holder| holder.paths.clone()).collect();
    let others = paths.filter(|path| !known.contains(*path) && !is_common(resource, path)).collect_vec();
    for holder in &mut holders {
        holder.paths.extend(others.iter().copied().cloned());
        holder.unit_mib =
            entry.mib.and_then(|mib| mib.checked_div(entry.ids.len() as u64)).or(holder.unit_mib);
    }
    holders
}

/// Works out which of DRA's devices an entry holds by the ids that neither its resource nor its `known` holders explain.
/// The scheduler knows nothing of that entry, so its resource may have any name, and its ids any form.
pub fn adopt_for_dra(entry: &Entry, known: &[Holder], served: &Served) -> Vec<Holder> {
    // Intel's monitoring resources open every card, and hold none.
    if served.inventory.dra_resources().next().is_none()
        || is_monitoring_resource(&entry.resource, &entry.ids)
    {
        return Vec::new();
    }
    let table = served.table(&entry.resource);
    // The id `cam-2` looks like a share of `cam`, unless there is such a device.
    let is_device = |id: &str| {
        served
            .inventory
            .dra_resources()
            .flat_map(|resource| resource.all_handed_out())
            .any(|device| device.offered_id() == id)
    };
    let is_recorded = |id: &str| {
        let mut devices =
            known.iter().filter(|holder| holder.physical.is_some()).map(|holder| &holder.device);
        devices.any(|device| device == id || is_id_of(device, id) && !is_device(id))
    };
    let ids = entry
        .ids
        .iter()
        .filter(|id| table.is_none_or(|table| table.unit(id).is_none()) && !is_recorded(id))
        .collect_vec();
    let Some(&first) = ids.first() else { return Vec::new() };

    let mut holders = Vec::new();
    for resource in served.inventory.dra_resources() {
        // Many plugins just count their devices.
        let may_be_ours = |id: &&&String| entry.resource == resource.name || id.parse::<u64>().is_err();
        let named = ids.iter().filter(may_be_ours).filter_map(|id| card_named_by(resource, id));
        let is_given = |node: &DeviceNode| {
            node.ids().any(|id| entry.nodes.contains(id)) && !is_common(resource, &node.path)
        };
        let by_node = resource.all_handed_out().filter(|device| device.nodes.iter().any(is_given));
        let held = named
            .filter(|device| may_have_got(entry, device))
            .chain(by_node)
            .unique_by(|device| &device.physical);
        let new = held
            .filter(|device| known.iter().all(|holder| holder.physical.as_ref() != Some(&device.physical)));
        holders.extend(new.filter_map(|device| foreign_holder(entry, first, served, resource, device)));
    }
    holders
}

/// Works out which devices an entry holds that another plugin offered under another name, or before MIG mode.
/// Its ids may only look like ours, so it must have been given the device's own node. A UUID will do too, since the
/// node may have another path there, unless the entry was given only other cards' nodes.
pub fn adopt_from_other_resources(entry: &Entry, served: &Served) -> Vec<Holder> {
    let mut holders = Vec::new();
    for table in served.tables.iter().filter(|table| table.resource.is_exclusive()) {
        let resource = &table.resource;
        let is_given = |node: &DeviceNode| entry.nodes.contains(&node.path);
        let has_own_node = |device: &Device| {
            device.nodes.iter().any(|node| is_given(node) && !is_common(resource, &node.path))
        };
        let is_certain = |device: &Device| match device.physical.card {
            CardId::Uuid(_) => {
                device.nodes.is_empty()
                    || device.nodes.iter().any(is_given)
                    || !resource.all_handed_out().any(has_own_node)
            }
            _ => has_own_node(device),
        };
        let held = |id: &String| {
            let by_unit = table.unit(id).map(|unit| table.handed_out(unit));
            let named = by_unit.or_else(|| card_named_by(resource, id)).cloned();
            let whole_card = || {
                let is_its_card = |card: &String| is_id_of(card, id);
                let part = resource
                    .devices
                    .iter()
                    .find(|device| device.info.partition_of.as_ref().is_some_and(is_its_card))?;
                Some(Device { physical: part.physical.whole(), ..part.clone() })
            };
            named.or_else(whole_card).filter(is_certain).map(|device| (device, id.clone()))
        };
        for (device, id) in entry.ids.iter().filter_map(held).unique_by(|(device, _)| device.physical.clone())
        {
            holders.extend(foreign_holder(entry, &id, served, resource, &device));
        }
    }
    holders
}

/// Says whether more than one of the resource's cards has this path, so that it says nothing about any.
fn is_common(resource: &Resource, path: &str) -> bool {
    let users = resource.all_handed_out().filter(|device| device.edits.host_nodes().any(|node| node == path));
    let common = &resource.common_edits;
    common.host_nodes().any(|node| node == path)
        || common.mounts.contains_key(path)
        || !users.map(|device| device.physical.without_tile()).all_equal()
}

/// Says whether the container may have been given this device. The id `cam-2` looks like a share of `cam`, and
/// only the paths show that it is another device. A vendor's ids need no such check.
pub fn may_have_got(entry: &Entry, device: &Device) -> bool {
    matches!(device.physical.card, CardId::Uuid(_) | CardId::Pci(_))
        || entry.nodes.is_empty()
        || device.nodes.is_empty()
        || device.nodes.iter().flat_map(DeviceNode::ids).any(|id| entry.nodes.contains(id))
}

/// Returns the device's id and the unit's position from which the resource would make this id.
fn split_id<'a>(resource: &Resource, id: &'a str) -> Option<(&'a str, UnitIndex)> {
    let number: u32 = id.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().unwrap_or(0);
    let starts = (1..=id.len()).filter_map(|end| id.get(..end));
    starts
        .cartesian_product([0, number, number.saturating_sub(1)])
        .find(|&(device, index)| resource.unit_id(device, index) == id)
        .map(|(device, index)| (device, UnitIndex::At(index)))
}
