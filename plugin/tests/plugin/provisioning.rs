//! Hardware is changed only for a config that has been accepted as a whole.

use std::path::PathBuf;

use linkmap_tests::{
    assert_contains,
    intel::Gpu,
    process::{Process, Signal, fails},
    read,
    vendor::Driver,
    wait_until, write,
};

use crate::{Rig, faults};

const I915: &str = "gpu.intel.com/i915";
const RECREATE: &str = "{source: intel, share: {sriov: 4, recreate-vfs: true}}";

/// Makes a node with one card of two virtual functions, and returns it with the card's sriov_numvfs.
fn rig_with_two_functions() -> (Rig, PathBuf) {
    let (rig, gpu) = (Rig::new(), Gpu::new(0, 0));
    gpu.plug(&rig.root());
    (0..2).for_each(|index| gpu.plug_function(&rig.root(), index, 5 + index));
    let count = gpu.directory(&rig.root()).join("sriov_numvfs");
    write(&count, "2");
    write(count.with_file_name("sriov_totalvfs"), "7");
    (rig, count)
}

#[test]
fn a_refused_config_changes_no_function_at_the_start_or_on_sighup() {
    let (rig, count) = rig_with_two_functions();
    let bad = format!("resources: [{RECREATE}, {{source: file, name: a.b/c, file: mistyped.json}}]");
    assert_contains(fails(&mut rig.configured(&bad)), "mistyped.json");
    assert_eq!(read(&count), "2");

    let plugin = rig.start("source: intel, share: {sriov: 2}");
    rig.kubelet.expect(I915, "card5-0 card6-0");
    write(rig.path("config.yaml"), bad);
    plugin.signal(Signal::HUP);
    plugin.wait_for_log("the old config stays in force");
    assert_eq!(read(&count), "2");
    rig.kubelet.allocate(I915, "card5-0").unwrap();

    write(rig.path("config.yaml"), format!("resources: [{RECREATE}]"));
    plugin.signal(Signal::HUP);
    plugin.wait_for_log("enabled 4 VFs on card0");
    assert_eq!(read(&count), "4");
    let log = plugin.log();
    assert!(
        log.find("reloaded the config") < log.find("enabled") && log.matches("enabled").count() == 1,
        "{log}"
    );
}

#[test]
fn while_a_slow_source_could_still_refuse_the_config_the_old_functions_are_kept_and_not_given_out() {
    let ((rig, count), driver) = (rig_with_two_functions(), Driver::with("nvml", "", "hang"));
    let config = format!("resources: [{RECREATE}, {{source: nvidia}}]");
    let _plugin = Process::start(rig.configured(&config).envs(driver.env()));
    rig.kubelet.expect(I915, "!card5-0 !card6-0");
    assert_eq!(read(&count), "2");

    driver.set("ok");
    wait_until(|| read(&count) == "4");
    rig.kubelet.expect(I915, "card5-0 card6-0");
}

#[test]
fn a_function_is_not_offered_both_for_its_card_and_by_itself() {
    let (rig, _) = rig_with_two_functions();
    let config = "resources: [{source: intel, model: Max, share: {sriov: 2}}, {source: intel, model: 0x0bda, name: a.b/c}]";
    assert_contains(faults(&mut rig.configured(config)), "the card at 0000:19:00.0 would be offered twice");
}

#[test]
fn a_resource_that_has_no_functions_yet_still_has_its_name() {
    let (rig, gpu) = (Rig::new(), Gpu::new(0, 0));
    gpu.plug(&rig.root());
    let count = gpu.directory(&rig.root()).join("sriov_numvfs");
    write(&count, "0");
    write(count.with_file_name("sriov_totalvfs"), "7");
    let other = format!("{{source: file, file: topology.json, name: {I915}}}");
    for rules in [format!("{RECREATE}, {other}"), format!("{other}, {RECREATE}")] {
        assert_contains(
            faults(&mut rig.configured(&format!("resources: [{rules}]"))),
            "an earlier rule offers",
        );
        assert_eq!(read(&count), "0");
    }
}
