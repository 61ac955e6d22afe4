//! `capture`, and its replay by `show` and `check` once the node is gone.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use linkmap_plugin::kubelet::proto::v1beta1::{ContainerAllocateResponse, DeviceSpec};
use linkmap_tests::{
    amd::{self, Machine},
    assert_contains,
    http::{Exporter, Reply},
    intel::four_max_1100,
    process::{Process, fails, isolated, program, succeeds},
    read, read_json, sample_sets, testdata, wait_for_text, write,
    xpum::Node,
};
use prost::Message;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Rig, check,
    verify::{answer, answer_as_amd_smi, nvidia_node},
};

const SECRET: &str = "s3cr3t";

/// A capture, in a directory of its own.
struct Unpacked(TempDir);

impl Unpacked {
    /// Runs `capture` with these flags for the sidecar.
    fn capture(rig: &Rig, mut command: Command, sidecar_flags: &[&str]) -> Self {
        let file = rig.path("node.tar.gz");
        command.env("PATH", rig.path("bin")).arg("capture").arg("--file").arg(&file);
        assert_contains(succeeds(command.arg("--").args(sidecar_flags)), "no credentials");
        Self::of(&file)
    }

    fn of(archive: &Path) -> Self {
        let directory = TempDir::new().unwrap();
        succeeds(
            Command::new("tar").args(["--strip-components=1", "-xf"]).arg(archive).current_dir(&directory),
        );
        Self(directory)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn replay(&self, name: &str, command: &str) -> Command {
        let mut replay = isolated(program(name));
        replay.args([command, "--json", "--from"]).arg(self.0.path());
        replay
    }

    fn show(&self) -> Value {
        succeeds(&mut self.replay("linkmap-sidecar", "show")).parse().unwrap()
    }

    fn check(&self) -> Value {
        succeeds(&mut self.replay("linkmap-plugin", "check")).parse().unwrap()
    }

    fn has_anywhere(&self, text: &str) -> bool {
        Command::new("grep").args(["-rqF", text]).arg(self.0.path()).status().unwrap().success()
    }
}

fn sidecar(rig: &Rig, flags: &[&str]) -> Command {
    let mut command = isolated(program("linkmap-sidecar"));
    command.arg("--root").arg(rig.root()).arg("--features-dir").arg(rig.path("features")).args(flags);
    command
}

fn show(rig: &Rig, flags: &[&str]) -> Value {
    succeeds(sidecar(rig, flags).args(["show", "--json"])).parse().unwrap()
}

#[test]
fn an_intel_node_replays_with_its_flags_its_cordon_and_a_fault_that_only_its_history_shows() {
    let rig = Rig::new();
    four_max_1100().into_iter().for_each(|gpu| drop(gpu.plug_into_switch(&rig.root())));
    std::fs::create_dir(rig.path("features")).unwrap();
    let exporter = Exporter::start(Reply::ok(Node::bridged_pairs().body()));
    write(rig.path("login"), format!("user:{SECRET}"));
    let flags = [
        &format!("--url=http://127.0.0.1:{}/metrics?token={SECRET}", exporter.port),
        &format!("--basic-auth-file={}", rig.path("login").display()),
        "--except=0",
        "--allow-subdeviceless-links",
    ];
    succeeds(sidecar(&rig, &flags).arg("--once"));
    let narrowed = Node::new(4, 1, &[((0, 0), (1, 0), 4), ((2, 0), (3, 0), 20)]).body();
    exporter.reply([Reply::ok(narrowed.clone())]);
    succeeds(sidecar(&rig, &flags).arg("--once"));
    let plugin = || rig.command("source: intel, except: [0]");
    succeeds(plugin().args(["cordon", "card4"]));
    let (shown, checked) = (show(&rig, &flags), check(&mut plugin()));
    assert_eq!(shown["labels"]["linkmap.feature.node.kubernetes.io/intel.degraded"], "true");
    assert_eq!(checked["resources"][0]["devices"][0]["cordoned"], true);

    let capture = Unpacked::capture(&rig, plugin(), &flags);
    exporter.reply([Reply::ok("<html>")]);
    let failed = Unpacked::capture(&rig, plugin(), &flags);
    drop(rig);
    assert_eq!(capture.show(), shown);
    assert_eq!(capture.check()["resources"], checked["resources"]);
    assert_contains(fails(capture.replay("linkmap-sidecar", "show").arg("--only=1")), "edit them there");
    assert_eq!(read(capture.path("sidecar/intel/metrics.prom")), narrowed);
    assert!(!capture.has_anywhere(read("/proc/sys/kernel/random/boot_id").trim()));
    assert!(!capture.has_anywhere(SECRET) && !failed.has_anywhere(SECRET));
    assert_contains(read(failed.path("CONTENTS.txt")), "Not captured: sidecar/intel/show.json: the source: ");

    assert_eq!(read(failed.path("sidecar/intel/metrics.prom")), "<html>");

    let contents = read(capture.path("CONTENTS.txt"));
    for file in
        succeeds(Command::new("find").args(["-not", "-type", "d", "-printf", "%P\n"]).current_dir(&capture.0))
            .lines()
    {
        assert!(file == "CONTENTS.txt" || contents.lines().any(|line| line == file), "{file} is not listed");
    }
}

#[test]
fn each_amd_machine_replays_to_the_same_labels_and_devices() {
    let files = sample_sets("amd").into_iter().flat_map(|directory| {
        let cases = read_json(directory.join("expected.json"));
        let names: Vec<_> = cases.as_object().unwrap().keys().cloned().collect();
        names.into_iter().map(move |name| directory.join(name).with_extension("json"))
    });
    for file in files.map(Some).chain([None]) {
        let rig = Rig::new();
        match &file {
            Some(file) => amd::unpack(&read_json(file), &rig.root()),
            None => drop(Machine::mi250x(&rig.root())),
        }
        let flags = ["--source=amd", "--vendor-labels"];
        let plugin = || rig.command("source: amd, partitions: mixed");
        let (shown, checked) = (show(&rig, &flags), check(&mut plugin()));
        let capture = Unpacked::capture(&rig, plugin(), &flags);
        drop(rig);
        assert_eq!(capture.show(), shown, "{file:?}");
        assert_eq!(capture.check()["resources"], checked["resources"], "{file:?}");
    }
}

#[test]
fn it_needs_no_config_changes_nothing_and_reads_no_file_that_a_scan_does_not() {
    let rig = Rig::new();
    let machine = Machine::mi300x(&rig.root(), &["SPX", "SPX"]);
    ["xgmi_error", "serial_number"].iter().for_each(|name| write(machine.file(0, name), SECRET));
    write(rig.path("features/another-program.txt"), SECRET);
    write(rig.root().join("sys/module/amdgpu/version"), "6.12.12\n");
    answer_as_amd_smi(&rig, &[(0, 0), (1, 0)], |_, _| (15, "50000-100000".into()));
    let capture = Unpacked::capture(&rig, rig.bare(), &[]);
    assert!(!capture.has_anywhere(SECRET) && !rig.path("features/.linkmap").exists());
    assert_eq!(capture.show(), show(&rig, &["--source=amd"]));
    assert_eq!(read_json(capture.path("versions.json"))["drivers"], json!({"amdgpu": "6.12.12"}));
    assert_eq!(
        read(capture.path("tools/amd-smi-topology-json.txt")),
        read(rig.path("bin/amd-smi topology --json"))
    );
    assert_contains(read(capture.path("plugin/verify.txt")), "linkmap has 1, and amd-smi has 2");
}

#[test]
fn the_sidecar_gets_the_flags_of_the_rules_and_a_replay_says_what_it_lacks() {
    let rig = Rig::new();
    Machine::mi300x(&rig.root(), &["SPX", "SPX", "CPX"]);
    std::fs::create_dir(rig.path("features")).unwrap();
    let flags = ["--source=amd", "--except=0", "--partitions=skip"];
    succeeds(sidecar(&rig, &flags).arg("--once"));
    let warnings = |mut replay: Command| String::from_utf8(replay.output().unwrap().stderr).unwrap();
    let configured = Unpacked::capture(&rig, rig.command("source: amd, except: [0], partitions: skip"), &[]);
    assert_eq!(configured.show(), show(&rig, &flags));
    assert!(!warnings(configured.replay("linkmap-sidecar", "show")).contains("label file"));

    let bare = Unpacked::capture(&rig, rig.bare(), &[]);
    assert_contains(read(bare.path("CONTENTS.txt")), "Not captured: a config");
    assert_contains(
        warnings(bare.replay("linkmap-sidecar", "show")),
        "label file has linkmap.feature.node.kubernetes.io/amd.count=1",
    );
    assert_contains(bare.check()["warnings"].to_string(), "has no config");
    let with_config =
        succeeds(bare.replay("linkmap-plugin", "check").arg("--config").arg(rig.path("config.yaml")));
    assert_contains(with_config, "only the files that were read");
}

#[test]
fn an_nvidia_node_has_its_tools_output_without_processes_and_a_replay_loads_no_library() {
    let (rig, driver) = nvidia_node();
    let process = format!(
        "<processes><process_info><process_name>train --key {SECRET}</process_name></process_info></processes></gpu>"
    );
    let report = read(rig.path("bin/nvidia-smi -q -x"));
    answer(&rig, "nvidia-smi -q -x", report.replace("</gpu>", &process));
    let response = ContainerAllocateResponse {
        envs: [("TOKEN".into(), SECRET.into())].into(),
        devices: vec![DeviceSpec { host_path: "/dev/nvidia7".into(), ..DeviceSpec::default() }],
        ..ContainerAllocateResponse::default()
    };
    let entry = json!({"PodUID": "u", "ContainerName": "c", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"0": ["GPU-0"]},
        "AllocResp": BASE64_STANDARD.encode(response.encode_to_vec())});
    write(
        rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": [entry]}}).to_string(),
    );
    let mut plugin = rig.command("source: nvidia, api: none");
    plugin.envs(driver.env());
    let capture = Unpacked::capture(&rig, plugin, &[]);

