//! Adapts the planned resources to what was offered before, and to who holds what. No I/O.
//!
//! A held device keeps the id that it is held under, one that a pod can reach in any other way is withheld, and
//! one that has gone stays in the list as unhealthy. A vendor's source lists its lost cards itself, from its history.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use linkmap::model::{Address, Device, Resource, ResourceKind};

use crate::{
    holders::{Holder, Holding, holdings},
    inventory::plan::{FrontEndChecks, Plan, PlannedResource},
};

/// A resource that was made for one node outlives it this long, so that a replug does not withdraw it.
const WITHDRAW_AFTER: Duration = Duration::from_secs(5);
/// Each replug can leave another id behind, so a resource lists only this many of the latest.
const MAX_GONE: usize = 256;

/// Lists the resources that are advertised to Kubernetes.
#[derive(Default)]
pub struct Advertised {
    /// Lists each resource, with the time since which all of its devices have been gone.
    entries: Vec<(PlannedResource, Option<Instant>)>,
    pub warnings: Vec<String>,
}

impl Advertised {
    /// Works out what is advertised next.
    pub fn next(&self, plan: &Plan, holders: &[Holder], checks: FrontEndChecks, now: Instant) -> Self {
        let mut resources = plan.resources.iter().map(|planned| planned.resource.clone()).collect_vec();
        keep_held_ids(&mut resources, holders);
        let warnings = withhold(&mut resources, holders);
        let entry =
            |(planned, resource)| (PlannedResource { resource, ..PlannedResource::clone(planned) }, None);
        let mut entries = plan.resources.iter().zip(resources).map(entry).collect_vec();

        for (old, gone_since) in &self.entries {
            let holders = holders.iter().filter(|holder| holder.resource == old.resource.name).collect_vec();
            let is_same_rule = plan.rules.contains(&old.rule);
            // A device that is missing after its rule was edited may just no longer match.
            let may_stay = |device: &Device| old.keeps_gone_devices && (is_same_rule || device.is_gone);
            if let Some((new, _)) = entries.iter_mut().find(|(new, _)| new.resource.name == old.resource.name)
            {
                // A resource that is made for one node has the same ids whichever node that is.
                let may_stay = |device: &Device| {
                    may_stay(device)
                        && old.resource.kind != ResourceKind::OneNode
                        && !new.left_out.contains(&device.physical)
                };
                let with_gone = with_gone_devices(&new.resource, &old.resource, &holders, may_stay);
                if let Some(with_gone) = with_gone.filter(|resource| (checks.validate)(resource, &[]).is_ok())
                {
                    new.resource = Arc::new(with_gone);
                }
                // The front ends keep what they have worked out for the very same resource.
                if new.resource == old.resource {
                    new.resource = old.resource.clone();
                }
                continue;
            }

            let since = gone_since.unwrap_or(now);
            let is_held = holders.iter().any(|holder| holder.owner.state().may_be_alive());
            let has_expired = old.resource.kind == ResourceKind::OneNode && now - since >= WITHDRAW_AFTER;
            if !is_same_rule || has_expired && !is_held {
                continue;
            }
            let resource = match gone_since {
                Some(_) => Some(old.resource.clone()),
                None => {
                    let empty =
                        Resource { devices: Vec::new(), links: Vec::new(), ..(*old.resource).clone() };
                    with_gone_devices(&empty.into(), &old.resource, &holders, may_stay).map(Arc::new)
                }
            };
            entries
                .extend(resource.map(|resource| (PlannedResource { resource, ..old.clone() }, Some(since))));
        }
        Self { entries, warnings }
    }

    pub fn resources(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.entries.iter().map(|(planned, _)| &planned.resource)
    }

    /// Says whether time alone may withdraw a resource.
    pub fn has_countdown(&self) -> bool {
        self.entries.iter().any(|(planned, gone_since)| {
            planned.resource.kind == ResourceKind::OneNode && gone_since.is_some()
        })
    }
}

/// Marks the devices that pods hold beyond the kubelet's count as unhealthy, and returns the warnings.
fn withhold(resources: &mut [Arc<Resource>], holders: &[Holder]) -> Vec<String> {
    let mut conflicts = holdings::find(resources, holders);
    conflicts.retain(|held| held.key.is_conflict);
    let live = conflicts.iter().filter(|held| held.holder.is_live());
    let warnings = live.map(Holding::describe).unique().collect();
    let withheld = conflicts.iter().filter(|held| held.withholds());
    let reasons = withheld.map(|held| (key(held), held.describe())).collect();
    edit_devices(resources, reasons, Device::withhold);
    warnings
}

