//! The plugin's binary, against a stand-in kubelet on a real socket.

mod amd;
mod api;
mod capture;
mod card_filter;
mod clashes;
mod clean_up;
mod commands;
mod cordon;
mod dev;
mod dra;
mod dra_kubelet;
mod events;
mod followed;
mod free_labels;
mod grants;
mod groups;
mod history;
mod holders;
mod intel;
mod kubelet;
mod mig;
mod names;
mod nvidia_config;
mod order;
mod pod_resources;
mod protocol;
mod provisioning;
mod readiness;
mod readmission;
mod sharing;
mod signals;
mod state;
mod status;
mod test_release;
mod time_shares;
mod vendors;
mod verify;
mod width;

use std::{path::PathBuf, process::Command};

use linkmap_tests::{
    api_server::ApiServer,
    process::{Process, Signal, isolated, succeeds},
    read_json, testdata, wait_until, write,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::kubelet::Kubelet;

const ACCEL: &str = "example.com/accel";

/// A node: a root for /sys and /dev, and a kubelet. Its topology file starts as the bridged pairs.
struct Rig {
    kubelet: Kubelet,
    directory: TempDir,
}

impl Rig {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let rig = Self { kubelet: Kubelet::start(directory.path().join("plugins")), directory };
        std::fs::create_dir_all(rig.path("root/dev")).unwrap();
        linkmap_tests::vendor::hide_mig_table(&rig.root());
        rig.edit_topology(|_| {});
        rig
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn root(&self) -> PathBuf {
        self.path("root")
    }

    /// Makes empty files, by their host paths.
    fn touch(&self, paths: &str) {
        paths.split_whitespace().for_each(|path| write(self.path(&format!("root{path}")), ""));
    }

    fn edit_topology(&self, edit: impl FnOnce(&mut Value)) {
        let mut topology = read_json(testdata("topologies/bridged-pairs.json"));
        edit(&mut topology);
        write(self.path("topology.json"), topology.to_string());
    }

    /// With no config.
    fn bare(&self) -> Command {
        let mut command = isolated(env!("CARGO_BIN_EXE_linkmap-plugin"));
        for (flag, name) in [("--plugin-dir", "plugins"), ("--root", "root"), ("--features-dir", "features")]
        {
            command.arg(flag).arg(self.path(name));
        }
        command.arg("--cdi-dir").arg(self.path("cdi")).arg("--clock-speed=4");
        command
    }

    fn configured(&self, config: &str) -> Command {
        write(self.path("config.yaml"), config);
        let mut command = self.bare();
        command.arg("-config").arg(self.path("config.yaml"));
        command
    }

    /// With one rule, in YAML's flow style.
    fn command(&self, rule: &str) -> Command {
        self.configured(&format!("resources: [{{{rule}}}]"))
    }

    fn start(&self, rule: &str) -> Process {
        Process::start(&mut self.command(rule))
    }

    /// Runs a command that must succeed, with no config.
    #[track_caller]
    fn run(&self, words: &str) -> String {
        succeeds(self.bare().args(words.split(' ')))
    }

    /// Returns the `cards` of `status --json`.
    fn cards(&self) -> Value {
        serde_json::from_str::<Value>(&self.run("status --json")).unwrap()["cards"].take()
    }

    /// Writes the kubelet's checkpoint. Each entry is a pod's UID, a container, a resource and its ids.
    fn checkpoint(&self, entries: &[[&str; 4]]) {
        let entry = |[pod, container, resource, ids]: &[&str; 4]| json!({"PodUID": pod, "ContainerName": container, "ResourceName": resource, "DeviceIDs": {"-1": kubelet::words(ids)}});
        let data = json!({"PodDeviceEntries": entries.iter().map(entry).collect::<Value>()});
        write(self.path("plugins/kubelet_internal_checkpoint"), json!({"Data": data}).to_string());
    }

    /// Makes a link under /dev, or points it elsewhere, in one step.
    fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path("link")).unwrap();
        std::fs::rename(self.path("link"), self.path("root/dev").join(name)).unwrap();
    }

    /// Removes files under /dev.
    fn unplug(&self, names: &str) {
        names
            .split_whitespace()
            .for_each(|name| std::fs::remove_file(self.path("root/dev").join(name)).unwrap());
    }

    /// Gives a running plugin these rules, and returns once it has accepted them.
    #[track_caller]
    fn reload(&self, plugin: &Process, rules: &str) {
        let reloads = || plugin.log().matches("reloaded the config").count();
        let before = reloads();
        write(self.path("config.yaml"), format!("resources: [{rules}]"));
        plugin.signal(Signal::HUP);
        wait_until(|| reloads() > before);
    }
}

fn file_rule(settings: &str) -> String {
    format!("source: file, file: topology.json, name: {ACCEL}, {settings}")
}

/// Adds a running pod to the node n. Its UID is its name.
fn add_pod(api: &ApiServer, name: &str) {
    api.apply(&format!("pods/{name}"), json!({"spec": {"nodeName": "n"}, "status": {"phase": "Running"}}));
}

fn check(command: &mut Command) -> Value {
    serde_json::from_str(&succeeds(command.args(["check", "--json"]))).unwrap()
}

/// Returns the faults for which `check` fails, though the plugin would start.
#[track_caller]
fn faults(command: &mut Command) -> String {
    let output = command.args(["check", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["errors"].to_string()
}
