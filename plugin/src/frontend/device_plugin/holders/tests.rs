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
    write(file(&host), &stored);

    state_file::save(&file(&host), &Holders::load(host.clone(), Instant::now()).all()).unwrap();
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(parse(&read(file(&host))), parse(&stored));
}
