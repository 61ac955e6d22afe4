//! The real loading code, against libraries built from the documented ABIs.

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    process::{Process, Signal, fails, succeeds},
    read,
    vendor::{BRIDGED_PAIRS, Driver, MLU290},
    wait_for_text,
};
use serde_json::{Value, json};

use crate::sidecar;

fn show(source: &str, driver: &Driver) -> Value {
    serde_json::from_str(&succeeds(sidecar().args(["show", "--json", "--source", source]).envs(driver.env())))
        .unwrap()
}

fn links(shown: &Value) -> String {
    let number = |id: &Value| id.as_str().unwrap().chars().last().unwrap();
    shown["topology"]["links"]
        .as_array()
        .unwrap()
        .iter()
        .map(|link| format!("{}{}:{}", number(&link["a"]), number(&link["b"]), link["lanes"]))
        .join(" ")
}

fn facts(shown: &Value) -> String {
    let fact = |(key, value): (&String, &Value)| {
        format!("{}={}", key.rsplit('.').next().unwrap(), value.as_str().unwrap())
    };
    shown["labels"].as_object().unwrap().iter().map(fact).sorted().join(" ")
}

#[test]
fn nvlinks_are_found_directly_and_through_a_switch_with_old_and_new_drivers() {
    for variant in ["", "old"] {
        let driver = Driver::with("nvml", variant, BRIDGED_PAIRS);
        let shown = show("nvidia", &driver);
        assert_eq!(links(&shown), "01:4 23:2");
        assert_eq!(
            facts(&shown),
            "count=4 degraded=false group-size=2 memory-mib=49152 mesh-lanes=4 mesh-size=2 model=NVIDIA-A40"
        );
        assert_eq!(shown["topology"]["devices"][3]["pci"], "0000:4a:00.0");

        driver.set("ok s s s\nok s s s\nok s s -\nok\nmig s s s");
        let shown = show("nvidia", &driver);
        assert_eq!(links(&shown), "01:3 02:2 12:2");
        assert_contains(facts(&shown), "count=4 degraded=true");

        driver.set("ok\nlost");
        assert_contains(facts(&show("nvidia", &driver)), "count=1 degraded=true");
    }
}

#[test]
fn a_link_of_unknown_type_is_followed_by_its_address() {
    let driver = Driver::with("nvml", "", "untyped 1 1\nuntyped 0 0\nuntyped s s s\nuntyped s s s");
    assert_eq!(links(&show("nvidia", &driver)), "01:2 23:3");
}

#[test]
fn a_display_card_sets_no_label() {
    let driver = Driver::with("nvml", "", "ok 1\nok 0");
    let without = facts(&show("nvidia", &driver));
    driver.set("ok 1\nok 0\ndisplay\nold-display");
    assert_eq!(facts(&show("nvidia", &driver)), without);
}

#[test]
fn an_nvlink_to_a_cpu_is_no_switch() {
    assert_eq!(links(&show("nvidia", &Driver::with("nvml", "", "ok x x 1\nok x x 0\nok x x"))), "01:1");
}

#[test]
fn old_and_new_cndev_give_the_mlu290_graph() {
    let [new, old] = ["", "old"].map(|variant| show("cambricon", &Driver::with("cndev", variant, MLU290)));
    assert_eq!(new, old);
    assert_eq!(
        links(&new),
        "01:1 02:2 03:1 04:1 12:1 13:2 15:1 23:1 26:1 37:1 45:1 46:2 47:1 56:1 57:2 67:1"
    );
    assert_eq!(
        facts(&new),
        "count=8 degraded=false group-size=8 memory-mib=16384 mesh-lanes=1 mesh-size=4 model=MLU290"
    );
    let last = &new["topology"]["devices"][7];
    assert_eq!(
        [&last["id"], &last["pci"], &last["numa"]],
        [&json!("MLU-u7"), &json!("0000:8a:00.0"), &json!(1)]
    );
}

#[test]
fn a_missing_symbol_costs_only_its_answer() {
    let shown = show("cambricon", &Driver::with("cndev", "sparse", MLU290));
    assert_eq!(facts(&shown), "count=8 degraded=false memory-mib=16384 model=MLU290");
}

