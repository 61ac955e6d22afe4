use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use linkmap_tests::{
    PATIENCE, assert_contains,
    cluster::*,
    http::request,
    process::{Process, Signal},
    read, sample_sets,
    scheduler_rate::delete_pods,
    wait_for, wait_for_text, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, MEMORY};

pub fn managed_memory(count: u32, gib: u32, limit: &str) -> String {
    format!("{}, share: {{memory: 1Gi, limit: {limit}}}, assigned-by: linkmap", cards(MEMORY, count, gib))
}

pub fn annotated(mut pod: Value, annotations: Value) -> Value {
    pod["metadata"]["annotations"] = annotations;
    pod
}

#[track_caller]
pub fn stays_pending(name: &str, reason: &str) {
    let pod = wait_for(|| Pod::get(name), |pod| pod.message().contains(reason));
    assert_eq!((pod.phase(), pod.node()), ("Pending", ""));
}

/// A node that exists only in the API, with cards of 1 MiB units.
pub fn fake_memory_node(name: &str, cards: &[(&str, u32)]) -> Value {
    let listed: Value = cards.iter().map(|(id, units)| json!({"id": id, "units": units})).collect();
    let offer = json!({"version": 1, "expires": "2999-01-01T00:00:00Z", "resources": [{"name": MEMORY, "policy": "one-card", "unit_mib": 1, "cards": listed}]});
    annotated(
        fake_node(name, MEMORY, cards.iter().map(|card| card.1).sum()),
        json!({"linkmap/topology": offer.to_string()}),
    )
}

/// The error, or nothing.
fn bind(manager: &str, pod: &Pod, node: &str) -> String {
    let body = json!({"PodName": pod.name(), "PodNamespace": "default", "PodUID": pod.uid(), "Node": node});
    let reply: Value =
        serde_json::from_str(&request(manager, "POST", "/bind", &body.to_string()).unwrap().1).unwrap();
    reply["Error"].as_str().unwrap().to_owned()
}

fn unscheduled(mut pod: Value) -> Value {
    pod["spec"]["schedulerName"] = "nobody".into();
    pod
}

cluster_test!(what_fits_no_card_or_no_linked_set_waits_until_it_does);
fn what_fits_no_card_or_no_linked_set_waits_until_it_does() {
    let _plugin = Process::start(&mut plugin(&[
        &managed_memory(2, 8, "none"),
        &format!("{}, assigned-by: linkmap", cards(ACCEL, 4, 1)),
    ]));
    Relay::start();
    let _manager = manager_through(&Relay::kubeconfig(), &[]);
    configure_scheduler(json!({"extenders": extenders(false), "podMaxBackoffSeconds": 1}));
    sh("$TESTBED restart-scheduler $TESTBED_STATE/scheduler.json -v=3");
    create([annotated(fake_node("malformed", MEMORY, 99), json!({"linkmap/topology": "{"}))]);
    wait_for_allocatable(MEMORY, 16);

    create(["a", "b", "c"].map(|name| pod(name, MEMORY, 5)));
    let pods = wait_for(Pod::all, |pods| pods.iter().filter(|pod| pod.phase() == "Running").count() == 2);
    let [running, waiting] =
        ["Running", "Pending"].map(|phase| pods.iter().find(|pod| pod.phase() == phase).unwrap());
    stays_pending(waiting.name(), "1 no single card has 5 of example.com/memory (5120 MiB) free");
    // The scheduler's own retry comes before the manager has seen the pod go.
    Relay::signal("STOP");
    sh(&format!("kubectl delete pod {}", running.name()));
    wait_for(
        || log_of("kube-scheduler"),
        |log| {
            log.split_once("Delete event for scheduled pod")
                .is_some_and(|(_, later)| later.contains("Unable to schedule pod"))
        },
    );
    Relay::signal("CONT");
    assert_eq!(
        Pod::wait_for(waiting.name(), "Running").env("main")["LINKMAP_EXAMPLE_COM_MEMORY"],
        running.annotation("linkmap/gpu-uuid")
    );

    let mut splitter = annotated(pod("splitter", ACCEL, 2), json!({"linkmap/gpu-uuid": "gpu0,gpu2"}));
    splitter["spec"]["nodeName"] = NODE.into();
    create([splitter, annotated(pod("linked", ACCEL, 2), json!({"linkmap/links": "require"}))]);
    stays_pending("linked", "links connect no 2 of the free example.com/accel");
    sh("kubectl delete pod splitter");
    assert_eq!(Pod::wait_for("linked", "Running").env("main")["LINKMAP_EXAMPLE_COM_ACCEL"], "gpu0,gpu1");
}

