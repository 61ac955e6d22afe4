//! Following a scheduler's choice. The tests play the scheduler.

use std::collections::{BTreeMap, BTreeSet};

use linkmap_tests::{
    assert_contains,
    cluster::*,
    process::{Process, Signal},
    vendor::Driver,
    wait_for, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, MEMORY};

const MEMORY_CARD: &str = "LINKMAP_EXAMPLE_COM_MEMORY";

fn memory_rule(count: u32, gib: u32) -> String {
    format!("{}, share: {{memory: 1Gi}}, assigned-by: linkmap", cards(MEMORY, count, gib))
}

fn bound(mut pod: Value) -> Value {
    pod["spec"]["nodeName"] = NODE.into();
    pod
}

/// `wanted` keeps the choice, since the plugin overwrites the real annotation with the truth.
fn assigned(mut pod: Value, cards: &str, assume_time: u32) -> Value {
    pod["metadata"]["annotations"] = json!({
        "wanted": cards, "linkmap/gpu-uuid": cards, "linkmap/gpu-assigned": "false", "linkmap/gpu-assume-time": assume_time.to_string(),
    });
    bound(pod)
}

fn init_container(name: &str, resource: &str, size: u32) -> Value {
    let mut container = container(name, resource, size);
    container["command"] = json!(["sh", "-c", "env; echo READY=1"]);
    container
}

fn is_served(pod: &Pod) -> bool {
    pod.phase() == "Running" && pod.annotation("linkmap/gpu-assigned") == "true"
}

cluster_test!(equal_pods_in_a_burst_each_see_their_annotated_card);
fn equal_pods_in_a_burst_each_see_their_annotated_card() {
    let _plugin = Process::start(&mut plugin(&[&memory_rule(8, 64)]));
    wait_for_allocatable(MEMORY, 512);
    let mut rng = fastrand::Rng::with_seed(12);
    let count = quick_or_full(12, 60);
    create(
        (0..count)
            .map(|n| assigned(pod(&format!("p{n}"), MEMORY, 2), &format!("gpu{}", rng.u8(..8)), 1000 - n)),
    );
    let pods = wait_for_pods(is_served);
    assert_eq!(pods.len(), count as usize);
    for pod in pods {
        assert_eq!(
            [&*pod.env("main")[MEMORY_CARD], pod.annotation("linkmap/gpu-uuid")],
            [pod.annotation("wanted"); 2],
            "{pod:?}"
        );
    }
}

cluster_test!(so_do_pods_with_several_and_init_containers_among_rejected_and_deleted_ones);
fn so_do_pods_with_several_and_init_containers_among_rejected_and_deleted_ones() {
    let whole = format!("{}, assigned-by: linkmap", cards(ACCEL, 6, 1));
    let _plugin = Process::start(&mut plugin(&[&memory_rule(8, 64), &whole]));
    wait_for_allocatable(MEMORY, 512);
    wait_for_allocatable(ACCEL, 6);

    let mut rng = fastrand::Rng::with_seed(13);
    let mut burst = |n: u32| {
        let mut pod = pod(&format!("p{n}"), MEMORY, 2);
        let mut sidecar = container("extra", MEMORY, 2);
        match n % 10 {
            0 => pod["spec"]["containers"].as_array_mut().unwrap().push(sidecar),
            1..=3 => pod["spec"]["initContainers"] = json!([init_container("extra", MEMORY, n % 10)]),
            4 => {
                pod["spec"]["initContainers"] = json!([init_container("extra", MEMORY, 2)]);
                pod["spec"]["containers"][0]["resources"] = json!({});
            }
            5 => {
                sidecar["restartPolicy"] = "Always".into();
                pod["spec"]["initContainers"] = json!([sidecar]);
            }
            6 => pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "1000"}),
            7 => pod["spec"]["nodeSelector"] = json!({"no": "such"}),
            _ => {}
        }
        assigned(pod, &format!("gpu{}", rng.u8(..8)), 1000 - n)
    };
    let half = quick_or_full(10, 30);
    create((0..half).map(&mut burst));
    let [forced, graceful] =
        [8, 9].map(|first| (first..half).step_by(10).map(|n| format!(" p{n}")).collect::<String>());
    let deleting = std::thread::spawn(move || {
        sh(&format!(
            "kubectl delete pod {forced} --force --grace-period=0 & kubectl delete pod {graceful}; wait"
        ))
    });
    create((half..2 * half).map(&mut burst));
    deleting.join().unwrap();

    let mut in_order = pod("in-order", ACCEL, 1);
    in_order["spec"]["containers"].as_array_mut().unwrap().push(container("extra", ACCEL, 2));
    create([assigned(in_order, "gpu5,gpu2,gpu0", 0)]);

    let is_rejected = |pod: &Pod| pod.name().ends_with(['6', '7']);
    let pods = wait_for_pods(|pod| if is_rejected(pod) { pod.phase() == "Failed" } else { is_served(pod) });
    assert_eq!(pods.len(), quick_or_full(19, 55));
    for pod in pods.iter().filter(|pod| !is_rejected(pod) && pod.name() != "in-order") {
        let containers = ["initContainers", "containers"]
            .into_iter()
            .flat_map(|kind| pod.0["spec"][kind].as_array().into_iter().flatten());
        for asker in containers.filter(|container| container["resources"]["limits"][MEMORY].is_string()) {
            assert_eq!(
                pod.env(asker["name"].as_str().unwrap())[MEMORY_CARD],
                pod.annotation("wanted"),
                "{pod:?}"
            );
        }
    }
    let in_order = Pod::get("in-order");
    assert_eq!(
        ["main", "extra"].map(|name| in_order.env(name)["LINKMAP_EXAMPLE_COM_ACCEL"].clone()),
        ["gpu5", "gpu0,gpu2"]
    );
    assert_eq!(in_order.annotation("linkmap/gpu-uuid"), "gpu5,gpu2,gpu0");
}

