//! Decides whether a container may have the ids that the kubelet names, and has it prepared.

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::model::{ContainerEdits, DeviceNode, Selection};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::admissions::Admissions;
use crate::{
    holders::{Holder, Holders, Owner, PodState, Snapshot},
    inventory::units::UnitTable,
    prepare::{ContainerIdentity, Preparer, check_separable},
    report::{
        grant::{Choice, Grant},
        metrics::Metrics,
    },
};

/// The kubelet writes its checkpoint within milliseconds of a device list. Every other pod on the node waits meanwhile.
const CHECKPOINT_DEADLINE: Duration = Duration::from_secs(2);

/// The state that the calls for all resources have in common.
pub struct Allocator {
    pub admissions: Admissions,
    pub holders: Arc<Holders>,
    pub preparer: Preparer,
    pub metrics: Arc<Metrics>,
    /// Names a resource whose device list is to be sent again.
    pub relist: watch::Sender<String>,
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
        let name = table.name();
        let admission = self.admissions.on_allocate(&table.resource, ids);
        if let Some(id) = ids.iter().find(|id| admission.hints.ids_in_use.contains(*id)) {
            bail!("the kubelet gave out {id:?} of {name}, which another pod holds");
        }
        let (selection, given) = table.select(ids)?;
        let is_connected = table.graph.is_connected(&given);
        let given = given.into_iter().zip(selection.units.clone()).collect();
        let units = selection.total_units();
        let devices = selection.device_ids();
        if let Some(earlier) = admission.hints.earlier_ids.first().and_then(|id| table.device_of(id)) {
            ensure!(
                selection.memory_mib().is_none() || earlier.info.id == devices,
                "a pod's memory shares must sit on one card, but {} has no room left for this container's",
                earlier.info.id
            );
        }
        ensure!(
            units == 1 || !table.resource.allocation.refuses_several_units(),
            "{name} has `failRequestsGreaterThanOne`, since more replicas give no more of a card; ask for 1, and not {units}"
        );
        ensure!(
            is_connected || !table.resource.allocation.requires_links(),
            "{name} has `links: require`, and links do not connect {devices}"
        );

        let before = self.holders.refresh_in_time().await;
        self.check_paths(table, ids)?;
        self.check_other_resources(&selection, &before).await?;
        self.check_free(table, ids, &before).await?;