cluster_test!(in_a_burst_no_pod_gets_a_narrow_pair_while_a_wider_one_is_free, ControlPlane);
fn in_a_burst_no_pod_gets_a_narrow_pair_while_a_wider_one_is_free() {
    let pairs = json!([[0, 1, 24], [2, 3, 4]]);
    let mesh: Value = (0..4).flat_map(|b| (0..b).map(move |a| json!([a, b, 16]))).collect();
    let node = |(name, links): (&str, &Value)| {
        let cards: Value = (0..4).map(|card| json!({"id": format!("gpu{card}"), "units": 1})).collect();
        let offer = json!({"version": 1, "expires": "2999-01-01T00:00:00Z", "resources": [{"name": ACCEL, "policy": "spread", "cards": cards, "links": links}]});
        annotated(fake_node(name, ACCEL, 4), json!({"linkmap/topology": offer.to_string()}))
    };
    create([("pairs0", &pairs), ("pairs1", &pairs), ("mesh0", &mesh), ("mesh1", &mesh)].map(node));
    let _manager = manager(&[]);
    configure_scheduler(
        json!({"extenders": extenders(true), "clientConnection": {"qps": 1000, "burst": 1000}}),
    );

    for round in 0..quick_or_full(6, 30) {
        // The pods pile up while the scheduler is stopped, and then come one right after another.
        let size = [4, 6][round % 2];
        sh("kill -STOP $(<$TESTBED_STATE/kube-scheduler.pid)");
        create((0..size).map(|number| pod(&format!("p{round}-{number}"), ACCEL, 2)));
        sh("kill -CONT $(<$TESTBED_STATE/kube-scheduler.pid)");
        let pods = wait_for(Pod::all, |pods| pods.iter().all(|pod| !pod.node().is_empty()));
        let on_pairs = pods.iter().filter(|pod| pod.node().starts_with("pairs"));
        let cards: Vec<_> = on_pairs.map(|pod| pod.annotation("linkmap/gpu-uuid")).collect();
        assert_eq!(cards, ["gpu0,gpu1"; 2], "{pods:?}");
        delete_pods();
    }
}

cluster_test!(a_burst_of_mixed_shares_survives_a_killed_manager);
fn a_burst_of_mixed_shares_survives_a_killed_manager() {
    let burst = Burst::new(15);
    let _plugin = Process::start(&mut plugin(&[&managed_memory(burst.cards, 10, "none")]));
    let mut first = manager(&[]);
    configure_scheduler(json!({"extenders": extenders(true)}));
    wait_for_allocatable(MEMORY, 10 * burst.cards);

    burst.create(
        |name, gib| pod(name, MEMORY, gib),
        || {
            wait_until(|| first.log().matches(" bound ").count() >= quick_or_full(3, 15));
            first.stop(Signal::KILL);
        },
    );
    let second = manager(&[]);

    assert_burst_fills_cards_of_10_gib(burst.least_gib);
    assert!(second.log().contains(" bound "), "the kill came too late to test anything");
}

/// Shares of cards of 10 GiB. They are slightly more than fits, so that the last ones meet cards that are nearly full.
pub struct Burst {
    pub cards: u32,
    /// The memory that must be in use in the end.
    pub least_gib: u32,
    /// Each pod's GiB.
    sizes: Vec<u32>,
    /// The number of pods that come only after the fault. A short burst could otherwise be over before it.
    late: usize,
}