    assert!(!capture.has_anywhere(SECRET));
    let entry =
        &read_json(capture.path("device-plugins/kubelet_internal_checkpoint"))["Data"]["PodDeviceEntries"][0];
    let kept = ContainerAllocateResponse::decode(
        &*BASE64_STANDARD.decode(entry["AllocResp"].as_str().unwrap()).unwrap(),
    );
    assert_eq!(kept.unwrap(), ContainerAllocateResponse { envs: [].into(), ..response });
    assert_eq!(
        read(capture.path("tools/nvidia-smi-q-x.txt")),
        report.replace("</gpu>", "<processes></processes></gpu>")
    );
    assert_contains(read(capture.path("plugin/verify.txt")), "agrees with nvidia-smi");
    assert_eq!(read_json(capture.path("plugin/status.json"))["cards"][0]["holders"][0]["pod_uid"], "u");

    let checked: Value =
        succeeds(capture.replay("linkmap-plugin", "check").envs(driver.env())).parse().unwrap();
    assert_eq!(checked["resources"], json!([]));
    assert_contains(checked["warnings"].to_string(), "cannot replay nvidia");
    assert_contains(
        fails(capture.replay("linkmap-sidecar", "show").envs(driver.env())),
        "sidecar/nvidia/show.json",
    );
    for file in ["sidecar/nvidia/show.json", "tools/nvidia-smi-topo-m.txt"] {
        let shown =
            succeeds(isolated(program("linkmap-sidecar")).args(["show", "--from"]).arg(capture.path(file)));
        assert_contains(shown, "nvidia.mesh-lanes=4");
    }
}

