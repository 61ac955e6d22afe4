//! Checks that a missing or damaged file, or a pod's deletion by force, ends no holder of the device plugin API.

use std::{fs, path::PathBuf};

use linkmap_tests::{api_server::ApiServer, process::Process, read, wait_until, write};
use serde_json::Value;

use crate::{
    ACCEL, Rig, add_pod, file_rule,
    holders::{POD, checkpoint, hold},
};

/// Returns once the plugin has swept a directory that no container has.
pub fn wait_for_sweep(rig: &Rig) {
    let unused = rig.path("root/usr/local/vgpu/linkmap/0a1b2c3d-0000-4000-8000-0123456789ab");
    fs::create_dir_all(&unused).unwrap();
    wait_until(|| !unused.exists());
}

pub fn entries(directory: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_pod_that_was_deleted_by_force_keeps_its_directory_while_it_has_a_cgroup() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.touch("/usr/local/vgpu/libvgpu.so");
    let cgroup = rig.path(&format!("root/sys/fs/cgroup/kubepods/pod{POD}"));
    fs::create_dir_all(&cgroup).unwrap();
    add_pod(&api, POD);
    let mut command = rig.command(&file_rule("share: {memory: 1Gi, limit: hami}"));
    let _plugin = Process::start(command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()));
    hold(&rig, ACCEL, "gpu0::0");
    wait_until(|| rig.run("status").contains("held by pod default/"));
    let directory = entries(rig.path("root/usr/local/vgpu/linkmap")).remove(0);

    api.apply(&format!("pods/{POD}"), Value::Null);
    wait_for_sweep(&rig);
    wait_for_sweep(&rig);
    assert!(directory.exists() && rig.run("status").contains("held by pod"));
    fs::remove_dir(cgroup).unwrap();
    wait_until(|| !directory.exists());
    assert!(!rig.run("status").contains("held by pod"));
}

#[test]
fn a_holders_record_is_written_again_and_outlasts_a_restart() {
    let rig = Rig::new();
    rig.touch("/dev/cam0");
    let rule = format!("source: dev, name: {ACCEL}, match: ^cam");
    let plugin = rig.start(&rule);
    hold(&rig, ACCEL, "cam0");
    let directory = rig.path("features/.linkmap/plugin-holders");
    wait_until(|| entries(directory.clone()).len() == 1);
    let file = entries(directory).remove(0);
    let whole = read(&file);
    write(&file, &whole[..whole.len() / 2]);
    wait_until(|| read(&file) == whole);
    fs::remove_dir_all(rig.path("features/.linkmap")).unwrap();
    wait_until(|| read(&file) == whole);
    drop(plugin);

    fs::rename(rig.path("root/dev/cam0"), rig.path("root/dev/cam7")).unwrap();
    rig.touch("/dev/cam8");
    let _plugin = rig.start(&rule);
    rig.kubelet.expect(ACCEL, "cam0 cam8");
    checkpoint(&rig, &[]);
    wait_until(|| !file.exists());
}

#[test]
fn a_directory_of_records_that_cannot_be_listed_is_not_taken_for_empty() {
    let rig = Rig::new();
    fs::create_dir_all(rig.path("features/.linkmap")).unwrap();
    std::os::unix::fs::symlink("plugin-holders", rig.path("features/.linkmap/plugin-holders")).unwrap();
    let plugin = rig.start(&file_rule(""));
    plugin.wait_for_log(&format!("cannot list {}", rig.path("features/.linkmap/plugin-holders").display()));
}