#[test]
fn cndev_is_found_in_each_of_its_usual_places_under_the_root() {
    let driver = Driver::with("cndev", "", "ok");
    for place in ["lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "lib64", "local/neuware/lib64"] {
        let root = tempfile::tempdir().unwrap();
        let library = std::fs::read(driver.path("libcndev.so")).unwrap();
        linkmap_tests::write(root.path().join("usr").join(place).join("libcndev.so"), library);
        let mut show = sidecar();
        show.args(["show", "--source=cambricon", "--root"]).arg(root.path());
        assert_contains(succeeds(show.envs(driver.env()).env_remove("LD_LIBRARY_PATH")), "cambricon.count=1");
    }
}

#[test]
fn a_missing_library_is_named() {
    for source in ["nvidia", "cambricon"] {
        assert_contains(
            fails(sidecar().args(["show", "--source", source, "--library", "/no/such.so"])),
            "/no/such.so",
        );
    }
}

#[test]
fn labels_follow_the_cards_but_not_a_silent_or_hung_driver() {
    for (source, library) in [("nvidia", "nvml"), ("cambricon", "cndev")] {
        let driver = Driver::with(library, "", "down");
        let file = driver.path("features/labels");
        let flags = [
            "-interval=1",
            "-startup-delay=0",
            "--recover-after-seconds=1",
            "--driver-timeout=2s",
            "--source",
            source,
            "--dst-file-path",
        ];
        let mut sidecar = Process::start(sidecar().args(flags).arg(&file).envs(driver.env()));
        sidecar.wait_for_log("driver is not ready");

        driver.set("ok 1\nok 0");
        wait_for_text(&file, &format!("{source}.mesh-size=2"));
        assert!(driver.path(format!("features/.linkmap/{source}.json")).exists());
        driver.set("ok 1\nlost 0");
        let labels = wait_for_text(&file, "count=1");
        assert!(labels.contains("degraded=true") && labels.contains(".model="));
        driver.set("ok 1\nok 0");
        let labels = wait_for_text(&file, "degraded=false");

        driver.set("down");
        sidecar.wait_for_log("cannot count");
        assert_eq!(read(&file), labels);
        driver.set("hang");
        sidecar.wait_for_log("no answer within 2 s");
        assert_eq!(read(&file), labels);
        assert!(sidecar.stop(Signal::TERM).success());
    }
}

#[test]
fn a_failed_query_changes_no_label_then_or_afterwards() {
    let driver = Driver::with("nvml", "", "lost\nlost");
    assert_contains(fails(sidecar().args(["show", "--source=nvidia"]).envs(driver.env())), "no card answers");
    driver.set("");
    assert_contains(fails(sidecar().args(["show", "--source=nvidia"]).envs(driver.env())), "finds no cards");

    driver.set("ok 1\nok 0");
    let flags = ["-interval=1", "-startup-delay=0", "--source=nvidia", "--dst-file-path"];
    let sidecar =
        Process::start(sidecar().args(flags).arg(driver.path("features/labels")).envs(driver.env()));
    sidecar.wait_for_log("mesh-size=2");
    driver.set("down");
    sidecar.wait_for_log("reading failed");
    driver.set("ok ?\nok 0");
    sidecar.wait_for_log("recovered");
    driver.set("ok ?\nok 0\nok");
    sidecar.wait_for_log("count=3");
    assert_contains(read(driver.path("features/labels")), "mesh-size=2");
    assert_eq!(sidecar.log().matches(" holds ").count(), 2);
}

#[test]
fn lost_access_changes_no_label_and_a_version_mismatch_ends_it_and_leaves_them() {
    let driver = Driver::with("nvml", "", "ok 1\nok 0");
    let (flags, file) =
        (["-interval=1", "-startup-delay=0", "--source=nvidia"], driver.path("features/labels"));
    let mut sidecar =
        Process::start(sidecar().args(flags).arg("--dst-file-path").arg(&file).envs(driver.env()));
    let labels = wait_for_text(&file, "count=2");
    driver.set("denied\ndenied");
    sidecar.wait_for_log("so the labels stay as they are: no card answers");
    driver.set("mismatch");
    assert_eq!(sidecar.wait().code(), Some(1));
    assert_contains(sidecar.log(), "version mismatch; exiting, so that a restart");
    assert_eq!(read(&file), labels);

    let refusal = fails(crate::sidecar().args(["show", "--source=nvidia"]).envs(driver.env()));
    assert!(refusal.trim_end().ends_with("version mismatch"), "{refusal}");
}

