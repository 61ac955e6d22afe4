mod hardware;
mod model;

use linkmap_tests::{read, testdata, write};
use serde_json::Value;

use super::*;

#[test]
fn a_stored_version_1_file_opens_whole() {
    let directory = tempfile::tempdir().unwrap();
    let host = Host { features_dir: directory.path().into(), ..Host::new(directory.path()).unwrap() };
    let boot_id = read("/proc/sys/kernel/random/boot_id");
    let stored = read(testdata("formats/holders-v1.json"))
        .replace("00000000-0000-0000-0000-000000000000", boot_id.trim());
    write(directory.path().join(".linkmap/plugin-holders/0123456789ab.json"), &stored);

    let loaded = serde_json::to_value(Holders::load(host, Instant::now()).all()).unwrap();
    assert_eq!(loaded, serde_json::from_str::<Value>(&stored).unwrap()["state"]);
}
