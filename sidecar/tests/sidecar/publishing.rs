use std::{fs, os::unix::fs::PermissionsExt, process::Command, time::Duration};

use inotify::{EventMask, Inotify, WatchMask};
use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    http::Reply,
    process::{Process, Signal, succeeds},
    wait_for, wait_until, write,
    xpum::Node,
};

use crate::{Rig, SIDECAR, mesh, sidecar};

fn after_shell(setup: &str, rig: &Rig) -> Command {
    let mut command = linkmap_tests::process::isolated("sh");
    command
        .args(["-c", &format!("{setup}; exec \"$@\""), "sh", SIDECAR])
        .args(sidecar().get_args())
        .args(rig.args());
    command
}

fn names(directory: &std::path::Path) -> Vec<String> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .sorted()
        .collect()
}

#[test]
fn once_leaves_a_readable_file_and_snapshot_whatever_the_umask() {
    let rig = Rig::new();
    rig.exporter.reply([Reply::ok(Node { port_status: vec![(3, 1)], ..Node::bridged_pairs() }.body())]);
    succeeds(after_shell("umask 077", &rig).arg("--once"));

    assert_contains(rig.labels(), "intel.tiles=1\n# +expiry-time=20");
    assert_contains(rig.labels(), "intel.count=4\n");
    assert_contains(rig.labels(), "intel.model=Intel-Data-Center-GPU-Max-1100\n");
    let mode = |name| fs::metadata(rig.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["labels.txt", ".linkmap", ".linkmap/intel.json"].map(mode), [0o644, 0o755, 0o644]);

    let topology = linkmap::host::read_topology(&rig.path(".linkmap/intel.json")).unwrap().topology;
    let last = &topology.devices[3];
    assert_eq!(
        (last.pci.unwrap().to_string(), last.numa, last.degraded),
        ("0000:49:00.0".into(), Some(1), true)
    );
    assert_eq!(topology.links.iter().map(|link| link.lanes).collect_vec(), [4, 24]);
}

#[test]
fn each_change_is_one_event_and_nothing_else_is_written_or_logged() {
    let rig = Rig::new();
    rig.exporter.reply([Reply::ok(Node::bridged_pairs().body())]);
    let sidecar = rig.start(&["-v=2"]);
    sidecar.wait_for_log("holds");
    let mut inotify = Inotify::init().unwrap();
    let changes =
        WatchMask::CREATE | WatchMask::MODIFY | WatchMask::MOVE | WatchMask::DELETE | WatchMask::ATTRIB;
    inotify.watches().add(rig.directory.path(), changes).unwrap();

    let log = sidecar.log();
    assert_eq!(log.matches("-allow-subdeviceless-links").count(), 1);
    rig.exporter.wait_for_more_requests(3);
    assert_eq!(sidecar.log(), log);

    rig.exporter.reply([mesh(3)]);
    rig.wait_for_mesh(3);
    rig.exporter.wait_for_more_requests(2);
    let mut buffer = [0; 4096];
    assert_eq!(
        inotify.read_events(&mut buffer).unwrap().map(|event| event.mask).collect_vec(),
        [EventMask::MOVED_TO]
    );
}

#[test]
fn writes_are_a_second_apart_even_across_runs() {
    let rig = Rig::new();
    let written = [2, 3].map(|cards| {
        rig.exporter.reply([mesh(cards)]);
        assert!(rig.start(&["--once"]).wait().success());
        fs::metadata(rig.file()).unwrap().modified().unwrap()
    });
    assert!(written[1] > written[0] + Duration::from_secs(1));
}

#[test]
fn the_expiry_is_renewed_even_between_rare_readings() {
    let rig = Rig::new();
    let _sidecar = rig.start(&["-interval=3600", "--expiry=6"]);
    let first = rig.wait_for_mesh(2);
    let renewed = wait_for(|| rig.labels(), |labels| *labels != first);
    assert!(renewed > first);
    assert!(renewed.lines().zip(first.lines()).all(|(new, old)| new == old || new.starts_with('#')));
}