impl Burst {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let random = (0..60).map(|_| rng.choice([1, 2, 3, 3, 6]).unwrap()).collect();
        quick_or_full(
            Self { cards: 3, least_gib: 24, sizes: vec![3, 6, 1, 2, 3, 3, 2, 3, 3, 2, 1, 3], late: 4 },
            Self { cards: 16, least_gib: 130, sizes: random, late: 0 },
        )
    }

    /// Creates the pods, each from its name and size, and meanwhile runs `fault`.
    pub fn create(&self, make_pod: impl Fn(&str, u32) -> Value, fault: impl FnOnce()) {
        let mut pods: Vec<_> =
            self.sizes.iter().enumerate().map(|(n, &gib)| make_pod(&format!("p{n}"), gib)).collect();
        let late = pods.split_off(pods.len() - self.late);
        let creating = std::thread::spawn(|| create(pods));
        fault();
        creating.join().unwrap();
        if !late.is_empty() {
            create(late);
        }
    }
}

/// Waits until each pod runs or has no room. None may fail, and no card may be overbooked.
#[track_caller]
pub fn assert_burst_fills_cards_of_10_gib(least_gib: u32) {
    let has_no_room =
        |pod: &Pod| ["no single card", "Insufficient"].iter().any(|reason| pod.message().contains(reason));
    let pods = wait_for_pods(|pod| pod.phase() != "Pending" || has_no_room(pod));
    let mut used = BTreeMap::new();
    for pod in pods.iter().filter(|pod| pod.phase() != "Pending") {
        assert_eq!(pod.phase(), "Running", "{pod:?}");
        let env = pod.env("main");
        assert_eq!(env["LINKMAP_EXAMPLE_COM_MEMORY"], pod.annotation("linkmap/gpu-uuid"));
        *used.entry(env["LINKMAP_EXAMPLE_COM_MEMORY"].clone()).or_insert(0) +=
            env["LINKMAP_EXAMPLE_COM_MEMORY_MIB"].parse::<u32>().unwrap() >> 10;
    }
    assert!(used.values().all(|&gib| gib <= 10) && used.values().sum::<u32>() >= least_gib, "{used:?}");
}

cluster_test!(a_waiting_pod_is_not_bound_while_its_node_registers_again_nor_kept_waiting_by_odd_pods);
fn a_waiting_pod_is_not_bound_while_its_node_registers_again_nor_kept_waiting_by_odd_pods() {
    let mut odd = unscheduled(pod("odd", "cpu", 0));
    let deep = (0..130).fold(json!({}), |inner, _| json!({"f:a": inner}));
    odd["spec"]["nodeName"] = NODE.into();
    let entry = json!({"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "time": "9999-12-31T23:59:59Z", "fieldsV1": deep});
    odd["metadata"]["managedFields"] = json!([entry]);
    let claim =
        json!({"linkmap/gpu-node": NODE, "linkmap/gpu-uuid": "gpu0,gpu1", "linkmap/gpu-assume-time": "1"});
    let mut gated = annotated(pod("gated", MEMORY, 8), claim);
    gated["spec"]["schedulingGates"] = json!([{"name": "closed"}]);
    create([odd, gated]);
    assert_contains(sh("kubectl get pod odd -o json --show-managed-fields"), "9999-12-31");

    let plugin = Process::start(&mut plugin(&[&managed_memory(2, 8, "none")]));
    let _manager = manager(&[]);
    configure_scheduler(json!({"extenders": extenders(true), "podMaxBackoffSeconds": 1}));
    wait_for_allocatable(MEMORY, 16);
    create([pod("fits", MEMORY, 5), pod("large", MEMORY, 9)]);
    wait_for(|| Pod::get("fits"), |pod| pod.annotation("linkmap/gpu-assigned") == "true");
    stays_pending("large", "no single card has 9");

    // While the kubelet runs on, the plugin does not notice for up to a minute.
    let node = real_node();
    sh("kubectl delete node node1");
    create([
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}, "status": node["status"]}),
    ]);
    stays_pending("large", "has yet to publish example.com/memory");

    sh("kubectl delete node node1");
    restart_kubelet(&plugin);
    // The scheduler may last have asked before the node had its annotation, and retries only a pod that has changed.
    let retried = || sh("kubectl annotate pod large --overwrite try=$(date +%s%N) -o jsonpath={.status}");
    wait_for(retried, |status| status.contains("no single card has 9"));
    stays_pending("large", "no single card has 9");
    assert!(!plugin.log().contains("cannot watch"), "{}", plugin.log());
}

