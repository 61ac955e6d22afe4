//! Loads and reloads the config, runs its workers, and publishes the inventory that follows from their scans, the
//! holders and the cordons.
//!
//! Each round has these steps:
//!
//! - `inventory::worker` scans. A config is accepted when the first scan of every rule shows no error.
//! - `inventory::plan` leaves out what would be offered twice, or does not fit a front end. It depends only on the
//!   rules, the hardware and the holders, so a restart changes nothing.
//! - [`advertised`] keeps a held device under the id that its holder has, and withholds other devices that a holder can
//!   open.
//! - `inventory::cordons` marks the devices that are out of service.
//! - `inventory::provision` enables virtual functions, once the whole config is accepted.

pub mod advertised;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::host::next_poll;
use linkmap::{
    model::{NoVariable, Resource},
    source::{Rule, restart_error},
    state::Store,
};
use linkmap_daemon::log::WarningLog;
use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking};

use self::advertised::Advertised;
use crate::{
    config::{Config, ConfigKind},
    device_plugin, dra,
    holders::Snapshot,
    inventory::{
        Inventory,
        cordons::{self, CordonRecord},
        plan::{FrontEndChecks, Plan},
        worker::{self, RuleState, ScanOptions, Worker},
    },
    node_annotation, prepare,
};

/// This is long enough for files to be read and refused before anything is offered. It is no longer,
/// since a pod that arrives before its resource fails.
const FIRST_SCANS: Duration = Duration::from_millis(500);
/// A slower source's first scan can still refuse the config for this long after the start.
const START_TRIAL: Duration = Duration::from_secs(30);
const RELOAD_TRIAL: Duration = Duration::from_secs(10);
/// Neither a hung driver nor the end of a trial sends a notification.
const POLL: Duration = Duration::from_secs(1);

/// Lets the plan ask what the front ends can offer.
pub const CHECKS: FrontEndChecks = FrontEndChecks { remove_unusable, validate };

/// The flags that the inventory depends on.
pub struct Supervisor {
    pub config_path: Option<PathBuf>,
    pub watch_pods: bool,
    pub scanning: ScanOptions,
    pub cordons: Store<CordonRecord>,
    /// Is true if the plugin takes care of the claims that an earlier config has left.
    pub serves_earlier_claims: bool,
}

/// The workers of one config.
struct LoadedConfig {
    workers: Vec<Arc<Worker>>,
    kind: ConfigKind,
    loaded: Instant,
}

impl LoadedConfig {
    fn states(&self) -> Vec<RuleState> {
        self.workers.iter().map(|worker| worker.state()).collect()
    }

    /// Says whether it is time to accept or refuse the config: every rule is scanned, or the `trial` is over.
    fn is_decidable(&self, trial: Duration) -> bool {
        self.states().iter().all(RuleState::is_scanned) || self.loaded.elapsed() > trial
    }
}

