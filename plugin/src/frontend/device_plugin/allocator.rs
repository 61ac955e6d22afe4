//! Decides whether a container may have the ids that the kubelet names, and has it prepared.

use std::{sync::Arc, time::Instant};

use anyhow::{Result, bail, ensure};
use linkmap::edits::ContainerEdits;
use tokio::sync::watch;

use super::{
    admissions::Admissions,
    holders::Holders,
    units::{Served, UnitTable},
};
use crate::{
    frontend::metrics::Metrics,
    inventory::holders::Holder,
    prepare::{ContainerIdentity, Preparer},
};

/// Holds what the calls for all resources have in common.
pub struct Allocator {
    pub admissions: Admissions,
    pub holders: Arc<Holders>,
    /// Lists the claims that have devices through DRA.
    pub claims: watch::Receiver<Arc<Vec<Holder>>>,
    pub served: watch::Receiver<Arc<Served>>,
    pub preparer: Preparer,
    pub metrics: Arc<Metrics>,
}

impl Allocator {
    /// Returns what the container gets, or the reason why it is refused.
    pub async fn allocate(&self, table: &UnitTable, ids: &[String]) -> Result<ContainerEdits> {
        let (name, admission) = (table.name(), self.admissions.on_allocate(&table.resource, ids));
        if let Some(id) = ids.iter().find(|id| admission.hints.ids_in_use.contains(*id)) {
            bail!("the kubelet gave out {id:?} of {name}, which another pod holds");
        }
        let (selection, is_connected) = table.select(ids)?;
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

        let served = self.served.borrow().clone();
        self.holders.check_free(&served, table, ids).await?;
        self.holders.check_unclaimed(&served, table, ids, &self.claims.borrow())?;

        let pod = admission.pod.as_ref().map(|pod| format!(" to {}", pod.key())).unwrap_or_default();
        // The kubelet does not say which container this is, so each call counts as a new one.
        let edits = self
            .preparer
            .prepare(selection, ContainerIdentity { id: fastrand::u128(..), pod: admission.pod })
            .await?;
        self.holders.admit(&served, table, ids, Instant::now());
        let links =
            if is_connected || table.resource.links.is_empty() { "" } else { ", which links do not connect" };
        tracing::info!("gave {units} of {name}{pod}, on {devices}{links}");
        tracing::debug!("that container gets {edits:?}");
        Ok(edits)
    }
}
