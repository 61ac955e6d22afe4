use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use linkmap_tests::{assert_contains, read, wait_until, write};
use prost::Message;
use serde_json::json;

use crate::{ACCEL, Rig, check, faults, file_rule};

#[test]
fn replicas_spread_over_linked_cards_or_pack_one() {
    for (policy, ids, cards) in
        [("spread", "gpu2::0 gpu3::0", "gpu2,gpu3"), ("pack", "gpu0::0 gpu0::1", "gpu0")]
    {
        let rig = Rig::new();
        let _plugin = rig.start(&file_rule(&format!("share: {{replicas: 3, policy: {policy}}}")));
        assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), ids);
        rig.kubelet.expect_grant(ACCEL, ids, &format!("LINKMAP_EXAMPLE_COM_ACCEL={cards}"));
    }
}

#[test]
fn a_memory_share_sits_on_one_card() {
    let rig = Rig::new();
    rig.edit_topology(|topology| topology["devices"][3]["memory_mib"] = json!(null));
    assert_contains(
        check(&mut rig.command(&file_rule("share: {memory: 4Gi}")))["warnings"].to_string(),
        "gpu3 is skipped: its memory is unknown",
    );

    rig.edit_topology(|topology| topology["devices"][3]["memory_mib"] = json!(5120));
    let _plugin = rig.start(&file_rule("share: {memory: 4Gi}"));
    rig.kubelet.expect(ACCEL, "gpu0::0 gpu0::1 gpu1::0 gpu1::1 gpu2::0 gpu2::1 gpu3::0");
    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 1), "gpu3::0");
    rig.kubelet.expect_grant(
        ACCEL,
        "gpu1::0 gpu1::1",
        "LINKMAP_EXAMPLE_COM_ACCEL=gpu1 LINKMAP_EXAMPLE_COM_ACCEL_MIB=8192",
    );
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu0::0 gpu1::1").unwrap_err(), "span the cards gpu0,gpu1");
}

#[test]
fn a_memory_share_packs_unless_it_is_told_to_spread() {
    for (policy, id) in [("", "gpu0::1"), ("policy: pack", "gpu0::1"), ("policy: spread", "gpu1::0")] {
        let rig = Rig::new();
        let _plugin = rig.start(&file_rule(&format!("share: {{memory: 4Gi, {policy}}}")));
        assert_eq!(rig.kubelet.prefer(ACCEL, "gpu0::1 gpu1::0 gpu1::1 gpu2::1", "", 1), id);
    }
}

#[test]
fn a_list_that_the_kubelet_would_drop_is_a_fault() {
    let rig = Rig::new();
    rig.edit_topology(|topology| {
        (0..4).for_each(|card| topology["devices"][card]["memory_mib"] = json!(81920))
    });
    assert_contains(
        faults(&mut rig.command(&file_rule("share: {memory: 1Mi}"))),
        "the smallest unit that fits is 3Mi",
    );
}

#[test]
fn no_container_starts_without_its_runtime_or_its_pod() {
    for (limit, missing) in
        [("hami", "libvgpu.so"), ("split", "cambricon-split"), ("vcuda", "vdriver"), ("gemini", "libgemhook")]
    {
        let rig = Rig::new();
        // What a mount of a missing path leaves behind.
        std::fs::create_dir_all(rig.path("root/usr/local/vgpu/libvgpu.so")).unwrap();
        let plugin =
            rig.start(&file_rule(&format!("share: {{memory: 1Gi, limit: {limit}}}, assigned-by: linkmap")));
        assert_contains(rig.kubelet.allocate(ACCEL, "gpu0::0").unwrap_err(), missing);
        assert_contains(plugin.log(), "install that runtime");
        assert!(rig.kubelet.devices(ACCEL).split(' ').all(|id| id.starts_with('!')));
        if ["vcuda", "gemini"].contains(&limit) {
            rig.touch("/etc/kube-gpu/vdriver/nvidia/lib64/libcuda.so /kubeshare/library/libgemhook.so.1");
            wait_until(|| rig.kubelet.devices(ACCEL).starts_with("gpu0::0"));
            assert_contains(rig.kubelet.allocate(ACCEL, "gpu0::0").unwrap_err(), "needs to know the pod");
        }
    }
}

