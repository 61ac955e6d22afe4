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
        device_plugin::{DevicePluginFrontend, holders::Holders},
        kubeshare, node,
    },
    inventory::supervisor::Supervisor,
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
    let (served_sender, served) = watch::channel(Arc::default());
    let (api, metrics, registered) = (SetOnce::new(), Arc::default(), Arc::<Notify>::default());

    let status = Status { served, pods: pods.clone(), metrics: Arc::clone(&metrics) };
    let health = linkmap_daemon::status::serve(args.common.listen, Arc::new(status)).await?;
    tracing::info!("linkmap-plugin {} is starting", env!("CARGO_PKG_VERSION"));

    let holders = Arc::new(Holders::load(host.clone(), Instant::now()));
    let supervisor = Supervisor {
        config_path: args.config.clone(),
        watch_pods: args.watch_pods,
        scanning,
        validate: frontend::validate,
    };
    let device_plugin = DevicePluginFrontend {
        plugin_dir: args.plugin_dir.clone(),
        pod_resources_socket: args.pod_resources_socket(),
        features_dir: args.features_dir.clone(),
        label_expiry: Duration::from_secs(args.expiry),
        inventory: inventory.clone(),
        preparer: Preparer { host: host.clone(), pods: pods.clone() },
        holders: holders.clone(),
        pods,
        served: served_sender,
        metrics,
        registered: registered.clone(),
    };
    tokio::select! {
        () = stop => Ok(()),
        Err(error) = health => Err(error),
        Err(error) = supervisor.run(reload, holders.subscribe(), inventory_sender) => Err(error),
        Err(error) = api_server::run(inventory.clone(), &api, pods_sender) => Err(error),
        Err(error) = device_plugin.run(&api) => Err(error),
        never = node::run(&api, inventory.clone(), &registered) => match never {},
        never = kubeshare::run(args.manager.as_deref(), inventory, &host) => match never {},
    }
}
