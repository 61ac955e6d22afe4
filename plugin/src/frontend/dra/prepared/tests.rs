use linkmap_tests::{read, testdata, write};
use serde_json::Value;

use super::*;

const UID: &str = "7d0c2e9a-41b6-4f3e-8a52-c69e1b0f5d34";

#[tokio::test]
async fn a_stored_version_1_file_opens_whole_until_the_next_boot() {
    let directory = tempfile::tempdir().unwrap();
    let host = Host { features_dir: directory.path().into(), ..Host::new(directory.path()).unwrap() };
    let (record, cdi_dir) =
        (directory.path().join(format!(".linkmap/plugin-claims/{UID}.json")), directory.path().join("cdi"));
    let of_earlier_boot = read(testdata("formats/prepared-claim-v1.json"));
    let stored = of_earlier_boot
        .replace("00000000-0000-0000-0000-000000000000", read("/proc/sys/kernel/random/boot_id").trim());
    write(&record, &stored);

    let claims = Arc::new(PreparedClaims::load(host, cdi_dir.clone()));
    let state = stored.parse::<Value>().unwrap()["state"].take();
    assert_eq!(serde_json::to_value(&claims.all()[0]).unwrap(), state);

    // A record that has become unreadable still holds its devices.
    write(&record, "{");
    claims.change(|claims| claims.write_spec(&claims.all()[0])).await.unwrap();
    assert_eq!(linkmap_tests::read_json(cdi_dir.join(spec_name(UID))), state["spec"]);

    write(&record, of_earlier_boot);
    claims.change(|_| Ok(())).await.unwrap();
    assert!(claims.all().is_empty() && !record.exists() && list_directory(cdi_dir).unwrap().is_empty());
}
