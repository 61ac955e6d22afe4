//! Checks the error counters of NVLinks, and the fabric's health mask.

use linkmap_tests::vendor::Driver;

use super::GPU;
use crate::Rig;

/// Makes three cards on a switch, of which the first has these settings.
fn cards(settings: &str) -> String {
    format!("ok s s {settings}\nok s s\nok s s")
}

/// Has a new plugin read the counters, a minute after the last.
#[track_caller]
fn count(rig: &Rig, driver: &Driver, settings: &str, faults: &[&str]) -> Vec<String> {
    rig.pass_minutes(1);
    driver.set(&cards(settings));
    rig.expect_after_restart(driver, "", faults)
}

#[test]
fn errors_that_keep_rising_degrade_a_card_until_they_have_stopped_for_ten_minutes() {
    for (compute, field, step, kind) in
        [("9.0", 161, 1, "replays"), ("9.0", 163, 6000, "CRC errors"), ("10.0", 214, 1, "failed recoveries")]
    {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", ""));
        let errors = |rises: u32| format!("compute={compute} errors={field}:1:{}", rises * step);
        (0..3).for_each(|rises| drop(count(&rig, &driver, &errors(rises), &[])));
        let fault = format!("GPU-0 degraded: the {kind} of its port 1 keep rising");
        let dated = count(&rig, &driver, &errors(3), &[&fault]);

        let plugin = rig.start_nvidia(&driver, "");
        assert_eq!(rig.expect_faults(&[&fault]), dated);
        rig.expect_pick(GPU, "", "GPU-1 GPU-2");
        drop(plugin);
        rig.pass_minutes(7);
        count(&rig, &driver, &errors(3), &[&fault]);
        rig.pass_minutes(2);
        count(&rig, &driver, &format!("compute={compute} errors={field}:1:unsupported"), &[&fault]);
        count(&rig, &driver, &errors(3), &[]);
        let _plugin = rig.start_nvidia(&driver, "");
        rig.expect_pick(GPU, "", "GPU-0 GPU-1");
    }
}

#[test]
fn old_errors_a_burst_a_reset_and_a_trickle_of_crc_errors_are_no_faults() {
    let driver = Driver::with("nvml", "", "");
    for (field, counts) in [
        (162, [900, 901, 902, 902]),
        (161, [0, 5000, 9000, 9000]),
        (161, [9, 7, 5, 0]),
        (163, [0, 5999, 11_998, 17_997]),
    ] {
        let rig = Rig::new();
        counts
            .iter()
            .for_each(|errors| drop(count(&rig, &driver, &format!("errors={field}:0:{errors}"), &[])));
    }
}

#[test]
fn rises_within_one_minute_count_once() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", ""));
    for errors in 0..4 {
        driver.set(&cards(&format!("errors=161:0:{errors}")));
        rig.expect_after_restart(&driver, "", &[]);
    }
}

#[test]
fn the_fabrics_health_mask_degrades_a_card_until_it_says_otherwise() {
    // Two bits say 1 for true, 2 for false, or 0 if the driver cannot tell.
    let (sound, recovering) = (0b10_10_10_10, 0b01_10_01_10);
    for (faulty, cause) in [(0b10_10_10_01, "bandwidth as degraded"), (0b10_01_10_10, "route as unhealthy")] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", ""));
        let set = |mask: u32| driver.set(&cards(&format!("fabric=0,0,3,0 mask={mask}")));
        for mask in [0, recovering] {
            set(mask);
            rig.expect_after_restart(&driver, "", &[]);
        }
        let plugin = rig.start_nvidia(&driver, "");
        rig.expect_pick(GPU, "", "GPU-0 GPU-1");
        set(faulty);
        let fault = format!("GPU-0 degraded: the fabric reports its {cause}");
        let dated = rig.expect_faults(&[&fault]);
        rig.expect_pick(GPU, "", "GPU-1 GPU-2");

        drop(plugin);
        set(0);
        let _plugin = rig.start_nvidia(&driver, "");
        assert_eq!(rig.expect_faults(&[&fault]), dated);
        set(sound);
        rig.expect_faults(&[]);
    }
}

#[test]
fn the_errors_of_a_port_that_has_died_stop_rising() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", ""));
    (0..3).for_each(|errors| drop(count(&rig, &driver, &format!("errors=162:1:{errors}"), &[])));
    count(&rig, &driver, "errors=162:1:3", &["GPU-0 degraded: the recoveries of its port 1 keep rising"]);
    driver.set("ok s -\nok s s\nok s s");
    rig.pass_minutes(10);
    rig.expect_after_restart(
        &driver,
        "",
        &["GPU-0 degraded: it has 1 lane to the switch, down from 2, as port 1 is down"],
    );
}
