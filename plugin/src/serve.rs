//! Starts the plugin's tasks, and gives each the channels that it uses.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, SetOnce, watch},
};

use crate::{
    api_server,
    args::Args,
    frontend::{
        self,
        device_plugin::{DevicePluginFrontend, checkpoint, holders::Holders},
        dra::{DraFrontend, prepared::PreparedClaims},
        events, free_mesh, kubeshare,
        metrics::Metrics,
        node, sweep,
        usage::UsageWatch,
    },
    inventory::supervisor::Supervisor,
    node_status,
    prepare::Preparer,
    status::Status,
};

/// Serves until a signal stops it, or a task fails. Every socket is removed when the runtime drops its task.
pub async fn run(args: &Args) -> Result<()> {
    let stop = linkmap_daemon::process::stop_signal()?;
    let reload = signal(SignalKind::hangup()).context("cannot handle SIGHUP")?;
    let scanning = args.scan_options()?;
    let host = scanning.host.clone();

    let (inventory_sender, inventory) = watch::channel(Arc::default());
    let (pods_sender, pods) = watch::channel(Arc::default());

    let (offer_sender, offer) = watch::channel(Arc::default());
    let (dra_problem_sender, dra_problem) = watch::channel(None);
    let (api, metrics, registered) =
        (Arc::new(SetOnce::new()), Arc::<Metrics>::default(), Arc::<Notify>::default());

    tracing::info!("linkmap-plugin {} is starting", env!("CARGO_PKG_VERSION"));

    let holders = Arc::new(Holders::load(host.clone(), Instant::now()));
    let claims = Arc::new(PreparedClaims::load(host.clone(), args.cdi_dir.clone()));
    let preparer = Preparer { host: host.clone(), pods: pods.clone() };
    let supervisor = Supervisor {
        config_path: args.config.clone(),
        watch_pods: args.watch_pods,
        scanning,
        limits: frontend::LIMITS,
    };
    let dra = DraFrontend {
        registry_dir: args.registry_dir(),
        shares_node: args.node_group.is_some(),
        api: api.clone(),
        inventory: inventory.clone(),
        pods: pods.clone(),
        container_holders: holders.subscribe(),
        prepared: claims.clone(),
        metrics: metrics.clone(),
        offer: offer_sender,
        problem: dra_problem_sender,
    };
    let device_plugin = DevicePluginFrontend {
        plugin_dir: args.plugin_dir.clone(),
        pod_resources_socket: args.pod_resources_socket(),
        inventory: inventory.clone(),
        preparer: preparer.clone(),
        holders: holders.clone(),
        claims: claims.subscribe_to_holders(),
        pods,
        served: watch::Sender::default(),
        checkpoint: watch::Sender::new(checkpoint::read(&args.plugin_dir).await),
        metrics: metrics.clone(),
        registered: registered.clone(),
    };
    let (holdings, expiry) = (device_plugin.holdings(), Duration::from_secs(args.expiry));
    let label_file = args.features_dir.join(free_mesh::file_name(args.node_group.as_deref()));
    let usage = UsageWatch {
        holdings: holdings.clone(),
        containers: holders.subscribe(),
        claims: claims.subscribe(),
    };
    let status = Status { usage: usage.clone(), dra_problem, metrics };
    let health = linkmap_daemon::status::serve(args.common.listen, Arc::new(status)).await?;
    let all_holders = [holders.subscribe(), claims.subscribe_to_holders()];
    tokio::select! {
        () = stop => Ok(()),
        Err(error) = health => Err(error),
        Err(error) = supervisor.run(reload, all_holders, inventory_sender) => Err(error),
        Err(error) = api_server::run(inventory.clone(), &api, pods_sender) => Err(error),
        Err(error) = device_plugin.run(&api) => Err(error),
        Err(error) = dra.run() => Err(error),
        never = sweep::run(holdings.clone(), &claims, &preparer) => match never {},
        never = free_mesh::publish(holdings, offer, label_file, expiry) => match never {},
        never = node_status::socket::serve(&args.features_dir, usage.clone(), &holders) => match never {},
        never = events::run(&api, usage) => match never {},
        never = node::run(&api, inventory.clone(), &registered) => match never {},
        never = kubeshare::run(args.manager.as_deref(), inventory, &host) => match never {},
    }
}
