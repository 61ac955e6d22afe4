//! The node's devices and programs, and the accidents that happen to them.

use std::{
    path::PathBuf,
    thread::sleep,
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use linkmap_tests::{
    cluster::*,
    dra::*,
    process::{Process, Signal, program},
    usb, wait_until, write,
};
use serde_json::{Value, json};

use crate::{accidents::root, make_node};

/// Gives each resource's name and its number of devices. The first three have cards, and the others USB adapters.
pub const RESOURCES: [(&str, usize); 5] =
    [("counted", 4), ("claimed", 4), ("switching", 4), ("stick", 2), ("dongle", 2)];
pub const SWITCHING: usize = 2;
/// Names the adapters by their ports, from 1 on.
pub const ADAPTERS: [&str; 4] = ["stick0", "stick1", "dongle0", "dongle1"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Accident {
    PluginKill,
    KubeletRestart,
    /// The API server is paused, and the kubelet and the plugin may restart meanwhile.
    ApiPause,
    Reboot,
    Replug,
    Fault,
    Cordon,
    DeletedDirectory,
    FullDirectory,
    ApiSwitch,
}

impl Accident {
    /// Lists one round of accidents. Those that toggle come twice.
    pub const ALL: [Self; 20] = {
        use Accident::*;
        [
            PluginKill,
            PluginKill,
            KubeletRestart,
            KubeletRestart,
            ApiPause,
            ApiPause,
            Reboot,
            Replug,
            Replug,
            Fault,
            Fault,
            Fault,
            Cordon,
            Cordon,
            DeletedDirectory,
            DeletedDirectory,
            FullDirectory,
            FullDirectory,
            ApiSwitch,
            ApiSwitch,
        ]
    };
}

pub struct Node {
    root: PathBuf,
    plugin: Option<Process>,
    is_switched: bool,
    /// Lists the adapters' minor numbers after each replug, with the time at which that began.
    pub minors: Vec<(SystemTime, [u32; 4])>,
    /// Says which card of each resource is faulty, and which is cordoned.
    faulty: [Option<usize>; 3],
    cordoned: Option<String>,
    /// Names the directory that is full, and counts the accidents until it has room again.
    full: Option<(&'static str, u32)>,
}

impl Node {
    pub fn start() -> Self {
        sh(&format!(
            "mkdir -p {CDI}; for path in {FEATURES} {CDI}; do mount -t tmpfs -o size=4m none $path; done"
        ));
        let minors = vec![(SystemTime::UNIX_EPOCH, [0, 1, 2, 3])];
        let mut node = Self {
            root: root(),
            plugin: None,
            is_switched: false,
            minors,
            faulty: [None; 3],
            cordoned: None,
            full: None,
        };
        (1..).zip(ADAPTERS).for_each(|(port, name)| usb::plug(&node.root, port, name, port - 1));
        for (at, (name, count)) in RESOURCES.into_iter().enumerate() {
            let templates = (1..=count).map(|size| template(&format!("{name}-{size}"), any(name, size)));
            create(templates.chain([class_of(name, &format!("example.com/{name}"))]));
            if at <= SWITCHING {
                (0..count).for_each(|card| make_node(format!("/dev/{name}{card}").as_ref()));
                node.write_cards(at);
            }
        }
        node.start_plugin();
        node.wait_for_plugin(0);
        node
    }

    pub fn is_dra(&self, resource: usize) -> bool {
        [false, true, self.is_switched, false, true][resource]
    }

    pub fn suffer(&mut self, accident: Accident, rng: &mut Rng) {
        match self.full {
            Some((_, 0)) => self.make_room(),
            Some((directory, left)) => self.full = Some((directory, left - 1)),
            None => {}
        }
        match accident {
            Accident::PluginKill => self.restart_plugin(if rng.bool() { Signal::KILL } else { Signal::TERM }),
            Accident::KubeletRestart => self.restart_kubelet(),
            Accident::ApiPause => while_api_is_paused(|| {
                if rng.bool() {
                    self.restart_kubelet();
                }
                if rng.bool() {
                    self.restart_plugin(Signal::KILL);
                }
                sleep(Duration::from_millis(rng.u64(..3000)));
            }),
            Accident::Reboot => self.reboot(rng),
            Accident::Replug => self.replug(rng),
            Accident::Fault => {
                let at = rng.usize(..=SWITCHING);
                self.faulty[at] = self.faulty[at].xor(Some(rng.usize(..RESOURCES[at].1)));
                self.write_cards(at);
            }
            Accident::Cordon if self.cordoned.is_some() => self.uncordon(),
            Accident::Cordon => {
                let (name, count) = rng.choice(RESOURCES).unwrap();
                let id = self.cordoned.insert(format!("{name}{}", rng.usize(..count)));
                // It fails on a full disk.
                sh(&format!("{} cordon {id} 2>&1 || true", program("linkmap-plugin").display()));
            }
            Accident::DeletedDirectory => self.delete_directory(rng),
            Accident::FullDirectory => {
                self.make_room();
                let directory = if rng.bool() { FEATURES } else { CDI };
                sh(&format!("! cat /dev/zero >{directory}/.filler 2>/dev/null"));
                self.full = Some((directory, rng.u32(..3)));
            }
            Accident::ApiSwitch => {
                self.is_switched ^= true;
                if rng.bool() {
                    return self.restart_plugin(Signal::TERM);
                }
                let reloads = || self.plugin().log().matches("reloaded the config").count();
                let before = reloads();
                self.command();
                self.plugin().signal(Signal::HUP);
                wait_until(|| reloads() > before);
            }
        }
    }

    /// Ends all that keeps a free device from being offered.
    pub fn mend(&mut self) {
        self.make_room();
        self.uncordon();
        self.faulty = [None; 3];
        (0..=SWITCHING).for_each(|at| self.write_cards(at));
    }

    fn plugin(&self) -> &Process {
        self.plugin.as_ref().unwrap()
    }

    fn write_cards(&self, at: usize) {
        let (name, count) = RESOURCES[at];
        let card = |card| json!({"id": format!("{name}{card}"), "paths": [format!("/dev/{name}{card}")], "healthy": self.faulty[at] != Some(card)});
        write(
            scratch(name),
            json!({"version": 1, "devices": (0..count).map(card).collect::<Value>()}).to_string(),
        );
    }

    /// Writes the config, and returns the plugin's command.
    fn command(&self) -> std::process::Command {
        let rules = std::array::from_fn::<_, 5, _>(|at| {
            let name = RESOURCES[at].0;
            let source = match at {
                ..=SWITCHING => format!("file, file: {}", scratch(name).display()),
                _ => format!("dev, match: '^{name}[0-9]$'"),
            };
            let api = if self.is_dra(at) { "dra" } else { "device-plugin" };
            format!("source: {source}, name: example.com/{name}, api: {api}")
        });
        let mut command = plugin(&rules.each_ref().map(String::as_str));
        command.arg("--root").arg(&self.root).arg("--clock-speed=4");
        command
    }

    fn start_plugin(&mut self) {
        if let Some(old) = self.plugin.replace(Process::start(&mut self.command())) {
            let logs = std::env::var("TESTBED_LOGS").unwrap();
            write(format!("{logs}/linkmap-plugin.log"), log_of("linkmap-plugin") + &old.log());
        }
    }

    fn registrations(&self) -> usize {
        self.plugin().log().matches("registered example.com/counted").count()
    }

    fn wait_for_plugin(&self, registrations: usize) {
        wait_until(|| self.registrations() > registrations);
    }

    fn restart_plugin(&mut self, signal: Signal) {
        self.plugin.as_mut().unwrap().stop(signal);
        self.start_plugin();
        self.wait_for_plugin(0);
    }

    /// Returns once the kubelet has its pods, unless the API server is paused. Without its plugins it would kill some.
    fn restart_kubelet(&self) {
        let admissions = || log_of("kubelet").matches("\"SyncLoop ADD\" source=\"api\"").count();
        sh("$TESTBED stop-kubelet");
        let (registrations, before) = (self.registrations(), admissions());
        sh("$TESTBED restart-kubelet");
        self.wait_for_plugin(registrations);
        let is_paused = || sh("cut -d' ' -f3 /proc/$(<$TESTBED_STATE/kube-apiserver.pid)/stat") == "T\n";
        wait_until(|| admissions() > before || is_paused());
    }

    /// Ends every container, wipes the specs and outdates the records. The plugin or the kubelet then starts first.
    fn reboot(&mut self, rng: &mut Rng) {
        self.make_room();
        self.plugin.as_mut().unwrap().stop(Signal::KILL);
        sh(&format!(
            "$TESTBED stop-kubelet; ctr -n k8s.io tasks ls -q | xargs -r -P4 -n1 ctr -n k8s.io tasks kill -s KILL 2>&1 || true
             rm -f {CDI}/*
             find {FEATURES} -name '*.json' -exec sed -i \"s/$(</proc/sys/kernel/random/boot_id)/earlier/\" {{}} +"
        ));
        let is_kubelet_first = rng.bool();
        if is_kubelet_first {
            sh("$TESTBED restart-kubelet; sleep 1");
        }
        self.start_plugin();
        if !is_kubelet_first {
            sh("$TESTBED restart-kubelet");
        }
        self.wait_for_plugin(0);
    }

    /// Resets the hub, so that the adapters get each other's numbers. The containers that have one then exit.
    fn replug(&mut self, rng: &mut Rng) {
        let old = self.minors.last().unwrap().1;
        let mut new = old;
        rng.shuffle(&mut new);
        self.minors.push((SystemTime::now(), new));
        let adapters = |minors: [u32; 4]| (1..).zip(ADAPTERS).zip(minors);
        adapters(old).for_each(|((port, name), minor)| usb::unplug(&self.root, port, name, minor));
        adapters(new).for_each(|((port, name), minor)| usb::plug(&self.root, port, name, minor));
        sh(
            "for path in $(grep -lszxE 'RESOURCE=(stick|dongle)' /proc/[0-9]*/environ); do kill -KILL $(cut -d/ -f3 <<<$path) 2>&1 || true; done",
        );
    }

    /// Deletes the specs, the state or the plugins' sockets. It waits until the state is back, since a plugin that is
    /// killed before that cannot know it.
    fn delete_directory(&mut self, rng: &mut Rng) {
        self.make_room();
        match rng.u8(..3) {
            0 => drop(sh(&format!("rm -f {CDI}/*"))),
            1 => {
                let registrations = self.registrations();
                sh(&format!("rm -f {PLUGINS}/linkmap-* /var/lib/kubelet/plugins_registry/linkmap-*"));
                self.wait_for_plugin(registrations);
            }
            _ => {
                let has_record = || std::fs::exists(format!("{FEATURES}/.linkmap/kubelet.json")).unwrap();
                let is_known =
                    sh(&format!("grep -Ls earlier {FEATURES}/.linkmap/kubelet.json || true")).len() > 1;
                sh(&format!(
                    "mv {FEATURES}/.linkmap {FEATURES}/.deleted; rm -r {FEATURES}/.deleted; sleep 1.5"
                ));
                wait_until(|| !is_known || has_record());
            }
        }
    }

    fn make_room(&mut self) {
        if let Some((directory, _)) = self.full.take() {
            // The plugin writes what it could not within a second.
            sh(&format!("rm {directory}/.filler; sleep 1"));
        }
    }

    fn uncordon(&mut self) {
        if let Some(id) = self.cordoned.take() {
            // The command needs the plugin's socket, which comes back after its directory.
            let uncordon = format!("{} uncordon {id} 2>&1 || true", program("linkmap-plugin").display());
            wait_until(|| {
                ["is uncordoned", "was not cordoned"].iter().any(|text| sh(&uncordon).contains(text))
            });
        }
    }
}
