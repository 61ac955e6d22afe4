//! Says who holds what at one moment, under both APIs. No I/O.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{
    model::{Device, PhysicalId, Resource, Selection},
    state::Contents,
};
use linkmap_k8s::resource_claim::ResourceClaim;

use super::{
    checkpoint::CheckpointResult,
    claims::PreparedClaim,
    holder::{Holder, Owner},
    holdings::{Holding, HoldingKey},
    liveness::{Liveness, PodState},
};
use crate::{
    inventory::{
        Inventory, dra_names,
        units::{Served, UnitTable},
    },
    pods::Pods,
};

/// Describes the node's devices and their holders at one moment.
#[derive(Clone, PartialEq)]
pub struct Snapshot {
    pub served: Arc<Served>,
    /// Lists the holders of both APIs, with those whose pods have ended and are still in the checkpoint.
    pub holders: Arc<Vec<Holder>>,
    pub(super) holdings: Arc<Vec<HoldingKey>>,
    pub(super) claims: Arc<Contents<PreparedClaim>>,
    /// Lists the claims that the scheduler has allocated to the node's pods, once they have been read.
    pub allocated: Option<Arc<Vec<ResourceClaim>>>,
    pub checkpoint: CheckpointResult,
    pub liveness: Liveness,
    /// Says which holders may be unknown, and why.
    pub warnings: Vec<String>,
}

impl Snapshot {
    pub fn inventory(&self) -> &Inventory {
        &self.served.inventory
    }

    pub fn pods(&self) -> &Pods {
        &self.liveness.pods
    }

    /// Says whether it makes a difference which pods are alive.
    pub fn has_pods(&self) -> bool {
        let has_entries = self.checkpoint.as_ref().is_ok_and(|checkpoint| !checkpoint.entries.is_empty());
        has_entries || !self.holders.is_empty()
    }

    /// Says whether any holder is of the device plugin API.
    pub fn has_containers(&self) -> bool {
        self.holders.iter().any(|holder| !holder.owner.is_claim())
    }

    /// Lists the prepared claims. A copy of a record under another name would never be unprepared, and is left out.
    pub fn claims(&self) -> impl Iterator<Item = &PreparedClaim> {
        self.claims
            .records
            .iter()
            .filter(|(name, prepared)| prepared.claim.uid == **name)
            .map(|(_, prepared)| prepared)
    }

    /// Fails if there is a record of a claim that cannot be read.
    pub fn check_claims_known(&self) -> Result<()> {
        ensure!(self.claims.is_complete(), "{}", self.claims.warnings().join("; "));
        Ok(())
    }

