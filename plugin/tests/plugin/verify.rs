//! `verify`, against scripts that print what the vendors' tools print.

use std::{os::unix::fs::PermissionsExt, process::Command};

use itertools::Itertools;
use linkmap_tests::{
    amd::{self, Machine},
    assert_contains,
    intel::Gpu,
    process::succeeds,
    read, read_json,
    vendor::{BRIDGED_PAIRS, Driver},
    write,
    xpum::pci_address,
};
use serde_json::{Value, json};

use crate::Rig;

const NVIDIA_MATRIX: &str = "\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\tSYS\t0-7\t0
GPU1\tNV4\t X \tSYS\tSYS\t0-7\t0
GPU2\tSYS\tSYS\t X \tNV2\t8-15\t1
GPU3\tSYS\tSYS\tNV2\t X \t8-15\t1
";
const INTEL_MATRIX: &str = "         GPU 0/0  GPU 0/1  GPU 1/0  GPU 1/1  CPU Affinity
GPU 0/0  S        MDF      XL8      XL*      0-7
GPU 0/1  MDF      S        XL*      XL8      0-7
GPU 1/0  XL8      XL*      S        MDF      0-7
GPU 1/1  XL*      XL8      MDF      S        0-7
";

/// Makes `command` print `output`. Its tool fails for arguments that it has not been given this way.
pub fn answer(rig: &Rig, command: &str, output: impl AsRef<[u8]>) {
    let tool = rig.path("bin").join(command.split(' ').next().unwrap());
    if !tool.exists() {
        // Written by another process, or a child that this one forks meanwhile would keep it busy.
        write(rig.path("bin/script"), "#!/bin/sh\nexec /bin/cat \"$0 $*\"\n");
        succeeds(Command::new("cp").arg(rig.path("bin/script")).arg(&tool));
        std::fs::set_permissions(&tool, PermissionsExt::from_mode(0o755)).unwrap();
    }
    write(rig.path("bin").join(command), output);
}

