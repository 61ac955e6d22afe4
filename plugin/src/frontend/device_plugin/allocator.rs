//! Decides whether a container may have the ids that the kubelet names, and has it prepared.

use std::{collections::HashSet, sync::Arc, time::Instant};

use anyhow::{Result, bail, ensure};
use linkmap::model::ContainerEdits;
use tokio::sync::watch;

use super::{
    admissions::Admissions,
    holders::{Holders, liveness},
    holdings::{Holdings, HoldingsWatch},
    units::UnitTable,
};
use crate::{
    frontend::{
        grant::{Choice, Grant},
        metrics::Metrics,
    },
    inventory::holders::Holder,
    prepare::{ContainerIdentity, Preparer},
};

/// Holds what the calls for all resources have in common.
pub struct Allocator {
    pub admissions: Admissions,
    pub holders: Arc<Holders>,
    /// Lists the claims that have devices through DRA.
    pub claims: watch::Receiver<Arc<Vec<Holder>>>,
    pub holdings: HoldingsWatch,
    pub preparer: Preparer,
    pub metrics: Arc<Metrics>,
}

impl Allocator {
    /// Returns what the container gets, or the reason why it is refused. `choice` is what the kubelet last
    /// asked about. It does not ask when it has no choice.
    pub async fn allocate(
        &self,
        table: &UnitTable,
        ids: &[String],
        choice: Option<Choice>,
    ) -> Result<ContainerEdits> {
        let (name, admission) = (table.name(), self.admissions.on_allocate(&table.resource, ids));
        if let Some(id) = ids.iter().find(|id| admission.hints.ids_in_use.contains(*id)) {
            bail!("the kubelet gave out {id:?} of {name}, which another pod holds");
        }
        let (selection, given) = table.select(ids)?;
        let is_connected = table.graph.is_connected(&given);
        let given = given.into_iter().zip(selection.units.clone()).collect();
        let (units, devices) = (selection.total_units(), selection.device_ids());
        if let Some(earlier) = admission.hints.earlier_ids.first().and_then(|id| table.device_of(id)) {
            ensure!(
                selection.memory_mib().is_none() || earlier.info.id == devices,
                "a pod's memory shares must sit on one card, but {} has no room left for this container's",
                earlier.info.id
            );
        }
        self.metrics.count_allocation(name, is_connected);
        ensure!(
            is_connected || !table.resource.allocation.requires_links(),
            "{name} has `links: require`, and links do not connect {devices}"
        );

        let served = self.holdings.served.borrow().clone();
        self.holders.check_free(&served, table, ids).await?;
        self.holders.check_unclaimed(&served, table, ids, &self.claims.borrow())?;

        let pod = admission.pod.as_ref().map(|pod| format!(" to {}", pod.key())).unwrap_or_default();
        // The kubelet does not say which container this is, so each call counts as a new one.
        let edits = self
            .preparer
            .prepare(selection, ContainerIdentity { id: fastrand::u128(..), pod: admission.pod })
            .await?;
        self.holders.admit(&served, table, ids, Instant::now());
        let grant = Grant::new(&table.resource, &table.graph, given, choice);
        self.metrics.count_grant(&grant);
        tracing::info!("gave {units} of {name}{pod}, on {devices}{}", grant.explain());
        tracing::debug!("that container gets {edits:?}");
        Ok(edits)
    }

    /// Lists the ids of cordoned devices that pods hold, unless those are known to have ended.
    pub async fn held_and_cordoned(&self, table: &UnitTable) -> HashSet<String> {
        let Holdings { checkpoint: Ok(checkpoint), pods, .. } = self.holdings.now() else {
            return HashSet::new();
        };
        if !table.resource.devices.iter().any(|device| device.is_cordoned) {
            return HashSet::new();
        }
        let cgroups = self.holders.read_cgroups().await;
        let entries = checkpoint.entries_of(table.name());
        let ids = entries
            .filter(|entry| liveness::state_of(&entry.pod, &pods, &cgroups).may_be_alive())
            .flat_map(|entry| &entry.ids);
        ids.filter(|id| table.device_of(id).is_some_and(|device| device.is_cordoned)).cloned().collect()
    }
}