/// Offers each renamed device under the id that its holder has, so that the kubelet counts it as held.
/// That also frees it when the holder ends, which the plugin cannot always see.
fn keep_held_ids(resources: &mut [Arc<Resource>], holders: &[Holder]) {
    let mut held = holdings::find(resources, holders);
    held.retain(|held| !held.device.is_gone && !held.resource.allocation.is_followed());
    let is_named = |held: &&Holding| {
        held.holder.resource == held.resource.name && held.holder.device == held.device.info.id
    };
    let mut ids_in_use: HashSet<_> =
        held.iter().filter(is_named).map(|held| (&held.holder.resource, &held.holder.device)).collect();
    let named: HashSet<_> = held.iter().filter(is_named).map(key).collect();

    // An id that some pod holds for other hardware would tie this device to that pod as well.
    let holders_of_id = holders.iter().counts_by(|holder| (&holder.resource, &holder.device));
    let holders_of_both =
        held.iter().counts_by(|held| (&held.holder.resource, &held.holder.device, key(held)));

    let mut renamed = HashMap::new();
    for held in held.iter().filter(|held| held.holder.fits(held.resource, held.device)) {
        let Holder { resource, device: id, .. } = held.holder;
        if holders_of_both[&(resource, id, key(held))] == holders_of_id[&(resource, id)]
            && !named.contains(&key(held))
            && !renamed.contains_key(&key(held))
            && ids_in_use.insert((resource, id))
        {
            renamed.insert(key(held), id.clone());
        }
    }
    edit_devices(resources, renamed, |device, id| device.held_id = Some(id));
    resources.iter_mut().for_each(|resource| name_lost_cards(resource, holders));
}

/// Lists each card that its source has lost under the id that its holder has, unless another device has that id.
fn name_lost_cards(resource: &mut Arc<Resource>, holders: &[Holder]) {
    if !resource.all_handed_out().any(|device| device.is_gone) {
        return;
    }
    let before = resource.clone();
    let present = before.all_handed_out().filter(|device| !device.is_gone);
    let mut ids: HashSet<_> = present.map(|device| device.offered_id().to_owned()).collect();
    let mut is_listed = |device: &mut Device| {
        let mut held =
            holders.iter().filter(|holder| holder.overlaps(device) && holder.fits(&before, device));
        let held_id = held.find(|holder| !ids.contains(&holder.device)).map(|holder| holder.device.clone());
        device.held_id = held_id.filter(|id| *id != device.info.id);
        ids.insert(device.offered_id().to_owned())
    };
    let has_functions = before.allocation.functions().is_some();
    Arc::make_mut(resource).devices.retain_mut(|card| {
        card.functions.retain_mut(|function| !function.is_gone || is_listed(function));
        has_functions || !card.is_gone || is_listed(card)
    });
}

/// Names a device by its resource and its own id.
fn key(held: &Holding) -> (String, String) {
    (held.resource.name.clone(), held.device.info.id.clone())
}

/// Changes the devices with these keys, and copies only their resources.
fn edit_devices<T>(
    resources: &mut [Arc<Resource>],
    mut edits: HashMap<(String, String), T>,
    edit: impl Fn(&mut Device, T),
) {
    for resource in resources {
        let name = resource.name.clone();
        if edits.keys().any(|(edited, _)| *edited == name) {
            for device in Arc::make_mut(resource).all_handed_out_mut() {
                if let Some(value) = edits.remove(&(name.clone(), device.info.id.clone())) {
                    edit(device, value);
                }
            }
        }
    }
}