/// Returns the exit code and all that it printed.
fn verify(rig: &Rig, command: &mut Command) -> (i32, String) {
    let output = command.arg("verify").env("PATH", rig.path("bin")).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// The report for the first cards of the fake NVML.
fn nvidia_report(cards: u32) -> String {
    let gpu = |index| {
        let (address, minor) = (format!("00000000:{:02X}:00.0", 0x1a + 0x10 * index), 7 - index as i32);
        format!(
            "<gpu id=\"{address}\"><product_name>NVIDIA A40</product_name><mig_mode><current_mig>N/A</current_mig></mig_mode>\
             <mig_devices><mig_device><fb_memory_usage><total>1 MiB</total></fb_memory_usage></mig_device></mig_devices>\
             <uuid>GPU-{index}</uuid><minor_number>{minor}</minor_number><pci><pci_bus_id>{address}</pci_bus_id></pci>\
             <fb_memory_usage><total>49152 MiB</total></fb_memory_usage></gpu>"
        )
    };
    let prolog = "<?xml version=\"1.0\" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM \"nvsmi_device_v12.dtd\">";
    format!("{prolog}\n<nvidia_smi_log>{}</nvidia_smi_log>\n", (0..cards).map(gpu).join("\n"))
}

pub fn nvidia_node() -> (Rig, Driver) {
    let rig = Rig::new();
    (0..8).for_each(|minor| rig.touch(&format!("/dev/nvidia{minor}")));
    answer(&rig, "nvidia-smi -q -x", nvidia_report(4));
    answer(&rig, "nvidia-smi topo -m", NVIDIA_MATRIX);
    (rig, Driver::with("nvml", "", BRIDGED_PAIRS))
}

#[test]
fn each_difference_from_nvidia_smi_is_named_alone_and_gives_1() {
    let (rig, driver) = nvidia_node();
    answer(&rig, "amd-smi version", "Its other commands fail, since the node has none of AMD's cards.");
    let run = || verify(&rig, rig.bare().envs(driver.env()));
    assert_eq!(run(), (0, "nvidia (cards: 4; links: 2) agrees with nvidia-smi\n".into()));

    let (report, matrix) = ("nvidia-smi -q -x", "nvidia-smi topo -m");
    for (command, from, to, difference) in [
        (
            report,
            "GPU-1<",
            "GPU-x<",
            "GPU-x at 0000:2a:00.0: id: linkmap has GPU-1, and nvidia-smi has GPU-x",
        ),
        (report, ":2A:", ":2B:", "PCI address: linkmap has 0000:2a:00.0, and nvidia-smi has 0000:2b:00.0"),
        (
            report,
            "49152 MiB</total></fb_memory_usage></gpu></",
            "49000 MiB</total></fb_memory_usage></gpu></",
            "memory in MiB: linkmap has 49152, and nvidia-smi has 49000",
        ),
        (
            report,
            "number>6<",
            "number>1<",
            "device nodes: linkmap has /dev/nvidia6, and nvidia-smi has /dev/nvidia1",
        ),
        (matrix, "NV2", "NV4", "lanes between GPU-2 and GPU-3: linkmap has 2, and nvidia-smi has 4"),
        (matrix, "NV4", "PIX", "lanes between GPU-0 and GPU-1: linkmap has 4, and nvidia-smi has 0"),
    ] {
        let true_output = read(rig.path("bin").join(command));
        answer(&rig, command, true_output.replace(from, to));
        let (code, output) = run();
        assert_eq!((code, output.matches("  differs: ").count()), (1, 1), "{output}");
        assert_contains(output, difference);
        answer(&rig, command, true_output);
    }

    for (cards, differences) in [
        (
            "ok 1 1 1 1\nok 0 0 0 0\nok",
            ["count: linkmap has 3, and nvidia-smi has 4", "GPU-3 at 0000:4a:00.0: only nvidia-smi has it"],
        ),
        (
            &format!("{BRIDGED_PAIRS}\nok"),
            ["count: linkmap has 5, and nvidia-smi has 4", "GPU-4: only linkmap has it"],
        ),
        ("down", ["count: linkmap has 0", "warning: NVIDIA's driver is not ready"]),
    ] {
        driver.set(cards);
        let (code, output) = run();
        assert!(code == 1 && differences.iter().all(|part| output.contains(part)), "{output}");
    }
    assert_eq!(rig.kubelet.sockets(), ["kubelet.sock"]);
}

#[test]
fn cards_that_linkmap_leaves_out_on_purpose_are_no_difference() {
    let (rig, driver) = nvidia_node();
    Gpu::new(0, 0).plug(&rig.root());
    let report = nvidia_report(4).replacen("N/A", "Enabled", 1).replacen("NVIDIA A40", "DGX Display", 2);
    answer(&rig, "nvidia-smi -q -x", report);
    driver.set("mig\ndisplay\nok 3 3\nok 2 2");
    let output =
        succeeds(rig.bare().envs(driver.env()).env("PATH", rig.path("bin")).args(["verify", "--json"]));
    let sources = serde_json::from_str::<Value>(&output).unwrap()["sources"].take();
    assert_eq!(sources[0]["not_compared"], json!(["xpu-smi is not on the PATH"]));
    let left_out =
        ["GPU-0 at 0000:1a:00.0: it is in MIG mode", "GPU-1 at 0000:2a:00.0: it is a display card"];
    assert_eq!(
        sources[1],
        json!({
            "source": "nvidia", "tool": "nvidia-smi", "cards": 2, "links": 1, "compared": true, "differences": [],
            "not_compared": left_out, "warnings": ["GPU-0 is skipped: it is in MIG mode; `partitions: single` or `mixed` offers its partitions"], "error": null,
        })
    );
}

#[test]
fn a_card_in_mig_mode_makes_the_matrix_asymmetric_and_no_difference() {
    let (rig, driver) = nvidia_node();
    let report = nvidia_report(4).replacen("N/A", "Enabled", 3).replacen("Enabled", "Disabled", 2);
    answer(&rig, "nvidia-smi -q -x", report);
    answer(&rig, "nvidia-smi topo -m", read(linkmap_tests::testdata("pasted/nvidia-x4-mig-card.txt")));
    driver.set(&["ok", "ok", "mig", "ok"].map(|state| format!("{state}{}", " s".repeat(6))).join("\n"));
    let (code, output) = verify(&rig, rig.bare().envs(driver.env()));
    assert!(code == 0 && output.starts_with("nvidia (cards: 3; links: 3) agrees"), "{output}");
}

#[test]
fn a_missing_failing_or_unreadable_tool_is_never_a_pass() {
    let (rig, driver) = nvidia_node();
    let refused = |mut command: Command, cause| {
        let (code, output) = verify(&rig, command.envs(driver.env()));
        assert!(code == 1 && output.contains(cause), "{code}: {output}");
    };
    refused(rig.configured("resources: [{source: nvidia}, {source: intel}]"), "xpu-smi is not on the PATH");
    answer(&rig, "nvidia-smi -q -x", nvidia_report(3));
    refused(rig.bare(), "list different cards");
    answer(&rig, "nvidia-smi -q -x", &nvidia_report(4)[..500]);
    refused(rig.bare(), "cannot read what `nvidia-smi -q -x` prints");
    std::fs::remove_file(rig.path("bin/nvidia-smi -q -x")).unwrap();
    refused(rig.bare(), "`nvidia-smi -q -x` failed");
    std::fs::remove_dir_all(rig.path("bin")).unwrap();
    refused(rig.bare(), "nothing was compared");
}

#[test]
fn intels_cards_are_matched_by_address_and_their_links_come_from_the_snapshot() {
    let rig = Rig::new();
    let gpus = [Gpu { tiles: 2, ..Gpu::new(0, 3) }, Gpu { tiles: 2, ..Gpu::new(1, 0) }];
    let describe = |id: usize, tiles: &str, gib: u64| {
        let properties = json!({
            "device_id": id, "pci_bdf_address": gpus[id].address, "drm_device": format!("/dev/dri/card{}", gpus[id].number),
            "number_of_tiles": tiles, "memory_physical_size_byte": (gib << 30).to_string(),
        });
        answer(&rig, &format!("xpu-smi discovery -d {id} -j"), properties.to_string());
    };
    for (id, gpu) in gpus.iter().enumerate() {
        gpu.plug(&rig.root());
        describe(id, "2", 98);
    }
    answer(
        &rig,
        "xpu-smi discovery -j",
        json!({"device_list": [{"device_id": 0}, {"device_id": 1}]}).to_string(),
    );
    answer(&rig, "xpu-smi topology -m", INTEL_MATRIX);
    let expect = |code, parts: &[&str]| {
        let (seen, output) = verify(&rig, &mut rig.command("source: intel, share: {sriov: 2}"));
        assert!(seen == code && parts.iter().all(|part| output.contains(part)), "{seen}: {output}");
    };
    expect(0, &["not compared: links: xpu-smi shows 1", "linkmap-sidecar --once"]);

    let snapshot = |lanes: u32| {
        let devices = [0, 1].map(|card| json!({"id": format!("gpu{card}"), "pci": pci_address(card)}));
        let links = json!([{"a": "gpu0", "b": "gpu1", "lanes": lanes}]);
        write(
            rig.path("features/.linkmap/intel.json"),
            json!({"version": 1, "devices": devices, "links": links}).to_string(),
        );
    };
    snapshot(16);
    assert_eq!(verify(&rig, &mut rig.bare()), (0, "intel (cards: 2; links: 1) agrees with xpu-smi\n".into()));
    answer(&rig, "xpu-smi topology -m", INTEL_MATRIX.replace("XL8", "SYS").replace("XL*", "SYS"));
    answer(&rig, "xpu-smi -v", "CLI:\n    Version: 2.0.0.20260601\n");
    expect(0, &["not compared: links: xpu-smi shows no Xe Links from version 2 on"]);
    answer(&rig, "xpu-smi -v", "CLI:\n    Version: 1.3.7.20260601\n    Level Zero Version: 2.1\n");
    expect(1, &["lanes between card3 and card0: linkmap has 16, and xpu-smi has 0"]);
    answer(&rig, "xpu-smi topology -m", INTEL_MATRIX);
    snapshot(8);
    describe(1, "1", 128);
    expect(
        1,
        &[
            "lanes between card3 and card0: linkmap has 8, and xpu-smi has 16",
            "card0 at 0000:29:00.0: tiles: linkmap has 2, and xpu-smi has 1",
            "memory in MiB: linkmap has 98304, and xpu-smi has 131072",
        ],
    );

    write(gpus[1].directory(&rig.root()).join("sriov_numvfs"), "1");
    gpus[1].plug_function(&rig.root(), 0, 7);
    expect(0, &["its virtual functions are offered in its place", "card7: xpu-smi does not list it"]);
    answer(&rig, "xpu-smi discovery -j", r#"{"error": "Level Zero Initialization Error"}"#);
    expect(1, &["Level Zero Initialization Error"]);
}

/// Makes amd-smi describe these cards and partitions, in the shapes of ROCm 7. `link` gives a pair's weight and bandwidth.
pub fn answer_as_amd_smi(rig: &Rig, gpus: &[(usize, usize)], link: impl Fn(usize, usize) -> (u32, String)) {
    let all = |describe: &dyn Fn(usize, usize, usize) -> Value| -> Value {
        gpus.iter().enumerate().map(|(gpu, &(card, index))| describe(gpu, card, index)).collect()
    };
    let list = all(&|gpu, card, index| {
        let bdf = amd::address(card).replace(".0", &format!(".{index}"));
        json!({"gpu": gpu, "bdf": bdf, "partition_id": index, "render": format!("renderD{}", 128 + 8 * card + index)})
    });
    let sizes = all(&|gpu, _, _| json!({"gpu": gpu, "vram": {"size": {"value": 65_520, "unit": "MB"}}}));
    let rows = all(&|gpu, a, _| {
        let links = all(&|other, b, _| match (other == gpu, link(a, b)) {
            (true, _) => {
                json!({"gpu": other, "weight": 0, "link_type": "SELF", "num_hops": 0, "bandwidth": "N/A"})
            }
            (false, (weight, bandwidth)) => {
                json!({"gpu": other, "weight": weight, "link_type": "XGMI", "num_hops": 1, "bandwidth": bandwidth})
            }
        });
        json!({"gpu": gpu, "links": links})
    });
    answer(rig, "amd-smi list -e --json", format!("WARNING: User is missing a group\n{list:#}\n"));
    answer(rig, "amd-smi static --vram --json", format!("{:#}", json!({"gpu_data": sizes})));
    answer(rig, "amd-smi topology --json", format!("{rows:#}"));
}

#[test]
fn amds_cards_need_no_config_and_only_a_weight_of_15_is_a_direct_link() {
    let rig = Rig::new();
    let machine = Machine::mi250x(&rig.root());
    let whole = (0..8).map(|card| (card, 0)).collect_vec();
    let link = |a, b| match machine.lanes(a, b) {
        0 => (30, "0-0".to_owned()),
        lanes => (15, format!("50000-{}", 50_000 * lanes)),
    };
    let run = || verify(&rig, &mut rig.bare());
    answer_as_amd_smi(&rig, &whole, link);
    assert_eq!(run(), (0, "amd (cards: 8; links: 12) agrees with amd-smi\n".into()));

    let (list, sizes, rows) =
        ("amd-smi list -e --json", "amd-smi static --vram --json", "amd-smi topology --json");
    for (command, from, to, code, said) in [
        (
            rows,
            "50000-100000",
            "50000-50000",
            1,
            "0000:c1:00.0 and 0000:c7:00.0: linkmap has 2, and amd-smi has 1",
        ),
        (rows, "\"weight\": 30", "\"weight\": 15", 1, "linkmap has 0, and amd-smi has a direct link"),
        (rows, "XGMI", "PCIE", 1, "linkmap has 4, and amd-smi has 0"),
        (rows, "50000-200000", "0-0", 0, "not compared: the lanes of some links: amd-smi gives no bandwidth"),
        (rows, "links", "weight", 1, "cannot read what `amd-smi topology --json` prints"),
        (sizes, "65520", "32768", 1, "memory in MiB: linkmap has 65520, and amd-smi has 32768"),
        (sizes, "65520", "\"N/A\"", 0, "memory: amd-smi gives none"),
        (list, "renderD136", "renderD129", 1, "and amd-smi has /dev/dri/renderD129"),
        (list, "0000:c2", "0000:d2", 1, "0000:d2:00.0: only amd-smi has it"),
    ] {
        let true_output = read(rig.path("bin").join(command));
        answer(&rig, command, true_output.replace(from, to));
        let (seen, output) = run();
        assert!(seen == code && output.contains(said), "{from}: {seen}: {output}");
        answer(&rig, command, true_output);
    }

    // Before ROCm 6.4 the tool lacks the flag, and says so with the exit code 0.
    let plain: Value = (0..8).map(|gpu| json!({"gpu": gpu, "bdf": amd::address(gpu)})).collect();
    answer(&rig, list, r#"{"error": "Parameter '-e' is invalid.", "code": -2}"#);
    answer(&rig, "amd-smi list --json", plain.to_string());
    let (code, output) = run();
    assert!(code == 0 && output.contains("device nodes: amd-smi names none"), "{output}");
}

#[test]
fn amds_partitioned_cards_and_the_memory_of_an_apu_are_no_difference() {
    let rig = Rig::new();
    let machine = Machine::mi300x(&rig.root(), &["SPX", "DPX", "SPX"]);
    write(machine.file(2, "device"), "0x1586\n");
    write(machine.file(2, "mem_info_gtt_total"), format!("{}\n", 100_u64 << 30));
    let link = |a, b| if a == 1 || b == 1 { (41, "0-0".into()) } else { (15, "64000-64000".into()) };
    answer_as_amd_smi(&rig, &[(0, 0), (1, 0), (1, 1), (2, 0)], link);
    let (code, output) = verify(&rig, &mut rig.command("source: amd, partitions: mixed"));
    assert!(code == 0 && output.starts_with("amd (cards: 2; links: 1) agrees"), "{output}");
    assert_contains(&output, "0000:c2:00.0: it is partitioned");
    assert_contains(&output, "0000:c3:00.0: memory: an APU");
}

/// Real output, where LINKMAP_SAMPLES has it: the fake NVML is wired as each sample should be read.
#[test]
fn pasted_matrices_of_nvidia_smi_agree_with_their_known_links() {
    let (rig, driver) = nvidia_node();
    for directory in linkmap_tests::sample_sets("pasted") {
        let cases = read_json(directory.join("expected.json"));
        for (name, case) in cases.as_object().unwrap().iter().filter(|(_, case)| case["tool"] == "nvidia-smi")
        {
            let count = case["devices"].as_u64().unwrap();
            let links: Option<Vec<(usize, usize, usize)>> =
                serde_json::from_value(case["links"].clone()).unwrap();
            let mut cards = vec!["ok".to_owned(); count as usize];
            // More ports than a card has are links through a switch.
            let is_switched =
                links.iter().flatten().filter(|link| link.0 == 0).map(|link| link.2).sum::<usize>() > 64;
            for &(a, b, lanes) in links.iter().flatten() {
                for (card, peer) in [(a, b), (b, a)] {
                    cards[card] = match is_switched {
                        true => format!("ok{}", " s".repeat(lanes)),
                        false => format!("{}{}", cards[card], format!(" {peer}").repeat(lanes)),
                    };
                }
            }
            driver.set(&cards.join("\n"));
            answer(&rig, "nvidia-smi -q -x", nvidia_report(count as u32));
            answer(&rig, "nvidia-smi topo -m", read(directory.join(name)));
            let (code, output) = verify(&rig, rig.bare().envs(driver.env()));
            let verdict = if links.is_some() { (0, "agrees with") } else { (1, "cannot read what") };
            assert!(code == verdict.0 && output.contains(verdict.1), "{name}: {output}");
        }
    }
}
