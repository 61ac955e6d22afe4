//! Releases the directories of containers that are gone. Under the device plugin API, the kubelet never says that one is.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use linkmap_daemon::log::WarningLog;

use super::{
    device_plugin::holdings::{Holdings, HoldingsWatch},
    dra::prepared::{PreparedClaim, PreparedClaims},
};
use crate::prepare::Preparer;

const PERIOD: Duration = Duration::from_secs(5);
/// The kubelet records a directory only after Allocate has made it.
const GRACE: Duration = Duration::from_secs(10);

/// Releases each directory that has been unused for a while.
pub async fn run(holdings: HoldingsWatch, claims: &PreparedClaims, preparer: &Preparer) -> Infallible {
    let mut log = WarningLog::default();
    // This holds when each directory was first found unused. Its own times are the container's to set.
    let mut unused_since = HashMap::new();
    loop {
        tokio::time::sleep(PERIOD).await;
        let mut errors = Vec::new();
        let unused = unused(&holdings.now(), &claims.all(), preparer)
            .map_err(|error| errors.push(error))
            .unwrap_or_default();
        unused_since.retain(|path, _| unused.contains(path));
        for path in unused {
            if unused_since.entry(path.clone()).or_insert_with(Instant::now).elapsed() >= GRACE {
                errors.extend(preparer.release(&path).await.err());
            }
        }
        log.set(errors.iter().map(|error| format!("{error:#}")));
    }
}

/// Returns the directories that no live container mounts. It returns none if the checkpoint is unreadable.
fn unused(
    Holdings { served, checkpoint, pods }: &Holdings,
    claims: &[PreparedClaim],
    preparer: &Preparer,
) -> Result<HashSet<String>> {
    let mut unused = HashSet::new();
    let Ok(checkpoint) = checkpoint else { return Ok(unused) };
    for limit in served.inventory.resources.iter().filter_map(|resource| resource.allocation.limit()) {
        unused.extend(preparer.cleanup_candidates(limit)?);
    }
    for entry in checkpoint.entries.iter().filter(|entry| !pods.has_ended(&entry.pod)) {
        unused.retain(|path| !entry.mounts.contains(path));
    }
    for path in claims.iter().flat_map(|claim| claim.spec.mounts()) {
        unused.remove(path);
    }
    Ok(unused)
}
