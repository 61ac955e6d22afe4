//! Scans for each rule on a thread of its own, so that a source that hangs holds up nothing else.

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{
        Arc, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use linkmap::{
    history::Histories,
    host::{Host, ListError, PathWatch},
    model::{PartitionStrategy, PhysicalId},
    source::{DriverOutage, Rule, Scan, Scanner},
    state::StateDir,
};
use tokio::sync::{Notify, watch};

use super::{nodes, provision, rdma, vendor_specs::VendorSpecs};
use crate::{clock::Clock, prepare};

/// The paths of `dev` and `file` are looked at this often. Nobody plugs in a vendor's card, so those wait for the health poll.
const TICK: Duration = Duration::from_millis(250);
const HEALTH_POLL: Duration = Duration::from_secs(1);
const SCAN_PERIOD: Duration = Duration::from_secs(5);
/// Unprompted scans read about this many directory entries in that time, so those of a large /dev are rarer.
const ENTRIES_PER_SCAN: usize = 500;
/// A /dev with more directories than this is large too, since every tick looks at them.
const MANY_PATHS: usize = 64;

/// The settings and channels that all workers have in common.
#[derive(Clone)]
pub struct ScanOptions {
    pub host: Host,
    pub state: StateDir,
    pub cdi_dir: PathBuf,
    pub histories: Histories,
    pub clock: Clock,
    /// Is false for a command, which prepares no container and so needs to write nothing.
    pub is_serving: bool,
    /// Says after how long in one call a driver counts as hung.
    pub driver_timeout: Duration,
    /// Is notified whenever a worker has a new result.
    pub changed: Arc<Notify>,
    /// Has a weak reference from each worker that watches a large /dev, so that together they cost what one would.
    pub large_watches: Arc<()>,
}

/// The results of one rule's scans so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scans {
    pub last_good: Option<Arc<Scan>>,
    /// Says why the latest scan failed.
    pub error: Option<String>,
    /// Describes the change to each card that waits for the plan to be accepted.
    pub pending: Vec<(PhysicalId, String)>,
}

/// A rule, and how its worker stood at one moment.
#[derive(Clone)]
pub struct RuleState {
    pub rule: Arc<Rule>,
    pub scans: Scans,
    pub is_hung: bool,
}

/// Owns one rule's thread, which ends when this is dropped.
pub struct Worker {
    pub rule: Arc<Rule>,
    scans: watch::Receiver<Scans>,
    last_tick: watch::Receiver<Instant>,
    driver_timeout: Duration,
    accepted: watch::Sender<HashSet<PhysicalId>>,
    _stop: mpsc::Sender<()>,
}

impl Worker {
    /// Starts scanning. Nothing on the node is changed before [`Self::accept`].
    pub fn start(rule: &Rule, options: &ScanOptions) -> Result<Arc<Self>> {
        let ScanOptions {
            host,
            cdi_dir,
            histories,
            clock,
            driver_timeout,
            changed,
            large_watches,
            is_serving,
            ..
        } = options.clone();
        let (scans_sender, scans) = watch::channel(Scans::default());
        let (ticks, last_tick) = watch::channel(Instant::now());
        let (stop, stopped) = mpsc::channel();
        let rule = Arc::new(rule.clone());
        let (accepted, accepted_cards) = watch::channel(HashSet::new());
        let thread = std::thread::Builder::new().name(rule.common.source.name.into());
        let worker = Self { rule: rule.clone(), scans, last_tick, driver_timeout, accepted, _stop: stop };

        let period =
            if rule.common.source.works_without_keys { clock.real(HEALTH_POLL).max(TICK) } else { TICK };
        let [ticks_per_scan, ticks_per_health_poll] =
            [clock.real(SCAN_PERIOD), HEALTH_POLL].map(|time| time.div_duration_f32(period).ceil() as usize);
        let work = move || {
            let vendor_specs = VendorSpecs::new(&cdi_dir, &host);
            let mut task = ScanTask {
                is_serving,
                vendor_specs,
                ..ScanTask::new(rule, host, &histories, accepted_cards)
            };
            let mut has_path_changed = false;
            loop {
                let mut paths = PathWatch::default();
                let last = scans_sender.borrow().clone();
                if let Some(next) = task.next(last, &mut paths) {
                    tracing::debug!("{} has a new scan: {next:?}", task.rule.common.source.name);
                    scans_sender.send_replace(next);
                    changed.notify_one();
                }
                linkmap_daemon::process::release_memory();
                let pending = scans_sender.borrow().pending.clone();
                let size = (paths.entries / ENTRIES_PER_SCAN).max(1);
                let large = (size > 1 || paths.count() > MANY_PATHS).then(|| Arc::downgrade(&large_watches));
                let watches = || large.as_ref().map_or(1, Weak::weak_count);
                // File times are coarse, so a second change can hide behind the first: scan once more.
                let is_settling = std::mem::take(&mut has_path_changed);
                let last_tick = || if is_settling { 1 } else { ticks_per_scan * size * watches() };
                for tick in (1..).take_while(|&tick| tick <= last_tick()) {
                    ticks.send_replace(Instant::now());
                    if stopped.recv_timeout(period) != Err(RecvTimeoutError::Timeout) {
                        return;
                    }
                    has_path_changed = paths.poll(watches());
                    let may_provision = pending.iter().any(|(card, _)| task.accepted.borrow().contains(card));
                    if has_path_changed
                        || may_provision
                        || tick % ticks_per_health_poll == 0 && task.scanner.health_changed()
                    {
                        break;
                    }
                }
            }
        };
        thread.spawn(work).context("cannot start a thread")?;
        Ok(Arc::new(worker))
    }