cluster_test!(churn_with_restarts_and_forged_cards_never_overbooks);
fn churn_with_restarts_and_forged_cards_never_overbooks() {
    let start = || {
        let plugin = Process::start(&mut plugin(&[&memory_rule(4, 8)]));
        plugin.wait_for_log("registered");
        plugin
    };
    let (mut plugin, mut rng, mut ever_ran) = (start(), fastrand::Rng::with_seed(14), BTreeSet::new());
    wait_for_allocatable(MEMORY, 32);
    let rounds = quick_or_full(4, 12);
    for round in 0..rounds {
        let leaving: Vec<_> = Pod::all()
            .iter()
            .filter(|pod| pod.phase() == "Failed" || rng.u8(..3) == 0)
            .map(|pod| pod.name().to_owned())
            .collect();
        if !leaving.is_empty() {
            sh(&format!("kubectl delete pod --wait=false {}", leaving.join(" ")));
        }
        create((0..5).map(|n| {
            let pod = pod(&format!("p{round}-{n}"), MEMORY, rng.u32(1..=4));
            rng.choice(["", "all", "gpu0", "gpu0", "gpu1,gpu2", "gpu3"])
                .filter(|cards| !cards.is_empty())
                .map_or(bound(pod.clone()), |cards| assigned(pod, cards, 0))
        }));
        match round % 4 {
            1 => {
                plugin.stop(Signal::KILL);
                plugin = start();
            }
            3 => restart_kubelet(&plugin),
            _ => {}
        }

        let is_leaving = |pod: &Pod| !pod.text("/metadata/deletionTimestamp").is_empty();
        let pods = wait_for_pods(|pod| !is_leaving(pod) && (pod.phase() == "Failed" || is_served(pod)));
        let (held, mut ids, mut mib) = (holdings(), BTreeSet::new(), BTreeMap::new());
        for pod in pods.iter().filter(|pod| pod.phase() == "Running") {
            let env = pod.env("main");
            let card = env[MEMORY_CARD].clone();
            assert_eq!(pod.annotation("linkmap/gpu-uuid"), card, "{pod:?}");
            assert!(
                held[pod.uid()].iter().all(|id| id.starts_with(&card) && ids.insert(id)),
                "{pod:?} {held:?}"
            );
            *mib.entry(card).or_insert(0) += env["LINKMAP_EXAMPLE_COM_MEMORY_MIB"].parse::<u32>().unwrap();
            ever_ran.insert(pod.uid().to_owned());
        }
        assert!(mib.values().all(|&mib| mib <= 8192), "{mib:?}");
    }
    assert!(ever_ran.len() >= quick_or_full(9, 25), "only {} of {} pods ran", ever_ran.len(), 5 * rounds);
}

