//! Describes what one container or claim has of one device. No I/O.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use itertools::Itertools;
use linkmap::{
    host::Host,
    model::{Device, DeviceNode, PhysicalId, Resource},
};
use serde::{Deserialize, Serialize};

use super::{
    device_nodes::{DevicesByNode, node_ids},
    liveness::PodState,
};

/// Says what a container or a claim was given of one device. Both APIs store it in this form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    #[serde(flatten)]
    pub owner: Owner,
    pub resource: String,
    /// Gives the id under which the device was offered.
    pub device: String,
    pub unit: HeldUnit,
    pub unit_mib: Option<u64>,
    /// Is unknown for an id in the checkpoint that no device has had since this plugin first saw it.
    pub physical: Option<PhysicalId>,
    /// Lists the host paths of the device's own nodes.
    pub paths: BTreeSet<String>,
    /// Lists the ids of each node that those paths have led to, since the container may have started at any time.
    pub node_ids: BTreeSet<String>,
    /// Lists the ids of the devices that had those nodes too, if the device had no node of its own.
    pub other_devices: BTreeSet<String>,
    /// Lists the sysfs directories that the device's own nodes give access to.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub sysfs: BTreeSet<PathBuf>,
}

/// Says who was given a device. Pods go by the UIDs that the kubelet knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredOwner", into = "StoredOwner")]
pub enum Owner {
    /// The kubelet has yet to record the allocation, and never will if it rejects the pod.
    #[default]
    Admitting,
    /// `state` and `pod_name`, which has the namespace too, are not stored.
    Container { pod: String, container: String, state: PodState, pod_name: Option<String> },
    /// `key` is the claim's namespace and name, and `pod` is one that it was reserved for.
    Claim { uid: String, key: String, pod: String },
}

/// Names the highest unit that a holder has of its device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u32, String)", into = "(u32, String)")]
pub struct HeldUnit {
    pub index: UnitIndex,
    pub id: String,
}

/// Says where a unit is among those of its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UnitIndex {
    At(u32),
    /// Its id is of a form that another plugin or another config has given out.
    #[default]
    Foreign,
}

/// A name that is unknown or does not apply is stored as an empty one. A claim's own record has the rest.
#[derive(Serialize, Deserialize)]
struct StoredOwner {
    pod: String,
    container: String,
}

impl From<StoredOwner> for Owner {
    fn from(StoredOwner { pod, container }: StoredOwner) -> Self {
        if pod.is_empty() { Self::Admitting } else { Self::container(pod, container) }
    }
}

impl From<Owner> for StoredOwner {
    fn from(owner: Owner) -> Self {
        let container = if let Owner::Container { container, .. } = &owner { container } else { "" };
        Self { pod: owner.pod().unwrap_or_default().into(), container: container.into() }
    }
}

impl From<(u32, String)> for HeldUnit {
    fn from((index, id): (u32, String)) -> Self {
        Self { index: if index == u32::MAX { UnitIndex::Foreign } else { UnitIndex::At(index) }, id }
    }
}

impl From<HeldUnit> for (u32, String) {
    fn from(HeldUnit { index, id }: HeldUnit) -> Self {
        (if let UnitIndex::At(index) = index { index } else { u32::MAX }, id)
    }
}

impl Owner {
    pub fn container(pod: String, container: String) -> Self {
        Self::Container { pod, container, state: PodState::Unknown, pod_name: None }
    }

    pub fn pod(&self) -> Option<&str> {
        match self {
            Self::Admitting => None,
            Self::Container { pod, .. } | Self::Claim { pod, .. } => Some(pod),
        }
    }

    /// Says whether it still has its devices. A claim has them until the kubelet has it unprepared.
    pub fn state(&self) -> PodState {
        match self {
            Self::Admitting => PodState::Unknown,
            Self::Container { state, .. } => *state,
            Self::Claim { .. } => PodState::Running,
        }
    }

    /// Says whether it is this container of the pod with this UID.
    pub fn is(&self, uid: &str, name: &str) -> bool {
        matches!(self, Self::Container { pod, container, .. } if pod == uid && container == name)
    }

