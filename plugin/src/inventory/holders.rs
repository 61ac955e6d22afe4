//! Works out which devices each container holds, whatever they are called now. No I/O.
//!
//! The kubelet counts only ids. A container holds the hardware that it was given. It also holds whatever has
//! come to have its device numbers, which it can open, or its paths, which the kubelet gives it again at a restart.

use std::{
    collections::{BTreeSet, HashMap},
    mem::discriminant,
    sync::Arc,
};

use itertools::Itertools;
use linkmap::model::{Device, PhysicalId, Resource};
use serde::{Deserialize, Serialize};

use super::node_users::{NodeUsers, address_id, node_ids, present};

/// Says what one container has of one device. This is also the stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// Holds the pod's UID. Like `container`, it is empty until the kubelet has recorded the allocation.
    pub pod: String,
    pub container: String,
    pub resource: String,
    /// Holds the id under which the device was offered.
    pub device: String,
    /// Holds the position and the id of the highest unit that the container has of it.
    pub unit: (u32, String),
    pub unit_mib: Option<u64>,
    pub physical: Option<PhysicalId>,
    /// Lists the host paths of the device's own nodes.
    pub paths: BTreeSet<String>,
    /// Lists the ids of each node that those paths have led to, since the container may have started at any time.
    pub node_ids: BTreeSet<String>,
    /// Lists the ids of the devices that had those nodes too, if the device had no node of its own.
    pub other_devices: BTreeSet<String>,
    /// Holds the namespace and name of the ResourceClaim, if the device was given through DRA.
    #[serde(skip)]
    pub claim: Option<String>,
    /// Holds the pod's namespace and name, if the pod watch has shown it.
    #[serde(skip)]
    pub pod_name: Option<String>,
    #[serde(skip)]
    pub state: HolderState,
}

/// Says whether a holder's pod is still there. The kubelet's record lists an ended one until it next allocates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum HolderState {
    /// The kubelet has yet to record it, and never will if it rejects the pod.
    Admitting,
    Running,
    #[default]
    Unknown,
    /// There is no sign of the pod, but only the kubelet can confirm that it has ended.
    Absent,
    Ended,
}

/// Says that a container holds a device. It is a *conflict* unless the kubelet, or under DRA the scheduler, counts
/// it against that device.
#[derive(Clone, Copy)]
pub struct Holding<'a> {
    pub holder: &'a Holder,
    pub resource: &'a Resource,
    pub device: &'a Device,
}

impl HolderState {
    pub fn may_be_alive(self) -> bool {
        !matches!(self, Self::Absent | Self::Ended)
    }
}

impl Holder {
    /// Describes a holder for each of these devices of `resource`, with its units up to the given position.
    pub fn of_each(resources: &[Arc<Resource>], resource: &Resource, held: &[(&Device, u32)]) -> Vec<Self> {
        let users = NodeUsers::find(resources, held.iter().flat_map(|(device, _)| node_ids(device)));
        let holder = |&(device, index): &(&Device, u32)| {
            // Nodes that more devices have, such as a control node, say nothing about this one.
            let fewest = users.fewest(device);
            let ids = node_ids(device).filter(|id| users.count(id) <= fewest).collect_vec();
            let own_nodes = device.nodes.iter().filter(|node| users.count(&node.number) <= 1);
            let others = ids.iter().filter(|id| users.count(id) > 1).flat_map(|id| users.of(id));
            Self {
                resource: resource.name.clone(),
                device: device.offered_id().to_owned(),
                unit: (index, resource.unit_id(device.offered_id(), index)),
                unit_mib: resource.unit_mib(),
                physical: Some(device.physical.clone()),
                paths: own_nodes.map(|node| node.path.clone()).collect(),
                node_ids: ids.iter().map(|id| id.to_string()).collect(),
                other_devices: others
                    .map(|(_, other)| &other.info.id)
                    .filter(|id| **id != device.info.id)
                    .cloned()
                    .collect(),
                ..Self::default()
            }
        };
        held.iter().map(holder).collect()
    }

    /// Says whether the holder's units would be among the device's, if that were offered under the holder's id.
    pub fn fits(&self, resource: &Resource, device: &Device) -> bool {
        let (index, id) = &self.unit;
        self.resource == resource.name
            && self.claim.is_some() == resource.allocation.is_dra()
            && self.unit_mib == resource.unit_mib()
            && *index < resource.shares_of(device)
            && *id == resource.unit_id(&self.device, *index)
            && self.physical.as_ref().and_then(PhysicalId::tile) == device.physical.tile()
            && !self.has_other_layout(device)
    }