cluster_test!(two_managers_never_both_hand_out_a_card_and_a_failed_bind_frees_it, ControlPlane);
fn two_managers_never_both_hand_out_a_card_and_a_failed_bind_frees_it() {
    let addresses = [EXTENDER, "127.0.0.1:8889"];
    create((0..10).map(|n| fake_memory_node(&format!("fake{n}"), &[("a", 8), ("b", 8)])));
    create([fake_memory_node("lone", &[("a", 8)])]);
    create((0..60).map(|n| unscheduled(pod(&format!("p{n}"), MEMORY, 5))));
    let _managers = addresses.map(|address| manager(&["--extender-listen", address]));

    std::thread::scope(|scope| {
        for (n, pod) in Pod::all().into_iter().enumerate() {
            scope.spawn(move || bind(addresses[n % 2], &pod, &format!("fake{}", n / 6)));
        }
    });
    let (bound, left): (Vec<_>, Vec<_>) = Pod::all().into_iter().partition(|pod| !pod.node().is_empty());
    let cards: std::collections::BTreeSet<_> =
        bound.iter().map(|pod| (pod.node(), pod.annotation("linkmap/gpu-uuid"))).collect();
    assert!(cards.len() == bound.len() && bound.len() >= 10, "{bound:#?}");
    assert!(left.iter().all(|pod| pod.annotation("linkmap/gpu-node").is_empty()), "{left:#?}");

    // The API server lets a gated pod be annotated, but not bound.
    let mut gated = unscheduled(pod("gated", MEMORY, 8));
    gated["spec"]["schedulingGates"] = json!([{"name": "closed"}]);
    create([gated]);
    assert_contains(bind(EXTENDER, &Pod::get("gated"), "lone"), "cannot be fulfilled");
    assert_eq!(bind(EXTENDER, &left[0], "lone"), "");
}

/// A running pod of kube-system, whose address is that of this process.
fn node_daemon(name: &str, node: &str) {
    start_node_daemon(name, node);
    report_address(name);
}

fn start_node_daemon(name: &str, node: &str) {
    let mut daemon = pod(name, "cpu", 0);
    daemon["metadata"]["namespace"] = "kube-system".into();
    daemon["spec"]["nodeName"] = node.into();
    daemon["spec"]["hostNetwork"] = true.into();
    create([daemon]);
}

fn report_address(name: &str) {
    sh(&format!(
        r#"kubectl -n kube-system patch pod {name} --subresource=status -p '{{"status": {{"podIP": "{NODE_IP}", "podIPs": [{{"ip": "{NODE_IP}"}}]}}}}'"#
    ));
}

/// Counts the API server's answers to requests for one pod.
fn reads_of_pods() -> u32 {
    let parts = ["apiserver_request_total{", r#"resource="pods""#, r#"subresource="""#, r#"verb="GET""#];
    let metrics = api_text("/metrics");
    let lines = metrics.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u32>().unwrap()).sum()
}

