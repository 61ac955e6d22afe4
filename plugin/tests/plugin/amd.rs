//! AMD's cards and partitions, from faked sysfs.

use std::{fs, path::Path};

use itertools::Itertools;
use linkmap_tests::{
    amd::{self, KFD_NODES, Machine, address},
    assert_contains,
    process::{Process, fails},
    read_json, sample_sets, wait_for, write,
};
use serde_json::{Value, json};

use crate::{Rig, check, holders::hold};

const GPU: &str = "amd.com/gpu";

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn addresses(cards: &[usize]) -> String {
    cards.iter().map(|&card| address(card)).join(" ")
}

#[test]
fn each_sample_gives_the_ids_nodes_and_resources_of_amds_plugin() {
    for samples in sample_sets("amd") {
        for (name, expected) in read_json(samples.join("expected.json")).as_object().unwrap() {
            let rig = Rig::new();
            amd::unpack(&read_json(samples.join(format!("{name}.json"))), &rig.root());
            let cards = list(&expected["cards"]);
            let devices = cards.iter().flat_map(|card| {
                list(&card["partitions"]).iter().map(move |partition| {
                    let paths = [
                        format!("/dev/dri/card{}", partition["card"]),
                        format!("/dev/dri/renderD{}", partition["render"]),
                    ];
                    let memory = if list(&card["partitions"]).len() > 1 { partition } else { card };
                    json!([[partition["id"]], paths, card["pci"], card["numa"], memory["memory_mib"], true])
                })
            });
            let devices = devices.collect_vec();
            let compare = |strategy: &str| {
                let checked = check(&mut rig.command(&format!("source: amd, partitions: {strategy}")));
                let resources = list(&checked["resources"]);
                let counts = resources.iter().map(|resource| {
                    (resource["name"].as_str().unwrap().into(), list(&resource["devices"]).len().into())
                });
                assert_eq!(Value::Object(counts.collect()), expected["amd_plugin"][strategy], "{name}");
                let found = resources.iter().flat_map(|resource| list(&resource["devices"]));
                let found = found.map(|device| {
                    json!(["ids", "paths", "pci", "numa", "memory_mib", "healthy"].map(|key| &device[key]))
                });
                assert_eq!(found.collect_vec(), devices, "{name}");
                assert_eq!(checked["warnings"], json!([]), "{name}");
            };
            ["single", "mixed"].into_iter().for_each(compare);
            amd::hide_kfd(&rig.root());
            if devices.len() == cards.len() {
                ["single", "mixed"].into_iter().for_each(compare);
            } else {
                assert_contains(fails(rig.command("source: amd").arg("check")), "needs to be privileged");
            }
        }
    }
}

#[test]
fn it_is_served_only_where_a_config_names_it_and_picks_by_width() {
    let rig = Rig::new();
    Machine::mi250x(&rig.root());
    assert_eq!(check(&mut rig.bare())["resources"], json!([]));

    let _plugin = rig.start("source: amd, model: '0x7408', except: [1]");
    assert_eq!(rig.kubelet.prefer(GPU, &addresses(&[0, 2, 3, 6]), "", 2), addresses(&[2, 3]));
    assert_eq!(rig.kubelet.prefer(GPU, &addresses(&[0, 2, 5, 6]), "", 2), addresses(&[0, 6]));
    rig.kubelet.expect_grant(GPU, &address(2), "rw:/dev/kfd rw:/dev/dri/card16 rw:/dev/dri/renderD144");
}

#[test]
fn health_follows_the_device_nodes_and_a_lost_card_keeps_its_number() {
    let rig = Rig::new();
    Machine::mi300x(&rig.root(), &["SPX", "DPX", "SPX"]);
    let _plugin = rig.start("source: amd, only: [0, 1]");
    let [first, second] = [0, 1].map(address);
    rig.kubelet.expect(GPU, &format!("{first} {second} amdgpu_xcp_7"));
    rig.unplug("dri/renderD137 dri/card0");
    rig.kubelet.expect(GPU, &format!("{first} {second} !amdgpu_xcp_7"));
    rig.touch("/dev/dri/renderD137");
    rig.unplug("kfd");
    rig.kubelet.expect(GPU, &format!("!{first} !{second} !amdgpu_xcp_7"));
    rig.touch("/dev/kfd");
    fs::remove_file(rig.root().join("sys/bus/pci/drivers/amdgpu").join(&second)).unwrap();
    rig.kubelet.expect(GPU, &format!("{first} !{second} !amdgpu_xcp_7"));
}

