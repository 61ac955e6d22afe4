//! Several writers in one of NFD's directories.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use linkmap_tests::{process::Process, wait_until, write};

use crate::Rig;

/// Starts four sidecars together, each with a file of its own, and returns the times between their renames.
fn four_writers_write(rig: &Rig, meanwhile: impl Fn()) -> Vec<Duration> {
    let files = ["a", "b", "c", "d"].map(|name| rig.path(name));
    let _writers: Vec<Process> =
        files.iter().map(|file| rig.start(&["--once", "-dst-file-path", file.to_str().unwrap()])).collect();
    wait_until(|| {
        meanwhile();
        files.iter().all(|file| file.exists())
    });
    // A rename sets the file's change time.
    let renamed = files.map(|file| fs::metadata(file).unwrap());
    let times =
        renamed.iter().map(|file| Duration::new(file.ctime() as u64, file.ctime_nsec() as u32)).sorted();
    times.tuple_windows().map(|(earlier, later)| later - earlier).collect()
}

fn four_writers_take_turns(rig: &Rig, meanwhile: impl Fn()) {
    let gaps = four_writers_write(rig, meanwhile);
    assert!(gaps.iter().all(|gap| *gap > Duration::from_secs(1)), "{gaps:?}");
}

#[test]
fn renames_are_a_second_apart() {
    four_writers_take_turns(&Rig::new(), || {});
}

#[test]
fn so_they_are_beside_a_program_that_never_leaves_the_directory_quiet() {
    let rig = Rig::new();
    four_writers_take_turns(&rig, || write(rig.path("other"), "a=1\n"));
}

#[test]
fn a_writer_that_is_frozen_with_the_lock_stops_nobody() {
    let rig = Rig::new();
    write(rig.path(".linkmap/writers.lock"), "");
    let lock = File::open(rig.path(".linkmap/writers.lock")).unwrap();
    lock.lock().unwrap();
    // Without the lock, two writers can look at the same instant. Others still wait for their change.
    let gaps = four_writers_write(&rig, || {});
    assert!(gaps.iter().filter(|gap| **gap <= Duration::from_secs(1)).count() <= 1, "{gaps:?}");
}

#[test]
fn neither_does_what_a_killed_writer_left_under_a_clock_that_was_ahead() {
    let rig = Rig::new();
    write(rig.path(".linkmap/writers.lock"), "");
    for path in [".linkmap/writers.lock", ""] {
        File::open(rig.path(path))
            .unwrap()
            .set_modified(SystemTime::now() + Duration::from_secs(3600))
            .unwrap();
    }
    four_writers_take_turns(&rig, || {});
}
