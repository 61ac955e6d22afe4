//! Works out what a plugin would offer if it started now, beside the pods that are on the node. It changes nothing.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{capture, state::Place};
use tokio::sync::watch;

use crate::{
    api_server,
    args::Args,
    config::{Config, ConfigKind},
    holders::{Holders, Snapshot},
    inventory::{
        Inventory, cordons,
        plan::Plan,
        worker::{self, Worker},
    },
    report::node_status::{NodeStatus, socket},
    supervisor::{CHECKS, advertised::Advertised},
};

const PATIENCE: Duration = Duration::from_secs(20);

/// The result of a dry run. The plan has every warning.
pub struct DryRun {
    pub config: Config,
    pub plan: Plan,
    pub snapshot: Arc<Snapshot>,
}

/// Returns the node's status as its running plugins have it, or else as a dry run does.
pub async fn node_status(args: &Args) -> Result<NodeStatus> {
    if let Some(status) = socket::ask(&args.features_dir).await {
        return Ok(status);
    }
    let DryRun { plan, snapshot, .. } = DryRun::new(args).await?;
    let mut status = NodeStatus::new(&snapshot);
    let note = "no running plugin answered, so this command has scanned the node itself".to_owned();
    let warnings =
        [vec![note], status.warnings, plan.errors, plan.faults, plan.missing_rights, plan.warnings];
    status.warnings = warnings.into_iter().flatten().unique().collect();
    // Without a config, most sources have no driver on the node.
    if args.config.is_some() || status.cards.is_empty() {
        status.warnings.extend(plan.outages);
    }
    Ok(status)
}

impl DryRun {
    pub async fn new(args: &Args) -> Result<Self> {
        Self::of(Config::load(args.config.as_deref())?, args).await
    }

    /// Runs on the files of a capture, with its config unless `args` names another.
    pub async fn replay(directory: &Path, args: &Args) -> Result<Self> {
        capture::check_unpacked(directory)?;
        ensure!(
            directory.join(capture::ROOT).join("dev").exists(),
            "{} was captured without the host's /dev, so only `linkmap-sidecar show` can replay it",
            directory.display()
        );
        let mut args = args.clone();
        [args.root, args.features_dir, args.plugin_dir, args.cdi_dir] =
            [capture::ROOT, capture::FEATURES, capture::KUBELET, "cdi"].map(|name| directory.join(name));
        let captured = Some(directory.join(capture::CONFIG_FILE)).filter(|path| path.exists());
        let mut config = Config::load(args.config.as_deref().or(captured.as_deref()))?;
        let others = config.rules.extract_if(.., |rule| !capture::can_replay(rule.common.source));
        let others = others.map(|rule| rule.common.source.name).unique().join(", ");
        let mut replayed = Self::of(config, &args).await?;
        let warnings = &mut replayed.plan.warnings;
        if args.config.is_some() {
            warnings.push("the capture has only the files that were read for its own config, so others seem to be missing".into());
        }
        if replayed.config.kind == ConfigKind::Default {
            warnings.push(
                "the capture has no config, so this is for the default, which lacks amd; pass --config"
                    .into(),
            );
        } else if !others.is_empty() {
            warnings.push(format!(
                "a capture cannot replay {others}; its plugin/check.json has the node's own result"
            ));
        }
        Ok(replayed)
    }

    async fn of(config: Config, args: &Args) -> Result<Self> {
        let options = args.scan_options()?;
        let workers: Vec<_> = config.rules.iter().map(|rule| Worker::start(rule, &options)).try_collect()?;
        let states = worker::first_scans(&workers, PATIENCE.min(options.driver_timeout)).await;
        let (inventory_sender, inventory) = watch::channel(Arc::default());
        let (pods_sender, pods) = watch::channel(Arc::default());
        let holders = Holders::load(options.host, &options.state, &args.plugin_dir, inventory, pods);
        if holders.refresh().await.has_pods() {
            pods_sender.send_replace(Arc::new(api_server::list_pods().await));
        }
        let cordons = options.state.open(Place::Cordons);
        let advertise = async || {
            let now = holders.now();
            let held = |resource: &_| now.held_cards(resource);
            let plan = Plan::new(&states, config.kind, &Plan::default(), &held, CHECKS);
            let advertised = Advertised::default().next(&plan, &now.holders, CHECKS, Instant::now());
            let resources = cordons::apply(advertised.resources(), &cordons.contents());
            let is_default_config = config.kind == ConfigKind::Default;
            let inventory = Inventory { resources, is_default_config, ..Inventory::default() };
            inventory_sender.send_replace(Arc::new(inventory));
            (plan, holders.refresh().await, advertised.warnings)
        };
        // The checkpoint's ids mean something only beside the devices, and the holders then change what is offered.
        holders.refresh().await;
        advertise().await;
        let (mut plan, snapshot, warnings) = advertise().await;
        for hung in states.iter().filter(|state| !state.is_scanned()) {
            plan.errors.push(format!("{}: a call to the driver hangs", hung.rule.common.source.name));
        }
        plan.warnings.append(&mut plan.pending);
        let of_cordons = cordons::warnings(&snapshot.inventory().resources, &cordons);
        plan.warnings.extend([warnings, snapshot.warnings.clone(), of_cordons].concat());
        Ok(Self { config, plan, snapshot })
    }
}