#[test]
fn odd_files_cost_only_their_card_and_check_gives_the_reason() {
    let remove: fn(&Path) = |path| fs::remove_dir_all(path).unwrap();
    let empty: fn(&Path) = |path| write(path, "");
    let garble: fn(&Path) = |path| write(path, b"0x\xff");
    let cut: fn(&Path) = |path| write(path, "41 4");
    for (file, damage, reason, cards, links) in [
        ("drm", remove, "is skipped: its drm directory has no render node", 2, 1),
        (
            "current_compute_partition",
            empty,
            "is skipped: cannot make sense of current_compute_partition",
            2,
            1,
        ),
        ("xgmi_num_hops", cut, "its links are unknown: cannot make sense of xgmi_num_hops", 3, 1),
        ("xgmi_num_links", empty, "xgmi_num_hops has 3 entries and xgmi_num_links has 0", 3, 1),
        ("xgmi_hive_info", remove, "its links are unknown: it has no xgmi_hive_info", 3, 1),
        ("mem_info_vram_total", garble, "cannot read mem_info_vram_total", 3, 3),
        ("ras/umc_err_count", empty, "ras/umc_err_count has no count", 3, 3),
    ] {
        let rig = Rig::new();
        let machine = Machine::mi300x(&rig.root(), &["SPX"; 3]);
        amd::hide_kfd(&rig.root());
        damage(&machine.file(1, file));
        let checked = check(&mut rig.command("source: amd"));
        let resource = &checked["resources"][0];
        assert_eq!((list(&resource["devices"]).len(), &resource["links"]), (cards, &links.into()), "{file}");
        let warning = list(&checked["warnings"]).iter().exactly_one().expect(file).to_string();
        assert_contains(&warning, &address(1));
        assert_contains(&warning, reason);
    }
}

#[test]
fn partitions_keep_to_few_cards_and_odd_nodes_cost_only_their_card() {
    let rig = Rig::new();
    Machine::mi300x(&rig.root(), &["QPX", "QPX", "DPX", "SPX"]);
    let platform = rig.root().join("sys/devices/platform");
    fs::rename(platform.join("amdgpu_xcp_8"), platform.join("amdgpu_xcp.8")).unwrap();
    let skipping = check(&mut rig.command("source: amd, partitions: skip"));
    assert_eq!(list(&skipping["resources"][0]["devices"]).len(), 1);
    assert_contains(
        check(&mut rig.command("source: amd"))["warnings"].to_string(),
        "qpx_nps1, dpx_nps1, whole cards",
    );

    let plugin = rig.start("source: amd, partitions: mixed");
    rig.kubelet.expect("amd.com/spx_nps1", &address(3));
    let (quarters, free) = (
        "amd.com/qpx_nps1",
        format!("{} amdgpu_xcp_0 amdgpu_xcp_1 amdgpu_xcp_2 amdgpu_xcp_8 amdgpu_xcp_9", address(0)),
    );
    assert_eq!(rig.kubelet.prefer(quarters, &free, "", 1), "amdgpu_xcp_8");
    assert_eq!(
        rig.kubelet.prefer(quarters, &free, "", 3),
        format!("{} amdgpu_xcp_0 amdgpu_xcp_1", address(0))
    );
    rig.kubelet.expect_grant(
        quarters,
        "amdgpu_xcp_8",
        "rw:/dev/kfd rw:/dev/dri/card10 rw:/dev/dri/renderD138",
    );
    assert_contains(rig.run("status"), &format!("0 used, 1 free  1 lane to {}\n", address(1)));
    rig.run(&format!("cordon {}", address(2)));
    rig.kubelet.expect("amd.com/dpx_nps1", &format!("!{} !amdgpu_xcp_14", address(2)));

    drop(plugin);
    fs::remove_dir_all(rig.path("features")).unwrap();
    write(
        rig.root().join(KFD_NODES).join("2/properties"),
        "simd_count 1\nlocation_id 49415\ndrm_render_minor 129\n",
    );
    let checked = check(&mut rig.command("source: amd, partitions: mixed"));
    assert_contains(checked["warnings"].to_string(), "partition 7 on renderD129");
    assert_eq!(
        list(&checked["resources"]).iter().map(|resource| list(&resource["devices"]).len()).collect_vec(),
        [2, 4, 1]
    );
}

