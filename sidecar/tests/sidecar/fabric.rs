//! Checks what the labels say while NVIDIA's fabric has not registered the cards alike.

use itertools::Itertools;
use linkmap_tests::{assert_contains, process::succeeds, vendor::Driver};
use serde_json::Value;

use crate::{Rig, sidecar};

/// Makes cards on a switch, each from its `fabric=` setting.
fn cards(fabrics: &str) -> String {
    fabrics.split(' ').map(|fabric| format!("ok s s s fabric={fabric}")).join("\n")
}

/// Returns each card's state, the links, and the labels that count them.
fn summary(driver: &Driver, flags: &[&str]) -> String {
    let shown =
        succeeds(sidecar().args(["show", "--json", "--source=nvidia"]).args(flags).envs(driver.env()));
    let shown: Value = serde_json::from_str(&shown).unwrap();
    let all = |key: &str| shown["topology"][key].as_array().unwrap().iter();
    let state = |card: &Value| match (card["healthy"] == true, card["degraded"] == true) {
        (false, _) => 'U',
        (_, true) => 'D',
        _ => '.',
    };
    let links =
        all("links").map(|link| [&link["a"], &link["b"]].map(|id| &id.as_str().unwrap()[4..]).concat());
    let fact =
        |name| shown["labels"][format!("linkmap.feature.node.kubernetes.io/nvidia.{name}")].as_str().unwrap();
    let facts = ["count", "mesh-size", "degraded"].map(fact).join(" ");
    format!("{} [{}] {facts}", all("devices").map(state).join(""), links.format(" "))
}

#[test]
fn only_cards_that_are_registered_in_one_clique_are_linked_unless_the_check_is_off() {
    let whole = ".... [01 02 03 12 13 23] 4 4 false";
    for variant in ["", "old"] {
        let driver = Driver::with("nvml", variant, "");
        for (fabrics, expected) in [
            ("0,0,3,0 0,0,3,0 0,0,3,0 0,0,3,0", whole),
            ("0,0,0,0 0,0,0,0 0,0,0,0 0,0,0,0", whole),
            ("0,0,2,0 0,0,2,0 0,0,2,0 0,0,2,0", "UUUU [] 0 0 true"),
            ("0,0,1,0 0,0,3,0 0,0,3,3 0,0,3,0", "U.U. [13] 2 2 true"),
            ("16,1,3,0 16,2,3,0 16,1,3,0 16,2,3,0", "DDDD [02 13] 4 2 true"),
            ("16,1,3,0 16,1,3,0 32,1,3,0 16,1,3,0", "..D. [01 03 13] 4 3 true"),
        ] {
            driver.set(&cards(fabrics));
            assert_eq!(summary(&driver, &[]), expected, "{fabrics}");
            assert_eq!(summary(&driver, &["-fabric-check=false"]), whole, "{fabrics}");
        }
    }
}

#[test]
fn a_card_in_mig_mode_needs_no_registration_and_a_rule_of_one_clique_is_not_degraded() {
    let driver = Driver::with("nvml", "", "mig - fabric=0,0,2,0 instances=1:3g.24gb\nok s fabric=0,0,3,0");
    assert_eq!(summary(&driver, &["--partitions=mixed"]), ".. [] 2 1 false");
    driver.set(&cards("16,1,3,0 16,2,3,0 16,1,3,0"));
    assert_eq!(summary(&driver, &["--except=1"]), ".. [02] 2 2 false");
}

#[test]
fn a_stuck_fabric_outlasts_a_restart_and_a_failed_query_and_changes_no_lasting_label() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", ""));
    let labels = |cards: &str| {
        driver.set(cards);
        succeeds(sidecar().args(rig.args()).args(["--once", "--source=nvidia"]).envs(driver.env()));
        rig.labels()
    };
    let registered = cards("16,7,3,0 16,7,3,0");
    let before = labels(&registered);
    let lasting = before.split_once('#').unwrap().0;
    assert_contains(lasting, "nvidia.clique=");

    std::fs::remove_dir_all(rig.path(".linkmap")).unwrap();
    for stuck in ["ok - - - fabric=0,0,1,0\nok - - - fabric=0,0,2,0", "flaky s s s\nflaky s s s"] {
        let now = labels(stuck);
        assert!(now.starts_with(lasting), "{now}");
        ["count=0", "mesh-size=0", "degraded=true"].iter().for_each(|label| assert_contains(&now, label));
    }
    ["mesh-size=2", "degraded=false"].iter().for_each(|label| assert_contains(labels(&registered), label));
}
