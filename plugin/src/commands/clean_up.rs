//! Implements `clean-up`, which removes what linkmap has left on a node and on its Node object.

mod files;
mod node;

use std::{collections::BTreeSet, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{host::Host, model::Access, state::StateDir};
use linkmap_daemon::{
    process::stop_signal,
    status::{self, Monitored},
};
use linkmap_k8s::api::Api;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use self::node::Replaced;
use crate::{
    api_server::{self, ApiAccess},
    args::Args,
    holders::{Holders, Snapshot},
    kubelet::socket,
    prepare::gemini,
};

/// Cleans up. With `--listen` it then stays up and ready, since a DaemonSet would restart a pod that exits.
pub async fn run(args: &Args) -> Result<()> {
    let stop = stop_signal()?;
    let host = Host::new(&args.root)?;
    let under_root = |path: &Path| host.follow_links(&std::path::absolute(path)?);
    let features_dir = under_root(&args.features_dir)?;
    let plugin_dir = under_root(&args.plugin_dir)?;
    let registry_dir = under_root(&args.registry_dir())?;
    let cdi_dir = under_root(&args.cdi_dir)?;
    let ApiAccess { client, node: name } = api_server::connect().await?;
    let pods = api_server::list_pods().await;
    ensure!(pods.is_synced(), "cannot list the pods of {name}, and some may still use linkmap's files");

    for directory in [&StateDir::path_in(&features_dir), &plugin_dir, &registry_dir] {
        // This also removes the sockets of plugins that were killed.
        let is_running = socket::is_any_live(directory, |_| true).await?;
        ensure!(
            !is_running,
            "a linkmap plugin is still running on {name}, with a socket linkmap-*.sock in {}; stop or uninstall it first",
            directory.display()
        );
    }
    let api = Api::nodes(&client);
    let node = api.get(&name).await.with_context(|| format!("cannot read the node {name}"))?;
    let replaced = Replaced {
        kube_gpu: StateDir::path_in(&features_dir).exists() && !node::runs_kube_gpu(&node),
        kubeshare: gemini::staging_directory(&host).exists(),
    };
    let shares = files::shares(&host, replaced.kube_gpu)?;
    let state = StateDir::new(&features_dir, Access::ReadOnly);
    let (_, inventory) = watch::channel(Arc::default());
    let (_, pods) = watch::channel(Arc::new(pods));
    let holders = Holders::load(host.clone(), &state, &plugin_dir, inventory, pods);
    let users = users_of_files(&*holders.refresh().await, &shares)?.iter().join(", ");
    ensure!(users.is_empty(), "delete these pods first, since they use linkmap's files: {users}");

    // The Node comes first, since the files show which of its fields are linkmap's.
    node::clean_up(&api, &name, node, &replaced)
        .await
        .with_context(|| format!("cannot update the node {name}"))?;
    files::clean_up(&host, &features_dir, &cdi_dir, &shares)?;
    tracing::info!("nothing of linkmap's is left on {name}");

    if args.common.listen.is_none() {
        return Ok(());
    }
    let server = status::serve(args.common.listen, Arc::new(Done)).await?;
    tokio::select! {
        Err(error) = server => Err(error),
        () = stop => Ok(()),
    }
}

/// Names the pods whose containers could not restart without a claim's CDI spec or a share's directory.
fn users_of_files(now: &Snapshot, shares: &[String]) -> Result<BTreeSet<String>> {
    now.check_claims_known()?;
    let with_claims = now.liveness.live_pods().filter(|pod| now.claims().any(|claim| claim.is_used_by(pod)));
    let mut users = with_claims.map(|pod| &*pod.kubelet_uid).collect_vec();
    users.extend(now.claims().flat_map(|claim| claim.reserved_for()));
    if !shares.is_empty() {
        let mounts = now.container_mounts()?.filter(|(_, path)| shares.iter().any(|share| share == path));
        users.extend(mounts.map(|(pod, _)| pod));
    }
    users.retain(|pod| now.liveness.of(pod).may_be_alive());
    Ok(users.iter().map(|pod| now.pods().describe(pod)).collect())
}

/// Tells the readiness probe that the node is clean.
struct Done;

impl Monitored for Done {
    fn ready(&self) -> Result<(), String> {
        Ok(())
    }

    fn metrics(&self, _: &mut Registry) {}
}