#[test]
fn the_driver_is_asked_for_memory_faults_and_a_card_on_a_switch_is_compared_with_its_like() {
    let driver = Driver::with("nvml", "", "");
    for (cards, expected) in [
        ("ok\nremap-pending\nremap-failed\nretirement-pending", "ok unhealthy unhealthy unhealthy"),
        ("ecc\nremap-precaution\nremapped", "degraded ok ok"),
        ("ok s s s\nok s - s\nok - - -\nok s ? s\nok", "ok degraded degraded ok degraded"),
        ("ok s s s\nok 2 - -\nok 1 - -\nnameless s - -", "ok ok ok ok"),
    ] {
        driver.set(cards);
        let state = |card: &Value| match (card["healthy"] == true, card["degraded"] == true) {
            (false, _) => "unhealthy",
            (_, true) => "degraded",
            _ => "ok",
        };
        let shown = show("nvidia", &driver);
        assert_eq!(
            shown["topology"]["devices"].as_array().unwrap().iter().map(state).join(" "),
            expected,
            "{cards}"
        );
    }
}

#[test]
fn the_labels_count_cards_in_mig_mode_and_their_instances_only_when_told_to() {
    let driver =
        Driver::with("nvml", "", "ok s\nok s\nmig s instances=1:3g.24gb,2:3g.24gb\nmig - instances=9:1g.6gb");
    let show = |strategy| {
        let mut command = sidecar();
        command.args(["show", "--json", "--source=nvidia", "--partitions", strategy]).envs(driver.env());
        command
    };
    let labels = |strategy| facts(&serde_json::from_str(&succeeds(&mut show(strategy))).unwrap());
    let rest = "degraded=false group-size=2 memory-mib=49152 mesh-lanes=1 mesh-size=2 model=NVIDIA-A40";
    assert_eq!(labels("skip"), format!("count=2 {rest}"));
    assert_eq!(labels("single"), format!("count=4 {rest} partitions=3"));
    assert_eq!(labels("Mixed"), labels("single"));

    driver.set("ok\nmig-denied instances=1:3g.24gb");
    assert_contains(fails(&mut show("mixed")), "SYS_ADMIN");
    assert_contains(labels("skip"), "count=1 ");
}

#[test]
fn the_clique_needs_cards_that_have_registered_alike_and_outlasts_failed_readings() {
    let clique = "nvidia.clique=a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf.7\n";
    for variant in ["", "old"] {
        let driver = Driver::with("nvml", variant, "ok");
        let labels = driver.path("labels");
        // Each run is a new process, which goes by the history beside the label file.
        let has_clique = |cards: &str| {
            driver.set(cards);
            succeeds(
                sidecar()
                    .args(["show", "--source=nvidia", "--dst-file-path"])
                    .arg(&labels)
                    .envs(driver.env()),
            )
            .contains("nvidia.clique")
        };
        for cards in [
            "ok",
            "ok fabric=0,7,3,0",
            "ok fabric=160,7,2,0",
            "ok fabric=160,7,3,1",
            "ok fabric=160,7,3,0\nok fabric=160,8,3,0",
        ] {
            assert!(!has_clique(cards), "{cards}");
        }
        driver.set("ok fabric=160,7,3,0\nok fabric=160,9,1,0");
        succeeds(
            sidecar().args(["--once", "--source=nvidia", "--dst-file-path"]).arg(&labels).envs(driver.env()),
        );
        assert_contains(read(&labels), clique);
        for cards in [
            "flaky\nok",
            "lost\nok",
            "ok fabric=0,0,1,0\nok",
            "ok fabric=0,0,2,0\nok",
            "lost\nok fabric=160,8,3,0",
        ] {
            assert!(has_clique(cards), "{cards}");
        }
        assert!(!has_clique("ok fabric=0,0,3,0\nok"));
    }
}
