//! Works out which devices each container holds, whatever they are called now. No I/O.
//!
//! The kubelet counts only ids. A container holds the hardware that it was given. It also holds whatever has
//! come to have its device numbers, which it can open, or its paths, which the kubelet gives it again at a restart.
//!
//! A device node that several devices share, such as a control node, identifies a device only if the device has no
//! other node, or reaches the shared one by a different path.

use std::{
    collections::{HashMap, HashSet},
    mem::discriminant,
    sync::Arc,
};

use itertools::Itertools;
use linkmap::model::{Device, Resource};

use super::{
    device_nodes::{DeviceIndex, DevicesByNode, Located, address_id, handed_out},
    holder::{HeldUnit, Holder, Owner, UnitIndex},
    liveness::PodState,
};

/// Says that a holder has a device.
#[derive(Clone, Copy)]
pub struct Holding<'a> {
    pub holder: &'a Holder,
    pub resource: &'a Resource,
    pub device: &'a Device,
    pub key: HoldingKey,
}

/// Identifies a holding by positions, in the lists of holders and of resources from which it was found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HoldingKey {
    pub holder: usize,
    pub device: DeviceIndex,
    /// Is true unless the kubelet, or under DRA the scheduler, counts the holder against this device, or
    /// another plugin hands it out.
    pub is_conflict: bool,
}

impl<'a> Holding<'a> {
    pub fn new(resources: &'a [Arc<Resource>], holders: &'a [Holder], key: HoldingKey) -> Self {
        let Located { resource, device, .. } = key.device.locate(resources);
        Self { holder: &holders[key.holder], resource, device, key }
    }

    /// Returns the device, or the card whose virtual function it is.
    pub fn card(&self) -> &'a Device {
        &self.resource.devices[self.key.device.card]
    }

    /// Says whether a change to the config or the partitions explains the conflict, rather than one to the hardware.
    fn is_due_to_config(&self) -> bool {
        let Self { holder, resource, device, .. } = self;
        let Some(held) = &holder.physical else { return holder.device == device.offered_id() };
        let has_other_source = discriminant(&held.card) != discriminant(&device.physical.card);
        let has_other_units = holder.resource == resource.name
            && held.tile() == device.physical.tile()
            && !holder.fits(resource, device);
        let is_in_place = holder.overlaps(device)
            || address_id(device).is_some_and(|address| holder.node_ids.contains(&address));
        holder.device == device.offered_id()
            || has_other_source
            || has_other_units
            || is_in_place && *held != device.physical
    }

    /// Says whether the device is listed as unhealthy. If not, the holder is checked on when a pod is to get it.
    pub fn withholds(&self) -> bool {
        match self.holder.owner.state() {
            PodState::Running => true,
            // After a drain and a new config, every device would be withheld, and so the record never cleared.
            PodState::Unknown => self.holder.owner != Owner::Admitting && !self.is_due_to_config(),
            PodState::Absent | PodState::Ended => false,
        }
    }

    /// Words the conflict for the log, and for a pod that is refused.
    pub fn describe(&self) -> String {
        let Holder { owner, resource, unit: HeldUnit { index, id }, unit_mib, .. } = self.holder;
        let Self { device, resource: Resource { name, .. }, .. } = self;
        let device_id = &device.info.id;
        let has_unit = matches!(index, UnitIndex::At(index) if *index < self.resource.shares_of(device));
        let holder_has_other_node =
            device.nodes.iter().all(|node| !self.holder.node_ids.contains(&node.number));
        let how = if owner.is_claim() != self.resource.allocation.is_dra() && self.is_due_to_config() {
            let api = if owner.is_claim() { "the device plugin API" } else { "DRA" };
            format!(
                "whose device is now offered through {api}, as {name}; drain a node before changing `api`"
            )
        } else if self.holder.overlaps(device) && self.holder.has_other_layout(device) {
            "whose card has since been partitioned in another way".into()
        } else if holder_has_other_node && self.holder.overlaps_in_sysfs(device) {
            format!("which is the same hardware as {device_id} of {name}")
        } else if !self.is_due_to_config() {
            format!("which now leads to {device_id} of {name}")
        } else if resource != name {
            format!("whose device is now offered as {name}")
        } else if has_unit && *unit_mib != self.resource.unit_mib() {
            "in units of another size".into()
        } else {
            "which is no longer offered".into()
        };
        let holder = match owner {
            Owner::Admitting => "a pod that is being admitted".into(),
            Owner::Container { pod, pod_name: None, .. } => format!("the pod {pod}"),
            Owner::Container { pod, pod_name: Some(name), .. } => format!("the pod {name} ({pod})"),
            Owner::Claim { key, .. } => format!("the claim {key}"),
        };
        let until = match owner {
            Owner::Claim { .. } => "the kubelet has had that claim unprepared",
            Owner::Container { state: PodState::Running, .. } => "that pod ends",
            _ => "the kubelet drops that pod from its checkpoint, or --watch-pods shows that it has ended",
        };
        format!(
            "{holder} holds the id {id:?} of {resource}, {how}. Lest {device_id} be double-booked, no other pod gets it until {until}"
        )
    }
}

