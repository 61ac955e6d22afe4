//! What the plugin says, and does, while a vendor's driver does not answer.

use std::process::Command;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    http::{free_address, get},
    process::{Process, fails},
    vendor::Driver,
    wait_for,
};

use crate::{ACCEL, Rig, file_rule};

fn start(mut command: Command, driver: &Driver) -> (Process, String) {
    let address = free_address();
    (Process::start(command.args(["--listen", &address]).envs(driver.env())), address)
}

/// Waits until /readyz has `text`, and gives the `source_up` series, as in `dev=1 nvidia=0`.
#[track_caller]
fn sources_once(address: &str, status: u16, text: &str) -> String {
    wait_for(|| get(address, "/readyz"), |page| page.0 == status && page.1.contains(text));
    assert_eq!(get(address, "/healthz").0, 200);
    let metrics = get(address, "/metrics").1;
    let series = metrics.lines().filter_map(|line| line.strip_prefix("linkmap_source_up{source=\""));
    series.map(|line| line.replace("\"} ", "=")).sorted().join(" ")
}

#[test]
fn a_configured_source_is_down_until_its_driver_answers_and_the_others_are_served() {
    for (source, library) in [("nvidia", "nvml"), ("cambricon", "cndev")] {
        let (rig, driver) = (Rig::new(), Driver::new("ok"));
        let config = format!("resources: [{{source: {source}}}, {{{}}}]", file_rule(""));
        let (_plugin, address) = start(rig.configured(&config), &driver);
        let sources = |up| [format!("{source}={up}"), "file=1".into()].iter().sorted().join(" ");
        assert_eq!(sources_once(&address, 503, &format!("{source}: cannot load")), sources(0));
        rig.kubelet.allocate(ACCEL, "gpu0").unwrap();

        driver.install(library, "");
        assert_eq!(sources_once(&address, 200, "ok"), sources(1));
        driver.set("down");
        assert_eq!(sources_once(&address, 503, "driver does not answer"), sources(0));
    }
}

#[test]
fn a_rule_that_matches_no_device_leaves_it_ready() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
    let config =
        "resources: [{source: nvidia, model: H100}, {source: intel}, {source: dev, name: a.b/c, match: x}]";
    let (_plugin, address) = start(rig.configured(config), &driver);
    assert_eq!(sources_once(&address, 200, "ok"), "dev=1 intel=1 nvidia=1");
}

#[test]
fn without_a_config_only_a_vendor_whose_cards_were_seen_counts() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    let (_plugin, address) = start(rig.bare(), &driver);
    assert_eq!(sources_once(&address, 200, "ok"), "nvidia=1");
    driver.set("denied\ndenied");
    assert_eq!(sources_once(&address, 503, "no card answers"), "nvidia=0");
    rig.kubelet.expect("nvidia.com/gpu", "!GPU-0 !GPU-1");
}

#[test]
fn a_version_mismatch_ends_it_but_keeps_no_other_source_in_a_crash_loop() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
    let both = format!("resources: [{{source: nvidia}}, {{{}}}]", file_rule(""));
    let (mut plugin, address) = start(rig.configured(&both), &driver);
    sources_once(&address, 200, "ok");
    driver.set("mismatch");
    assert_eq!(plugin.wait().code(), Some(1));
    assert_contains(plugin.log(), "exiting, so that a restart");
    assert_eq!(rig.kubelet.sockets(), ["kubelet.sock"]);

    assert_contains(fails(rig.command("source: nvidia").envs(driver.env())), "version mismatch");

    let (plugin, address) = start(rig.configured(&both), &driver);
    assert_eq!(sources_once(&address, 503, "version mismatch"), "file=1 nvidia=0");
    plugin.wait_for_log("registered");
    rig.kubelet.allocate(ACCEL, "gpu0").unwrap();
}
