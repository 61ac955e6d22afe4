//! Models a resource: the devices that pods ask for under one name, and how they are handed out.

use std::{any::Any, fmt::Debug, sync::Arc};

use itertools::Itertools;

use super::{
    allocation::{AllocationSettings, Sharing},
    device::Device,
    edits::ContainerEdits,
    rdma::RdmaAccess,
    source_info::SourceInfo,
    topology::{Link, Topology},
};

/// Represents one extended resource of this node, such as nvidia.com/gpu.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    pub name: String,
    pub named_by: NamedBy,
    pub source: &'static SourceInfo,
    pub allocation: AllocationSettings,
    pub kind: ResourceKind,
    pub devices: Vec<Device>,
    pub links: Vec<Link>,
    /// Lists the widest links that its devices have had since the boot, if those may differ from `links`.
    pub widest_links: Option<Vec<Link>>,
    /// What every container gets, whichever devices it has.
    pub common_edits: ContainerEdits,
    /// Lists the RDMA devices that containers get with their cards, under `rdma: true`.
    pub rdma: Vec<RdmaAccess>,
    pub conventions: &'static dyn Conventions,
}

/// Says what decides the names of a rule's resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamedBy {
    /// The rule's `name` does, or the source's default.
    Rule,
    /// Each card's driver does, as with Intel's `i915` and `xe`.
    Driver,
    /// The way in which each card is partitioned does, under `partitions: mixed`.
    Partitioning,
}

/// Says how a resource stands to its hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResourceKind {
    /// No other resource may offer its devices.
    Exclusive,
    /// It is made for one path under /dev, and goes with it. Another path to the same node makes another resource.
    OneNode,
    /// It opens the cards of other resources in order to watch them, and so holds none.
    Monitoring,
}

/// What one container gets of a resource. Each device appears once.
#[derive(Clone)]
pub struct Selection {
    pub resource: Arc<Resource>,
    pub devices: Vec<Device>,
    /// Lists the virtual functions of those devices that the container gets, under `share.sriov`.
    pub functions: Vec<Device>,
    /// Counts the units that the container gets of each of `devices`.
    pub units: Vec<u32>,
}

/// Supplies the ids and variables of a vendor's own plugin, so that users keep their pod specs.
pub trait Conventions: Any + Debug + Sync {
    /// Returns the kubelet's id for a whole device, or for one of its shares, counted from 0.
    fn unit_id(&self, device_id: &str, share: Option<u32>) -> String {
        share.map_or_else(|| device_id.into(), |share| format!("{device_id}::{share}"))
    }

    /// Adds what depends on several devices together, such as NVIDIA_VISIBLE_DEVICES, to the edits of `all[at]`.
    /// `all` has what the container gets of every resource.
    fn edit_container(&self, _all: &[Selection], _at: usize, _: &mut ContainerEdits) {}
}

/// Conventions hold no state, so those of one type are equal.
impl PartialEq for dyn Conventions {
    fn eq(&self, other: &Self) -> bool {
        (self as &dyn Any).type_id() == (other as &dyn Any).type_id()
    }
}

impl Eq for dyn Conventions {}

/// Uses the default ids, and sets no variable.
#[derive(Debug)]
pub struct NoVariable;

impl Conventions for NoVariable {}

/// Uses the default ids, and lists the devices in the variable `LINKMAP_<RESOURCE>`.
#[derive(Debug)]
pub struct LinkmapVariable;

impl Conventions for LinkmapVariable {
    fn edit_container(&self, all: &[Selection], at: usize, edits: &mut ContainerEdits) {
        edits.set_env(&all[at].resource.variable(), all[at].device_ids());
    }
}

impl Resource {
    /// Takes in the widest links that its devices have had.
    pub fn set_widest_links(&mut self, widest: Vec<Link>) {
        self.widest_links = (widest != self.links).then_some(widest);
    }

    pub fn is_exclusive(&self) -> bool {
        self.kind == ResourceKind::Exclusive
    }