    /// Says whether the device is not the same partition as the held one, or only one of the two is a whole card.
    fn has_other_layout(&self, device: &Device) -> bool {
        self.physical.as_ref().is_some_and(|own| own.partition() != device.physical.partition())
    }

    pub fn is_named(&self, resource: &Resource, device: &Device) -> bool {
        self.resource == resource.name && self.device == device.offered_id()
    }

    fn hardware(&self) -> Option<&PhysicalId> {
        self.physical.as_ref().filter(|physical| physical.is_lasting())
    }

    /// Says whether the device has any of the hardware that the holder was given.
    pub fn overlaps(&self, device: &Device) -> bool {
        self.hardware().is_some_and(|own| own.overlaps(&device.physical))
    }
}

impl Holding<'_> {
    /// Says whether a change to the config or the partitions explains the conflict, rather than one to the hardware.
    fn is_due_to_config(&self) -> bool {
        let Self { holder, resource, device } = self;
        let Some(own) = &holder.physical else { return holder.device == device.offered_id() };
        let has_other_source = discriminant(&own.card) != discriminant(&device.physical.card);
        let has_other_units = holder.resource == resource.name
            && own.tile() == device.physical.tile()
            && !holder.fits(resource, device);
        let is_in_place = holder.overlaps(device)
            || address_id(device).is_some_and(|address| holder.node_ids.contains(&address));
        holder.device == device.offered_id()
            || has_other_source
            || has_other_units
            || is_in_place && *own != device.physical
    }

    /// Says whether the device is listed as unhealthy. If not, the holder is checked on when a pod is to get it.
    pub fn withholds(&self) -> bool {
        match self.holder.state {
            HolderState::Running => true,
            // After a drain and a new config, every device would be withheld, and so the record never cleared.
            HolderState::Unknown => !self.is_due_to_config(),
            HolderState::Admitting | HolderState::Absent | HolderState::Ended => false,
        }
    }

    /// Words the conflict for the log, and for a pod that is refused.
    pub fn describe(&self) -> String {
        let Self { holder: Holder { pod, resource, unit: (index, id), unit_mib, claim, .. }, device, .. } =
            self;
        let (name, device_id) = (&self.resource.name, &device.info.id);
        let how = if claim.is_some() != self.resource.allocation.is_dra() {
            let api = if claim.is_some() { "the device plugin API" } else { "DRA" };
            format!(
                "whose device is now offered through {api}, as {name}; drain a node before changing `api`"
            )
        } else if self.holder.overlaps(device) && self.holder.has_other_layout(device) {
            "whose card has since been partitioned in another way".into()
        } else if !self.is_due_to_config() {
            format!("which now leads to {device_id} of {name}")
        } else if resource != name {
            format!("whose device is now offered as {name}")
        } else if *index < self.resource.shares_of(device) && *unit_mib != self.resource.unit_mib() {
            "in units of another size".into()
        } else {
            "which is no longer offered".into()
        };
        let pod = self.holder.pod_name.as_ref().map_or(pod.clone(), |name| format!("{name} ({pod})"));
        let holder = claim.as_ref().map_or(format!("the pod {pod}"), |claim| format!("the claim {claim}"));
        let until = match self.holder.state {
            _ if claim.is_some() => "the kubelet has had that claim unprepared",
            HolderState::Running => "that pod ends",
            _ => "the kubelet drops that pod from its checkpoint, or --watch-pods shows that it has ended",
        };
        format!(
            "{holder} holds the id {id:?} of {resource}, {how}. Lest {device_id} be double-booked, no other pod gets it until {until}"
        )
    }
}

/// Lists each holder with each device that it holds beyond what the kubelet counts.
pub fn conflicts<'a>(resources: &'a [Arc<Resource>], holders: &'a [Holder]) -> Vec<Holding<'a>> {
    let held = held_devices(resources, holders.iter());
    let is_counted = |Holding { holder, resource, device }: &Holding| {
        holder.is_named(resource, device) && holder.fits(resource, device)
    };
    let counted = held.iter().filter(|held| is_counted(held)).collect_vec();
    // A pod whose two devices have changed places still holds just those.
    let is_counted_for_pod = |held: &Holding| {
        counted.iter().any(|other| {
            other.holder.pod == held.holder.pod
                && !held.holder.pod.is_empty()
                && std::ptr::eq(other.device, held.device)
        })
    };
    let uncounted = held.iter().filter(|held| !is_counted(held) && !is_counted_for_pod(held));
    uncounted.copied().collect()
}