/// Lists each holder with each present device that it holds, and with each gone one that it had.
pub fn find<'a>(resources: &'a [Arc<Resource>], holders: &'a [Holder]) -> Vec<Holding<'a>> {
    if holders.is_empty() {
        return Vec::new();
    }
    let by_node =
        DevicesByNode::find(resources, holders.iter().flat_map(|holder| &holder.node_ids).map(Into::into));
    let sharers = by_node.of_sharers(resources);
    let mut by_name: HashMap<_, _> =
        holders.iter().map(|holder| ((&*holder.resource, &*holder.device), None)).collect();
    let mut by_card = HashMap::<_, Vec<_>>::new();
    let mut in_sysfs = Vec::new();
    for located @ Located { resource, device, .. } in handed_out(resources) {
        if !device.is_gone && device.nodes.iter().any(|node| node.sysfs.is_some()) {
            in_sysfs.push(located);
        }
        by_name.entry((&resource.name, device.offered_id())).and_modify(|named| *named = Some(located));
        if device.physical.is_lasting() && !device.is_gone {
            by_card.entry(&device.physical.card).or_default().push(located);
        }
    }

    let mut all = Vec::new();
    for (at, holder) in holders.iter().enumerate() {
        let listed = by_name[&(&*holder.resource, &*holder.device)];
        let named = listed.filter(|named| !named.device.is_gone);
        let same_card = holder.hardware().and_then(|held| by_card.get(&held.card)).into_iter().flatten();
        let counted = named.filter(|named| holder.fits(named.resource, named.device));
        // Tiles share their card's nodes.
        let is_sibling = |device: &Device| {
            let mut held = counted.map(|named| &named.device.physical).into_iter().chain(holder.hardware());
            device.physical.is_lasting()
                && held.any(|held| held.without_tile() == device.physical.without_tile())
        };
        // A config may offer one node or one piece of hardware in two ways, each to many pods.
        let are_shared = |other: &Located| {
            [counted, Some(*other)]
                .iter()
                .all(|one| one.is_some_and(|one| one.resource.is_shared(one.device)))
        };
        let is_same_node =
            |other: &Located| counted.is_some_and(|named| named.device.physical == other.device.physical);
        let overlapping =
            in_sysfs.iter().filter(|other| holder.overlaps_in_sysfs(other.device) && !are_shared(other));
        // Once its id is gone, any new device that has nothing but shared nodes may be the held one.
        let is_id_gone = named.is_none_or(|named| named.device.info.id != holder.device);
        let reached = holder.node_ids.iter().flat_map(|id| {
            let count = by_node.count(id);
            let sharers = &sharers;
            by_node.of(id).iter().filter(move |Located { device, .. }| {
                let may_be_held_one = count == 1 || is_id_gone && sharers.fewest(device) == count;
                may_be_held_one && !holder.other_devices.contains(&device.info.id)
                    || named.is_some_and(|named| has_other_path(device, named.device, id))
            })
        });
        let devices = same_card
            .filter(|other| holder.overlaps(other.device))
            .chain(&listed)
            .chain(
                reached
                    .filter(|other| !(is_sibling(other.device) || is_same_node(other) && are_shared(other))),
            )
            .chain(overlapping);
        all.extend(devices.unique_by(|located| located.index).map(|&Located { index, resource, device }| {
            let is_conflict = !device.is_gone
                && !resource.allocation.is_followed()
                && counted.is_none_or(|counted| counted.index != index);
            Holding { holder, resource, device, key: HoldingKey { holder: at, device: index, is_conflict } }
        }));
    }

    // A pod whose two devices have changed places still holds just those.
    let of_pod =
        |held: &Holding<'a>| Some((held.holder.owner.pod().filter(|pod| !pod.is_empty())?, held.key.device));
    let counted: HashSet<_> = all.iter().filter(|held| !held.key.is_conflict).filter_map(of_pod).collect();
    for held in &mut all {
        held.key.is_conflict &= of_pod(held).is_none_or(|key| !counted.contains(&key));
    }
    all
}

/// Says whether both devices have the node with this number, but by different paths, as after a link has moved.
/// Devices that share a node on purpose list the same path.
fn has_other_path(device: &Device, held: &Device, number: &str) -> bool {
    let paths = [device, held].map(|device| {
        device.nodes.iter().filter(|node| node.number == number).map(|node| &node.path).collect_vec()
    });
    let [offered, held] = &paths;
    !offered.is_empty() && !held.is_empty() && offered.iter().all(|path| !held.contains(path))
}

/// Drops the node ids that a holder's device has turned out to share with another, such as a serial number
/// that two adapters have. Otherwise the other would pass for the held one as soon as that is unplugged.
pub fn drop_shared_ids(resources: &[Arc<Resource>], holders: &mut [Holder]) {
    let ids = holders.iter().flat_map(|holder| holder.node_ids.clone()).map(Into::into);
    let by_node = DevicesByNode::find(resources, ids);
    let sharers = by_node.of_sharers(resources);
    for holder in holders {
        let shared = holder.node_ids.iter().filter(|id| {
            let all = by_node.of(id);
            by_node.count(id) > 1
                && all.iter().all(|other| sharers.fewest(other.device) == 1)
                && all.iter().any(|other| holder.is_named(other.resource, other.device))
        });
        for id in shared.cloned().collect_vec() {
            holder.node_ids.remove(&id);
            holder.paths.remove(&id);
        }
    }
}
