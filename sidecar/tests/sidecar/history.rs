//! A restart ends no fault.

use std::{path::Path, process::Command};

use linkmap_tests::{
    assert_contains,
    http::{Reply, free_address, get},
    process::{Process, Signal, fails, succeeds},
    read,
    vendor::Driver,
    wait_for, wait_for_text, write,
    xpum::{Node, pci_address},
};

use crate::{Rig, sidecar};

const PAIRS: &str = "ok 1 1 1 1\nok 0 0 0 0\nok 3 3\nok 2 2";
const TWO_LINKS_DOWN: &str = "ok 1 1 - -\nok 0 0 - -\nok 3 3\nok 2 2";

fn command(source: &str, driver: &Driver) -> Command {
    let mut command = sidecar();
    command.args(["-interval=1", "-startup-delay=0", "--source", source, "--dst-file-path"]);
    command.arg(driver.path("features/labels")).envs(driver.env());
    command
}

/// Takes one reading in a new process, and returns the labels.
fn once(source: &str, driver: &Driver) -> String {
    succeeds(command(source, driver).arg("--once"));
    read(driver.path("features/labels"))
}

fn files(directory: &Path) -> Vec<(String, std::time::SystemTime)> {
    let files = std::fs::read_dir(directory).into_iter().flatten().map(Result::unwrap);
    files.map(|file| (read(file.path()), file.metadata().unwrap().modified().unwrap())).collect()
}

#[test]
fn dead_links_outlive_a_restart_but_not_their_repair_or_a_reboot() {
    for (source, library) in [("nvidia", "nvml"), ("cambricon", "cndev")] {
        let driver = Driver::with(library, "", PAIRS);
        for (cards, degraded) in
            [(PAIRS, false), (TWO_LINKS_DOWN, true), (PAIRS, false), (TWO_LINKS_DOWN, true)]
        {
            driver.set(cards);
            assert_contains(once(source, &driver), &format!("degraded={degraded}"));
        }
        let file = driver.path(format!("features/.linkmap/sidecar-{source}-history.json"));
        write(&file, read(&file).replace(read("/proc/sys/kernel/random/boot_id").trim(), "an earlier boot"));
        assert_contains(once(source, &driver), "degraded=false");
    }
}

#[test]
fn show_only_reads_the_history_and_from_has_none() {
    let driver = Driver::with("nvml", "", PAIRS);
    succeeds(command("nvidia", &driver).arg("show"));
    assert!(!driver.path("features").exists());

    once("nvidia", &driver);
    let before = files(&driver.path("features/.linkmap"));
    driver.set("ok 1 1 - -\nok 0 0 - -\nok 3 3\nok 2 2\nok");
    assert_contains(succeeds(command("nvidia", &driver).arg("show")), "degraded=true");
    assert_eq!(files(&driver.path("features/.linkmap")), before);

    let (rig, faulty) = (Rig::new(), Node { uncorrectable: vec![0], ..Node::bridged_pairs() });
    write(rig.path("body.prom"), faulty.body());
    succeeds(sidecar().args(rig.args()).arg("--once").arg("--from").arg(rig.path("body.prom")));
    assert!(!rig.path(".linkmap/sidecar-intel-history.json").exists());
}

#[test]
fn forget_clears_one_rewired_card_in_a_running_sidecar_and_no_other_fault() {
    let (driver, address) = (Driver::with("nvml", "", PAIRS), free_address());
    once("nvidia", &driver);
    driver.set("ok - - - -\nok - - - -\nok 3 -\nok 2 -");
    let _sidecar = Process::start(command("nvidia", &driver).args(["--listen", &address]));
    let dead_link =
        r#"{a="GPU-0",b="GPU-1",card_a="GPU-0",pci_a="0000:1a:00.0",card_b="GPU-1",pci_b="0000:2a:00.0"} 0"#;
    wait_for(|| get(&address, "/metrics").1, |metrics| metrics.contains(dead_link));

    assert_contains(
        fails(command("nvidia", &driver).args(["forget", "GPU-9"])),
        "GPU-0, GPU-1, GPU-2, GPU-3",
    );
    succeeds(command("nvidia", &driver).args(["forget", "00000000:1A:00.0"]));
    wait_for(|| get(&address, "/metrics").1, |metrics| !metrics.contains(dead_link));
    assert_eq!(read(driver.path("features/.linkmap/nvidia.json")).matches("degraded").count(), 2);

    succeeds(command("nvidia", &driver).args(["forget", "gpu-3"]));
    wait_for_text(driver.path("features/labels"), "degraded=false");
}

#[test]
fn a_history_that_cannot_be_written_costs_only_the_memory() {
    let driver = Driver::with("nvml", "", PAIRS);
    write(driver.path("features/.linkmap/sidecar-nvidia-history.json/in-the-way"), "");
    let sidecar = Process::start(&mut command("nvidia", &driver));
    wait_for_text(driver.path("features/labels"), "degraded=false");
    driver.set(TWO_LINKS_DOWN);
    wait_for_text(driver.path("features/labels"), "degraded=true");
    assert_eq!(sidecar.log().matches("a restart will forget").count(), 1);
}

