//! Implements `test-release`, which is what `helm test` runs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap_daemon::process::print;
use linkmap_k8s::workload::{Kind, Rollout};

use crate::args::TestRelease;

const POLL: Duration = Duration::from_secs(1);

/// Waits until every pod of the release is up to date and ready, and prints how each workload stands.
pub async fn run(release: &TestRelease) -> Result<()> {
    let client = linkmap_k8s::client::connect().await?;
    let started = Instant::now();
    let workloads = [(Kind::DaemonSet, &release.daemon_set), (Kind::Deployment, &release.deployment)];
    loop {
        let mut rollouts = Vec::new();
        for (kind, names) in workloads {
            for name in names {
                rollouts.push(Rollout::get(&client, kind, &release.namespace, name).await?);
            }
        }
        let result = judge(&rollouts, &release.namespace);
        if result.is_ok() || started.elapsed() >= Duration::from_secs(release.timeout) {
            let line = |Rollout { name, ready, updated, desired, .. }: &Rollout| {
                format!("{name}: of {desired} pods, {updated} are up to date and {ready} are ready\n")
            };
            print(&rollouts.iter().map(line).join(""))?;
            return result;
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Fails if a pod is missing or not ready. A node group may have no nodes, but not every group.
fn judge(rollouts: &[Rollout], namespace: &str) -> Result<()> {
    let unfinished =
        rollouts.iter().filter(|rollout| !rollout.is_complete()).map(|rollout| &rollout.name).join(", ");
    ensure!(
        unfinished.is_empty(),
        "not ready: {unfinished}; look at `kubectl -n {namespace} get pods,events`"
    );
    let daemon_sets = rollouts.iter().filter(|rollout| rollout.kind == Kind::DaemonSet).collect_vec();
    ensure!(
        daemon_sets.is_empty() || daemon_sets.iter().any(|rollout| rollout.desired > 0),
        "linkmap runs on no node; compare `nodeSelector`, `affinity` and `tolerations` with your nodes' labels and taints"
    );
    Ok(())
}
