use std::process::Command;

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    process::{Process, Signal, program},
    read,
    vendor::Driver,
    wait_for, wait_for_text, wait_until, write,
    xpum::Node,
};

use crate::{ACCEL, I915, assert_has_the_wide_pair, make_node, root_with_intel_cards};

cluster_test!(a_pod_gets_the_wide_pair_and_outlives_restarts_kills_and_overlaps);
fn a_pod_gets_the_wide_pair_and_outlives_restarts_kills_and_overlaps() {
    let root = root_with_intel_cards();
    let _exporter = Exporter::on("127.0.0.1:29999", Reply::ok(Node::bridged_pairs().body()));
    let _sidecar =
        Process::start(Command::new(program("linkmap-sidecar")).args(["-v=2", "-startup-delay=0"]));
    let start = || {
        let plugin = Process::start(Command::new(program("linkmap-plugin")).arg("--root").arg(&root));
        plugin.wait_for_log("registered");
        plugin
    };
    let mut plugin = start();
    wait_for_text(format!("{FEATURES}/xpum-sidecar-labels.txt"), "intel.mesh-lanes=24");
    wait_for_allocatable(I915, 4);
    create([pod("pair", I915, 2)]);
    let pair = Pod::wait_for("pair", "Running");
    assert_has_the_wide_pair(&pair);

    let still_works = || {
        // Node status lags by a second, so only a new pod shows that the kubelet has the devices now.
        let mut probe = pod("probe", I915, 2);
        probe["spec"]["nodeName"] = NODE.into();
        create([probe]);
        let probe = Pod::wait_for("probe", "Running");
        assert_eq!(holdings()[probe.uid()], ["card3-0", "card4-0"]);
        sh("kubectl delete pod probe");
        wait_for_allocatable(I915, 4);
        pair.assert_undisturbed();
    };
    for _ in 0..3 {
        restart_kubelet(&plugin);
        // A kubelet frees the ids of ended pods only once it has heard from the API server.
        create([pod("plain", "cpu", 0)]);
        Pod::wait_for("plain", "Running");
        sh("kubectl delete pod plain --wait=false --force --grace-period=0");
        still_works();
    }

    plugin.stop(Signal::KILL);
    wait_for_allocatable(I915, 0);
    let mut older = start();
    still_works();

    let newer = start();
    older.stop(Signal::TERM);
    // The kubelet drops the newer plugin together with the older one.
    wait_until(|| newer.log().matches(" registered ").count() > 1);
    still_works();

    let registrations = newer.log().matches(" registered ").count();
    start().stop(Signal::TERM);
    wait_until(|| newer.log().matches(" registered ").count() > registrations);
    still_works();
}

cluster_test!(a_pod_opens_a_hot_plugged_node_and_a_directory_under_smarters_ids);
fn a_pod_opens_a_hot_plugged_node_and_a_directory_under_smarters_ids() {
    sh("mkdir -p /dev/snd/sub; mknod /dev/snd/sub/timer c 1 5");
    write(
        scratch("conf.yaml"),
        "- {devicematch: ^snd$, nummaxdevices: 20}\n- {devicematch: ^ttyUSB, nummaxdevices: 1}",
    );
    let plugin = Process::start(
        Command::new(program("linkmap-plugin"))
            .arg("-logtostderr=true")
            .arg("-config")
            .arg(scratch("conf.yaml")),
    );
    wait_for_allocatable("smarter-devices/snd", 20);

    let mut both = pod("both", "smarter-devices/snd", 1);
    both["spec"]["containers"][0]["resources"]["limits"]["smarter-devices/ttyUSB0"] = 1.into();
    create([both]);
    make_node("/dev/ttyUSB0".as_ref());
    let both = Pod::wait_for("both", "Running");
    assert_eq!(
        sh("kubectl exec both -- sh -c 'head -qc2 /dev/ttyUSB0 /dev/snd/sub/timer | wc -c'").trim(),
        "4"
    );
    assert!(holdings()[both.uid()].contains(&"\0".to_owned()));

    restart_kubelet(&plugin);
    sh("rm /dev/ttyUSB0");
    wait_for_allocatable("smarter-devices/ttyUSB0", 0);
    both.assert_undisturbed();
}

cluster_test!(free_mesh_size_follows_pods_and_expires_in_an_outage);
fn free_mesh_size_follows_pods_and_expires_in_an_outage() {
    let nfd = StandInNfd::start();
    let expect = |size| nfd.wait_for_fact("file.free-mesh-size", size);
    Relay::start();
    let plugin = Process::start(
        plugin(&[&cards(ACCEL, 2, 8)])
            .args(["--watch-pods", "--expiry=6"])
            .env("KUBECONFIG", Relay::kubeconfig()),
    );
    expect(Some("2"));
    let mut finishing = pod("finishing", ACCEL, 1);
    finishing["spec"]["restartPolicy"] = "Never".into();
    create([finishing]);
    expect(Some("1"));
    create([pod("deleted", ACCEL, 1)]);
    expect(Some("0"));
    Pod::wait_for("finishing", "Running").env("main");
    sh("kubectl exec finishing -- kill 1 || true");
    expect(Some("1"));
    sh("kubectl delete pod deleted");
    expect(Some("2"));

    Relay::signal("KILL");
    expect(None);
    plugin.wait_for_log("cannot watch pods");
    create([pod("during", ACCEL, 2)]);
    Pod::wait_for("during", "Running");
    Relay::start();
    expect(Some("0"));
}

