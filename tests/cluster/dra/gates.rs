//! Shares, taints, health and unchanged pods, on clusters with and without their feature gates.

use super::*;

const GATES: &str =
    "DRAConsumableCapacity=true,DRADeviceTaints=true,DRAExtendedResource=true,ResourceHealthStatus=true";

/// Offers the bridged pairs whole, and two cards of 8 GiB and one of 1 GiB by memory.
fn start_with_shares() -> Process {
    install_topology("bridged-pairs", "accel", |_| {});
    let cards =
        [("a", 8), ("b", 8), ("small", 1)].map(|(id, gib)| json!({"id": id, "memory_mib": gib << 10}));
    write(scratch("memory"), json!({"version": 1, "devices": cards}).to_string());
    write("/usr/local/vgpu/libvgpu.so", "");
    create([class_of("memory", "example.com/memory")]);
    start(&[&rule("memory", "api: dra, share: {memory: 1Gi, limit: hami}"), &rule("accel", "api: dra")])
}

fn share(name: &str, memory: &str, count: usize) -> [Value; 2] {
    let mut devices = any("memory", count);
    devices["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": memory}});
    [claim(name, devices), pod_with_claim(name, name)]
}

fn make_unhealthy(card: usize) {
    install_topology("bridged-pairs", "accel", |topology| {
        topology["devices"][card]["healthy"] = false.into()
    });
}

/// Lists the health of a pod's devices. This kubelet shows it only if the pod calls the claim by its own name.
fn health_of(pod: &str) -> Value {
    let status = Pod::get(pod).0["status"]["containerStatuses"][0]["allocatedResourcesStatus"][0].take();
    status["resources"].as_array().into_iter().flatten().map(|card| card["health"].clone()).collect()
}

cluster_test!(without_the_gates_shares_are_refused_once_and_a_sick_card_leaves);
fn without_the_gates_shares_are_refused_once_and_a_sick_card_leaves() {
    let plugin = start_with_shares();
    wait_for_slice("id", "gpu2 gpu3 gpu0 gpu1");
    make_unhealthy(3);
    wait_for_slice("id", "gpu0 gpu1 gpu2");
    assert_eq!(
        slice()["spec"]["pool"]["generation"],
        2,
        "no slice was written with fields that would be dropped"
    );
    assert_eq!(plugin.log().matches("cannot offer example.com/memory: memory shares").count(), 1);
}

cluster_test!(
    a_name_that_a_device_plugin_has_offered_works_through_dra_after_the_manuals_steps,
    Gates(GATES)
);
fn a_name_that_a_device_plugin_has_offered_works_through_dra_after_the_manuals_steps() {
    install_topology("bridged-pairs", "accel", |_| {});
    let mut first = Process::start(&mut plugin(&[&rule("accel", "")]));
    wait_for_allocatable(ACCEL, 4);
    create([pod("counted", ACCEL, 2)]);
    assert_eq!(cards_of("counted"), "gpu2,gpu3");
    sh("kubectl delete pod counted");
    first.stop(Signal::TERM);

    let mut class = class_of("accel", ACCEL);
    class["spec"]["extendedResourceName"] = ACCEL.into();
    create([class]);
    let _second = start(&[&rule("accel", "api: dra")]);
    sh(&format!("$TESTBED stop-kubelet; rm {PLUGINS}/kubelet_internal_checkpoint"));
    let gone = json!({ACCEL: null});
    let patch = json!({"status": {"capacity": gone, "allocatable": gone}});
    sh(&format!("kubectl patch node {NODE} --subresource=status -p '{patch}'; $TESTBED restart-kubelet"));
    wait_for_slice("id", "gpu2 gpu3 gpu0 gpu1");
    create([pod("unchanged", ACCEL, 2)]);
    assert_eq!(cards_of("unchanged"), "gpu2,gpu3");
}

cluster_test!(with_the_gates_shares_unchanged_pods_taints_and_health_work, Gates(GATES));
fn with_the_gates_shares_unchanged_pods_taints_and_health_work() {
    let _plugin = start_with_shares();
    wait_for_slice("id", "gpu2 gpu3 gpu0 gpu1 a b small");
    let size_of = |name| {
        let env = Pod::wait_for(name, "Running").env("main");
        ["LINKMAP_EXAMPLE_COM_MEMORY", "CUDA_DEVICE_MEMORY_LIMIT_0"].map(|name| env[name].clone()).join(" ")
    };
    create(share("first", "4500Mi", 1));
    assert_eq!(size_of("first"), "a 5120m");
    wait_for_slice("id", "gpu2 gpu3 gpu0 gpu1 b a small");
    let [mut twice, _] = share("twice", "3Gi", 2);
    twice["metadata"]["name"] = "cards".into();
    create([twice, pod_with_claim("twice", "cards")]);
    assert_eq!(size_of("twice"), "b 6144m");
    wait_for(|| health_of("twice"), |health| *health == json!(["Healthy", "Healthy"]));
    create(share("second", "3Gi", 1));
    assert_eq!(size_of("second"), "a 3072m");
    assert_eq!(sh("kubectl exec second -- cat /etc/ld.so.preload"), "/usr/local/vgpu/libvgpu.so\n");
    assert_eq!(
        sh("kubectl exec second -- sh -c 'touch /usr/local/vgpu/cache; ! touch /etc/ld.so.preload 2>&-'"),
        ""
    );
    create(share("waiting", "5Gi", 1));
    wait_until_unschedulable("waiting");
    sh("kubectl delete pod first");
    assert_eq!(size_of("waiting"), "a 5120m");
    assert_eq!(sh("ls /usr/local/vgpu/linkmap | wc -l"), "3\n");

    let mut class = class_of("accel", ACCEL);
    class["spec"]["extendedResourceName"] = ACCEL.into();
    create([class, pod("unchanged", ACCEL, 2)]);
    assert_eq!(cards_of("unchanged"), "gpu2,gpu3");
    wait_for_slice("group2", "gpu0 gpu1");

    sh("kubectl delete pod twice; kubectl delete resourceclaim cards");
    create([claim("cards", linked("accel", 2)), pod_with_claim("watched", "cards")]);
    let watched = Pod::wait_for("watched", "Running");
    make_unhealthy(1);
    wait_for(|| ids_with(&slice(), "id"), |ids| ids.contains("!gpu1"));
    wait_for(|| health_of("watched"), |health| *health == json!(["Healthy", "Unhealthy"]));
    watched.assert_undisturbed();
    sh("kubectl delete pod watched");
    create([claim("two", any("accel", 2)), pod_with_claim("kept-off", "two")]);
    wait_until_unschedulable("kept-off");

    sh("kubectl delete pods --all");
    assert_eq!((spec_files().len(), sh("ls /usr/local/vgpu/linkmap")), (0, String::new()));
}
