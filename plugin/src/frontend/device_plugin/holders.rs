//! Keeps track of which container holds which device, across restarts, and refuses a device that one still holds.

mod adopt;
mod list;
pub mod liveness;
mod store;

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::host::Host;
use linkmap_daemon::log::RetryLog;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use self::{list::HolderList, liveness::PodCgroups, store::Store};
use super::{
    holdings::{Holdings, HoldingsWatch},
    units::{Served, UnitTable},
};
use crate::inventory::holders::{self, Holder, HolderState};

/// Links and cgroups send no notification.
const POLL: Duration = Duration::from_secs(3);
/// The kubelet writes its checkpoint within milliseconds of a device list. Every other pod on the node waits meanwhile.
const CHECKPOINT_DEADLINE: Duration = Duration::from_secs(2);

/// Holds the node's holders, and publishes each change to them.
pub struct Holders {
    host: Host,
    /// Holds what was stored when this process started.
    loaded: Store,
    list: Mutex<HolderList>,
    published: watch::Sender<Arc<Vec<Holder>>>,
    /// Names a resource whose device list is to be sent again.
    pub relist: watch::Sender<String>,
}

impl Holders {
    /// Starts from what an earlier process has stored since the boot.
    pub fn load(host: Host, now: Instant) -> Self {
        let loaded = Store::load(&host);
        let list = HolderList::new(loaded.holders(), now);
        Self {
            host,
            loaded,
            published: watch::Sender::new(Arc::new(list.all())),
            list: Mutex::new(list),
            relist: Default::default(),
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Vec<Holder>>> {
        self.published.subscribe()
    }

    pub fn all(&self) -> Arc<Vec<Holder>> {
        self.published.borrow().clone()
    }

    /// Notes that a container has just been given these ids.
    pub fn admit(&self, served: &Served, table: &UnitTable, ids: &[String], now: Instant) {
        self.change(|list| list.admit(served, table, ids, now));
    }

    /// Returns the UIDs of the pods that have a cgroup. It reads many directories.
    pub async fn read_cgroups(&self) -> PodCgroups {
        let host = self.host.clone();
        spawn_blocking(move || liveness::pods_with_cgroups(&host)).await.unwrap_or_default()
    }

    /// Brings the holders up to date. An unreadable checkpoint ends none.
    pub fn update(
        &self,
        Holdings { served, checkpoint, pods }: &Holdings,
        with_cgroups: &PodCgroups,
        now: Instant,
    ) {
        self.change(|list| {
            checkpoint.iter().for_each(|checkpoint| list.follow(checkpoint, served, now));
            list.compare(served);
            list.refresh(
                |uid| {
                    (
                        liveness::state_of(uid, pods, with_cgroups),
                        pods.by_kubelet_uid(uid).map(|pod| pod.key()),
                    )
                },
                |path| self.host.device_node(path),
            );
        });
    }

    /// Fails if another container holds one of these ids' devices in a way that the kubelet does not count.
    ///
    /// The kubelet has just dropped the pods that have ended, and a device list makes it write that down.
    pub async fn check_free(&self, served: &Served, table: &UnitTable, ids: &[String]) -> Result<()> {
        self.check_paths(table, ids, &self.all())?;
        if obstacles(served, table, ids, &self.all()).is_empty() {
            return Ok(());
        }
        self.relist.send_replace(table.name().to_owned());
        let mut changes = self.subscribe();
        let cleared = changes.wait_for(|holders| obstacles(served, table, ids, holders).is_empty());
        drop(timeout(CHECKPOINT_DEADLINE, cleared).await);
        // An allocation that is still not recorded was for a pod that the kubelet then rejected.
        match obstacles(served, table, ids, &self.all())
            .into_iter()
            .find(|(state, _)| *state != HolderState::Admitting)
        {
            Some((_, reason)) => bail!(reason),
            None => Ok(()),
        }
    }

    /// Fails if one of these ids' devices is held by one of DRA's `claims`, which the device list may have yet to show.
    pub fn check_unclaimed(
        &self,
        served: &Served,
        table: &UnitTable,
        ids: &[String],
        claims: &[Holder],
    ) -> Result<()> {
        self.check_paths(table, ids, claims)?;
        obstacles(served, table, ids, claims).pop().map_or(Ok(()), |(_, reason)| bail!(reason))
    }

    /// Fails if a path of these ids' devices has come to lead to another container's device since the last scan.
    fn check_paths(&self, table: &UnitTable, ids: &[String], holders: &[Holder]) -> Result<()> {
        let units = ids.iter().filter_map(|id| table.unit(id));
        for device in units.map(|unit| table.handed_out(unit)).unique_by(|device| &device.info.id) {
            for now in device.nodes.iter().filter_map(|scanned| self.host.moved(scanned)) {
                let holds_it = |holder: &Holder| {
                    holder.state != HolderState::Ended
                        && holder.node_ids.contains(&now.number)
                        && (&*holder.resource, &*holder.device) != (table.name(), device.offered_id())
                };
                ensure!(
                    !holders.iter().any(holds_it),
                    "{} has just come to lead to {}, which another pod holds",
                    now.path,
                    now.target
                );
            }
        }
        Ok(())
    }

    /// Lists the ids that `check_free` may refuse, so that a pick can avoid them.
    pub fn doubtful_ids(&self, served: &Served, table: &UnitTable) -> Vec<String> {
        let (resources, holders) = (served.plain_resources(), self.all());
        let conflicts = holders::conflicts(&resources, &holders).into_iter();
        let doubtful = conflicts
            .filter(|held| held.holder.state == HolderState::Unknown && held.resource.name == table.name());
        let devices: HashSet<_> = doubtful.map(|held| &held.device.info.id).collect();
        table
            .units
            .iter()
            .filter(|unit| devices.contains(&table.handed_out(unit).info.id))
            .map(|unit| unit.id.clone())
            .collect()
    }

    /// Keeps the holders up to date, and stored.
    pub async fn run(&self, holdings: HoldingsWatch) -> Infallible {
        let (cgroups_sender, cgroups) = watch::channel(None);
        let served = holdings.served.clone();
        tokio::select! {
            never = self.follow(holdings, cgroups) => never,
            never = self.poll_cgroups(served, cgroups_sender) => never,
            never = self.store() => never,
        }
    }

    async fn follow(
        &self,
        mut holdings: HoldingsWatch,
        mut cgroups: watch::Receiver<PodCgroups>,
    ) -> Infallible {
        loop {
            self.update(&holdings.now(), &cgroups.borrow_and_update(), Instant::now());
            tokio::select! {
                () = holdings.changed() => {}
                _ = cgroups.changed() => {}
                () = sleep(POLL) => {}
            }
        }
    }

    /// Reads the cgroups only while what is offered depends on them.
    async fn poll_cgroups(
        &self,
        mut served: watch::Receiver<Arc<Served>>,
        cgroups: watch::Sender<PodCgroups>,
    ) -> Infallible {
        loop {
            if !served.borrow().inventory.waits_for_holders {
                cgroups.send_replace(None);
                drop(served.wait_for(|served| served.inventory.waits_for_holders).await);
            }
            cgroups.send_replace(self.read_cgroups().await);
            sleep(POLL).await;
        }
    }

    async fn store(&self) -> Infallible {
        let (mut changes, mut retry_log) = (self.subscribe(), RetryLog::default());
        let (mut store, mut is_stored) = (self.loaded.clone(), true);
        loop {
            let _ = timeout(if is_stored { Duration::MAX } else { POLL }, changes.changed()).await;
            let (mut next, holders) = (store.clone(), changes.borrow_and_update().clone());
            let saved = spawn_blocking(move || next.save(&holders).map(|()| next)).await;
            let saved = saved.map_err(Into::into).flatten().map(|next| store = next);
            is_stored = saved.is_ok();
            match saved {
                Ok(()) => retry_log.recover("recovered: the holders are stored again"),
                Err(error) => retry_log.fail(format!(
                    "{error:#}; after a restart, a held device that was renamed may be given out again"
                )),
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut HolderList)) {
        let mut list = self.list.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut list);
        let all = list.all();
        if *self.all() != all {
            self.published.send_replace(Arc::new(all));
        }
    }
}

/// Describes each holder that stands in the way of giving out these ids.
fn obstacles(
    served: &Served,
    table: &UnitTable,
    ids: &[String],
    holders: &[Holder],
) -> Vec<(HolderState, String)> {
    let resources = served.plain_resources();
    let is_wanted = |id: &str| {
        ids.iter().filter_map(|id| table.unit(id)).any(|unit| table.handed_out(unit).info.id == id)
    };
    let conflicts = holders::conflicts(&resources, holders).into_iter().filter(|conflict| {
        conflict.holder.state != HolderState::Ended
            && conflict.resource.name == table.name()
            && is_wanted(&conflict.device.info.id)
    });
    conflicts.map(|conflict| (conflict.holder.state, conflict.describe())).collect_vec()
}

#[cfg(test)]
mod tests;