#[test]
fn a_change_of_mode_is_followed_and_never_gives_a_card_to_two_holders() {
    let rig = Rig::new();
    let machine = Machine::mi300x(&rig.root(), &["SPX"]);
    let (plugin, card) = (Process::start(&mut rig.command("source: amd")), address(0));
    let expect_refusal = |id: &str, holder: &str| {
        let is_due = |answer: &Result<_, String>| answer.as_ref().is_err_and(|cause| cause.contains(holder));
        wait_for(|| rig.kubelet.allocate(GPU, id), is_due).unwrap_err();
    };
    hold(&rig, GPU, &card);
    machine.set_mode(0, "QPX");
    expect_refusal("amdgpu_xcp_2", "partitioned in another way");
    rig.checkpoint(&[]);
    wait_for(|| rig.kubelet.allocate(GPU, "amdgpu_xcp_2"), Result::is_ok).unwrap();
    hold(&rig, GPU, "amdgpu_xcp_2");

    // A mode that cannot be read says nothing new.
    write(machine.file(0, "current_compute_partition"), "UNKNOWN\n");
    plugin.wait_for_log("cannot make sense of current_compute_partition");
    assert_eq!(rig.kubelet.devices(GPU), format!("{card} amdgpu_xcp_0 amdgpu_xcp_1 amdgpu_xcp_2"));

    for (mode, ids) in [("DPX", format!("{card} amdgpu_xcp_0")), ("SPX", card.clone())] {
        machine.set_mode(0, mode);
        rig.kubelet.expect(GPU, &ids);
        ids.split(' ').for_each(|id| expect_refusal(id, "holds the id \"amdgpu_xcp_2\""));
    }
}

#[test]
fn a_partition_that_is_only_remembered_loses_its_nodes_when_the_driver_renumbers_the_cards() {
    let rig = Rig::new();
    let machine = Machine::mi300x(&rig.root(), &["DPX", "SPX"]);
    let _plugin = rig.start("source: amd");
    rig.kubelet.expect(GPU, &format!("{} {} amdgpu_xcp_0", address(0), address(1)));

    // The two cards swap their nodes, while KFD does not say where the partitions of the first are.
    amd::hide_kfd(&rig.root());
    let (first, second, aside) = (machine.file(0, "drm"), machine.file(1, "drm"), rig.path("aside"));
    for (from, to) in [(&first, &aside), (&second, &first), (&aside, &second)] {
        fs::rename(from, to).unwrap();
    }
    rig.kubelet.expect(GPU, &address(1));
    rig.kubelet.expect_grant(GPU, &address(1), "rw:/dev/kfd rw:/dev/dri/card0 rw:/dev/dri/renderD128");
}

#[test]
fn an_apu_has_the_larger_of_its_gtt_and_its_carve_out_and_a_discrete_card_its_vram() {
    let rig = Rig::new();
    let machine = Machine::mi300x(&rig.root(), &["SPX"]);
    for (id, vram_mib, share, ids) in [
        ("0x1586", 512, "", 112),
        ("0x1586", 512, "card-memory: 100Gi", 100),
        ("0x150e", 120 << 10, "", 120),
        ("0x9874", 1024, "", 112),
        ("0x744c", 24 << 10, "", 24),
    ] {
        write(machine.file(0, "device"), format!("{id}\n"));
        write(machine.file(0, "mem_info_vram_total"), format!("{}\n", (vram_mib as u64) << 20));
        write(machine.file(0, "mem_info_gtt_total"), format!("{}\n", 112_u64 << 30));
        let checked = check(&mut rig.command(&format!("source: amd, share: {{memory: 1Gi, {share}}}")));
        assert_eq!(list(&checked["resources"][0]["devices"][0]["ids"]).len(), ids, "{id} {share}");
        assert_eq!(checked["warnings"], json!([]));
    }
}