impl Supervisor {
    /// Keeps `inventory` up to date. It fails if the first config is refused, or if a driver needs a restart.
    pub async fn run(
        &self,
        mut reload: Signal,
        mut holders: watch::Receiver<Arc<Snapshot>>,
        inventory: watch::Sender<Arc<Inventory>>,
    ) -> Result<Infallible> {
        let refused = |error| tracing::error!("the old config stays in force: {error:#}");
        let mut current = self.load(&[]).await?;
        let mut reloaded = None::<LoadedConfig>;
        worker::first_scans(&current.workers, FIRST_SCANS).await;
        let mut plan = Plan::default();
        let mut is_accepted = false;
        let mut log = WarningLog::default();
        let mut advertised = Advertised::default();
        let mut cordon_changes = self.cordons.subscribe();
        loop {
            let now = holders.borrow().clone();
            let plan_after = |before: &Plan, states: &[RuleState], kind| {
                Plan::new(states, kind, before, &|resource| now.held_cards(resource), CHECKS)
            };
            if let Some(next) = reloaded.take_if(|next| next.is_decidable(RELOAD_TRIAL)) {
                match self.refuse_errors(&plan_after(&plan, &next.states(), next.kind)) {
                    Ok(()) => {
                        (current, is_accepted) = (next, true);
                        tracing::info!("reloaded the config");
                    }
                    Err(error) => refused(error),
                }
            }
            let is_decidable = current.is_decidable(START_TRIAL);
            let states = current.states();
            plan = plan_after(&plan, &states, current.kind);
            if !is_accepted {
                self.refuse_errors(&plan)?;
                is_accepted = is_decidable;
            }
            for worker in current.workers.iter().filter(|_| is_accepted) {
                let of_rule = plan.provisioned.iter().filter(|(rule, _)| *rule == worker.rule);
                worker.accept(of_rule.map(|(_, card)| card.clone()).collect());
            }

            let held = now.holders.clone();
            drop(now);
            advertised = advertised.next(&plan, &held, CHECKS, Instant::now());
            let mut next = self.inventory(&states, current.kind, &plan, &advertised)?;
            // A slice that an earlier config has left must be emptied.
            next.needs_pods |=
                self.serves_earlier_claims && held.iter().any(|holder| holder.owner.is_claim());
            let errors =
                plan.errors.iter().map(|error| format!("{error}; the last good state stays in force"));
            let of_cordons = cordons::warnings(&next.resources, &self.cordons);
            let others =
                [&plan.faults, &plan.missing_rights, &plan.warnings, &advertised.warnings, &of_cordons];
            next.warnings = errors.chain(others.into_iter().flatten().cloned()).collect();
            log.set(next.warnings.iter().chain(&plan.outages).cloned());
            if **inventory.borrow() != next {
                let before = inventory.send_replace(Arc::new(next));
                log_cordons(&before, &inventory.borrow());
            }

            let is_waiting = !is_accepted || reloaded.is_some() || advertised.has_countdown();
            let poll = async {
                next_poll(POLL).await;
                while !is_waiting
                    && current.states().iter().zip(&states).all(|(now, then)| now.is_hung == then.is_hung)
                {
                    next_poll(POLL).await;
                }
            };
            tokio::select! {
                () = self.scanning.changed.notified() => {}
                Ok(()) = async { holders.wait_for(|now| now.holders != held).await.map(drop) } => {}
                Ok(()) = cordon_changes.changed() => {}
                () = poll => {}
                _ = reload.recv(), if reloaded.is_none() => reloaded = self.load(&current.workers).await.map_err(refused).ok(),
            }
        }
    }

    /// Starts the workers of the config. An unchanged rule keeps its worker.
    async fn load(&self, running: &[Arc<Worker>]) -> Result<LoadedConfig> {
        let path = self.config_path.clone();
        let Config { rules, kind } = spawn_blocking(move || Config::load(path.as_deref())).await??;
        let worker = |rule: &Rule| match running.iter().find(|worker| *worker.rule == *rule) {
            Some(worker) => Ok(worker.clone()),
            None => Worker::start(rule, &self.scanning),
        };
        Ok(LoadedConfig { workers: rules.iter().map(worker).try_collect()?, kind, loaded: Instant::now() })
    }

    fn refuse_errors(&self, plan: &Plan) -> Result<()> {
        let file = self.config_path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default();
        ensure!(plan.errors.is_empty(), "{file}{}", plan.errors.join("; "));
        Ok(())
    }

