//! What the plugin says, and does, while a vendor's driver does not answer.

use std::process::Command;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    http::{free_address, get},
    intel::Gpu,
    process::{Process, Signal, fails, succeeds},
    vendor::{BRIDGED_PAIRS, Driver},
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
    plugin.wait_for_log(&format!("registered {ACCEL}"));
    rig.kubelet.allocate(ACCEL, "gpu0").unwrap();
}

#[test]
fn a_hung_library_is_reported_and_holds_up_no_call_no_other_source_and_no_exit() {
    let (rig, driver, gpu) = (Rig::new(), Driver::with("nvml", "", "hang"), "nvidia.com/gpu");
    let mut command = rig.configured(&format!("resources: [{{source: nvidia}}, {{{}}}]", file_rule("")));
    command.arg("--driver-timeout=2s");
    let (mut plugin, address) = start(command, &driver);
    rig.kubelet.allocate(ACCEL, "gpu0").unwrap();

    driver.set(BRIDGED_PAIRS);
    sources_once(&address, 200, "ok");
    driver.set("hang");
    assert_eq!(sources_once(&address, 503, "nvidia: a call to the driver hangs"), "file=1 nvidia=0");
    plugin.wait_for_log("(nvidia): a call to the driver hangs; its devices stay as last seen");
    assert_eq!(rig.kubelet.prefer(gpu, "", "", 2), "GPU-0 GPU-1");
    rig.kubelet.allocate(gpu, "GPU-0").unwrap();
    assert!(plugin.stop(Signal::TERM).success());

    let mut check = rig.command("source: nvidia");
    assert_contains(
        fails(check.args(["--driver-timeout=100ms", "check"]).envs(driver.env())),
        "the driver hangs",
    );
}

#[test]
fn a_directory_that_cannot_be_listed_is_an_outage_and_not_an_empty_one() {
    for (rule, directory, id) in
        [("source: intel", "sys/class/drm", "card0-0"), ("source: dev, match: card0", "dev", "dri/card0")]
    {
        let (rig, source) = (Rig::new(), rule[8..].split(',').next().unwrap());
        Gpu::new(0, 0).plug(&rig.root());
        // A link can be replaced in one step, so the plugin never finds the directory missing.
        let (path, moved) = (rig.root().join(directory), rig.root().join(format!("{directory}-moved")));
        let point_at = |target: &std::path::Path| {
            std::os::unix::fs::symlink(target, rig.path("link")).unwrap();
            std::fs::rename(rig.path("link"), &path).unwrap();
        };
        std::fs::rename(&path, &moved).unwrap();
        point_at(&moved);
        let (_plugin, address) = start(rig.command(&format!("{rule}, name: {ACCEL}")), &Driver::new(""));
        rig.kubelet.expect(ACCEL, id);

        point_at(&path);
        assert_eq!(sources_once(&address, 503, "cannot list"), format!("{source}=0"));
        point_at(&moved);
        sources_once(&address, 200, "ok");
        assert_eq!(rig.kubelet.lists(ACCEL).len(), 1);
    }
}

#[test]
fn a_read_that_stalls_holds_up_no_probe_and_no_call() {
    let rig = Rig::new();
    let (_plugin, address) = start(rig.command(&file_rule("")), &Driver::new(""));
    rig.kubelet.wait_for_list(ACCEL);
    let checkpoint = rig.path("plugins/kubelet_internal_checkpoint");
    succeeds(Command::new("mkfifo").arg(&checkpoint));
    // This returns once the plugin has opened the other end, where it then waits for bytes.
    let _writer = std::fs::File::create(checkpoint).unwrap();
    sources_once(&address, 200, "ok");
    rig.kubelet.allocate(ACCEL, "gpu0").unwrap();
}

#[test]
fn a_rule_that_is_edited_while_its_driver_hangs_keeps_its_cards_and_shows_the_hang() {
    let (rig, driver, gpu) = (Rig::new(), Driver::with("nvml", "", "ok\nok"), "nvidia.com/gpu");
    let mut command = rig.command("source: nvidia");
    command.arg("--driver-timeout=2s");
    let (plugin, address) = start(command, &driver);
    rig.kubelet.wait_for_list(gpu);
    driver.xid(1, 79);
    rig.kubelet.expect(gpu, "GPU-0 !GPU-1");

    driver.set("hang");
    rig.reload(&plugin, "{source: nvidia, share: {replicas: 1}}");
    assert_eq!(sources_once(&address, 503, "nvidia: a call to the driver hangs"), "nvidia=0");
    rig.kubelet.allocate(gpu, "GPU-0").unwrap();
    driver.set("ok\nok");
    rig.kubelet.expect(gpu, "GPU-0::0 !GPU-1::0");
    assert_eq!(rig.kubelet.endpoints(gpu).len(), 1);
}

#[test]
fn without_a_config_a_driver_that_hangs_from_the_start_is_down_too() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "hang"));
    let mut command = rig.bare();
    command.arg("--driver-timeout=2s");
    let (_plugin, address) = start(command, &driver);
    assert_eq!(sources_once(&address, 503, "nvidia: a call to the driver hangs"), "nvidia=0");
}