/// Lists each holder with each device that it holds, whether or not the kubelet counts that.
pub fn held_devices<'a>(
    resources: &'a [Arc<Resource>],
    holders: impl Iterator<Item = &'a Holder>,
) -> Vec<Holding<'a>> {
    let holders = holders.collect_vec();
    if holders.is_empty() {
        return Vec::new();
    }
    let users =
        NodeUsers::find(resources, holders.iter().flat_map(|holder| &holder.node_ids).map(Into::into));
    let sharers = users.of_sharers(resources);
    let mut by_name: HashMap<_, _> =
        holders.iter().map(|holder| ((&*holder.resource, &*holder.device), None)).collect();
    let mut by_card = HashMap::<_, Vec<_>>::new();
    for (resource, device) in present(resources) {
        by_name
            .entry((&resource.name, device.offered_id()))
            .and_modify(|named| *named = Some((resource, device)));
        if device.physical.is_lasting() {
            by_card.entry(&device.physical.card).or_default().push((resource, device));
        }
    }

    let mut held = Vec::new();
    for holder in holders {
        let named = by_name[&(&*holder.resource, &*holder.device)];
        let same_card = holder.hardware().and_then(|own| by_card.get(&own.card)).into_iter().flatten();
        // Tiles share their card's nodes, and so do two paths to one node.
        let own = named
            .filter(|(resource, device)| holder.fits(resource, device))
            .map(|(_, device)| &device.physical);
        let is_sibling = |device: &Device| {
            own.into_iter()
                .chain(holder.hardware())
                .any(|own| own.without_tile() == device.physical.without_tile())
        };
        // Once its id is gone, any new device that has nothing but shared nodes may be the held one.
        let is_id_gone = named.is_none_or(|(_, device)| device.info.id != holder.device);
        let by_node = holder.node_ids.iter().flat_map(|id| {
            let (count, sharers) = (users.count(id), &sharers);
            users.of(id).iter().filter(move |(_, device)| {
                let may_be_held_one = count == 1 || is_id_gone && sharers.fewest(device) == count;
                may_be_held_one && !holder.other_devices.contains(&device.info.id)
                    || named.is_some_and(|(_, named)| has_other_path(device, named, id))
            })
        });
        let devices = same_card
            .filter(|(_, device)| holder.overlaps(device))
            .chain(&named)
            .chain(by_node.filter(|(_, device)| !is_sibling(device)));
        let devices = devices.unique_by(|(_, device)| std::ptr::from_ref(*device));
        held.extend(devices.map(|&(resource, device)| Holding { holder, resource, device }));
    }
    held
}

/// Says whether both devices have the node with this number, but by different paths, as after a link has moved.
/// Devices that share a node on purpose list the same path.
fn has_other_path(device: &Device, held: &Device, number: &str) -> bool {
    let paths = [device, held].map(|device| {
        device.nodes.iter().filter(|node| node.number == number).map(|node| &node.path).collect_vec()
    });
    let [own, held] = &paths;
    !own.is_empty() && !held.is_empty() && own.iter().all(|path| !held.contains(path))
}

/// Drops the node ids that a holder's device has turned out to share with another, such as a serial number
/// that two adapters have. Otherwise the other would pass for the held one as soon as that is unplugged.
pub fn drop_shared_ids(resources: &[Arc<Resource>], holders: &mut [Holder]) {
    let ids = holders.iter().flat_map(|holder| holder.node_ids.clone()).map(Into::into);
    let users = NodeUsers::find(resources, ids);
    let sharers = users.of_sharers(resources);
    for holder in holders {
        let shared = holder.node_ids.iter().filter(|id| {
            let all = users.of(id);
            users.count(id) > 1
                && all.iter().all(|(_, device)| sharers.fewest(device) == 1)
                && all.iter().any(|(resource, device)| holder.is_named(resource, device))
        });
        for id in shared.cloned().collect_vec() {
            holder.node_ids.remove(&id);
            holder.paths.remove(&id);
        }
    }
}
