//! Releases the directories of containers that are gone. Under the device plugin API, the kubelet never says that one is.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use linkmap::{
    host::{Host, remove_if_present},
    model::Limit,
};
use linkmap_daemon::log::WarningLog;
use tokio::task::spawn_blocking;

use crate::{
    clock::Clock,
    holders::{Holders, Snapshot},
    prepare::{hami, share_directories, vcuda},
};

const PERIOD: Duration = Duration::from_secs(5);
/// The kubelet records a directory only after Allocate has made it.
const GRACE: Duration = Duration::from_secs(10);

/// Releases each directory that has been unused for a while.
pub async fn run(holders: &Holders, clock: Clock) -> Infallible {
    let mut log = WarningLog::default();
    // This has the time at which each directory was first found unused. Its own times are the container's to set.
    let mut unused_since = HashMap::new();
    loop {
        tokio::time::sleep(clock.real(PERIOD)).await;
        let mut errors = Vec::new();
        let unused =
            unused(&holders.now(), &holders.host).map_err(|error| errors.push(error)).unwrap_or_default();
        unused_since.retain(|path, _| unused.contains(path));
        for path in unused {
            if unused_since.entry(path.clone()).or_insert_with(Instant::now).elapsed() >= clock.real(GRACE) {
                let path = holders.host.path(&path);
                let removed = spawn_blocking(move || remove_if_present(&path)).await;
                errors.extend(removed.map_err(Into::into).flatten().err());
            }
        }
        log.set(errors.iter().map(|error| format!("{error:#}")));
    }
}

/// Returns the directories that no container may still use. It returns none while some holders are unknown.
fn unused(now: &Snapshot, host: &Host) -> Result<HashSet<String>> {
    let mut all = HashSet::new();
    for limit in now.inventory().resources.iter().filter_map(|resource| resource.allocation.limit()) {
        match limit {
            Limit::Hami { .. } => all.extend(share_directories(host, hami::CONTAINERS)?),
            // vCUDA's daemon makes a pod's directory before the pod is admitted, and names it after the pod.
            Limit::Vcuda { .. } if now.pods().is_synced() => {
                let live = now.liveness.live_pods().map(|pod| format!("{}/{}", vcuda::PODS, pod.uid));
                let live: HashSet<_> = live.collect();
                all.extend(
                    share_directories(host, vcuda::PODS)?.into_iter().filter(|path| !live.contains(path)),
                );
            }
            Limit::Vcuda { .. } | Limit::Split | Limit::Gemini => {}
        }
    }
    let mounts = now.mounts();
    all.retain(|path| mounts.as_ref().is_ok_and(|mounts| !mounts.contains(&**path)));
    Ok(all)
}
