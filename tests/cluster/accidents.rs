//! Ordinary accidents on the real kubelet: replugs, faults, full disks, and pods that combine devices.

mod mixed;

use std::{path::PathBuf, process::Command, thread::sleep, time::Duration};

use linkmap_tests::{
    assert_contains,
    cluster::*,
    dra::*,
    http::{free_address, get},
    intel::Gpu,
    process::{Process, Signal, program, succeeds},
    read_json, usb,
    vendor::Driver,
    wait_for, wait_until, write,
};

use crate::{ACCEL, I915, make_node};

/// Makes a root with a sysfs of its own, and the cluster's /dev.
fn root() -> PathBuf {
    sh("mkdir -p $TESTBED_STATE/root/sys; ln -s /dev $TESTBED_STATE/root/dev");
    scratch("root")
}

/// Makes a template `id` for the device with this id.
fn template_for(id: &str) {
    let name = id.to_lowercase();
    let selector = format!("device.driver == 'linkmap' && device.attributes['linkmap'].id == '{id}'");
    create([class(&name, &selector), template(&name, any(&name, 1))]);
}

cluster_test!(after_a_hub_reset_each_restarted_container_gets_its_own_adapter);
fn after_a_hub_reset_each_restarted_container_gets_its_own_adapter() {
    let root = root();
    usb::plug(&root, 1, "zigbee", 0);
    usb::plug(&root, 2, "zwave", 1);
    let rule = "source: dev, api: dra, name: example.com/stick, match: '^z(igbee|wave)$'";
    let _plugin = Process::start(plugin(&[rule]).arg("--root").arg(&root));
    let names = ["zigbee", "zwave"];
    for name in names {
        template_for(name);
        create([pod_from_template(name, name)]);
    }
    let minors = || {
        names.map(|name| {
            Pod::wait_for(name, "Running").env("main");
            sh(&format!("kubectl exec {name} -- stat -c %T /dev/{name}")).trim().to_owned()
        })
    };
    assert_eq!(minors(), ["0", "1"]);

    usb::unplug(&root, 1, "zigbee", 0);
    usb::unplug(&root, 2, "zwave", 1);
    usb::plug(&root, 2, "zwave", 0);
    usb::plug(&root, 1, "zigbee", 1);
    names.into_iter().for_each(restart_container);
    assert_eq!(minors(), ["1", "0"]);
}

cluster_test!(an_adapters_serial_port_and_its_raw_node_have_one_holder);
fn an_adapters_serial_port_and_its_raw_node_have_one_holder() {
    let root = root();
    usb::plug(&root, 1, "modem", 0);
    let serial = "source: dev, name: example.com/serial, match: '^ttyUSB[0-9]+$'";
    let raw = "source: dev, name: example.com/ch340, groups: [{usb: [{vendor: '1a86', product: '7523'}]}]";
    let buses = "source: dev, name: example.com/buses, match: ^bus/usb$";
    let checked = succeeds(plugin(&[serial, buses]).arg("check").arg("--root").arg(&root));
    assert_contains(checked, "offers the directory /dev/bus/usb, and example.com/serial offers /dev/ttyUSB0");
    let process = Process::start(plugin(&[serial, raw]).arg("--root").arg(&root));
    create([pod("serial", "example.com/serial", 1), pod("raw", "example.com/ch340", 1)]);
    let holder = Pod::wait_for("serial", "Running");
    process.wait_for_log("the hardware of /dev/ttyUSB0 and /dev/bus/usb/001/001 would be offered twice");

    // The other rule comes first now, and then is the only one. Neither frees the adapter.
    for (at, rules) in [&[raw, serial][..], &[raw]].into_iter().enumerate() {
        plugin(rules);
        process.signal(Signal::HUP);
        wait_until(|| process.log().matches("reloaded the config").count() > at);
    }
    process.wait_for_log("which is the same hardware as");
    wait_for(|| real_node()["status"]["capacity"]["example.com/ch340"].take(), |count| count == "1");
    wait_for_allocatable("example.com/ch340", 0);
    assert_eq!(Pod::get("raw").phase(), "Pending");
    holder.assert_undisturbed();
}

