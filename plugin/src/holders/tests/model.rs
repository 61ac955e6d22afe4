//! Runs the plugin's scanners, plan, offers and holders against a model of the kubelet, while devices, pods, claims and
//! the config change at random, and state files are deleted or cut. Only the threads and sockets are left out.
//!
//! LINKMAP_STEPS sets the number of steps, and LINKMAP_SEED the first seed.
//!
//! For a long run, of about a quarter of an hour:
//!
//! `LINKMAP_STEPS=1000000 TMPDIR=/dev/shm cargo test --release -p linkmap-plugin --lib no_device_has -- --nocapture`

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use itertools::Itertools;
use linkmap::{
    history::Histories,
    host::{Host, PathWatch},
    model::Access,
    state::{Place, StateDir, Store},
};
use linkmap_k8s::{pod::Pod, resource_claim::ResourceClaim, watch::WatchEvent};
use serde_json::json;
use tokio::sync::watch;
use walkdir::WalkDir;

use super::hardware::{Hardware, Kind, Plugged};
use crate::{
    config::{Config, ConfigKind},
    holders::{
        CgroupReader, HeldUnit, Holder, Holders, Liveness, Owner, PreparedClaim, UnitIndex,
        checkpoint::Checkpoint,
    },
    inventory::{
        Inventory,
        plan::Plan,
        units::{Served, Unit, UnitTable},
        worker::{RuleState, ScanTask, Scans},
    },
    pods::Pods,
    supervisor::{CHECKS, advertised::Advertised},
};

const STEPS_PER_NODE: usize = 250;

/// Says how the plugin can tell that a pod has ended, beside the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Evidence {
    None,
    Watch,
    Cgroups,
}

/// What a pod was given, and what it can reach.
#[derive(Debug)]
struct ModelPod {
    uid: String,
    resource: String,
    /// Is empty if it has a claim.
    ids: Vec<String>,
    has_ended: bool,
    devices: Vec<Reach>,
}

/// All by which a pod can come to open a device, given the one that it was allocated.
#[derive(Debug)]
struct Reach {
    /// The device as it was then.
    given: Plugged,
    offered_id: String,
    tile: Option<u32>,
    serials: BTreeSet<u32>,
    nodes: BTreeSet<String>,
}

impl Reach {
    fn has(&self, device: &Plugged, tile: Option<u32>) -> bool {
        let is_reached = self.serials.contains(&device.serial)
            || self.nodes.contains(&device.node())
            || self.given.path() == device.path();
        is_reached && self.tile.zip(tile).is_none_or(|(a, b)| a == b)
    }

    /// Says whether the plugin has any reason to connect the device with this pod.
    fn may_hold(&self, device: &Plugged) -> bool {
        self.has(device, None)
            || self.offered_id.split('-').next() == Some(&device.id())
            || self.given.id() == device.id()
    }
}

/// What a restart loses.
struct Plugin {
    rules: Vec<(ScanTask, RuleState)>,
    kind: ConfigKind,
    plan: Plan,
    advertised: Advertised,
    state: StateDir,
    histories: Histories,
    holders: Holders,
    inventory: watch::Sender<Arc<Inventory>>,
    cgroups: CgroupReader,
}

struct Node {
    rng: Rng,
    host: Host,
    hardware: Hardware,
    evidence: Evidence,
    config: String,
    plugin: Plugin,
    /// Stands for the DRA driver of another process.
    claims: Store<PreparedClaim>,
    /// Lists the pods as the kubelet does, with those that have ended since it last allocated.
    pods: Vec<ModelPod>,
    checkpoint: Arc<Checkpoint>,
    now: Instant,
    log: Vec<String>,
    counts: BTreeMap<&'static str, usize>,
}

impl Node {
    fn new(seed: u64, root: &std::path::Path) -> Self {
        let mut rng = Rng::with_seed(seed);
        let host = Host::new(root).unwrap();
        let mut node = Self {
            hardware: Hardware::new(root),
            evidence: [Evidence::None, Evidence::Watch, Evidence::Cgroups][seed as usize % 3],
            config: random_config(&mut rng),
            plugin: Plugin::start(&host),
            claims: StateDir::new(root, Access::ReadWrite).open(Place::Claims),
            pods: Vec::new(),
            checkpoint: Arc::default(),
            now: Instant::now(),
            log: [format!("seed {seed}")].into(),
            counts: BTreeMap::new(),
            rng,
            host,
        };
        node.set_cgroup(&uid(0), true);
        node.load_config();
        node
    }

