//! The labels of AMD's cards, from faked sysfs.

use std::{fs, path::Path, process::Command};

use itertools::Itertools;
use linkmap_tests::{
    amd::{self, Machine},
    assert_contains,
    process::{Process, fails, succeeds},
    read, read_json, sample_sets, wait_for_text, write,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::sidecar;

fn command(root: &Path) -> Command {
    let mut command = sidecar();
    command.args(["--source=amd", "--root"]).arg(root).arg("--dst-file-path").arg(root.join("labels"));
    command
}

fn show(root: &Path) -> Value {
    serde_json::from_str(&succeeds(command(root).args(["show", "--json"]))).unwrap()
}

fn links(list: &Value) -> Vec<String> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|link| json!([link["a"], link["b"], link["lanes"]]).to_string())
        .sorted()
        .collect()
}

fn cut_to_nothing(_: &str) -> &str {
    ""
}

/// Drops the newline and the last character before it.
fn cut_short(text: &str) -> &str {
    &text[..text.len().saturating_sub(2)]
}

#[test]
fn each_sample_gives_its_links_and_labels_and_whole_cards_need_no_kfd() {
    for samples in sample_sets("amd") {
        for (name, expected) in read_json(samples.join("expected.json")).as_object().unwrap() {
            let root = TempDir::new().unwrap();
            amd::unpack(&read_json(samples.join(format!("{name}.json"))), root.path());
            let shown = show(root.path());
            let label =
                |fact: &str| &shown["labels"][format!("linkmap.feature.node.kubernetes.io/amd.{fact}")];
            assert_eq!(links(&shown["topology"]["links"]), links(&expected["links"]), "{name}");
            for (fact, value) in expected["labels"].as_object().unwrap() {
                assert_eq!(label(fact), &value.to_string(), "{fact} of {name}");
            }
            assert_eq!(label("degraded"), "false");

            amd::hide_kfd(root.path());
            let devices = &expected["amd_plugin"]["single"]["amd.com/gpu"];
            if *devices == expected["labels"]["count"] {
                assert_eq!((show(root.path()), label("partitions")), (shown.clone(), &Value::Null), "{name}");
            } else {
                assert_eq!(label("partitions"), &devices.to_string());
                assert_contains(fails(command(root.path()).arg("show")), "needs to be privileged");
            }
        }
    }
}

#[test]
fn kfd_gives_the_links_and_the_memory_where_the_pci_side_is_silent() {
    let root = TempDir::new().unwrap();
    let machine = Machine::mi250x(root.path());
    let shown = show(root.path());
    assert_eq!(links(&shown["topology"]["links"]).len(), 12);
    for (card, file) in (0..8).cartesian_product(["xgmi_num_hops", "xgmi_num_links", "mem_info_vram_total"]) {
        fs::remove_file(machine.file(card, file)).unwrap();
    }
    assert_eq!(show(root.path()), shown);

    // A half-written file, of the CPU or of a card, neither adds a link nor takes one away.
    let nodes = root.path().join(amd::KFD_NODES);
    for directory in ["0", "9", "9/io_links/0", "9/mem_banks/0"] {
        let path = nodes.join(directory).join("properties");
        let whole = read(&path);
        for text in [&whole, "", cut_short(&whole), &whole] {
            write(&path, text);
            succeeds(command(root.path()).arg("--once"));
            assert_eq!(show(root.path()), shown, "{directory}: {text}");
        }
    }
    for directory in ["9/io_links", "17"] {
        fs::remove_dir_all(nodes.join(directory)).unwrap();
        assert_eq!(show(root.path()), shown, "{directory}");
    }
}

#[test]
fn uncorrectable_errors_degrade_a_card_until_a_count_says_otherwise() {
    let root = TempDir::new().unwrap();
    let (machine, labels) = (Machine::mi250x(root.path()), root.path().join("labels"));
    // Opening this would block the sidecar.
    succeeds(Command::new("mkfifo").arg(machine.file(3, "xgmi_error")));
    let sidecar = Process::start(command(root.path()).args(["--interval=1", "--startup-delay=0"]));
    wait_for_text(&labels, "amd.degraded=false");
    write(machine.file(3, "ras/umc_err_count"), "ue: 2\nce: 0\n");
    let degraded = wait_for_text(&labels, "amd.degraded=true");
    assert_contains(&degraded, "amd.count=8");

    write(machine.file(3, "xgmi_num_links"), "0");
    amd::hide_kfd(root.path());
    write(machine.file(3, "ras/umc_err_count"), "Query currently inaccessible\n");
    sidecar.wait_for_log("ras/umc_err_count has no count");
    assert_eq!((read(&labels), links(&show(root.path())["topology"]["links"]).len()), (degraded, 12));
    write(machine.file(3, "ras/umc_err_count"), "ue: 0\nce: 0\n");
    wait_for_text(&labels, "amd.degraded=false");
}

#[test]
fn a_file_that_is_missing_or_half_written_changes_no_label() {
    let kfd = |node: u32| format!("{}/{node}/properties", amd::KFD_NODES);
    let of_card = |name: &str| format!("sys/bus/pci/devices/{}/{name}", amd::address(0));
    let files = [
        "product_name",
        "current_compute_partition",
        "current_memory_partition",
        "xgmi_num_hops",
        "mem_info_vram_total",
        "device",
    ];
    let others = [
        kfd(1),
        kfd(3),
        kfd(3).replace("properties", "mem_banks/0/properties"),
        of_card("xgmi_hive_info/node2"),
        "sys/devices/platform/amdgpu_xcp_1/drm".into(),
    ];
    let damages = [None, Some(cut_to_nothing as fn(&str) -> &str), Some(cut_short)];
    for (file, damage) in files.map(of_card).into_iter().chain(others).cartesian_product(damages) {
        let root = TempDir::new().unwrap();
        Machine::mi300x(root.path(), &["QPX", "QPX", "SPX"]);
        let labels = || {
            succeeds(command(root.path()).args(["--once", "--vendor-labels", "--expiry=0"]));
            read(root.path().join("labels"))
        };
        let (before, path) = (labels(), root.path().join(&file));
        let text = fs::read_to_string(&path).unwrap_or_default();
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        if let Some(damage) = damage {
            write(path, damage(&text));
        }
        assert_eq!(labels(), before, "{file}");
    }
}

#[test]
fn the_other_cards_keep_their_links_when_the_one_with_the_hives_directory_has_gone() {
    let root = TempDir::new().unwrap();
    let machine = Machine::mi250x(root.path());
    amd::hide_kfd(root.path());
    fs::remove_dir_all(machine.file(7, "")).unwrap();
    let shown = show(root.path());
    assert_eq!(
        (shown["topology"]["devices"].as_array().unwrap().len(), links(&shown["topology"]["links"]).len()),
        (7, 9)
    );
}

#[test]
fn a_kernel_whose_kfd_names_no_pci_domain_gives_the_links_of_cards_in_any() {
    let root = TempDir::new().unwrap();
    let machine = Machine::mi250x(root.path());
    let driver = root.path().join("sys/bus/pci/drivers/amdgpu");
    for card in 0..8 {
        fs::remove_file(machine.file(card, "xgmi_num_hops")).unwrap();
        let (address, node) = (amd::address(card), 1 + 8 * card);
        fs::rename(driver.join(&address), driver.join(address.replace("0000:", "0001:"))).unwrap();
        let properties = root.path().join(format!("{}/{node}/properties", amd::KFD_NODES));
        write(&properties, read(&properties).replace("domain 0\n", ""));
    }
    assert_eq!(links(&show(root.path())["topology"]["links"]).len(), 12);
}