#[test]
fn a_broken_config_is_captured_and_what_is_no_capture_is_refused() {
    let rig = Rig::new();
    let capture = Unpacked::capture(&rig, rig.command("source: intle"), &[]);
    assert_contains(read(capture.path("CONTENTS.txt")), "unknown source \"intle\"");
    assert_contains(read(capture.path("config/config.yaml")), "intle");
    assert_contains(fails(&mut capture.replay("linkmap-sidecar", "show")), "has nothing from a sidecar");
    write(capture.path("versions.json"), r#"{"capture": 2}"#);
    for (from, cause) in [
        (capture.path(""), "with a newer linkmap"),
        (rig.path("node.tar.gz"), "unpack the capture"),
        (rig.root(), "is not the directory of a capture"),
    ] {
        for (name, command) in [("linkmap-sidecar", "show"), ("linkmap-plugin", "check")] {
            assert_contains(fails(isolated(program(name)).args([command, "--from"]).arg(&from)), cause);
        }
    }
}

#[test]
fn a_stored_capture_of_version_1_replays_and_a_running_sidecar_ignores_its_history() {
    let capture = Unpacked::of(&testdata("formats/capture-v1.tar.gz"));
    assert_eq!(capture.show(), read_json(capture.path("sidecar/intel/show.json")));
    assert_eq!(capture.check()["resources"], read_json(capture.path("plugin/check.json"))["resources"]);

    let exporter = Exporter::start(Reply::ok(read(capture.path("sidecar/intel/metrics.prom"))));
    let labels = capture.path("features.d/xpum-sidecar-labels.txt");
    assert_contains(read(&labels), "degraded=true");
    let mut service = isolated(program("linkmap-sidecar"));
    service
        .args(["--startup-delay=0", &format!("--xpum-port={}", exporter.port), "--root"])
        .arg(capture.path("root"));
    let _service = Process::start(service.arg("--dst-file-path").arg(&labels));
    wait_for_text(labels, "degraded=false");
}