    fn step(&mut self, number: usize) {
        self.now += Duration::from_secs(1);
        match self.rng.u8(..23) {
            0..=6 => self.change_hardware(),
            7..=13 => self.allocate(uid(number + 1)),
            14..=17 => self.release(),
            18 => {
                self.config = random_config(&mut self.rng);
                self.note("reloads", self.config.clone());
                self.load_config();
            }
            19 => self.prepare_claim(uid(number + 1)),
            20 | 21 => self.damage_state(),
            _ => self.restart(),
        }
        self.settle();
        self.check_offers();
    }

    fn change_hardware(&mut self) {
        let change = self.hardware.change(&mut self.rng);
        self.note("hardware changes", change);
        self.plugin.scan();
    }

    /// Stops the plugin, and starts it again after some changes that it cannot see.
    fn restart(&mut self) {
        self.plugin.store();
        let changes = (0..self.rng.u8(..3)).map(|_| self.hardware.change(&mut self.rng)).collect_vec();
        self.note("restarts", format!("{changes:?}"));
        self.now = Instant::now();
        self.plugin = Plugin::start(&self.host);
        self.load_config();
    }

    fn load_config(&mut self) {
        let Config { rules, kind } = Config::parse(&self.config, &self.host.root).unwrap();
        let mut running = std::mem::take(&mut self.plugin.rules);
        for rule in rules.into_iter().map(Arc::new) {
            let kept = running.iter().position(|(_, state)| state.rule == rule).map(|at| running.remove(at));
            let task = ScanTask::new(
                rule.clone(),
                self.host.clone(),
                &self.plugin.histories,
                watch::channel(Default::default()).1,
            );
            self.plugin
                .rules
                .push(kept.unwrap_or((task, RuleState { rule, scans: Scans::default(), is_hung: false })));
        }
        self.plugin.kind = kind;
        self.plugin.scan();
    }

    fn release(&mut self) {
        let Some(at) = self.rng.choice(self.pods.iter().positions(|pod| !pod.has_ended).collect_vec()) else {
            return;
        };
        self.pods[at].has_ended = true;
        if self.pods[at].ids.is_empty() {
            let mut claims = self.claims.lock();
            claims.remove(&self.pods[at].uid);
            claims.save().unwrap();
        }
        self.set_cgroup(&self.pods[at].uid, false);
        self.note("releases", self.pods[at].uid.clone());
    }

    /// Has another process prepare a claim for a card that no pod can reach.
    fn prepare_claim(&mut self, uid: String) {
        let served = self.plugin.served();
        let units = served.tables.iter().flat_map(|table| table.units.iter().map(move |unit| (table, unit)));
        let free = units.filter(|(_, unit)| unit.healthy).filter_map(|(table, unit)| {
            let (card, tile) =
                self.behind(table, unit).filter(|(card, _)| matches!(card.kind, Kind::Card(_)))?;
            let is_held = self.live_pods().flat_map(|pod| &pod.devices).any(|reach| reach.may_hold(card));
            (!is_held).then(|| (table, unit, card.clone(), tile))
        });
        let Some((table, unit, given, tile)) = self.rng.choice(free.collect_vec()) else { return };
        let device = table.handed_out(unit);
        let held = [(device, HeldUnit { index: UnitIndex::At(0), id: unit.id.clone() })];
        let owner = Owner::Claim { uid: uid.clone(), key: uid.clone(), pod: uid.clone() };
        let holder = Holder { owner, ..Holder::of_each(&served.resources, &table.resource, &held).remove(0) };
        let claim = ResourceClaim { uid: uid.clone(), key: uid.clone(), ..ResourceClaim::default() };
        let mut claims = self.claims.lock();
        claims.set(
            &uid,
            PreparedClaim { claim, held: [("card".into(), holder)].into(), ..PreparedClaim::default() },
        );
        claims.save().unwrap();
        drop(claims);

        self.note("claims", format!("{uid} {}", unit.id));
        self.set_cgroup(&uid, true);
        let reach = Reach {
            offered_id: device.offered_id().into(),
            tile,
            serials: [given.serial].into(),
            nodes: [given.node()].into(),
            given,
        };
        self.pods.push(ModelPod {
            uid,
            resource: String::new(),
            ids: Vec::new(),
            has_ended: false,
            devices: vec![reach],
        });
    }