        let pod = admission.pod.as_ref().map(|pod| format!(" to {}", pod.key())).unwrap_or_default();
        // The kubelet does not say which container this is, so each call counts as a new one.
        let container = ContainerIdentity { id: fastrand::u128(..), pod: admission.pod };
        let edits = tokio::select! {
            biased;
            never = self.keep_admitted(table, ids) => match never {},
            edits = self.preparer.prepare(selection, container) => edits?,
        };
        let grant = Grant::new(&table.resource, &table.graph, given, choice);
        self.metrics.count_grant(&grant);
        tracing::info!("gave {units} of {name}{pod}, on {devices}{}", grant.explain());
        tracing::debug!("that container gets {edits:?}");
        Ok(edits)
    }

    /// Has the container count as a holder from now on, however long its preparation takes.
    async fn keep_admitted(&self, table: &UnitTable, ids: &[String]) -> Infallible {
        loop {
            self.holders.admit(table, ids, Instant::now());
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Fails if the container has just been given another resource whose edits clash with these.
    ///
    /// The kubelet writes its checkpoint after each container. So an allocation that was not in it `before` is this
    /// container's, or that of a pod which was rejected. A device list makes the kubelet write down only the first kind.
    async fn check_other_resources(&self, selection: &Selection, before: &Snapshot) -> Result<()> {
        let check = |others: Vec<Selection>| {
            let mut others =
                others.into_iter().filter(|other| other.resource.name != selection.resource.name);
            others.try_for_each(|other| check_separable(&[other, selection.clone()]))
        };
        if before.checkpoint.is_err() || check(before.selections(|owner| *owner == Owner::Admitting)).is_ok()
        {
            return Ok(());
        }
        self.relist(&selection.resource.name, |now| now.checkpoint != before.checkpoint).await;
        let is_new = |owner: &Owner| match owner {
            Owner::Container { pod, container, .. } => {
                before.holders.iter().all(|old| !old.owner.is(pod, container))
            }
            Owner::Admitting | Owner::Claim { .. } => false,
        };
        check(self.holders.now().selections(is_new))
    }

    /// Fails if a container or a claim holds one of these ids' devices in a way that the kubelet does not count.
    ///
    /// The kubelet has just dropped the pods that have ended, and a device list makes it write that down.
    async fn check_free(&self, table: &UnitTable, ids: &[String], before: &Snapshot) -> Result<()> {
        // One container may ask for two resources that lead to the same hardware.
        let is_this_containers = |holder: &Holder| {
            let is_admitting = |old: &Holder| {
                old.owner == Owner::Admitting
                    && (&old.resource, &old.unit) == (&holder.resource, &holder.unit)
            };
            let mut counted = before.holdings().filter(|held| !held.key.is_conflict);
            before.checkpoint.is_ok()
                && holder.resource != table.name()
                && counted.any(|held| is_admitting(held.holder))
        };
        let is_settled = |now: &Arc<Snapshot>| {
            let obstacles = now.obstacles(table, ids);
            obstacles.iter().all(|held| held.holder.owner.is_claim() || is_this_containers(held.holder))
        };
        if !is_settled(&self.holders.now()) {
            self.relist(table.name(), is_settled).await;
        }
        // An allocation that a readable checkpoint still lacks was for a pod that the kubelet then rejected.
        let now = self.holders.now();
        let counts = |holder: &Holder| {
            (holder.owner != Owner::Admitting || now.checkpoint.is_err()) && !is_this_containers(holder)
        };
        let obstacle = now.obstacles(table, ids).into_iter().find(|held| counts(held.holder));
        obstacle.map_or(Ok(()), |held| bail!(held.describe()))
    }

    /// Sends a resource's device list again, and waits a short while for what the kubelet then writes down.
    async fn relist(&self, resource: &str, is_done: impl Fn(&Arc<Snapshot>) -> bool) {
        self.relist.send_replace(resource.to_owned());
        drop(timeout(CHECKPOINT_DEADLINE, self.holders.subscribe().wait_for(is_done)).await);
    }

    /// Fails if a path of these ids' devices has come to lead to another holder's device since the last scan.
    fn check_paths(&self, table: &UnitTable, ids: &[String]) -> Result<()> {
        let holders = self.holders.now().holders.clone();
        let units = ids.iter().filter_map(|id| table.unit(id));
        for device in units.map(|unit| table.handed_out(unit)).unique_by(|device| &device.info.id) {
            for now in device.nodes.iter().filter_map(|scanned| self.holders.host.moved(scanned)) {
                let holds_it = |holder: &Holder| {
                    holder.owner.state() != PodState::Ended
                        && holder.node_ids.contains(&now.number)
                        && !holder.is_named(&table.resource, device)
                };
                let DeviceNode { path, target, .. } = &now;
                ensure!(
                    !holders.iter().any(holds_it),
                    "{path} has just come to lead to {target}, which another pod holds"
                );
            }
        }
        Ok(())
    }

    /// Lists the ids that `check_free` may refuse, so that a pick can avoid them.
    pub fn doubtful_ids(&self, table: &UnitTable) -> Vec<String> {
        let now = self.holders.now();
        let doubtful = now.conflicts().filter(|held| {
            held.holder.is_live()
                && held.holder.owner.state() == PodState::Unknown
                && held.resource.name == table.name()
        });
        let devices: HashSet<_> = doubtful.map(|held| &held.device.info.id).collect();
        let units = table.units.iter().filter(|unit| devices.contains(&table.handed_out(unit).info.id));
        units.map(|unit| unit.id.clone()).collect()
    }
}