    /// Lets the worker change these cards, and no others, as its rule says. Call it only once the config is accepted.
    pub fn accept(&self, cards: HashSet<PhysicalId>) {
        self.accepted.send_replace(cards);
    }

    pub fn state(&self) -> RuleState {
        let is_hung = self.last_tick.borrow().elapsed() > self.driver_timeout;
        RuleState { rule: self.rule.clone(), scans: self.scans.borrow().clone(), is_hung }
    }
}

/// A thread that is still in a scan must not provision for a rule that has been replaced.
impl Drop for Worker {
    fn drop(&mut self) {
        self.accept(HashSet::new());
    }
}

impl RuleState {
    pub fn is_scanned(&self) -> bool {
        self.scans != Scans::default()
    }

    /// Says whether its driver does not answer, and its source knows of no device.
    pub fn is_blind(&self) -> bool {
        self.outage().is_some() && self.scans.last_good.as_ref().is_none_or(|scan| scan.resources.is_empty())
    }

    /// Says why its source's driver does not answer, or nothing if it does.
    pub fn outage(&self) -> Option<DriverOutage> {
        let waiting = |cause: &str| Some(DriverOutage::new(cause));
        if self.is_hung {
            waiting("a call to the driver hangs")
        } else if !self.is_scanned() {
            waiting("its first scan has not ended")
        } else {
            self.scans.last_good.as_ref()?.outage.clone()
        }
    }
}

/// Waits until each worker has scanned once, or `patience` is over, and returns how they stand.
pub async fn first_scans(workers: &[Arc<Worker>], patience: Duration) -> Vec<RuleState> {
    let all = async {
        for worker in workers {
            let _ = worker.scans.clone().wait_for(|scans| *scans != Scans::default()).await;
        }
    };
    let _ = tokio::time::timeout(patience, all).await;
    workers.iter().map(|worker| worker.state()).collect()
}

/// The state of a worker's thread.
pub struct ScanTask {
    rule: Arc<Rule>,
    host: Host,
    scanner: Box<dyn Scanner>,
    settled_cards: HashSet<PhysicalId>,
    accepted: watch::Receiver<HashSet<PhysicalId>>,
    is_serving: bool,
    vendor_specs: VendorSpecs,
}

impl ScanTask {
    pub fn new(
        rule: Arc<Rule>,
        host: Host,
        histories: &Histories,
        accepted: watch::Receiver<HashSet<PhysicalId>>,
    ) -> Self {
        let scanner = rule.scanner(histories);
        let (settled_cards, vendor_specs) = Default::default();
        Self { rule, host, scanner, settled_cards, accepted, is_serving: false, vendor_specs }
    }

    /// Scans once, and returns the results if they differ from the `last`.
    pub fn next(&mut self, last: Scans, paths: &mut PathWatch) -> Option<Scans> {
        let next = self.scan(paths).unwrap_or_else(|error| {
            let cause = format!("{error:#}");
            if !error.is::<ListError>() {
                return Scans { error: Some(cause), ..last.clone() };
            }
            let outage = Some(DriverOutage::new(cause));
            let scan = Scan { outage, ..last.last_good.as_deref().cloned().unwrap_or_default() };
            Scans { last_good: Some(Arc::new(scan)), ..last.clone() }
        });
        (next != last).then_some(next)
    }

    fn scan(&mut self, paths: &mut PathWatch) -> Result<Scans> {
        let host = &self.host;
        let rule = &self.rule.common;
        let mut scan = self.scanner.scan(host, rule, paths)?;
        let accepted = self.accepted.borrow().clone();
        let provisioned = provision::run(host, &mut scan, &mut self.settled_cards, &accepted);
        if provisioned.has_written {
            scan = self.scanner.scan(host, rule, paths)?;
        }
        scan.warnings.extend(provisioned.warnings);
        nodes::resolve(host, &mut scan, paths);
        if rule.rdma && !rule.allocation.is_followed() {
            rdma::resolve(host, &mut scan);
        }
        if rule.partitions != PartitionStrategy::Skip {
            self.vendor_specs.withhold_unnamed(&mut scan);
        }
        let limit = rule.allocation.limit();
        let missing = prepare::check_runtime(limit, host).err().map(|error| error.to_string());
        let unwritable =
            limit.filter(|_| self.is_serving).and_then(|limit| prepare::check_writable(limit, host).err());
        let unwritable = unwritable.map(|error| format!("{error:#}"));
        if let Some(cause) = missing.as_ref().or(unwritable.as_ref()) {
            // A pod that was placed on this node would be refused.
            let devices = scan.resources.iter_mut().flat_map(|resource| &mut Arc::make_mut(resource).devices);
            devices.for_each(|device| device.withhold(cause));
        }
        scan.missing_right = scan.missing_right.or(unwritable.filter(|_| missing.is_none()));
        scan.warnings.extend(missing);
        scan.resources.retain(|resource| !resource.devices.is_empty());
        Ok(Scans { last_good: Some(Arc::new(scan)), error: None, pending: provisioned.pending })
    }
}