cluster_test!(a_held_device_goes_to_no_other_pod_under_a_new_name_or_a_new_config);
fn a_held_device_goes_to_no_other_pod_under_a_new_name_or_a_new_config() {
    // The two nodes of one device number are one device.
    sh("cd /dev; mknod video0 c 81 0; mknod cam7 c 81 0; ln -s video0 cam0");
    let rule = |keys| format!("source: dev, name: {ACCEL}, match: '^cam[0-9]$', {keys}");
    let mut first = Process::start(&mut plugin(&[&rule("")]));
    wait_for_allocatable(ACCEL, 1);
    create([pod("holder", ACCEL, 1)]);
    let holder = Pod::wait_for("holder", "Running");

    first.stop(Signal::KILL);
    wait_for_allocatable(ACCEL, 0);
    sh("cd /dev; rm cam7; mv cam0 cam1");
    let second = Process::start(&mut plugin(&[&rule("")]));
    wait_for_allocatable(ACCEL, 1);
    // The scheduler would keep it waiting by the count alone.
    let intrude = |name| {
        let mut intruder = pod(name, ACCEL, 1);
        intruder["spec"]["nodeName"] = NODE.into();
        create([intruder]);
        Pod::wait_for(name, "Failed");
    };
    intrude("intruder");

    // This kubelet makes no cgroups for pods, so the plugin must ask it whether the holder is still there.
    plugin(&[&rule("share: {replicas: 3}")]);
    second.signal(Signal::HUP);
    wait_for_allocatable(ACCEL, 3);
    intrude("sharer");
    assert_contains(sh("kubectl get pod sharer -o jsonpath={.status.message}"), "holds the id \"cam7\"");
    holder.assert_undisturbed();

    // With no pod watch, the checkpoint still lists the holder.
    sh("kubectl delete pod holder");
    assert!(holdings().contains_key(holder.uid()));
    create([pod("next", ACCEL, 1)]);
    assert_eq!(Pod::wait_for("next", "Running").env("main")["LINKMAP_EXAMPLE_COM_ACCEL"], "cam1");
}

cluster_test!(a_mig_layout_changes_under_running_pods_and_no_card_gets_two_holders);
fn a_mig_layout_changes_under_running_pods_and_no_card_gets_two_holders() {
    const GPU: &str = "nvidia.com/gpu";
    for (strategy, halves) in [("single", GPU), ("mixed", "nvidia.com/mig-3g.24gb")] {
        let driver = Driver::with("nvml", "", "ok\nok");
        let rule = format!("source: nvidia, partitions: {strategy}");
        let plugin = Process::start(plugin(&[&rule]).arg("--watch-pods").envs(driver.env()));
        let run = |name: &str, resource: &str, size| {
            create([pod(name, resource, size)]);
            let pod = Pod::wait_for(name, "Running");
            (pod.env("main")["NVIDIA_VISIBLE_DEVICES"].clone(), pod)
        };
        wait_for_allocatable(GPU, 2);
        let (card, whole) = run("whole", GPU, 1);
        assert_eq!(card, "GPU-0");

        let halved = "mig instances=1:3g.24gb,2:3g.24gb";
        driver.set(&format!("{halved}\n{halved}"));
        wait_for(|| real_node()["status"]["capacity"][halves].clone(), |count| count == "4");
        wait_for_allocatable(halves, 2);
        let (instance, half) = run("half", halves, 1);
        assert_eq!(instance, "MIG-1-1-3g");
        whole.assert_undisturbed();
        sh("kubectl delete pod whole");
        wait_for_allocatable(halves, 4);

        driver.set("ok\nok");
        plugin.wait_for_log("Lest GPU-1 be double-booked");
        wait_for_allocatable(GPU, 1);
        half.assert_undisturbed();
        sh("kubectl delete pod half");
        wait_for_allocatable(GPU, 2);
        drop(plugin);
        wait_for_allocatable(GPU, 0);
    }
}

cluster_test!(a_cordons_cut_file_is_mended_and_the_card_stays_cordoned_after_a_restart);
fn a_cordons_cut_file_is_mended_and_the_card_stays_cordoned_after_a_restart() {
    let rule = cards(ACCEL, 2, 1);
    let mut first = Process::start(&mut plugin(&[&rule]));
    wait_for_allocatable(ACCEL, 2);
    sh(&format!("{} cordon gpu0", program("linkmap-plugin").display()));
    wait_for_allocatable(ACCEL, 1);

    let file = sh(&format!("ls {FEATURES}/.linkmap/cordons/*.json")).trim().to_owned();
    let stored = read(&file);
    sh(&format!("truncate --size {} {file}", stored.len() / 2));
    wait_for(|| read(&file), |now| *now == stored);

    first.stop(Signal::KILL);
    wait_for_allocatable(ACCEL, 0);
    let _second = Process::start(&mut plugin(&[&rule]));
    create([pod("first", ACCEL, 1)]);
    assert_eq!(Pod::wait_for("first", "Running").env("main")["LINKMAP_EXAMPLE_COM_ACCEL"], "gpu1");
    assert_eq!(real_node()["status"]["allocatable"][ACCEL], "1");
}
