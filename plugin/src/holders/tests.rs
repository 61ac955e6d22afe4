mod hardware;
mod model;

use linkmap::model::Access;
use linkmap_tests::{read, testdata, write};
use serde_json::{Value, json};

use super::*;

/// Stores a pinned file as one of this boot, and returns its state and the holders that have read it.
fn open(pinned: &str, path: &str) -> (Value, Arc<Snapshot>) {
    let root = tempfile::tempdir().unwrap();
    let boot_id = read("/proc/sys/kernel/random/boot_id");
    let stored = read(testdata(pinned)).replace("00000000-0000-0000-0000-000000000000", boot_id.trim());
    write(root.path().join(path), &stored);
    let state = StateDir::new(root.path(), Access::ReadOnly);
    let host = Host::new(root.path()).unwrap();
    let holders = Holders::load(
        host,
        &state,
        root.path(),
        watch::channel(Arc::default()).1,
        watch::channel(Arc::default()).1,
    );
    (stored.parse::<Value>().unwrap()["state"].take(), holders.now())
}

#[test]
fn stored_holders_of_version_1_open_whole() {
    let (stored, now) = open("formats/holders-v1.json", ".linkmap/plugin-holders/0123456789ab.json");
    assert_eq!(json!(now.holders), stored);
    assert_eq!(
        now.holders.iter().map(|holder| holder.owner == Owner::Admitting).collect_vec(),
        [false, false, false, true]
    );
}

#[test]
fn a_stored_claim_of_version_1_opens_whole() {
    let path = ".linkmap/plugin-claims/7d0c2e9a-41b6-4f3e-8a52-c69e1b0f5d34.json";
    for pinned in ["v1", "v1-combined", "v1-modes"] {
        let (stored, now) = open(&format!("formats/prepared-claim-{pinned}.json"), path);
        assert_eq!(json!(now.claims().collect_vec()), json!([stored]));
        assert!(
            matches!(&now.holders[..], [Holder { owner: Owner::Claim { key, .. }, .. }] if key == "default/train-cards")
        );
    }
}

#[test]
fn a_foreign_unit_is_stored_as_the_highest_number() {
    let stored = json!([u32::MAX, "0"]);
    let unit: HeldUnit = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!((unit.index, json!(unit)), (UnitIndex::Foreign, stored));
}