    pub fn is_claim(&self) -> bool {
        matches!(self, Self::Claim { .. })
    }
}

impl Holder {
    /// Describes a holder for each of these devices of `resource`, with its units up to the given one.
    pub fn of_each(
        resources: &[Arc<Resource>],
        resource: &Resource,
        held: &[(&Device, HeldUnit)],
    ) -> Vec<Self> {
        let by_node = DevicesByNode::find(resources, held.iter().flat_map(|(device, _)| node_ids(device)));
        let holder = |(device, unit): &(&Device, HeldUnit)| {
            // Nodes that more devices have, such as a control node, say nothing about this one.
            let fewest = by_node.fewest(device);
            let ids = node_ids(device).filter(|id| by_node.count(id) <= fewest).collect_vec();
            let own_nodes = device.nodes.iter().filter(|node| by_node.count(&node.number) <= 1);
            let others = ids.iter().filter(|id| by_node.count(id) > 1).flat_map(|id| by_node.of(id));
            Self {
                owner: Owner::Admitting,
                resource: resource.name.clone(),
                device: device.offered_id().to_owned(),
                unit: unit.clone(),
                unit_mib: resource.unit_mib(),
                physical: Some(device.physical.clone()),
                sysfs: own_nodes.clone().filter_map(|node| node.sysfs.clone()).collect(),
                paths: own_nodes.map(|node| node.path.clone()).collect(),
                node_ids: ids.iter().map(|id| id.to_string()).collect(),
                other_devices: others
                    .map(|other| other.device.info.id.clone())
                    .filter(|id| *id != device.info.id)
                    .collect(),
            }
        };
        held.iter().map(holder).collect()
    }

    /// Says whether the kubelet has recorded it, and it may still be there.
    pub fn is_live(&self) -> bool {
        self.owner != Owner::Admitting && self.owner.state().may_be_alive()
    }

    /// Lists where its paths lead now. Only /dev is sure to answer at once.
    pub fn nodes_now(&self, host: &Host) -> Vec<DeviceNode> {
        self.paths
            .iter()
            .filter(|path| path.starts_with("/dev/"))
            .filter_map(|path| host.device_node(path))
            .collect()
    }

    /// Says whether the holder's units would be among the device's, if that were offered under the holder's id.
    pub fn fits(&self, resource: &Resource, device: &Device) -> bool {
        let UnitIndex::At(index) = self.unit.index else { return false };
        self.resource == resource.name
            && self.owner.is_claim() == resource.allocation.is_dra()
            && self.unit_mib == resource.unit_mib()
            && index < resource.shares_of(device)
            && self.unit.id == resource.unit_id(&self.device, index)
            && self.physical.as_ref().and_then(PhysicalId::tile) == device.physical.tile()
            && !self.has_other_layout(device)
    }

    /// Says whether the device is not the same partition as the held one, or only one of the two is a whole card.
    pub(super) fn has_other_layout(&self, device: &Device) -> bool {
        self.physical.as_ref().is_some_and(|held| held.partition() != device.physical.partition())
    }

    pub fn is_named(&self, resource: &Resource, device: &Device) -> bool {
        self.resource == resource.name && self.device == device.offered_id()
    }

    pub(super) fn hardware(&self) -> Option<&PhysicalId> {
        self.physical.as_ref().filter(|physical| physical.is_lasting())
    }

    /// Says whether sysfs shows that the device's nodes lead into the held hardware, or around it. Vendors and
    /// topology files say themselves how their devices divide a card.
    pub(super) fn overlaps_in_sysfs(&self, device: &Device) -> bool {
        let mut offered = device.nodes.iter().filter_map(|node| node.sysfs.as_ref());
        (self.hardware().is_none() || !device.physical.is_lasting())
            && offered.any(|new| self.sysfs.iter().any(|held| held.starts_with(new) || new.starts_with(held)))
    }

    /// Says whether the device has any of the hardware that the holder was given.
    pub fn overlaps(&self, device: &Device) -> bool {
        self.hardware().is_some_and(|held| held.overlaps(&device.physical))
    }
}