#[test]
fn failed_queries_after_a_restart_change_no_label() {
    let driver = Driver::with("nvml", "", "remap-failed 1 x\necc 0 x\nmig");
    let labels = || once("nvidia", &driver).split_once('\n').unwrap().1.to_owned();
    let before = labels();
    assert_contains(&before, "count=1");
    driver.set("flaky 1 x\nflaky ? x\nflaky");
    assert_eq!(labels(), before);
}

#[test]
fn intels_faults_outlive_a_restart_whose_scrape_lacks_their_rows() {
    let rig = Rig::new();
    let labels_for = |body: String| {
        rig.exporter.reply([Reply::ok(body)]);
        succeeds(sidecar().args(rig.args()).arg("--once"));
        rig.labels()
    };
    let faulty = Node { uncorrectable: vec![1], ..Node::bridged_pairs() }.body();
    assert_contains(labels_for(faulty.clone()), "degraded=true");
    assert_contains(labels_for(faulty.replace("xpum_cache_errors_total", "# lost")), "degraded=true");
    assert_contains(labels_for(Node::bridged_pairs().body()), "degraded=false");
}

#[test]
fn forget_keeps_the_dead_links_between_other_cards() {
    for after in ["ok 1 1 2 2\nok 0 0 - -\nok 0 0 - -", "ok - - - -\nok - - 2 -\nok - - 1 -"] {
        let driver = Driver::with("nvml", "", "ok 1 1 2 2\nok 0 0 2 2\nok 0 0 1 1");
        once("nvidia", &driver);
        driver.set(after);
        once("nvidia", &driver);
        succeeds(command("nvidia", &driver).args(["forget", "GPU-0"]));
        assert_contains(once("nvidia", &driver), "degraded=true");
    }
}

#[test]
fn forget_keeps_another_cards_dead_ports_that_led_off_the_node() {
    let driver = Driver::with("cndev", "", "ok 1 1 x x\nok 0 0 x x");
    once("cambricon", &driver);
    driver.set("ok 1 1 - -\nok 0 0 x x");
    once("cambricon", &driver);
    succeeds(command("cambricon", &driver).args(["forget", "MLU-u1"]));
    assert_contains(once("cambricon", &driver), "degraded=true");
}

#[test]
fn forgetting_a_card_in_mig_mode_clears_its_partner() {
    let driver = Driver::with("nvml", "", "ok 1 1\nok 0 0");
    once("nvidia", &driver);
    driver.set("mig - -\nok - -");
    let mut sidecar = Process::start(&mut command("nvidia", &driver));
    wait_for_text(driver.path("features/labels"), "degraded=true");
    sidecar.stop(Signal::TERM);
    succeeds(command("nvidia", &driver).args(["forget", "GPU-0"]));
    assert_contains(once("nvidia", &driver), "degraded=false");
}

#[test]
fn what_is_known_of_a_card_does_not_depend_on_who_else_answers() {
    for (readings, degraded) in [
        (["ok s s s s\nok s s - -", "mig - - - -\nok s s - -"], true),
        (["ok s s s s\nok"; 2], true),
        (["ok\ndisplay", "ok\nlost"], false),
    ] {
        let driver = Driver::with("nvml", "", "");
        for cards in readings {
            driver.set(cards);
            assert_contains(once("nvidia", &driver), &format!("degraded={degraded}"));
        }
    }
}

#[test]
fn an_xid_between_two_scans_is_stored() {
    let driver = Driver::with("nvml", "", "ok\nok");
    let mut sidecar = Process::start(command("nvidia", &driver).arg("-interval=600"));
    wait_for_text(driver.path("features/labels"), "count=2");
    driver.xid(1, 79);
    wait_for_text(driver.path("features/.linkmap/sidecar-nvidia-history.json"), "\"79\"");
    sidecar.stop(Signal::TERM);
    assert_contains(once("nvidia", &driver), "count=1");
}

#[test]
fn an_error_row_with_an_unreadable_label_neither_ends_a_fault_nor_leaves_one_behind() {
    let row =
        |labels: &str, value| format!("xpum_other_errors_total{{{labels},type=\"uncorrectable\"}} {value}\n");
    let cards = [0, 1, 2, 3].map(|card| format!("pci_bdf=\"{}\"", pci_address(card)));
    let tile = |number| format!("{},sub_dev=\"{number}\"", cards[0]);
    let all_well: String = cards.iter().map(|card| row(card, 0)).collect();
    for scrapes in [
        [(row(&tile("0"), 3), true), (row(&tile(""), 3), true), (row(&tile("0"), 0), false)],
        [(row(&cards[0], 3), true), (row(&tile("x"), 0), true), (row(&cards[0], 0), false)],
        [(row("pci_bdf=\"\"", 3), true), (row(&cards[1], 0), true), (all_well, false)],
    ] {
        let rig = Rig::new();
        for (rows, degraded) in scrapes {
            rig.exporter.reply([Reply::ok(Node::bridged_pairs().body() + "\n" + &rows)]);
            succeeds(sidecar().args(rig.args()).arg("--once"));
            assert_contains(rig.labels(), &format!("degraded={degraded}"));
        }
    }
}
