//! Works out what a plugin would offer if it started now, beside the pods that are on the node. It changes nothing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    api_server,
    args::Args,
    config::{Config, ConfigKind},
    frontend::{
        self,
        device_plugin::{
            checkpoint,
            holders::{
                Holders,
                liveness::{self, PodCgroups},
            },
            holdings::Holdings,
            stale_ids,
            units::{Served, UnitTable},
        },
        dra::{
            offer::Offer,
            prepared::{PreparedClaim, PreparedClaims},
        },
        usage::Usage,
    },
    inventory::{
        Inventory,
        cordons::{self, store::CordonStore},
        offers::Offers,
        plan::Plan,
        worker::{self, Worker},
    },
    node_status::{NodeStatus, socket},
};

const PATIENCE: Duration = Duration::from_secs(20);

/// Holds the result. The plan has every warning.
pub struct DryRun {
    pub config: Config,
    pub plan: Plan,
    pub usage: Usage,
    pub offer: Offer,
    cgroups: PodCgroups,
}

/// Returns the node's status as its running plugins have it, or else as a dry run does.
pub async fn node_status(args: &Args) -> Result<NodeStatus> {
    if let Some(status) = socket::ask(&args.features_dir).await {
        return Ok(status);
    }
    let DryRun { plan, usage, cgroups, .. } = DryRun::new(args).await?;
    let mut status = NodeStatus::new(&usage, &cgroups);
    status
        .warnings
        .insert(0, "no running plugin answered, so this command has scanned the node itself".into());
    status.warnings.extend(plan.errors.into_iter().chain(plan.missing_rights).chain(plan.warnings));
    // Without a config, most sources have no driver on the node.
    status
        .warnings
        .extend(plan.outages.into_iter().filter(|_| args.config.is_some() || status.cards.is_empty()));
    Ok(status)
}

impl DryRun {
    pub async fn new(args: &Args) -> Result<Self> {
        let (config, options) = (Config::load(args.config.as_deref())?, args.scan_options()?);
        let workers: Vec<_> = config.rules.iter().map(|rule| Worker::start(rule, &options)).try_collect()?;
        let states = worker::first_scans(&workers, PATIENCE.min(options.driver_timeout)).await;
        let mut plan = Plan::new(&states, config.kind, &Plan::default(), frontend::LIMITS);
        let hung = states.iter().filter(|state| !state.is_scanned());
        plan.errors.extend(
            hung.map(|state| format!("{}: a call to the driver hangs", state.rule.common.source.name)),
        );
        plan.warnings.append(&mut plan.pending);

        let holders = Holders::load(options.host.clone(), Instant::now());
        let claims = PreparedClaims::load(options.host.clone(), args.cdi_dir.clone()).all();
        let (checkpoint, cgroups) = (checkpoint::read(&args.plugin_dir).await, holders.read_cgroups().await);
        let has_holders = !claims.is_empty() || checkpoint.as_ref().is_ok_and(|own| !own.entries.is_empty());
        let pods = Arc::new(if has_holders { api_server::list_pods().await } else { Default::default() });
        let cordons = CordonStore::load(&args.features_dir);

        let serve = || {
            let all_holders = holders
                .all()
                .iter()
                .cloned()
                .chain(claims.iter().flat_map(PreparedClaim::holders))
                .collect_vec();
            let offers = Offers::default().next(&plan, &all_holders, frontend::LIMITS, Instant::now());
            let inventory = Inventory {
                resources: cordons::apply(offers.resources(), &cordons.all()),
                ..Inventory::default()
            };
            let mut resources = inventory
                .device_plugin_resources()
                .map(|resource| Arc::new(UnitTable::new(resource.clone())))
                .collect();
            let mut warnings = offers.warnings;
            if let Ok(checkpoint) = &checkpoint {
                let live_pod = |uid: &str| liveness::describe_if_alive(uid, &pods, &cgroups);
                let may_skip = |_: &str| config.kind == ConfigKind::Default;
                warnings.extend(stale_ids::check(
                    &mut resources,
                    checkpoint,
                    &holders.all(),
                    may_skip,
                    live_pod,
                ));
            }
            let served = Arc::new(Served { inventory: Arc::new(inventory), resources });
            (Holdings { served, checkpoint: checkpoint.clone(), pods: pods.clone() }, warnings)
        };
        // The checkpoint's ids mean something only beside the devices, and the holders then change what is offered.
        holders.update(&serve().0, &cgroups, Instant::now());
        let (holdings, warnings) = serve();
        plan.warnings.extend(
            [
                warnings,
                cordons.errors.clone(),
                cordons::warnings(&holdings.served.inventory.resources, &cordons),
            ]
            .concat(),
        );
        let offer = Offer::new(&holdings.served.inventory, &holders.all(), &claims, None);
        Ok(Self { config, plan, usage: Usage::new(holdings, holders.all(), claims), offer, cgroups })
    }
}
