//! Removing the directories of containers that are gone. The kubelet never says that one is.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    fs,
    time::{Duration, Instant},
};

use linkmap_daemon::log::WarningLog;

use super::{VCUDA_PODS, hami::CONTAINERS as HAMI_CONTAINERS};
use crate::{config::Limit, host::names_in, shared::Shared};

const PERIOD: Duration = Duration::from_secs(5);
/// The kubelet records a directory only after Allocate has made it.
const GRACE: Duration = Duration::from_secs(10);

pub fn is_uid(name: &str) -> bool {
    name.len() >= 32 && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

pub async fn run(shared: &Shared) -> Infallible {
    let mut warnings = WarningLog::default();
    // The first time that each directory was found unused. Its own times are the container's to set.
    let mut unused_since = HashMap::new();
    loop {
        tokio::time::sleep(PERIOD).await;
        let unused = unused(shared);
        unused_since.retain(|path, _| unused.contains(path));
        let mut failures = Vec::new();
        for path in unused {
            if unused_since.entry(path.clone()).or_insert_with(Instant::now).elapsed() >= GRACE {
                // A container can leave any number of files there.
                let directory = shared.host.path(&path);
                if let Ok(Err(error)) = tokio::task::spawn_blocking(|| fs::remove_dir_all(directory)).await {
                    failures.push(format!("cannot remove {path}: {error}"));
                }
            }
        }
        warnings.set(failures);
    }
}

/// Nothing, unless it is certain.
fn unused(shared: &Shared) -> HashSet<String> {
    let uses = |limit| shared.resources.borrow().iter().any(|resource| resource.limit() == limit);
    let below =
        |parent: &'static str| names_in(shared.host.path(parent)).into_iter().filter(|name| is_uid(name));
    let (pods, checkpoint) = (shared.pods.borrow(), shared.checkpoint.borrow());
    let mut unused = HashSet::new();
    let Ok(checkpoint) = &*checkpoint else { return unused };
    let current = checkpoint.entries.iter().filter(|entry| !pods.has_ended(&entry.pod));
    let mounted: HashSet<_> = current.flat_map(|entry| &entry.mounts).collect();
    if uses(Limit::Hami) {
        unused.extend(below(HAMI_CONTAINERS).map(|name| format!("{HAMI_CONTAINERS}/{name}")));
    }
    // vCUDA's daemon makes a pod's directory before the pod is admitted.
    if pods.synced && uses(Limit::Vcuda) {
        let ended = below(VCUDA_PODS).filter(|uid| pods.alive().all(|pod| pod.uid != *uid));
        unused.extend(ended.map(|uid| format!("{VCUDA_PODS}/{uid}")));
    }
    unused.retain(|path| !mounted.contains(path));
    unused
}