fn vcuda_rule(settings: &str) -> String {
    write("/etc/kube-gpu/vdriver/nvidia/lib64/libcuda.so", "");
    sh("mknod /dev/nvidiactl c 1 5");
    format!(
        "{}, share: {{memory: 1Gi, limit: vcuda{settings}}}, assigned-by: doslab.io",
        cards("doslab.io/gpu-memory", 2, 8)
    )
}

cluster_test!(without_the_api_server_pods_are_admitted_except_under_vcuda);
fn without_the_api_server_pods_are_admitted_except_under_vcuda() {
    Relay::start();
    let plugin =
        Process::start(plugin(&[&memory_rule(2, 8), &vcuda_rule("")]).env("KUBECONFIG", Relay::kubeconfig()));
    wait_for_allocatable(MEMORY, 16);
    wait_for_allocatable("doslab.io/gpu-count", 2);

    // First it goes silent, which the plugin cannot know, and then it refuses.
    for (signal, name, cause) in [("STOP", "silent", "has not shown"), ("KILL", "refused", "watch is down")] {
        Relay::signal(signal);
        create([
            assigned(pod(name, MEMORY, 1), "gpu1", 0),
            bound(pod(&format!("{name}-vcuda"), "doslab.io/gpu-memory", 1)),
        ]);
        assert_eq!(Pod::wait_for(name, "Running").env("main")[MEMORY_CARD], "gpu0");
        assert_contains(Pod::wait_for(&format!("{name}-vcuda"), "Failed").message(), "needs to know the pod");
        plugin.wait_for_log(cause);
    }
    Relay::start();
    wait_for(|| Pod::get("silent"), |pod| is_served(pod) && pod.annotation("linkmap/gpu-uuid") == "gpu0");
    Relay::signal("STOP");
    // The probe times out on an open connection or on a new one, and the messages differ.
    let is_timeout = |line: &str| line.contains("cannot watch pods") && line.contains("deadline has elapsed");
    wait_for(|| plugin.log(), |log| log.lines().any(is_timeout));
}

cluster_test!(it_stands_in_for_kube_gpus_plugin);
fn it_stands_in_for_kube_gpus_plugin() {
    let rule = vcuda_rule(", wait-for-daemon: true");
    let mut first = Process::start(&mut plugin(&[&rule]));
    wait_for_allocatable("doslab.io/gpu-memory", 16);
    wait_for_allocatable("doslab.io/gpu-core", 200);

    let mut shared = bound(pod("shared", "doslab.io/gpu-memory", 3));
    shared["metadata"]["annotations"] =
        json!({"doslab.io/gpu-uuid": "gpu1", "doslab.io/gpu-assigned": "false"});
    create([shared]);
    let directory = std::path::Path::new("/etc/kube-gpu/vm").join(Pod::get("shared").uid());
    wait_until(|| directory.exists());
    assert!(!first.log().contains("gave"), "it waits for the daemon");
    write(directory.join("vcuda.config"), "from the daemon");
    sh("kubectl annotate pod shared doslab.io/vcuda=yes");

    let env = wait_for(
        || Pod::get("shared"),
        |pod| pod.phase() == "Running" && pod.annotation("doslab.io/gpu-assigned") == "true",
    )
    .env("main");
    let expected = "NVIDIA_VISIBLE_DEVICES=gpu1 DOSLAB_IO_GPU_UUID=gpu1 NVIDIA_DRIVER_CAPABILITIES=compute,utility POD_NAME=shared \
                    DOSLAB_IO_GPU_RESOURCE_USED_BY_POD=3 DOSLAB_IO_GPU_RESOURCE_USED_BY_CONTAINER=3 \
                    DOSLAB_IO_GPU_RESOURCE_TOTAL=16 LD_LIBRARY_PATH=/usr/local/nvidia/lib64";
    for (name, value) in expected.split(' ').filter_map(|pair| pair.split_once('=')) {
        assert_eq!(env[name], value);
    }
    let files = "cat /usr/local/nvidia/lib64/libcuda.so /etc/vcuda/vcuda.config; test -c /dev/nvidiactl";
    assert_eq!(sh(&format!("kubectl exec shared -- sh -ec '{files}'")), "from the daemon");

    first.stop(Signal::TERM);
    wait_for_allocatable("doslab.io/gpu-memory", 0);
    assert_eq!(real_node()["status"]["capacity"]["doslab.io/gpu-count"], "2");
    let second = Process::start(&mut plugin(&[&rule]));
    sh("kubectl delete pod shared");
    wait_until(|| !directory.exists());

    write(scratch("config.yaml"), format!("resources: [{{{}}}]", cards(ACCEL, 1, 1)));
    second.signal(Signal::HUP);
    for count in ["doslab.io/gpu-count", "doslab.io/gpu-core"] {
        wait_for_allocatable(count, 0);
        assert_eq!(real_node()["status"]["capacity"][count], "0");
    }
}

