//! Cuts resources into units, which are what the kubelet counts and hands out. No I/O.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use linkmap::model::{Device, Graph, Resource, Selection};
use linkmap_k8s::pod::Pod;

use super::Inventory;

/// Lists the resources that are served, which are those of the inventory that no other plugin seems to serve.
#[derive(Default, PartialEq, Eq)]
pub struct Served {
    pub inventory: Arc<Inventory>,
    /// Has a table for each resource of the device plugin API, also for those that it only follows.
    pub tables: Vec<Arc<UnitTable>>,
    /// Lists the tables' resources, and then those of DRA.
    pub resources: Vec<Arc<Resource>>,
}

/// A resource with its units.
#[derive(Debug)]
pub struct UnitTable {
    pub resource: Arc<Resource>,
    pub graph: Graph,
    /// Lists the units device by device.
    pub units: Vec<Unit>,
    by_id: HashMap<String, usize>,
}

/// Represents one id in the kubelet's device list.
#[derive(Debug)]
pub struct Unit {
    pub id: String,
    /// The position of its device in the resource.
    pub device: usize,
    /// Gives its position among what that device hands out, which under `share.sriov` are its functions.
    pub part: usize,
    /// Its position among the units of that device or function.
    pub index: u32,
    /// Is false if its device is unhealthy or cordoned, which are the same to the kubelet.
    pub healthy: bool,
}

impl Served {
    /// Makes what follows this. A table is made anew only if its resource has changed.
    pub fn next(&self, inventory: Arc<Inventory>, mut is_served: impl FnMut(&UnitTable) -> bool) -> Self {
        let table = |resource: &Arc<Resource>| {
            let existing = self.table(&resource.name).filter(|table| table.resource == *resource);
            existing.cloned().unwrap_or_else(|| Arc::new(UnitTable::new(resource.clone())))
        };
        let tables =
            inventory.device_plugin_resources().map(table).filter(|table| is_served(table)).collect_vec();
        let resources = tables.iter().map(|table| &table.resource).chain(inventory.dra_resources());
        Self { resources: resources.cloned().collect(), tables, inventory }
    }

    /// Lists the tables of the resources that this plugin registers with the kubelet.
    pub fn own_tables(&self) -> impl Iterator<Item = &Arc<UnitTable>> {
        self.tables.iter().filter(|table| !table.resource.allocation.is_followed())
    }

    pub fn table(&self, name: &str) -> Option<&Arc<UnitTable>> {
        self.tables.iter().find(|table| table.name() == name)
    }

    /// Returns the ids of the devices of `resource` that the pod's annotation names.
    pub fn annotated_cards<'a>(&self, pod: &'a Pod, resource: &Resource) -> Vec<&'a str> {
        let prefix = resource.allocation.assigned_by();
        let siblings =
            self.inventory.resources.iter().filter(|other| other.allocation.assigned_by() == prefix);
        let offered = siblings.map(|other| (other.name.as_str(), other.allocation.memory().is_some()));
        let is_card = |id: &str| resource.devices.iter().any(|device| device.info.id == id);
        pod.annotated_cards_of(prefix.unwrap_or_default(), &resource.name, offered, is_card)
    }
}

/// All else follows from the resource.
impl PartialEq for UnitTable {
    fn eq(&self, other: &Self) -> bool {
        self.resource == other.resource
    }
}

impl Eq for UnitTable {}

impl UnitTable {
    /// Cuts a resource that `device_list::check_size` has accepted.
    pub fn new(resource: Arc<Resource>) -> Self {
        let mut units = Vec::new();
        for (at, device) in resource.devices.iter().enumerate() {
            for (part, of) in resource.handed_out(device).iter().enumerate() {
                let healthy = device.is_available() && of.info.healthy;
                for index in 0..resource.shares_of(of) {
                    let id = resource.unit_id(of.offered_id(), index);
                    units.push(Unit { id, device: at, part, index, healthy });
                }
            }
        }
        let by_id = units.iter().map(|unit| unit.id.clone()).zip(0..).collect();
        Self { graph: Graph::new(&resource.topology()), resource, units, by_id }
    }

    pub fn name(&self) -> &str {
        &self.resource.name
    }

    /// Returns the position of the unit with this id.
    pub fn position(&self, id: &str) -> Option<usize> {
        self.by_id.get(id).copied()
    }

    pub fn unit(&self, id: &str) -> Option<&Unit> {
        self.position(id).map(|at| &self.units[at])
    }

    pub fn device_of(&self, id: &str) -> Option<&Device> {
        self.unit(id).map(|unit| &self.resource.devices[unit.device])
    }

    /// Returns what a container with this unit is given: its device, or one of that device's functions.
    pub fn handed_out(&self, unit: &Unit) -> &Device {
        &self.resource.handed_out(&self.resource.devices[unit.device])[unit.part]
    }

    /// Returns what those of these ids stand for that it has, healthy or not.
    pub fn selection<'a>(&self, ids: impl IntoIterator<Item = &'a String>) -> Selection {
        let positions = ids.into_iter().filter_map(|id| self.position(id)).sorted_unstable().dedup();
        let units = positions.map(|at| &self.units[at]).collect_vec();
        let by_device = || units.chunk_by(|a, b| a.device == b.device);
        let functions = units.iter().filter(|_| self.resource.allocation.functions().is_some());
        Selection {
            resource: self.resource.clone(),
            devices: by_device().map(|units| self.resource.devices[units[0].device].clone()).collect(),
            functions: functions.map(|unit| self.handed_out(unit).clone()).collect(),
            units: by_device().map(|units| units.len() as u32).collect(),
        }
    }

    /// Returns what these ids stand for, with the positions of its devices. It fails if no container can have them.
    pub fn select(&self, ids: &[String]) -> Result<(Selection, Vec<usize>)> {
        let Resource { name, devices, .. } = &*self.resource;
        ensure!(!ids.is_empty(), "no device of {name} was named");
        let position =
            |id: &String| self.position(id).with_context(|| format!("{name} has no device {id:?}"));
        let positions: Vec<_> = ids.iter().map(position).try_collect()?;
        let units = positions.into_iter().sorted_unstable().dedup().map(|at| &self.units[at]).collect_vec();
        if let Some(unit) = units.iter().find(|unit| !unit.healthy) {
            let card = &devices[unit.device];
            ensure!(!card.is_cordoned, "the device {:?} of {name} is cordoned", unit.id);
            let reason = card.info.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            bail!("the device {:?} of {name} is unhealthy{reason}", unit.id);
        }

        let chosen = units.iter().map(|unit| unit.device).dedup().collect_vec();
        let selection = self.selection(ids);
        ensure!(
            selection.memory_mib().is_none() || chosen.len() == 1,
            "a memory share must sit on one card, but these {} units of {name} span the cards {}: no one card had room. \
             The scheduler sees only the node's total; linkmap-manager checks each card",
            units.len(),
            selection.device_ids()
        );
        Ok((selection, chosen))
    }
}