fn connect(host: &str, lines: &str) -> TcpStream {
    let mut stream = TcpStream::connect((host, 9797)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = stream.write_all(lines.as_bytes());
    stream
}

cluster_test!(a_time_share_reaches_the_nodes_files_whatever_other_clients_do);
fn a_time_share_reaches_the_nodes_files_whatever_other_clients_do() {
    write("/kubeshare/library/libgemhook.so.1", "");
    node_daemon("plugin", NODE);
    create([fake_memory_node("deaf", &[("gpu0", 1)])]);
    node_daemon("deaf", "deaf");
    let mut first = manager(&["--kubeshare-listen", ":9797"]);
    let _plugin = Process::start(
        plugin(&[&managed_memory(1, 8, "gemini")])
            .args(["--manager", &format!("{NODE_IP}:9797")])
            .env("POD_NAME", "plugin"),
    );
    configure_scheduler(json!({"extenders": extenders(true)}));
    let (config, ports) = ("/kubeshare/scheduler/config/gpu0", "/kubeshare/scheduler/podmanagerport/gpu0");
    wait_for_text(config, "0\n");
    wait_for(
        || real_node()["metadata"]["annotations"].clone(),
        |all| all["kubeshare/gpu_info"] == "gpu0:8192,",
    );

    let _deaf = connect(NODE_IP, "hostname:deaf\ngpu0:1,\nheartbeat!\n");
    let _mute = connect(NODE_IP, "");
    let huge = "x".repeat(1 << 20);
    for (host, lines) in [
        (NODE_IP, "\0\u{7f}garbage\n"),
        (NODE_IP, &huge),
        (NODE_IP, "hostname::\n"),
        (NODE_IP, "hostname:stranger\ngpu0:1,\n"),
        (NODE_IP, "hostname:plugin\nno colon,\n"),
        (NODE_IP, "hostname:plugin\ngpu0:16"),
        ("127.0.0.1", "hostname:plugin\ngpu0:1,\n"),
    ] {
        let mut reply = Vec::new();
        let mut stream = connect(host, lines);
        let _ = stream.shutdown(std::net::Shutdown::Write);
        let is_closed = stream
            .read_to_end(&mut reply)
            .err()
            .is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset);
        assert!(is_closed && reply.is_empty());
    }

    let timed = |name, request: &str| {
        annotated(
            pod(name, MEMORY, 2),
            json!({"kubeshare/gpu_request": request, "kubeshare/gpu_limit": "0.9"}),
        )
    };
    create([timed("first", "0.6")]);
    let env = Pod::wait_for("first", "Running").env("main");
    let names = ["POD_NAME", "POD_MANAGER_IP", "POD_MANAGER_PORT", "NVIDIA_VISIBLE_DEVICES", "LD_PRELOAD"];
    assert_eq!(
        names.map(|name| &env[name]),
        ["default/first", NODE_IP, "50051", "gpu0", "/kubeshare/library/libgemhook.so.1"]
    );
    assert_eq!(
        [read(config), read(ports)],
        ["1\ndefault/first 0.600000 0.900000 2147483648\n", "1\ndefault/first 50051\n"]
    );
    assert_eq!(real_node()["metadata"]["annotations"]["kubeshare/gpu_info"], "gpu0:8192,");

    first.stop(Signal::KILL);
    let _second = manager(&["--kubeshare-listen", ":9797"]);
    create([timed("second", "0.4"), timed("invalid", "half")]);
    wait_for_text(ports, "2\ndefault/first 50051\ndefault/second 50052\n");
    stays_pending("invalid", "kubeshare/gpu_request must be a number from 0 to 1");
    create([timed("third", "0.1")]);
    stays_pending("third", "has 0.1 of its time free");
    sh("kubectl delete pod third invalid first second");
    wait_until(|| [read(config), read(ports)] == ["0\n", "0\n"]);

    // With "default/" this name has 48 bytes, and its pod comes past the manager.
    let name = "p".repeat(40);
    let mut long = annotated(pod(&name, MEMORY, 1), json!({"linkmap/gpu-port": "50100"}));
    long["spec"]["nodeName"] = NODE.into();
    create([long]);
    assert_contains(Pod::wait_for(&name, "Failed").message(), "at most 47 bytes");
}