cluster_test!(under_cdi_kind_a_limit_adds_no_bare_uuid_either);
fn under_cdi_kind_a_limit_adds_no_bare_uuid_either() {
    vcuda_rule("");
    let device = json!({"name": "GPU-0", "containerEdits": {"env": ["FROM_THE_SPEC=GPU-0"]}});
    write(
        "/var/run/cdi/spec.json",
        json!({"cdiVersion": "0.5.0", "kind": "example.com/gpu", "devices": [device]}).to_string(),
    );
    let driver = Driver::with("nvml", "", "ok");
    let rule = "source: nvidia, cdi-kind: example.com/gpu, share: {memory: 1Gi, limit: vcuda}, assigned-by: doslab.io";
    let _plugin = Process::start(plugin(&[rule]).envs(driver.env()));
    wait_for_allocatable("doslab.io/gpu-count", 1);
    wait_for_allocatable("doslab.io/gpu-memory", 48);
    create([pod("shared", "doslab.io/gpu-memory", 1)]);
    let env = Pod::wait_for("shared", "Running").env("main");
    let names = ["FROM_THE_SPEC", "DOSLAB_IO_GPU_UUID", "NVIDIA_VISIBLE_DEVICES"];
    assert_eq!(names.map(|name| env.get(name).map(String::as_str)), [Some("GPU-0"), Some("GPU-0"), None]);
}

cluster_test!(a_hami_container_gets_its_library_and_a_directory_of_its_own);
fn a_hami_container_gets_its_library_and_a_directory_of_its_own() {
    write("/usr/local/vgpu/libvgpu.so", "library\n");
    let _plugin = Process::start(&mut plugin(&[&format!(
        "{}, share: {{memory: 1Gi, limit: hami}}",
        cards(MEMORY, 1, 8)
    )]));
    wait_for_allocatable(MEMORY, 8);
    let mut limited = pod("limited", MEMORY, 2);
    limited["spec"]["securityContext"] = json!({"runAsUser": 1000});
    create([limited]);
    assert_eq!(Pod::wait_for("limited", "Running").env("main")["CUDA_DEVICE_MEMORY_LIMIT_0"], "2048m");
    let script =
        "touch $CUDA_DEVICE_MEMORY_SHARED_CACHE; test -w /tmp/vgpulock; cat $(cat /etc/ld.so.preload)";
    assert_eq!(sh(&format!("kubectl exec limited -- sh -ec '{script}'")), "library\n");

    // This directory is the younger one. Once it has gone, the container's has outlasted a sweep that was due for it.
    let unused = std::path::Path::new("/usr/local/vgpu/linkmap").join("0".repeat(32));
    std::fs::create_dir(&unused).unwrap();
    wait_until(|| !unused.exists());
    sh("kubectl exec limited -- sh -c 'test -e $CUDA_DEVICE_MEMORY_SHARED_CACHE'");
    assert_eq!(sh("ls /usr/local/vgpu/linkmap/*/*.cache | wc -l"), "1\n");
}

cluster_test!(a_pod_whose_init_container_asks_for_less_still_gets_a_linked_pair);
fn a_pod_whose_init_container_asks_for_less_still_gets_a_linked_pair() {
    let rule = format!("{}, links: require, assigned-by: linkmap", cards(ACCEL, 4, 1));
    let _plugin = Process::start(&mut plugin(&[&rule]));
    wait_for_allocatable(ACCEL, 4);
    create([assigned(pod("busy", ACCEL, 1), "gpu1", 1)]);
    wait_for_pods(is_served);

    let mut growing = pod("growing", ACCEL, 2);
    growing["spec"]["initContainers"] = json!([init_container("init", ACCEL, 1)]);
    create([growing]);
    assert_eq!(Pod::wait_for("growing", "Running").env("main")["LINKMAP_EXAMPLE_COM_ACCEL"], "gpu2,gpu3");
}
