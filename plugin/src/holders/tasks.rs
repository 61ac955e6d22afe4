//! Reads what the holders depend on, and stores them.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;
use linkmap::host::next_poll;
use linkmap::{host::PathWatch, state::lock};
use linkmap_daemon::log::WarningLog;
use tokio::{
    net::UnixStream,
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Holders, checkpoint,
    claims::{Overdue, PreparedClaim},
    containers::stored,
    holder::Holder,
    liveness::{Liveness, PodState},
    snapshot::Snapshot,
};
use crate::{clock::Clock, kubelet::directory::KUBELET};

/// Links and cgroups send no notification.
const POLL: Duration = Duration::from_secs(3);
const READ_DEADLINE: Duration = Duration::from_secs(2);

impl Holders {
    /// Keeps the snapshot up to date, and the holders stored. `directory` says when the checkpoint may have changed.
    pub async fn run(self: &Arc<Self>, directory: watch::Receiver<()>, clock: Clock) -> Result<Infallible> {
        tokio::select! {
            never = self.follow(directory, clock) => Ok(never),
            failed = self.keep_stored() => failed,
            failed = self.release_claims(clock) => failed,
        }
    }

    /// Reads the checkpoint if it has changed, and the cgroups unless the watch shows that every holder's pod is alive.
    pub async fn refresh(&self) -> Arc<Snapshot> {
        let (watched, cgroups) = &mut *self.readers.lock().await;
        let last = self.now();
        let file = PathWatch::of(&self.checkpoint_path);
        let checkpoint = match watched {
            Some(watched) if !watched.changed() => last.checkpoint.clone(),
            _ => checkpoint::read(self.checkpoint_path.clone()).await,
        };

        let mut liveness = Liveness { pods: self.pods.borrow().clone(), cgroups: None };
        let entries = checkpoint.iter().flat_map(|checkpoint| &checkpoint.entries);
        let pods = entries
            .map(|entry| &*entry.pod)
            .chain(last.holders.iter().filter_map(|holder| holder.owner.pod()));
        let has_doubt = pods.unique().any(|pod| liveness.of(pod) != PodState::Running);
        if has_doubt {
            let mut reader = cgroups.clone();
            let host = self.host.clone();
            (liveness.cgroups, *cgroups) =
                spawn_blocking(move || (reader.read(&host), reader)).await.unwrap_or_default();
        }
        *watched = Some(file);
        self.update(Instant::now(), |_, next| (next.checkpoint, next.liveness) = (checkpoint, liveness))
    }

    /// Does the same for one of the kubelet's calls, which a read that stalls must not hold up.
    pub async fn refresh_in_time(&self) -> Arc<Snapshot> {
        timeout(READ_DEADLINE, self.refresh()).await.unwrap_or_else(|_| self.now())
    }

    /// Stores the containers' holders, and returns those that another plugin has stored. It blocks.
    pub fn save(&self) -> Vec<Holder> {
        let mut saved = lock(&self.saved);
        let wanted = stored::records(&self.snapshot.borrow().holders);
        let contents = self.records.contents();
        let is_due = wanted != *saved || contents.records != *saved || !contents.outdated.is_empty();
        if is_due { stored::exchange(&self.records, &mut saved, wanted) } else { Vec::new() }
    }

    async fn follow(&self, mut directory: watch::Receiver<()>, clock: Clock) -> Infallible {
        let mut inventory = self.inventory.clone();
        let mut pods = self.pods.clone();
        let mut claims = self.claims.subscribe();
        let mut snapshots = self.subscribe();
        let mut log = WarningLog::default();
        loop {
            log.set(self.refresh().await.warnings.clone());
            let poll = async {
                drop(snapshots.wait_for(|now| now.has_pods() || !now.warnings.is_empty()).await);
                next_poll(clock.real(POLL)).await;
            };
            tokio::select! {
                Ok(()) = directory.changed() => {}
                Ok(()) = inventory.changed() => {}
                Ok(()) = pods.changed() => {}
                Ok(()) = claims.changed() => {}
                () = poll => {}
            }
        }
    }

    async fn keep_stored(self: &Arc<Self>) -> Result<Infallible> {
        let mut snapshots = self.subscribe();
        let mut records = self.records.subscribe();
        loop {
            let holders = self.clone();
            let last = snapshots.borrow_and_update().holders.clone();
            let others = spawn_blocking(move || holders.save()).await?;
            // A checkpoint that is older than a record would end its holder.
            self.refresh().await;
            self.update(Instant::now(), |containers, _| {
                others.into_iter().for_each(|holder| containers.take_in(holder))
            });
            tokio::select! {
                _ = snapshots.wait_for(|now| now.holders != last) => {}
                _ = records.changed() => {}
            }
        }
    }

    /// Releases each claim that the kubelet has lost track of, as when its own record was deleted. A claim of which a
    /// pod may still run keeps its devices.
    async fn release_claims(&self, clock: Clock) -> Result<Infallible> {
        let mut overdue = Overdue::default();
        let mut snapshots = self.subscribe();
        let mut log = WarningLog::default();
        loop {
            let now = self.now();
            let mut unused = now.unused_claims();
            // A kubelet that is down stops no container, and has no claim unprepared.
            if !unused.is_empty()
                && UnixStream::connect(self.checkpoint_path.with_file_name(KUBELET)).await.is_err()
            {
                unused.clear();
            }
            let may_run = |prepared: &&PreparedClaim| {
                prepared.reserved_for().any(|pod| now.liveness.of(pod).may_be_alive())
                    || now.liveness.live_pods().any(|pod| prepared.is_used_by(pod))
            };
            let (running, ended): (Vec<_>, _) = overdue.update(unused, clock).into_iter().partition(may_run);
            log.set(running.iter().map(|PreparedClaim { claim, .. }| {
                format!(
                    "the pod of the claim {} was deleted and has not stopped, so its devices stay held",
                    claim.key
                )
            }));
            for PreparedClaim { claim, .. } in ended {
                tracing::warn!("released the claim {}, which has no pod and was never unprepared", claim.key);
                let store = self.claims.clone();
                let uid = claim.uid.clone();
                spawn_blocking(move || store.lock().remove(&uid)).await?;
            }
            let has_unused = !now.unused_claims().is_empty();
            drop(now);
            tokio::select! {
                _ = snapshots.changed() => {}
                () = sleep(clock.real(POLL)), if has_unused => {}
            }
        }
    }
}