    /// Deletes or cuts some state under the running plugin, which must write all of it again.
    fn damage_state(&mut self) {
        self.plugin.store();
        let state = StateDir::path_in(&self.host.root);
        // A process does not know the history of a source that it has never run.
        let unused = ["removed", "intel", "file"].into_iter();
        let unused = unused.filter(|name| !self.config.contains(&format!("source: {name}"))).collect_vec();
        let entries = || {
            let all = WalkDir::new(&state).sort_by_file_name().into_iter();
            let is_used = |entry: &walkdir::DirEntry| {
                !unused.iter().any(|part| entry.file_name().to_str().unwrap().contains(part))
            };
            all.filter_entry(is_used).flatten().map(|entry| entry.into_path())
        };
        let files = || entries().filter_map(|path| Some((fs::read(&path).ok()?, path))).collect_vec();
        let before = files();
        let Some(path) = self.rng.choice(entries().collect_vec()) else { return };
        match fs::read(&path) {
            Ok(text) if self.rng.bool() => {
                fs::write(&path, &text[..self.rng.usize(..text.len() - 1)]).unwrap()
            }
            _ => drop(linkmap::host::remove_if_present(&path).unwrap()),
        }
        self.note("damaged files", path.display().to_string());
        self.plugin.state.refresh();
        assert!(files() == before, "{}", self.report());
        if self.rng.bool() {
            self.restart();
        }
    }

    /// Admits a pod as the kubelet does, with any free ids of one resource.
    fn allocate(&mut self, uid: String) {
        let served = self.plugin.served();
        let Some(table) = self.rng.choice(&served.tables) else { return };
        let holds = |unit: &Unit| {
            self.live_pods().any(|pod| pod.resource == table.name() && pod.ids.contains(&unit.id))
        };
        let free = table.units.iter().filter(|unit| unit.healthy && !holds(unit)).collect_vec();
        let size = self.rng.usize(1..=2);
        let units = self.rng.choose_multiple(free, size);
        let ids = units.iter().map(|unit| unit.id.clone()).collect_vec();
        if ids.is_empty() {
            return;
        }
        self.pods.retain(|pod| !pod.has_ended);

        if !self.plugin.holders.now().obstacles(table, &ids).is_empty() {
            self.write_checkpoint();
            self.update_holders();
            let now = self.plugin.holders.now();
            if let Some(held) =
                now.obstacles(table, &ids).iter().find(|held| held.holder.owner != Owner::Admitting)
            {
                assert_eq!(
                    self.evidence,
                    Evidence::None,
                    "a pod failed that could have waited\n{}",
                    self.report()
                );
                return self.note("refusals", held.describe());
            }
        }
        self.plugin.holders.admit(table, &ids, self.now);
        self.note("allocations", format!("{uid} {} {ids:?}", table.name()));

        let reach = |unit: &&Unit| {
            let (device, tile) = self.behind(table, unit).unwrap();
            let others =
                self.pods.iter().filter(|pod| pod.devices.iter().any(|reach| reach.has(device, tile)));
            let shares = table.resource.shares_of(table.handed_out(unit));
            assert!(
                others.count() < shares as usize,
                "{device:?} has over {shares} holders\n{}",
                self.report()
            );
            let (offered_id, serials, nodes) =
                (table.handed_out(unit).offered_id().into(), [device.serial].into(), [device.node()].into());
            Reach { given: device.clone(), offered_id, tile, serials, nodes }
        };
        let devices = units.iter().map(reach).collect();
        self.set_cgroup(&uid, true);
        self.pods.push(ModelPod { uid, resource: table.name().into(), ids, has_ended: false, devices });

        // Anything can happen before the plugin reads of it in the checkpoint.
        match self.rng.u8(..12) {
            0 => self.restart(),
            1 => self.change_hardware(),
            _ => return self.write_checkpoint(),
        }
        self.settle();
        self.write_checkpoint();
    }

    fn write_checkpoint(&mut self) {
        let entry = |pod: &ModelPod| json!({"PodUID": pod.uid, "ContainerName": "c", "ResourceName": pod.resource, "DeviceIDs": {"-1": pod.ids}});
        let text =
            json!({"Data": {"PodDeviceEntries": self.pods.iter().filter(|pod| !pod.ids.is_empty()).map(entry).collect_vec()}}).to_string();
        self.checkpoint = Arc::new(Checkpoint::parse(&text).unwrap());
    }