    /// Sums up the plan and the state of the drivers. It fails if the process must be restarted for one.
    fn inventory(
        &self,
        states: &[RuleState],
        kind: ConfigKind,
        plan: &Plan,
        advertised: &Advertised,
    ) -> Result<Inventory> {
        let cordons = self.cordons.contents();
        let resources = cordons::apply(advertised.resources(), &cordons);
        let is_scanned = states.iter().all(RuleState::is_scanned);
        let mut outages = BTreeMap::new();
        for state in states {
            let outage = state.outage();
            let source = state.rule.common.source;
            // A source that is broken from the start would keep the others in a crash loop.
            if let Some(outage) = outage.as_ref().filter(|outage| outage.needs_restart)
                && (outage.has_worked
                    || is_scanned && resources.iter().all(|resource| resource.source == source))
            {
                return Err(restart_error(&outage.cause));
            }
            // Without a config, a missing driver only means that the node has no such cards.
            if kind != ConfigKind::Default
                || state.is_hung
                || resources.iter().any(|resource| resource.source == source)
            {
                let cause: &mut Option<_> = outages.entry(source.name).or_default();
                *cause = cause.take().or(outage.map(|outage| outage.cause));
            }
        }
        let allocations = || states.iter().map(|state| &state.rule.common.allocation);
        let uses_dra = allocations().any(|allocation| allocation.is_dra());
        let follows_others =
            allocations().any(|allocation| allocation.assigned_by().is_some() || allocation.is_followed());
        let has_unknown_links = |state: &&RuleState| {
            state.scans.last_good.as_ref().is_some_and(|scan| scan.possible_links.is_some())
        };
        Ok(Inventory {
            unoffered: unoffered(states, &resources),
            resources,
            is_complete: is_scanned && plan.pending.is_empty(),
            is_default_config: kind == ConfigKind::Default,
            needs_pods: self.watch_pods || uses_dra || follows_others,
            uses_dra,
            outages,
            unknown_links: states
                .iter()
                .filter(has_unknown_links)
                .map(|state| state.rule.common.source.name)
                .collect(),
            sources: states.iter().map(|state| state.rule.common.source.name).collect(),
            missing_rights: plan.missing_rights.clone(),
            errors: plan.errors.len()
                + plan.faults.len()
                + plan.missing_rights.len()
                + cordons.warnings().len(),
            warnings: Vec::new(),
        })
    }
}

fn unoffered(states: &[RuleState], offered: &[Arc<Resource>]) -> Vec<Arc<Resource>> {
    let offered = offered.iter().filter(|resource| !resource.allocation.is_dra());
    let mut names: HashSet<_> = offered.map(|resource| resource.name.as_str()).collect();
    let mut all = Vec::new();
    for RuleState { rule, scans, .. } in
        states.iter().filter(|state| !state.rule.common.allocation.is_followed())
    {
        let found =
            scans.last_good.iter().flat_map(|scan| &scan.resources).map(|resource| resource.name.as_str());
        let new =
            found.chain(rule.common.name.iter().map(|name| name.as_str())).filter(|name| names.insert(name));
        all.extend(new.map(|name| Arc::new(rule.common.resource(name.into(), &NoVariable))));
    }
    all
}

fn remove_unusable(resource: &mut Resource) -> Vec<String> {
    let mut reasons = prepare::remove_unusable(resource);
    if resource.allocation.is_dra() {
        reasons.extend(dra::slice::remove_unusable(resource));
    }
    reasons
}

fn validate(resource: &Resource, others: &[&Resource]) -> Result<()> {
    if resource.allocation.is_dra() {
        return dra::slice::check(resource, others);
    }
    device_plugin::device_list::check_size(resource)?;
    node_annotation::resources::check(resource, others)
}

fn log_cordons(before: &Inventory, now: &Inventory) {
    let [before, now] = [before, now].map(|inventory| {
        let cordoned = inventory.resources.iter().flat_map(|resource| {
            let devices = resource.devices.iter().filter(|device| device.is_cordoned);
            devices.map(|device| format!("{} of {}", device.info.id, resource.name))
        });
        cordoned.collect::<BTreeSet<_>>()
    });
    now.difference(&before).for_each(|device| tracing::info!("{device} is cordoned"));
    before.difference(&now).for_each(|device| tracing::info!("{device} is no longer cordoned"));
}