#[test]
fn deleted_files_come_back() {
    let rig = Rig::new();
    let _sidecar = rig.start(&["--expiry=0"]);
    assert!(rig.wait_for_mesh(2).starts_with("gpu.intel.com/xe-links="));
    fs::remove_dir_all(rig.directory.path()).unwrap();
    rig.wait_for_mesh(2);
    assert!(rig.path(".linkmap/intel.json").exists());
}

#[test]
fn a_signal_ends_it_at_any_moment_and_removes_only_the_labels() {
    for (signal, delay, reply) in
        [(Signal::TERM, 3600, mesh(2)), (Signal::INT, 0, Reply::Stall("")), (Signal::TERM, 0, mesh(2))]
    {
        let rig = Rig::new();
        assert!(rig.start(&["--once"]).wait().success());
        rig.exporter.reply([reply]);
        let mut sidecar = rig.start(&[&format!("-startup-delay={delay}"), "-interval=3600"]);
        sidecar.wait_for_log("reads");
        assert!(sidecar.stop(signal).success());
        assert!(!sidecar.log().contains("timed out"));
        assert_eq!(names(rig.directory.path()), [".linkmap"]);
        assert_eq!(
            names(&rig.path(".linkmap")),
            ["intel.json", "sidecar-intel-history.json", "writers.lock"]
        );
    }
}

#[test]
fn a_staging_directory_that_cannot_be_written_is_retried() {
    let rig = Rig::new();
    write(rig.file(), "old=1\n");
    // Unlike a mode, a file in its way stops root too.
    write(rig.path("staging/.linkmap"), "");
    let sidecar = rig.start(&["-tmp-dir-prefix", rig.path("staging").to_str().unwrap()]);
    sidecar.wait_for_log("cannot stage");
    rig.exporter.wait_for_more_requests(2);
    assert_eq!((rig.labels().as_str(), sidecar.log().matches("cannot stage").count()), ("old=1\n", 1));

    fs::remove_file(rig.path("staging/.linkmap")).unwrap();
    rig.wait_for_mesh(2);
    sidecar.wait_for_log("recovered");
}

/// A size limit fails a write part-way, as a full disk does. Unhandled, it kills there, as -9 might.
#[test]
fn a_write_that_fails_or_is_killed_half_way_leaves_the_old_file_and_no_pile() {
    let rig = Rig::new();
    rig.exporter.reply([mesh(6)]);
    assert!(rig.start(&["--once"]).wait().success());
    let old = rig.labels();

    for setup in ["trap '' XFSZ; ulimit -f 1", "ulimit -c 0; ulimit -f 1", "ulimit -c 0; ulimit -f 1"] {
        let output =
            after_shell(setup, &rig).args(["--once", "-label-namespace=example.com"]).output().unwrap();
        assert!(!output.status.success());
        assert_eq!(rig.labels(), old);
        assert_eq!(names(rig.directory.path()), [".linkmap", "labels.txt"]);
        assert_eq!(names(&rig.path(".linkmap")).len(), if output.status.code().is_some() { 3 } else { 4 });
    }

    let _sidecar = Process::start(after_shell("true", &rig).arg("-label-namespace=example.com"));
    wait_until(|| rig.labels() != old);
    // The running sidecar may be staging a file of its own just now.
    let whole = ["intel.json", "sidecar-intel-history.json", "writers", "writers.lock"];
    linkmap_tests::wait_for(|| names(&rig.path(".linkmap")), |names| *names == whole);
}

#[test]
fn a_lost_snapshot_is_written_again_while_readings_fail() {
    let rig = Rig::new();
    let sidecar = rig.start(&[]);
    rig.wait_for_mesh(2);
    let snapshot = rig.path(".linkmap/intel.json");
    let whole = linkmap_tests::read(&snapshot);
    rig.exporter.reply([Reply::Reset]);
    sidecar.wait_for_log("reading failed");
    fs::remove_file(&snapshot).unwrap();
    wait_until(|| linkmap_tests::read(&snapshot) == whole);
    fs::write(&snapshot, &whole[..9]).unwrap();
    wait_until(|| linkmap_tests::read(&snapshot) == whole);
}