    /// Lets the plugin catch up. Each container may restart, and so gets what its path leads to now.
    fn settle(&mut self) {
        for reach in self.pods.iter_mut().flat_map(|pod| &mut pod.devices) {
            if let Some(device) = self.hardware.behind(&reach.given.path()) {
                reach.nodes.insert(device.node());
                reach.serials.extend((!matches!(device.kind, Kind::Card(_))).then_some(device.serial));
            }
        }
        self.plugin.state.refresh();
        loop {
            let before = self.plugin.holders.now().holders.clone();
            self.plugin.offer(self.now);
            self.update_holders();
            if before == self.plugin.holders.now().holders.clone() {
                return;
            }
        }
    }

    fn update_holders(&mut self) {
        let mut pods = Pods::default();
        if self.evidence == Evidence::Watch {
            let pod = |pod: &ModelPod| Pod {
                uid: pod.uid.clone(),
                kubelet_uid: pod.uid.clone(),
                ended: pod.has_ended,
                ..Pod::default()
            };
            pods.apply(WatchEvent::Listed(self.pods.iter().map(pod).collect()));
        }
        let liveness = Liveness { pods: pods.into(), cgroups: self.plugin.cgroups.read(&self.host) };
        let checkpoint = Ok(self.checkpoint.clone());
        self.plugin
            .holders
            .update(self.now, |_, next| (next.checkpoint, next.liveness) = (checkpoint, liveness));
    }

    /// Checks that every device that is there is offered in full, and once, unless a pod may hold it.
    fn check_offers(&mut self) {
        let tables = &self.plugin.served().tables;
        let mut offered = BTreeMap::<_, u32>::new();
        for table in tables {
            assert!(table.units.iter().map(|unit| &unit.id).all_unique(), "{}", self.report());
            for unit in table.units.iter().filter(|unit| unit.healthy && unit.index == 0) {
                let (device, tile) = self
                    .behind(table, unit)
                    .unwrap_or_else(|| panic!("{unit:?} is not there\n{}", self.report()));
                *offered.entry(device.serial).or_default() += if tile.is_some() { 1 } else { 2 };
            }
        }
        // With no other evidence, a pod holds its devices until the checkpoint drops it.
        let is_listed = |pod: &str| {
            self.evidence == Evidence::None && self.checkpoint.entries.iter().any(|entry| entry.pod == pod)
        };
        let has_dropped_pod = self
            .checkpoint
            .entries
            .iter()
            .any(|entry| is_listed(&entry.pod) && self.pods.iter().all(|pod| pod.uid != entry.pod));
        let holding = self
            .pods
            .iter()
            .filter(|pod| !pod.has_ended || is_listed(&pod.uid))
            .flat_map(|pod| &pod.devices)
            .collect_vec();
        let mut withheld = 0;
        for device in self
            .hardware
            .plugged
            .iter()
            .filter(|device| device.kind == Kind::Stick || self.plugin.kind != ConfigKind::Smarter)
        {
            let halves = offered.get(&device.serial).copied().unwrap_or(0);
            let is_held = has_dropped_pod || holding.iter().any(|reach| reach.may_hold(device));
            assert!(
                halves == 2 || halves < 2 && is_held,
                "{device:?} is offered {halves} halves\n{}",
                self.report()
            );
            withheld += usize::from(halves < 2);
        }
        let renamed = tables
            .iter()
            .flat_map(|table| &table.resource.devices)
            .filter(|device| device.held_id.is_some())
            .count();
        *self.counts.entry("steps with a device withheld").or_default() += withheld.min(1);
        *self.counts.entry("steps with a device under its held id").or_default() += renamed.min(1);
    }

    /// Returns the physical device that a container with this unit would open, and the tile.
    fn behind(&self, table: &UnitTable, unit: &Unit) -> Option<(&Plugged, Option<u32>)> {
        let device = table.handed_out(unit);
        Some((device.edits.host_nodes().find_map(|path| self.hardware.behind(path))?, device.physical.tile()))
    }

    fn live_pods(&self) -> impl Iterator<Item = &ModelPod> {
        self.pods.iter().filter(|pod| !pod.has_ended)
    }

    fn set_cgroup(&self, uid: &str, exists: bool) {
        if self.evidence == Evidence::Cgroups {
            let path = self.host.path(&format!("sys/fs/cgroup/kubepods/pod{uid}"));
            if exists { fs::create_dir_all(path) } else { fs::remove_dir(path) }.unwrap();
        }
    }

    fn note(&mut self, kind: &'static str, what: String) {
        *self.counts.entry(kind).or_default() += 1;
        self.log.push(format!("{kind}: {what}"));
    }