cluster_test!(
    a_client_may_connect_before_its_pod_has_an_address_and_a_share_waits_for_its_card_to_be_listed,
    ControlPlane
);
fn a_client_may_connect_before_its_pod_has_an_address_and_a_share_waits_for_its_card_to_be_listed() {
    let _manager = manager(&["--kubeshare-listen", ":9797"]);
    configure_scheduler(json!({"extenders": extenders(true)}));
    create([fake_memory_node("fake", &[("a", 8), ("b", 8)])]);
    start_node_daemon("client", "fake");
    let reads_before = reads_of_pods();
    let mut early = BufReader::new(connect(NODE_IP, "hostname:client\nc:1,,d:1,\nheartbeat!\n")).lines();
    wait_for(reads_of_pods, |&reads| reads > reads_before);
    report_address("client");
    assert_eq!(early.next().unwrap().unwrap(), "c::");

    let time = json!({"kubeshare/gpu_request": "0.5", "kubeshare/gpu_limit": "1"});
    create([annotated(pod("timed", MEMORY, 1), time)]);
    stays_pending("timed", "among those that the node listed for time shares");
    let later = BufReader::new(connect(NODE_IP, "hostname:client\nb:8,\nheartbeat!\n")).lines();
    assert_eq!(
        later.take(2).map(Result::unwrap).collect::<Vec<_>>(),
        ["b::", "b:default/timed 0.500000 1.000000 1048576,:default/timed 50051,"]
    );
}

cluster_test!(the_managers_side_of_a_transcript_is_reproduced_byte_for_byte, ControlPlane);
fn the_managers_side_of_a_transcript_is_reproduced_byte_for_byte() {
    let _manager = manager(&["--kubeshare-listen", ":9797"]);
    for (sample, node) in sample_sets("vendors/kubeshare").into_iter().zip(["fake0", "fake1"]) {
        let transcript = read(sample.join("transcript.txt"));
        let side =
            |mark| transcript.lines().filter_map(move |line| line.strip_prefix(mark)).collect::<Vec<_>>();
        let cards: Vec<_> = side("> ")[1]
            .split_terminator(',')
            .filter_map(|card| card.split_once(':'))
            .map(|(id, mib)| (id, mib.parse().unwrap()))
            .collect();
        create([fake_memory_node(node, &cards)]);
        node_daemon(&side("> ")[0]["hostname:".len()..], node);
        let mut replies = BufReader::new(connect(NODE_IP, &(side("> ").join("\n") + "\n")))
            .split(b'\n')
            .map(|line| String::from_utf8(line.unwrap()).unwrap());
        cards.iter().for_each(|(id, _)| assert_eq!(replies.next().unwrap(), format!("{id}::")));

        // Each line shows a pod arriving, as its last entry, or the latest one leaving.
        let mut latest = String::new();
        for line in side("< ") {
            if let Some(entry) = line.split(':').nth(1).unwrap().split_terminator(',').next_back() {
                let [namespace, name, share, limit, bytes] = entry.split(['/', ' ']).collect::<Vec<_>>()[..]
                else {
                    panic!("{entry}")
                };
                // A pod that only the second card has room for must go there.
                let mib = if line.starts_with(cards[0].0) {
                    bytes.parse::<u32>().map_or(4096, |bytes| bytes >> 20)
                } else {
                    cards[0].1 + 1
                };
                let annotations = json!({"kubeshare/gpu_request": share, "kubeshare/gpu_limit": limit, "kubeshare/gpu_mem": bytes});
                let mut pod = annotated(unscheduled(pod(name, MEMORY, mib)), annotations);
                pod["metadata"]["namespace"] = namespace.into();
                sh(&format!(
                    "kubectl get namespace {namespace} || kubectl create namespace {namespace}
                     until kubectl -n {namespace} get sa default; do sleep 0.2; done"
                ));
                create([pod]);
                latest = format!("{name} -n {namespace}");
                let body = json!({"PodName": name, "PodNamespace": namespace, "PodUID": Pod::get_in(namespace, name).uid(), "Node": node});
                assert_eq!(
                    request(EXTENDER, "POST", "/bind", &body.to_string()).unwrap().1,
                    r#"{"Error":""}"#
                );
            } else {
                sh(&format!("kubectl delete pod {latest} --force --grace-period=0"));
            }
            assert_eq!(replies.next().unwrap(), line);
        }
        assert_eq!(
            object(&format!("node {node}"))["metadata"]["annotations"]["kubeshare/gpu_info"],
            side("> ")[1]
        );
    }
}