cluster_test!(a_container_with_several_claims_or_resources_gets_all_of_them_or_is_refused);
fn a_container_with_several_claims_or_resources_gets_all_of_them_or_is_refused() {
    let (root, driver) = (root(), Driver::with("nvml", "", "ok\nok"));
    for gpu in (0..4).map(|at| Gpu { tiles: 2, ..Gpu::new(at, at) }) {
        gpu.write_sysfs(&root);
        gpu.write_dev("/".as_ref(), make_node);
    }
    let rules = [
        "source: intel, api: dra, unit: tile, name: example.com/claimed, only: [0, 1]",
        "source: intel, only: [2]",
        "source: intel, unit: tile, name: example.com/tile, only: [3]",
        "source: nvidia, api: dra",
    ];
    let _plugin = Process::start(plugin(&rules).arg("--root").arg(&root).envs(driver.env()));
    ["card0-tile0", "card0-tile1", "card1-tile1", "GPU-0", "GPU-1"].into_iter().for_each(template_for);
    create([
        with_second_claim(pod_from_template("tiles", "card0-tile0"), "card1-tile1"),
        with_second_claim(pod_from_template("gpus", "gpu-1"), "gpu-0"),
        pod_from_template("neighbour", "card0-tile1"),
    ]);
    let variable = |pod, container, name: &str| Pod::wait_for(pod, "Running").env(container)[name].clone();
    assert_eq!(variable("tiles", "main", "ZE_AFFINITY_MASK"), "0,3");
    assert_eq!(variable("neighbour", "main", "ZE_AFFINITY_MASK"), "1");
    assert_eq!(variable("gpus", "main", "NVIDIA_VISIBLE_DEVICES"), "GPU-0,GPU-1");

    let mut together = pod("together", I915, 1);
    together["spec"]["containers"][0]["resources"]["limits"]["example.com/tile"] = 1.into();
    create([together]);
    assert_contains(Pod::wait_for("together", "Failed").message(), "Ask for them in separate containers");
    let mut apart = pod("apart", I915, 1);
    apart["spec"]["containers"].as_array_mut().unwrap().push(container("other", "example.com/tile", 1));
    create([apart]);
    assert_eq!(variable("apart", "other", "ZE_AFFINITY_MASK"), "0");
}

cluster_test!(the_holders_of_faulty_and_withheld_cards_outlive_a_kubelet_that_waits_for_the_api_server);
fn the_holders_of_faulty_and_withheld_cards_outlive_a_kubelet_that_waits_for_the_api_server() {
    const OTHER: &str = "example.com/other";
    let (accel, other) = (cards(ACCEL, 1, 1), cards(OTHER, 1, 1));
    // By this clock, the plugin's own wait for the kubelet takes 2 s.
    let start = |other: &str| Process::start(plugin(&[&accel, other]).arg("--clock-speed=10"));
    let mut first = start(&other);
    create(
        [("faulty", ACCEL), ("withheld", OTHER)]
            .map(|(name, resource)| with_init_container(pod(name, resource, 1))),
    );
    let holders = ["faulty", "withheld"].map(|name| Pod::wait_for(name, "Running"));
    let file = scratch("example.com-accel");
    let mut topology = read_json(&file);
    topology["devices"][0]["healthy"] = false.into();
    write(file, topology.to_string());
    wait_for_allocatable(ACCEL, 0);

    let mut second = None;
    while_api_is_paused(|| {
        first.stop(Signal::KILL);
        sh("$TESTBED restart-kubelet");
        wait_until(|| std::os::unix::net::UnixStream::connect(format!("{PLUGINS}/kubelet.sock")).is_ok());
        let plugin = second.insert(start(&format!("{other}, api: dra")));
        plugin.wait_for_log(&format!("registered {OTHER}"));
        sleep(Duration::from_secs(8));
    });
    second.as_ref().unwrap().wait_for_log(&format!("{OTHER} is no longer offered"));
    [ACCEL, OTHER].into_iter().for_each(|resource| wait_for_allocatable(resource, 0));
    holders.iter().for_each(Pod::assert_undisturbed);
}

cluster_test!(a_node_that_cannot_store_a_claim_offers_nothing_until_it_can_and_is_then_cleaned_up);
fn a_node_that_cannot_store_a_claim_offers_nothing_until_it_can_and_is_then_cleaned_up() {
    sh(&format!(
        "mkdir -p {CDI}; for path in {FEATURES} {CDI}; do mount -t tmpfs -o size=4m none $path; done"
    ));
    let address = free_address();
    let mut process =
        Process::start(plugin(&[&format!("{}, api: dra", cards(ACCEL, 4, 1))]).args(["--listen", &address]));
    create([class_of("accel", ACCEL), template("one", any("accel", 1))]);
    for (name, directory, harm, mend) in [
        ("full", FEATURES, "! cat /dev/zero >.filler", "rm .filler"),
        ("no-specs", CDI, "! cat /dev/zero >.filler", "rm .filler"),
        ("read-only", CDI, "mount -o remount,ro .", "mount -o remount,rw ."),
    ] {
        wait_until(|| devices(&slice()).len() == 4);
        sh(&format!("cd {directory}; {harm}"));
        wait_for_slice("id", "");
        assert_contains(
            wait_for(|| get(&address, "/readyz"), |page| page.0 == 503).1,
            &format!("cannot write to {directory}"),
        );
        create([pod_from_template(name, "one")]);
        assert_eq!(wait_for(|| Pod::get(name), |pod| pod.message().contains("cannot allocate")).node(), "");

        sh(&format!("cd {directory}; {mend}"));
        Pod::wait_for(name, "Running");
        assert_eq!(get(&address, "/readyz").0, 200);
    }

    sh("kubectl delete pods --all");
    process.stop(Signal::TERM);
    let leftover = format!("/usr/local/vgpu/linkmap/{}", "0".repeat(32));
    sh(&format!("mkdir -p {leftover}; test ! -e {PLUGINS}/kubelet_internal_checkpoint"));
    succeeds(Command::new(program("linkmap-plugin")).arg("clean-up"));
    sh(&format!("test ! -e {leftover}"));
}