    fn report(&self) -> String {
        let (log, holders) = (self.log.iter().join("\n"), self.plugin.holders.now().holders.clone());
        format!(
            "{log}\n{:?}\n{}\n{:?}\n{}",
            self.evidence,
            self.config,
            self.hardware.plugged,
            holders.iter().map(|holder| format!("{holder:?}")).join("\n")
        )
    }
}

impl Plugin {
    fn start(host: &Host) -> Self {
        let state = StateDir::new(&host.root, Access::ReadWrite);
        let inventory = watch::Sender::new(Arc::default());
        let holders = Holders::load(
            host.clone(),
            &state,
            &host.root,
            inventory.subscribe(),
            watch::channel(Arc::default()).1,
        );
        Self {
            rules: Vec::new(),
            kind: ConfigKind::Resources,
            plan: Plan::default(),
            advertised: Advertised::default(),
            histories: Histories::in_files(&state, "plugin"),
            state,
            holders,
            inventory,
            cgroups: CgroupReader::default(),
        }
    }

    fn served(&self) -> Arc<Served> {
        self.holders.now().served.clone()
    }

    fn store(&self) {
        assert_eq!(self.holders.save(), []);
        self.state.refresh();
    }

    fn scan(&mut self) {
        for (task, state) in &mut self.rules {
            if let Some(scans) = task.next(state.scans.clone(), &mut PathWatch::default()) {
                state.scans = scans;
            }
        }
        let states = self.rules.iter().map(|(_, state)| state.clone()).collect_vec();
        let now = self.holders.now();
        self.plan = Plan::new(&states, self.kind, &self.plan, &|resource| now.held_cards(resource), CHECKS);
        assert_eq!([&self.plan.errors, &self.plan.faults], [&[""; 0]; 2]);
    }

    fn offer(&mut self, now: Instant) {
        self.advertised = self.advertised.next(&self.plan, &self.holders.now().holders, CHECKS, now);
        let resources = self.advertised.resources().cloned().collect();
        self.inventory.send_replace(Arc::new(Inventory { resources, ..Inventory::default() }));
    }
}

fn uid(number: usize) -> String {
    format!("{number:032x}")
}

/// Makes a config that offers every device. Most choices are the usual ones, so that a reload often keeps a rule.
fn random_config(rng: &mut Rng) -> String {
    if rng.u8(..6) == 0 {
        return format!("[{{devicematch: '^[ab][01]$', nummaxdevices: {}}}]", rng.u8(1..=2));
    }
    let sticks: &[&str] = if rng.bool() { &["'^[ab][01]$'"] } else { &["'^a[01]$'", "'^b[01]$'"] };
    let intel = if rng.u8(..3) == 0 { "source: intel, unit: tile" } else { "source: intel" };
    let sources = sticks.iter().map(|pattern| format!("source: dev, match: {pattern}"));
    let sources = [intel.into(), "source: file, file: topology.json".into()].into_iter().chain(sources);
    let rules = sources.enumerate().map(|(at, source): (_, String)| {
        let share = rng.choice(["", "", "", "share: {replicas: 2}", "share: {replicas: 3}"]).unwrap();
        format!("{{{source}, name: example.com/{}{at}, {share}}}", rng.choice(["r", "r", "r", "s"]).unwrap())
    });
    format!("resources: [{}]", rules.format(", "))
}

#[test]
fn no_device_has_more_holders_than_shares_and_every_unheld_one_is_offered() {
    let setting = |name, default: usize| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (steps, first_seed) = (setting("LINKMAP_STEPS", 7500), setting("LINKMAP_SEED", 0));
    let mut counts = BTreeMap::<_, usize>::new();
    for seed in (first_seed..).take(steps.div_ceil(STEPS_PER_NODE)) {
        let root = tempfile::tempdir().unwrap();
        let mut node = Node::new(seed as u64, root.path());
        (0..STEPS_PER_NODE).for_each(|number| node.step(number));
        node.counts.into_iter().for_each(|(kind, count)| *counts.entry(kind).or_default() += count);
    }
    println!("{steps} steps: {counts:#?}");
    assert!(counts["claims"] > steps / 500, "too few claims");
    for kind in [
        "allocations",
        "damaged files",
        "steps with a device withheld",
        "steps with a device under its held id",
    ] {
        assert!(counts[kind] > steps / 50, "too few {kind}");
    }
}