    /// Returns what containers are given of a device: its functions under `share.sriov`, and else itself.
    pub fn handed_out<'a>(&self, device: &'a Device) -> &'a [Device] {
        if self.allocation.functions().is_some() { &device.functions } else { std::slice::from_ref(device) }
    }

    /// Lists all that containers are given.
    pub fn all_handed_out(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().flat_map(|device| self.handed_out(device))
    }

    /// Lists the same by position: that of the card, and that among what the card hands out.
    pub fn positions(&self) -> impl Iterator<Item = (usize, usize)> {
        let cards = self.devices.iter().enumerate();
        cards.flat_map(|(at, card)| (0..self.handed_out(card).len()).map(move |part| (at, part)))
    }

    /// Lists the same for a change.
    pub fn all_handed_out_mut(&mut self) -> Vec<&mut Device> {
        match self.allocation.functions() {
            Some(_) => self.devices.iter_mut().flat_map(|device| &mut device.functions).collect(),
            None => self.devices.iter_mut().collect(),
        }
    }

    /// Returns the kubelet's id for the unit at `index` of a device that is handed out.
    pub fn unit_id(&self, device_id: &str, index: u32) -> String {
        let is_shared = matches!(self.allocation.sharing(), Sharing::Replicas { .. } | Sharing::Memory(_));
        self.conventions.unit_id(device_id, is_shared.then_some(index))
    }

    /// Returns how many units a device that is handed out has.
    pub fn shares_of(&self, device: &Device) -> u32 {
        if self.allocation.functions().is_some() { 1 } else { self.units_of(device) }
    }

    /// Says whether several pods may have a device that is handed out.
    pub fn is_shared(&self, device: &Device) -> bool {
        self.shares_of(device) > 1
    }

    /// Returns the size of a unit, if the resource is shared by memory.
    pub fn unit_mib(&self) -> Option<u64> {
        Some(self.allocation.memory()?.unit.get())
    }

    /// Says whether any of these links joins two of its cards. The tiles of one card are always linked.
    pub fn has_linked_cards(&self, links: &[Link]) -> bool {
        let device = |id: &String| self.devices.iter().find(|device| device.info.id == *id);
        let links = links.iter().filter(|link| link.lanes > 0);
        let mut ends = links.filter_map(|link| device(&link.a).zip(device(&link.b)));
        ends.any(|(a, b)| a.physical.card != b.physical.card)
    }

    pub fn topology(&self) -> Topology {
        let devices = self.devices.iter().map(|device| device.info.clone()).collect();
        Topology { devices, links: self.links.clone(), degraded: false }
    }

    /// Returns a device's memory: its part of `card-memory`, or else what its source reports.
    pub fn memory_mib(&self, device: &Device) -> Option<u64> {
        let stated = self.allocation.memory().and_then(|memory| memory.card_memory);
        stated.map(|whole| device.part_of_memory(whole.get())).or(device.info.memory_mib)
    }

    /// Returns how many units of this resource a device gives, healthy or not.
    pub fn units_of(&self, device: &Device) -> u32 {
        let count = match self.allocation.sharing() {
            Sharing::Whole => 1,
            Sharing::Replicas { count, .. } => device.replicas.unwrap_or(count.get()).into(),
            Sharing::Sriov { .. } => device.functions.len() as u64,
            Sharing::Memory(memory) => self.memory_mib(device).map_or(0, |mib| mib / memory.unit.get()),
        };
        count.try_into().unwrap_or(u32::MAX)
    }

    /// Returns the name of this resource's variable: LINKMAP_EXAMPLE_COM_ACCEL for example.com/accel.
    pub fn variable(&self) -> String {
        let name = self.name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        format!("LINKMAP_{name}")
    }
}

impl Selection {
    /// Returns the ids of the devices, joined by commas.
    pub fn device_ids(&self) -> String {
        self.devices.iter().map(|device| &device.info.id).join(",")
    }

    pub fn total_units(&self) -> u32 {
        self.units.iter().sum()
    }

    /// Returns the size of the share on each device, if the resource is shared by memory.
    pub fn memory_mib(&self) -> Option<Vec<u64>> {
        let unit = self.resource.unit_mib()?;
        Some(self.units.iter().map(|&units| unit.saturating_mul(units.into())).collect())
    }
}