#[test]
fn hami_gets_a_fresh_directory_that_goes_with_its_container() {
    let rig = Rig::new();
    rig.touch("/usr/local/vgpu/libvgpu.so");
    let _plugin = rig.start(&file_rule("share: {memory: 512Mi, limit: hami, cores: 30}"));
    let grant = rig.kubelet.grant(ACCEL, "gpu0::0 gpu0::1 gpu0::2").join(" ");
    let name = grant.split_once("/linkmap/").unwrap().1.split_once('>').unwrap().0;
    assert_eq!(
        grant.replace(name, "X"),
        "CUDA_DEVICE_MEMORY_LIMIT_0=1536m CUDA_DEVICE_MEMORY_SHARED_CACHE=/usr/local/vgpu/X.cache CUDA_DEVICE_SM_LIMIT=30 \
         LINKMAP_EXAMPLE_COM_ACCEL=gpu0 LINKMAP_EXAMPLE_COM_ACCEL_MIB=1536 \
         mount-ro:/usr/local/vgpu/ld.so.preload>/etc/ld.so.preload mount-ro:/usr/local/vgpu/libvgpu.so \
         mount-rw:/tmp/vgpulock mount-rw:/usr/local/vgpu/linkmap/X>/usr/local/vgpu"
    );
    assert_eq!(read(rig.path("root/usr/local/vgpu/ld.so.preload")), "/usr/local/vgpu/libvgpu.so\n");
    let ended = rig.path("root/usr/local/vgpu/linkmap").join(name);
    assert_eq!(ended.metadata().unwrap().permissions().mode() & 0o777, 0o777);
    write(ended.join("x.cache"), "");

    let running = BASE64_STANDARD.encode(rig.kubelet.allocate(ACCEL, "gpu1::0").unwrap().encode_to_vec());
    let entry = json!({"PodUID": "u", "ContainerName": "c", "ResourceName": ACCEL, "DeviceIDs": {"-1": ["gpu1::0"]}, "AllocResp": running});
    write(
        rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": [entry]}}).to_string(),
    );
    wait_until(|| !ended.exists());
    assert_eq!(std::fs::read_dir(ended.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn hami_gets_the_plain_library_or_else_the_newest_version() {
    let (rig, library) = (Rig::new(), "/usr/local/vgpu/libvgpu.so");
    for empty_mount_point in ["", ".v9.0.0"] {
        std::fs::create_dir_all(rig.path(&format!("root{library}{empty_mount_point}"))).unwrap();
    }
    let _plugin = rig.start(&file_rule("share: {memory: 1Gi, limit: hami}"));
    let mounted = || {
        let mounts = rig.kubelet.allocate(ACCEL, "gpu0::0").unwrap().mounts;
        mounts.into_iter().find(|mount| mount.container_path == library).unwrap().host_path
    };
    for (installed, chosen) in [
        (".master", ".master"),
        (".v2.9.0", ".v2.9.0"),
        (".v2.10.0-rc1", ".v2.10.0-rc1"),
        (".v2.10.0", ".v2.10.0"),
        (".v2.5.1", ".v2.10.0"),
        (".v2.11.0.bak", ".v2.10.0"),
    ] {
        rig.touch(&format!("{library}{installed}"));
        wait_until(|| rig.kubelet.devices(ACCEL).starts_with("gpu0::0"));
        assert_eq!(mounted(), format!("{library}{chosen}"));
    }
    std::fs::remove_dir(rig.path(&format!("root{library}"))).unwrap();
    rig.touch(library);
    assert_eq!(mounted(), library);
}

#[test]
fn a_changed_unit_or_name_under_a_running_pod_is_warned_of() {
    let rig = Rig::new();
    let _plugin = rig.start(&file_rule("share: {memory: 1Gi}"));
    let grant = BASE64_STANDARD.encode(rig.kubelet.allocate(ACCEL, "gpu0::7").unwrap().encode_to_vec());
    let entry = json!({"PodUID": "u", "ContainerName": "c", "ResourceName": ACCEL, "DeviceIDs": {"0": ["gpu0::7"]}, "AllocResp": grant});
    write(
        rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": [entry]}}).to_string(),
    );

    let warnings = |rule: &str| check(&mut rig.command(rule))["warnings"].to_string();
    assert_eq!(warnings(&file_rule("share: {memory: 1Gi}")), "[]");
    assert_contains(warnings(&file_rule("share: {memory: 2Gi}")), "no longer offered");
    assert_contains(warnings(&file_rule("share: {memory: 256Mi}")), "units of another size");
    assert_contains(
        warnings("source: file, file: topology.json, name: a.b/whole"),
        "now offered as a.b/whole",
    );
}

#[test]
fn split_on_dev_names_each_nodes_own_slot_or_refuses_the_node() {
    let rig = Rig::new();
    rig.touch("/dev/cambricon_dev2 /dev/cambricon_dev11 /dev/cambricon_ipcm2 /dev/cambricon-split /usr/bin/smlu-containerd");
    std::os::unix::fs::symlink("cambricon_dev11", rig.path("root/dev/mlu0")).unwrap();
    let rule = |pattern: &str| {
        format!(
            "source: dev, name: {ACCEL}, match: '{pattern}', share: {{memory: 1Gi, card-memory: 2Gi, limit: split}}"
        )
    };
    for (pattern, node) in [("split", "cambricon-split"), ("n_.*2", "cambricon_ipcm2")] {
        assert_contains(
            faults(&mut rig.command(&rule(pattern))),
            &format!("cannot tell which card {node} is"),
        );
    }

    let _plugin = rig.start(&rule("dev2|mlu"));
    let slot = |id| rig.kubelet.allocate(ACCEL, id).unwrap().envs["CAMBRICON_SPLIT_VISIBLE_DEVICES"].clone();
    assert_eq!([slot("cambricon_dev2::1"), slot("mlu0::0")], ["2", "11"]);
}
