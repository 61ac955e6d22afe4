//! Implements `clean-up`, which removes what linkmap has left on a node and on its Node object.

mod files;
mod node;

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::host::{Host, atomic_file::hidden_directory};
use linkmap_daemon::{
    process::stop_signal,
    status::{self, Monitored},
};
use linkmap_k8s::api::Api;
use prometheus_client::registry::Registry;

use self::{files::Directories, node::Replaced};
use crate::{
    api_server,
    args::Args,
    frontend::{device_plugin::checkpoint, dra::prepared::PreparedClaims, socket},
    pods::Pods,
    prepare::gemini,
};

/// Cleans up. With `--listen` it then stays up and ready, since a DaemonSet would restart a pod that exits.
pub async fn run(args: &Args) -> Result<()> {
    let (stop, host) = (stop_signal()?, Host::new(&args.root)?);
    let directories = Directories::new(args, &host)?;
    let access = api_server::connect().await?;
    let pods = api_server::list_pods().await;
    ensure!(
        pods.is_synced(),
        "cannot list the pods of {}, and some may still use linkmap's files",
        access.node
    );

    for directory in [&hidden_directory(&directories.features), &directories.plugins, &directories.registry] {
        // This also removes the sockets of plugins that were killed.
        let is_running = socket::is_any_live(directory, |_| true).await?;
        ensure!(!is_running, "a linkmap plugin is still running on {}; uninstall it first", access.node);
    }
    let (api, name) = (Api::nodes(&access.client), &access.node);
    let node = api.get(name).await.with_context(|| format!("cannot read the node {name}"))?;
    let replaced = Replaced {
        kube_gpu: hidden_directory(&directories.features).exists() && !node::runs_kube_gpu(&node),
        kubeshare: gemini::staging_directory(&host).exists(),
    };
    let shares = files::shares(&host, replaced.kube_gpu)?;
    let users = users_of_files(&host, &directories, &shares, &pods).await?;
    ensure!(
        users.is_empty(),
        "delete these pods first, since they use linkmap's files: {}",
        users.iter().join(", ")
    );

    // The Node comes first, since the files show which of its fields are linkmap's.
    node::clean_up(&api, name, node, &replaced)
        .await
        .with_context(|| format!("cannot update the node {name}"))?;
    files::clean_up(&host, &directories, &shares)?;
    tracing::info!("nothing of linkmap's is left on {}", access.node);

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
async fn users_of_files(
    host: &Host,
    directories: &Directories,
    shares: &[String],
    pods: &Pods,
) -> Result<BTreeSet<String>> {
    let with_state = Host { features_dir: directories.features.clone(), ..host.clone() };
    let claims = PreparedClaims::load(with_state, directories.cdi.clone()).all();
    let with_claims = pods
        .alive()
        .filter(|pod| claims.iter().any(|prepared| !pod.containers_with(&prepared.claim.key, "").is_empty()));
    let mut users: BTreeSet<_> = with_claims.map(|pod| pod.key()).collect();

    if !shares.is_empty() {
        let checkpoint = checkpoint::read(&directories.plugins).await.map_err(anyhow::Error::msg)?;
        let entries = checkpoint.entries.iter().filter(|entry| pods.is_alive(&entry.pod));
        let with_shares = entries.filter(|entry| entry.mounts.iter().any(|mount| shares.contains(mount)));
        users.extend(with_shares.map(|entry| pods.describe(&entry.pod)));
    }
    Ok(users)
}

/// Tells the readiness probe that the node is clean.
struct Done;

impl Monitored for Done {
    fn ready(&self) -> Result<(), String> {
        Ok(())
    }

    fn metrics(&self, _: &mut Registry) {}
}