/// Returns `new` with the devices of `old` that have gone, as unhealthy, if there are any.
///
/// If they were just dropped, no alert would fire, and the kubelet would show them as healthy to their holders.
fn with_gone_devices(
    new: &Arc<Resource>,
    old: &Arc<Resource>,
    holders: &[&Holder],
    may_stay: impl Fn(&Device) -> bool,
) -> Option<Resource> {
    if new == old || new.allocation.functions().is_some() != old.allocation.functions().is_some() {
        return None;
    }
    let ids: HashSet<_> = new.all_handed_out().map(Device::offered_id).collect();
    let is_held = |device: &Device| holders.iter().any(|holder| holder.device == device.offered_id());
    let all =
        old.devices.iter().flat_map(|card| old.handed_out(card).iter().map(move |device| (card, device)));
    let missing =
        all.filter(|(_, device)| may_stay(device) && !ids.contains(device.offered_id())).collect_vec();
    if missing.is_empty() {
        return None;
    }
    let has_new_id = has_new_id(new, old, &ids);
    let gone = missing.into_iter().filter(|(_, device)| !has_new_id(device));
    // Those that have just gone come first, and keep that place.
    let kept = gone.enumerate().filter(|(at, (_, device))| *at < MAX_GONE || is_held(device));
    let gone = kept.map(|(_, gone)| gone).collect_vec();

    let mut resource = (!gone.is_empty()).then(|| Resource::clone(new))?;
    for (card, device) in gone {
        if old.allocation.functions().is_none() {
            resource.devices.push(device.as_gone());
            continue;
        }
        let at =
            resource.devices.iter().position(|other| other.physical == card.physical).unwrap_or_else(|| {
                resource.devices.push(card.as_gone());
                resource.devices.len() - 1
            });
        resource.devices[at].functions.push(device.as_gone());
    }
    Some(resource)
}

/// Returns a test of whether `new`, which offers these `ids`, has a device of `old` under another id.
fn has_new_id<'a>(
    new: &'a Resource,
    old: &'a Resource,
    ids: &HashSet<&str>,
) -> impl Fn(&Device) -> bool + use<'a> {
    let cards: HashSet<_> =
        new.all_handed_out().map(|device| &device.physical).filter(|id| id.is_lasting()).collect();
    let identities = |pick| new.all_handed_out().filter_map(move |device| identity(device, pick));
    let in_place: HashSet<_> = identities(<[_]>::last).collect();
    let mut moved: HashSet<_> = identities(<[_]>::first).collect();
    // An adapter that has the same serial number, and was there all along, is not the missing one.
    for device in old.all_handed_out().filter(|device| !device.is_gone && ids.contains(device.offered_id())) {
        identity(device, <[_]>::first).inspect(|identity| _ = moved.remove(identity));
    }
    move |device| {
        cards.contains(&device.physical)
            || identity(device, <[_]>::last).is_some_and(|identity| in_place.contains(&identity))
            || identity(device, <[_]>::first).is_some_and(|identity| moved.contains(&identity))
    }
}

/// Returns what a device still has after a rename or a replug, if anything. `pick` chooses among the names of a
/// node's hardware.
fn identity(
    device: &Device,
    pick: fn(&[String]) -> Option<&String>,
) -> Option<(Vec<&String>, Option<Address>, Option<u32>)> {
    let nodes = device.nodes.iter().map(|node| pick(&node.hardware).unwrap_or(&node.number)).collect_vec();
    (!nodes.is_empty() || device.info.pci.is_some()).then(|| (nodes, device.info.pci, device.physical.tile()))
}

#[cfg(test)]
mod tests {
    use linkmap::model::{CardId, DeviceNode};

    use super::*;
    use crate::testing;

    /// Makes a resource of USB adapters, each given as `id:serial:port`.
    fn adapters(list: &str) -> Resource {
        let mut resource = testing::resource(&testing::rule("x.y/a", ""), &["0"]);
        let template = resource.devices.remove(0);
        for (id, serial, port) in list.split(' ').filter_map(|text| text.split(':').collect_tuple()) {
            let hardware = vec![serial.to_owned(), format!("{serial} {port}")];
            let node =
                DeviceNode { path: id.into(), target: id.into(), number: id.into(), hardware, sysfs: None };
            let mut device =
                Device { physical: CardId::Path(id.into()).into(), nodes: vec![node], ..template.clone() };
            device.info.id = id.into();
            resource.devices.push(device);
        }
        resource
    }

    #[test]
    fn a_replugged_adapter_leaves_no_gone_id_behind_and_its_twin_does_not_pass_for_it() {
        for (old, new, gone) in [
            ("tty0:A:1", "tty1:A:1", ""),
            ("tty0:A:1", "tty1:A:2", ""),
            ("tty0:A:1", "tty1:B:1", "tty0"),
            ("tty0:A:1 tty1:A:2", "tty1:A:2", "tty0"),
            ("tty0:A:1 tty1:A:2", "tty1:A:2 tty2:A:1", ""),
        ] {
            let with_gone = with_gone_devices(&adapters(new).into(), &adapters(old).into(), &[], |_| true);
            let devices = with_gone.iter().flat_map(|resource| &resource.devices);
            let ids = devices.filter(|device| device.is_gone).map(Device::offered_id).join(" ");
            assert_eq!(ids, gone, "{old} to {new}");
        }
    }
}
