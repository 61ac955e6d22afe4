//! The labels of NVIDIA's and AMD's own labellers, under `--vendor-labels`.

use std::process::Command;

use itertools::Itertools;
use linkmap_tests::{amd::Machine, assert_contains, process::succeeds, vendor::Driver, write};
use tempfile::TempDir;

use crate::sidecar;

/// Returns the labels that are not linkmap's own, sorted.
fn labels(command: &mut Command) -> String {
    let all = succeeds(command.args(["--once", "--dst-file-path=-"]));
    all.lines().filter(|line| !line.starts_with("linkmap.")).sorted().join(" ")
}

#[test]
fn nvidias_are_off_by_default_and_left_out_where_the_cards_differ() {
    let driver = Driver::with("nvml", "", "ok fabric=16,7,3,0\nok\ndisplay");
    let nvidia = |flags: &[&str]| {
        labels(sidecar().arg("--source=nvidia").args(flags).envs(driver.env())).replace("nvidia.com/", "")
    };
    assert_eq!(nvidia(&[]), "");
    let version = "cuda.driver-version.full=580.65.06 cuda.driver-version.major=580 cuda.driver-version.minor=65 \
                   cuda.driver-version.revision=06";
    assert_eq!(
        nvidia(&["--vendor-labels"]),
        format!(
            "{version} gpu.clique=10111213-1415-1617-1819-1a1b1c1d1e1f.7 gpu.compute.major=8 gpu.compute.minor=6 gpu.count=2 \
             gpu.family=ampere gpu.memory=49152 gpu.product=NVIDIA-A40"
        )
    );
    for (compute, family) in [
        ("7.0", "volta"),
        ("7.5", "turing"),
        ("8.9", "ada-lovelace"),
        ("12.0", "blackwell"),
        ("11.0", "undefined"),
    ] {
        driver.set(&format!("ok compute={compute}"));
        assert_contains(nvidia(&["--vendor-labels"]), &format!("gpu.family={family} "));
    }

    let single = ["--vendor-labels", "--partitions=single"];
    driver.set("mig instances=1:3g.24gb,2:3g.24gb");
    assert_contains(
        nvidia(&single),
        "gpu.count=2 gpu.family=ampere gpu.memory=24320 gpu.product=NVIDIA-A40-MIG-3g.24gb",
    );
    driver.set("mig instances=1:3g.24gb\nok compute=9.0");
    assert_eq!(nvidia(&single), version);
    driver.install("nvml", "old");
    assert_contains(
        nvidia(&single),
        "full=470.57 cuda.driver-version.major=470 cuda.driver-version.minor=57 cuda.driver-version.revision=",
    );
}

#[test]
fn amds_count_the_cards_where_those_differ_and_one_that_is_no_label_costs_only_itself() {
    let root = TempDir::new().unwrap();
    let machine = Machine::mi300x(root.path(), &["SPX"; 3]);
    let amd = || labels(sidecar().args(["--source=amd", "--vendor-labels", "--root"]).arg(root.path()));
    assert_eq!(
        amd(),
        "amd.com/gpu.device-id=74a1 amd.com/gpu.product-name=AMD_Instinct_MI300X_OAM amd.com/gpu.vram=64G \
         beta.amd.com/gpu.device-id.74a1=3 beta.amd.com/gpu.device-id=74a1 \
         beta.amd.com/gpu.product-name.AMD_Instinct_MI300X_OAM=3 beta.amd.com/gpu.product-name=AMD_Instinct_MI300X_OAM \
         beta.amd.com/gpu.vram.64G=3 beta.amd.com/gpu.vram=64G"
    );
    write(machine.file(0, "product_name"), "Card (rev 2)\n");
    write(machine.file(1, "product_name"), "Card\nforged=1\n");
    machine.set_mode(2, "DPX");
    assert_eq!(
        amd().split(" beta").next().unwrap(),
        "amd.com/gpu.device-id=74a1 amd.com/gpu.product-name.AMD_Instinct_MI300X_OAM=2 amd.com/gpu.product-name.Card_rev_2=1 \
         amd.com/gpu.vram.32G=2 amd.com/gpu.vram.64G=2"
    );
}

#[test]
fn amds_device_id_counts_cards_and_names_those_that_have_no_product_name() {
    let root = TempDir::new().unwrap();
    let machine = Machine::mi300x(root.path(), &["CPX"; 2]);
    for (id, name) in [
        ("74a8", "MI308X_HF"),
        ("74a9", "MI300X_HF"),
        ("74b6", "MI308X"),
        ("74bc", "MI308X_HF_VF"),
        ("74bd", "MI300X_HF"),
    ] {
        for card in 0..2 {
            write(machine.file(card, "device"), format!("0x{id}\n"));
            write(machine.file(card, "product_name"), "");
        }
        let all = labels(sidecar().args(["--source=amd", "--vendor-labels", "--root"]).arg(root.path()));
        for label in [format!("device-id.{id}=2"), format!("product-name.AMD_Instinct_{name}=16")] {
            linkmap_tests::assert_contains(&all, &format!("beta.amd.com/gpu.{label} "));
        }
    }
}