    /// Lists each holder that is not known to have ended with each device that it has.
    pub fn holdings(&self) -> impl Iterator<Item = Holding<'_>> {
        let all = self.holdings.iter().map(|&key| Holding::new(&self.served.resources, &self.holders, key));
        all.filter(|held| held.holder.owner.state() != PodState::Ended)
    }

    /// Lists those of them that neither the kubelet nor the scheduler counts.
    pub fn conflicts(&self) -> impl Iterator<Item = Holding<'_>> {
        self.holdings().filter(|held| held.key.is_conflict)
    }

    /// Lists the conflicts that stand in the way of giving out these ids.
    pub fn obstacles(&self, table: &UnitTable, ids: &[String]) -> Vec<Holding<'_>> {
        let wanted = ids.iter().filter_map(|id| table.unit(id)).map(|unit| &table.handed_out(unit).info.id);
        let is_wanted = |held: &Holding| {
            held.resource.name == table.name() && wanted.clone().contains(&held.device.info.id)
        };
        self.conflicts().filter(is_wanted).collect()
    }

    /// Lists what these owners have through the device plugin API, by resource. It counts one unit of each device.
    pub fn selections(&self, is_owner: impl Fn(&Owner) -> bool) -> Vec<Selection> {
        let holders = self.holders.iter().filter(|holder| is_owner(&holder.owner)).collect_vec();
        let selection = |table: &Arc<UnitTable>| {
            let of_resource = holders.iter().filter(|holder| holder.resource == table.name());
            table.selection(of_resource.map(|holder| &holder.unit.id))
        };
        self.served.tables.iter().map(selection).filter(|selection| !selection.devices.is_empty()).collect()
    }

    /// Lists the live holders whose device no resource has, as after it was left out of the config.
    pub fn without_device(&self) -> impl Iterator<Item = &Holder> {
        let located: HashSet<_> = self.holdings.iter().map(|key| key.holder).collect();
        let others = self.holders.iter().enumerate().filter(move |(at, _)| !located.contains(at));
        others.map(|(_, holder)| holder).filter(|holder| holder.is_live())
    }

    /// Lists the cards, tiles and partitions of which a pod has anything, or which the scheduler has allocated to one.
    pub fn taken(&self) -> HashSet<&PhysicalId> {
        let held = self.holdings().filter(|held| held.holder.is_live()).map(|held| held.card());
        let allocated = self.inventory().resources.iter().flat_map(|resource| self.allocated_cards(resource));
        held.chain(allocated).map(|card| &card.physical).collect()
    }

    /// Returns the ids of the cards that pods hold or are allocated as this resource, which need not be offered yet.
    pub fn held_cards(&self, resource: &Resource) -> HashSet<String> {
        let holders = self.holders.iter().filter(|holder| holder.resource == resource.name);
        let holders = holders.filter(|holder| holder.owner.state().may_be_alive()).collect_vec();
        let is_held = |device: &Device| {
            holders.iter().any(|holder| {
                holder.device == device.info.id
                    || holder.overlaps(device)
                    || device.nodes.iter().any(|node| holder.node_ids.contains(&node.number))
            })
        };
        let held = resource.devices.iter().filter(|card| resource.handed_out(card).iter().any(is_held));
        held.chain(self.allocated_cards(resource)).map(|card| card.info.id.clone()).collect()
    }

    /// Lists the cards of which the scheduler has allocated anything to a pod under DRA.
    fn allocated_cards<'a>(&self, resource: &'a Resource) -> Vec<&'a Device> {
        let allocated =
            self.allocated.iter().flat_map(|claims| claims.iter()).flat_map(|claim| &claim.devices);
        let names =
            allocated.filter(|device| !device.has_admin_access).map(|device| &device.name).collect_vec();
        if names.is_empty() || !resource.allocation.is_dra() {
            return Vec::new();
        }
        let named = resource.positions().zip(dra_names::of_devices(resource));
        named
            .filter(|(_, name)| names.contains(&name))
            .map(|((card, _), _)| &resource.devices[card])
            .collect()
    }

    /// Lists the host paths that containers mount unless they are known to have ended. It fails if some are unknown.
    pub fn mounts(&self) -> Result<HashSet<&str>> {
        self.check_claims_known()?;
        let of_containers =
            self.container_mounts()?.filter(|(pod, _)| self.liveness.of(pod) != PodState::Ended);
        Ok(of_containers
            .map(|(_, path)| path)
            .chain(self.claims().flat_map(|claim| claim.spec.mounts()))
            .collect())
    }

    /// Lists each mount in the checkpoint by its pod's UID and its host path.
    pub fn container_mounts(&self) -> Result<impl Iterator<Item = (&str, &str)>> {
        let entries = match &self.checkpoint {
            Ok(checkpoint) => &checkpoint.entries[..],
            Err(error) if error.is_missing && !self.has_containers() => &[],
            Err(error) => return Err(error.clone().into()),
        };
        Ok(entries.iter().flat_map(|entry| entry.mounts.iter().map(|path| (&*entry.pod, &**path))))
    }

    /// Lists the prepared claims that no pod in the API server has, if that is known.
    pub(super) fn unused_claims(&self) -> Vec<&PreparedClaim> {
        let is_used = |prepared: &PreparedClaim| match &self.allocated {
            Some(allocated) => allocated.iter().any(|claim| prepared.may_be(claim)),
            None => self.pods().active().any(|pod| prepared.is_used_by(pod)),
        };
        self.claims().filter(|prepared| self.pods().is_synced() && !is_used(prepared)).collect()
    }
}
