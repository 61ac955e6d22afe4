//! Starts the plugin's tasks, and gives each the channels that it uses.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use linkmap::state::{Place, StateDir};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, SetOnce, watch},
};

use crate::{
    api_server,
    args::Args,
    device_plugin::{self, Admissions, Allocator, Kubelet, Readmission, sweep},
    dra::{DraFrontend, specs::SpecDir},
    holders::Holders,
    inventory::worker::ScanOptions,
    kubelet::directory::{self, KUBELET},
    node_annotation,
    prepare::Preparer,
    report::{events, labels, metrics::Metrics, node_status, readiness::Status},
    supervisor::Supervisor,
    time_shares,
};

/// Serves until a signal stops it, or a task fails. Every socket is removed when the runtime drops its task.
pub async fn run(args: &Args) -> Result<()> {
    let stop = linkmap_daemon::process::stop_signal()?;
    let reload = signal(SignalKind::hangup()).context("cannot handle SIGHUP")?;
    StateDir::take_over("plugin");
    let scanning = args.scan_options()?;
    let ScanOptions { host, state, clock, .. } = scanning.clone();

    let (inventory_sender, inventory) = watch::channel(Arc::default());
    let (pods_sender, pods) = watch::channel(Arc::default());
    let (directory_sender, directory) = watch::channel(());
    let (dra_problem_sender, dra_problem) = watch::channel(None);
    let api = Arc::new(SetOnce::new());
    let metrics = Arc::<Metrics>::default();
    let registered = Arc::<Notify>::default();

    tracing::info!("linkmap-plugin {} is starting", env!("CARGO_PKG_VERSION"));

    let holders =
        Arc::new(Holders::load(host.clone(), &state, &args.plugin_dir, inventory.clone(), pods.clone()));
    holders.refresh().await;
    // A node group's plugin leaves them to the group that has had the rule, which the chart gives this flag.
    let serves_earlier_claims =
        (args.node_group.is_none() || args.registry_dir.is_some()) && holders.claims.contents().has_files();
    let cordons = state.open(Place::Cordons);
    let supervisor = Supervisor {
        config_path: args.config.clone(),
        watch_pods: args.watch_pods,
        scanning,
        cordons: cordons.clone(),
        serves_earlier_claims,
    };
    let dra = DraFrontend {
        registry_dir: args.registry_dir(),
        specs: SpecDir::new(args.cdi_dir.clone()),
        serves_earlier_claims,
        api: api.clone(),
        inventory: inventory.clone(),
        pods: pods.clone(),
        holders: holders.clone(),
        metrics: metrics.clone(),
        problem: dra_problem_sender,
    };
    let kubelet_calls = watch::Sender::new(false);
    let readmission = Readmission::new(
        args.plugin_dir.join(KUBELET),
        state.open(Place::Kubelet),
        kubelet_calls.clone(),
        clock,
    );
    let kubelet = Kubelet {
        plugin_dir: args.plugin_dir.clone(),
        directory: directory.clone(),
        registering: Default::default(),
        registered: registered.clone(),
        readmission: Arc::new(readmission),
    };
    let allocator = Allocator {
        admissions: Admissions::new(args.pod_resources_socket(), holders.subscribe(), pods.clone()),
        holders: holders.clone(),
        preparer: Preparer { host: host.clone(), pods },
        metrics: metrics.clone(),
        relist: Default::default(),
    };
    let expiry = Duration::from_secs(args.expiry);
    let status = Status { holders: holders.subscribe(), dra_problem, kubelet_calls, metrics };
    let health = linkmap_daemon::status::serve(args.common.listen, Arc::new(status)).await?;
    let ended = tokio::select! {
        () = stop => Ok(()),
        Err(error) = health => Err(error),
        Err(error) = state.follow() => Err(error),
        Err(error) = state.fail_on_lost_mount("plugin") => Err(error),
        Err(error) = holders.run(directory, clock) => Err(error),
        Err(error) = supervisor.run(reload, holders.subscribe(), inventory_sender) => Err(error),
        Err(error) = api_server::run(inventory.clone(), &api, pods_sender) => Err(error),
        Err(error) = device_plugin::run(kubelet, allocator, &api) => Err(error),
        Err(error) = dra.run() => Err(error),
        never = directory::watch(&args.plugin_dir, directory_sender) => match never {},
        never = sweep::run(&holders, clock) => match never {},
        never = labels::publish(holders.subscribe(), &args.features_dir, args.node_group.as_deref(), expiry) => match never {},
        never = node_status::socket::serve(&args.features_dir, &holders) => match never {},
        never = events::run(&api, holders.subscribe(), &cordons, &state) => match never {},
        never = node_annotation::run(&api, inventory.clone(), &registered) => match never {},
        never = time_shares::run(args.manager.as_deref(), inventory, &host) => match never {},
    };
    // The next process knows only what is in the files.
    holders.save();
    state.refresh();
    ended
}
