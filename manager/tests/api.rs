//! Runs the manager's binary against a stand-in API server. The tests play the scheduler.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, SystemTime},
};

use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    cluster::pod,
    http::{free_address, get, request},
    process::Process,
    wait_for, wait_until,
};
use serde_json::{Value, json};

const GPU: &str = "example.com/gpu";

/// Starts a server with the node n, whose cards a and b have 4 lanes and c and d have 24, and these waiting pods.
fn cluster(pods: &[(&str, u32)]) -> ApiServer {
    let api = ApiServer::start();
    let cards = ["a", "b", "c", "d"].map(|id| json!({"id": id, "units": 1}));
    let resource = json!({"name": GPU, "policy": "spread", "cards": cards, "links": [[0, 1, 4], [2, 3, 24]]});
    let annotation =
        json!({"version": 1, "expires": "2999-01-01T00:00:00Z", "resources": [resource]}).to_string();
    api.apply("nodes/n", json!({"metadata": {"annotations": {"linkmap/topology": annotation}}}));
    pods.iter().for_each(|&(name, size)| api.apply(&format!("pods/{name}"), pod(name, GPU, size)));
    api
}

/// Returns the pod's node and its annotated cards, as in `n a,b`.
fn placement(api: &ApiServer, name: &str) -> String {
    let pod = api.get(&format!("pods/{name}"));
    let parts = [&pod["spec"]["nodeName"], &pod["metadata"]["annotations"]["linkmap/gpu-uuid"]];
    parts.map(|part| part.as_str().unwrap_or("-")).join(" ")
}

struct Manager {
    process: Process,
    extender: String,
    health: String,
}

impl Manager {
    fn start(api: &ApiServer) -> Self {
        Self::start_with(api, &[])
    }

    fn start_with(api: &ApiServer, variables: &[(&str, &str)]) -> Self {
        let (extender, health) = (free_address(), free_address());
        let mut command = linkmap_tests::process::isolated(env!("CARGO_BIN_EXE_linkmap-manager"));
        command.args(["--extender-listen", &extender, "--listen", &health]).envs(api.env());
        command.envs(variables.iter().copied());
        let manager = Self { process: Process::start(&mut command), extender, health };
        manager.wait_for_readiness(200);
        manager
    }

    fn wait_for_readiness(&self, status: u16) {
        wait_for(|| get(&self.health, "/readyz"), |page| page.0 == status);
    }

    fn post(&self, path: &str, body: Value) -> Value {
        serde_json::from_str(&request(&self.extender, "POST", path, &body.to_string()).unwrap().1).unwrap()
    }

    /// Returns the error, which is empty if the pod was bound.
    fn bind(&self, name: &str) -> String {
        let args = json!({"PodName": name, "PodNamespace": "default", "PodUID": name, "Node": "n"});
        self.post("/bind", args)["Error"].as_str().unwrap().into()
    }

    fn fits(&self, api: &ApiServer, name: &str) -> bool {
        self.post("/filter", json!({"Pod": api.get(&format!("pods/{name}")), "NodeNames": ["n"]}))["NodeNames"]
            == json!(["n"])
    }
}

#[test]
fn a_pod_is_bound_only_once_the_watch_has_shown_its_reservation_and_in_that_very_version() {
    let api = cluster(&[("p", 2)]);
    let manager = Manager::start(&api);
    api.hold_watches(true);
    thread::scope(|scope| {
        let binding = scope.spawn(|| manager.bind("p"));
        wait_for(|| placement(&api, "p"), |now| now == "- c,d");
        assert_eq!(api.requests("POST pods/p/binding").len(), 0);
        // The pod changes after its reservation, so that the first Binding is out of date.
        api.apply("pods/p", json!({"metadata": {"labels": {"edited": "yes"}}}));
        api.hold_watches(false);
        assert_eq!(binding.join().unwrap(), "");
    });
    assert_eq!(placement(&api, "p"), "n c,d");
    assert_eq!([api.requests("PATCH pods/p").len(), api.requests("POST pods/p/binding").len()], [2, 2]);
}

#[test]
fn a_pod_is_scored_only_once_the_one_before_it_has_reserved_its_cards() {
    let api = cluster(&[("p", 2), ("q", 2)]);
    let annotation = api.get("nodes/n")["metadata"]["annotations"]["linkmap/topology"]
        .as_str()
        .unwrap()
        .replace("24", "16");
    api.apply("nodes/m", json!({"metadata": {"annotations": {"linkmap/topology": annotation}}}));
    let manager = Manager::start(&api);
    let scores = |name: &str| {
        let args = json!({"Pod": api.get(&format!("pods/{name}")), "NodeNames": ["n", "m"]});
        let reply = manager.post("/prioritize", args);
        [0, 1].map(|node| reply[node]["Score"].as_u64().unwrap())
    };
    assert_eq!(scores("p"), [10, 6]);
    thread::scope(|scope| {
        let later = scope.spawn(|| scores("q"));
        // This lets the later pod's call come first.
        thread::sleep(Duration::from_millis(100));
        assert_eq!(manager.bind("p"), "");
        assert_eq!(later.join().unwrap(), [2, 10]);
    });
}

#[test]
fn two_managers_that_reserve_the_same_cards_do_not_both_bind_them() {
    let api = cluster(&[("p", 2), ("q", 2)]);
    let managers = [Manager::start(&api), Manager::start(&api)];
    api.hold_watches(true);
    thread::scope(|scope| {
        for (manager, name) in managers.iter().zip(["p", "q"]) {
            // Both may give way, and then the scheduler asks again.
            scope.spawn(|| wait_for(|| manager.bind(name), String::is_empty));
        }
        wait_for(|| ["p", "q"].map(|name| placement(&api, name)), |both| *both == ["- c,d"; 2]);
        api.hold_watches(false);
    });
    let mut both = ["p", "q"].map(|name| placement(&api, name));
    both.sort();
    assert_eq!(both, ["n a,b", "n c,d"]);
}

#[test]
fn a_failed_bind_withdraws_its_reservation_and_frees_the_cards() {
    let api = cluster(&[("p", 4), ("q", 4)]);
    let manager = Manager::start(&api);
    api.refuse("POST pods/p/binding", Some(403));
    assert_eq!(manager.bind("p"), "refused by the test");
    assert_eq!(api.get("pods/p")["metadata"]["annotations"], json!({}));
    assert_eq!(manager.bind("q"), "");
    assert_contains(manager.bind("p"), "fewer than 4");
}

#[test]
fn a_waiting_pod_is_annotated_for_a_retry_once_it_fits() {
    let api = cluster(&[("running", 3), ("small", 2), ("large", 5)]);
    let manager = Manager::start(&api);
    assert_eq!(manager.bind("running"), "");
    assert!(!manager.fits(&api, "small") && !manager.fits(&api, "large"));

    api.apply("pods/running", json!({"status": {"phase": "Succeeded"}}));
    wait_until(|| api.get("pods/small")["metadata"]["annotations"]["linkmap/retry"].is_string());
    assert!(manager.fits(&api, "small"));
    assert_eq!(api.requests("PATCH pods/large").len(), 0);
}

#[test]
fn nothing_is_bound_while_the_watch_is_down_and_a_new_list_shows_what_was_missed() {
    let api = cluster(&[("p", 4), ("q", 4)]);
    let manager = Manager::start(&api);
    assert_eq!(manager.bind("p"), "");
    api.refuse("GET pods", Some(500));
    api.expire_watches();
    manager.process.wait_for_log("cannot watch pods: refused by the test");
    api.apply("pods/p", Value::Null);
    assert_contains(manager.bind("q"), "has not caught up");

    api.refuse("GET pods", None);
    manager.wait_for_readiness(200);
    assert_eq!(manager.bind("q"), "");
}

/// Returns fields that are valid for the API server, and that no Rust type for them takes.
fn odd_metadata() -> [Value; 3] {
    let deep = (0..130).fold(json!({}), |inner, _| json!({"f:a": inner}));
    [
        json!({"managedFields": [{"time": "9999-12-31T23:59:59Z"}]}),
        json!({"managedFields": [{"fieldsV1": deep}]}),
        json!({"deletionTimestamp": "292277026596-12-04T15:30:07Z"}),
    ]
}

#[test]
fn odd_metadata_on_a_pod_or_a_node_stops_nothing() {
    for metadata in odd_metadata() {
        let api = cluster(&[("p", 2), ("q", 2)]);
        api.apply("pods/listed", json!({"metadata": metadata, "spec": {"nodeName": "n"}}));
        api.apply("nodes/n", json!({"metadata": metadata}));
        let manager = Manager::start(&api);
        assert_eq!(manager.bind("p"), "");
        api.apply("pods/watched", json!({"metadata": metadata, "spec": {"nodeName": "n"}}));
        assert_eq!(manager.bind("q"), "");
        assert!(!manager.process.log().contains("WARN"), "{}", manager.process.log());
    }
}

#[test]
fn an_unreadable_pod_is_named_once_and_keeps_only_the_cards_that_it_may_hold() {
    let api = cluster(&[("p", 1)]);
    api.apply(
        "nodes/other",
        json!({"metadata": {"annotations": api.get("nodes/n")["metadata"]["annotations"]}}),
    );
    api.apply("nodes/odd", json!({"status": 7}));
    api.apply("pods/no-device", json!({"spec": {"nodeName": "other"}, "status": {"startTime": 7}}));
    let manager = Manager::start(&api);
    let filter = || manager.post("/filter", json!({"Pod": api.get("pods/p"), "NodeNames": ["n", "other"]}));

    let garbled = json!([{"resources": {"limits": {GPU: "two"}}}]);
    for spec in [json!({"nodeName": "n", "containers": 7}), json!({"containers": garbled})] {
        api.apply("pods/odd", json!({"spec": spec}));
        let reply = wait_for(filter, |reply| reply["NodeNames"] == json!(["other"]));
        assert_contains(reply["FailedAndUnresolvableNodes"]["n"].to_string(), "default/odd cannot be read");
        assert_contains(manager.bind("p"), "default/odd cannot be read");
    }
    api.apply("pods/odd", Value::Null);
    wait_for(|| manager.bind("p"), String::is_empty);
    let log = manager.process.log();
    assert_eq!(log.matches("the pod default/odd cannot be read, and is skipped").count(), 1, "{log}");
    assert_contains(log, "the node default/odd cannot be read");
}

/// Starts a proxy that opens tunnels, and returns its URL and the target of each tunnel.
fn proxy() -> (String, mpsc::Receiver<String>) {
    let (listener, (sender, targets)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let target = head[0].split(' ').nth(1).unwrap();
            let server = TcpStream::connect(target).unwrap();
            let _ = sender.send(target.to_owned());
            (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and(to.shutdown(std::net::Shutdown::Write))
                });
            }
        }
    });
    (url, targets)
}

#[test]
fn https_proxy_is_used_unless_no_proxy_covers_the_server() {
    for (no_proxy, is_used) in
        [("127.0.0.1", false), ("example.com,127.0.0.0/8", false), ("example.com", true)]
    {
        let (api, (url, targets)) = (cluster(&[("p", 2)]), proxy());
        let manager = Manager::start_with(&api, &[("HTTPS_PROXY", &url), ("NO_PROXY", no_proxy)]);
        assert_eq!(manager.bind("p"), "");
        assert_eq!(targets.try_recv().is_ok(), is_used, "{no_proxy}");
    }
}

#[test]
fn every_waiting_pod_that_comes_to_fit_is_prompted_the_most_urgent_first_and_after_a_failure_too() {
    let names: Vec<_> = (0..60).map(|n| format!("p{n}")).collect();
    let api =
        cluster(&names.iter().map(|name| (name.as_str(), 1)).chain([("running", 4)]).collect::<Vec<_>>());
    api.apply("pods/p59", json!({"spec": {"priority": 1}}));
    let manager = Manager::start(&api);
    assert_eq!(manager.bind("running"), "");
    assert!(names.iter().all(|name| !manager.fits(&api, name)));

    api.refuse("PATCH pods/p0", Some(500));
    api.apply("pods/running", Value::Null);
    manager.process.wait_for_log("default/p0 fits now, but cannot be prompted");
    api.refuse("PATCH pods/p0", None);
    let prompted_at = |name: &String| {
        api.get(&format!("pods/{name}"))["metadata"]["annotations"]["linkmap/retry"]
            .as_str()
            .map(String::from)
    };
    wait_until(|| names.iter().all(|name| prompted_at(name).is_some()));
    assert_eq!(names.iter().min_by_key(|name| prompted_at(name)).unwrap(), "p59");
    assert!(names[1..].iter().all(|name| api.requests(&format!("PATCH pods/{name}")).len() == 1));
}

#[test]
fn an_annotation_that_nobody_renews_stops_counting_and_the_pods_that_it_kept_are_prompted() {
    let api = cluster(&[("p", 5)]);
    let mut annotation: Value =
        api.get("nodes/n")["metadata"]["annotations"]["linkmap/topology"].as_str().unwrap().parse().unwrap();
    let expires = SystemTime::now() + Duration::from_secs(5);
    annotation["expires"] = humantime::format_rfc3339(expires).to_string().into();
    let metadata = json!({"annotations": {"linkmap/topology": annotation.to_string()}});
    api.apply("nodes/n", json!({"metadata": metadata, "status": {"allocatable": {GPU: "8"}}}));
    let manager = Manager::start(&api);
    if !manager.fits(&api, "p") {
        wait_until(|| !api.requests("PATCH pods/p").is_empty());
    }
    assert!(SystemTime::now() >= expires && manager.fits(&api, "p"));
    manager.process.wait_for_log("no plugin has renewed linkmap/topology on n");
}

/// Starts a server on which the pods a to d hold those cards, and two urgent pods each want a linked pair.
fn full_cluster() -> ApiServer {
    let api = cluster(&[("urgent", 2), ("second", 2), ("a", 1), ("b", 1), ("c", 1), ("d", 1)]);
    for path in ["pods/urgent", "pods/second"] {
        api.apply(
            path,
            json!({"metadata": {"annotations": {"linkmap/links": "require"}}, "spec": {"priority": 1}}),
        );
    }
    for card in ["a", "b", "c", "d"] {
        let metadata = json!({"labels": {"card": card}, "annotations": {"linkmap/gpu-uuid": card}});
        api.apply(&format!("pods/{card}"), json!({"metadata": metadata, "spec": {"nodeName": "n"}}));
    }
    api
}

#[test]
fn preempt_takes_both_forms_of_request_and_heeds_budgets_if_it_may_read_them() {
    let api = full_cluster();
    api.apply("poddisruptionbudgets/d", json!({"spec": {"selector": {"matchLabels": {"card": "d"}}}}));
    api.refuse("GET poddisruptionbudgets", Some(403));
    let manager = Manager::start(&api);
    manager.process.wait_for_log("cannot watch poddisruptionbudgets: refused by the test");

    let victims = |pods: Value| json!({"n": {"Pods": pods, "NumPDBViolations": 0}});
    let by_uid = |uids: [&str; 2]| victims(uids.map(|uid| json!({"UID": uid})).into());
    let ask = |key: &str, nodes: Value| {
        manager.post("/preempt", json!({"Pod": api.get("pods/urgent"), key: nodes}))
    };
    for (key, nodes) in [
        ("NodeNameToMetaVictims", by_uid(["a", "c"])),
        ("NodeNameToMetaVictims", victims(json!([]))),
        ("NodeNameToMetaVictims", victims(Value::Null)),
        ("NodeNameToVictims", victims(json!([api.get("pods/a"), api.get("pods/c")]))),
    ] {
        assert_eq!(ask(key, nodes), json!({"NodeNameToMetaVictims": by_uid(["c", "d"])}));
    }
    assert_eq!(ask("NodeNameToVictims", Value::Null), json!({"NodeNameToMetaVictims": {}}));

    api.refuse("GET poddisruptionbudgets", None);
    wait_for(
        || ask("NodeNameToMetaVictims", by_uid(["a", "c"])),
        |reply| reply["NodeNameToMetaVictims"] == by_uid(["a", "b"]),
    );
}

#[test]
fn the_next_pods_victims_wait_for_the_last_pods_and_a_nomination_whose_room_has_gone_is_cleared() {
    let api = full_cluster();
    let manager = Manager::start(&api);
    let victims = |name: &str| {
        let args =
            json!({"Pod": api.get(&format!("pods/{name}")), "NodeNameToMetaVictims": {"n": {"Pods": []}}});
        manager.post("/preempt", args)["NodeNameToMetaVictims"]["n"]["Pods"].take()
    };
    assert_eq!(victims("urgent"), json!([{"UID": "c"}, {"UID": "d"}]));
    thread::scope(|scope| {
        let second = scope.spawn(|| victims("second"));
        assert!(!manager.fits(&api, "second"));
        api.apply("pods/urgent", json!({"status": {"nominatedNodeName": "n"}}));
        ["pods/c", "pods/d"].iter().for_each(|path| api.apply(path, Value::Null));
        assert_eq!(second.join().unwrap(), json!([{"UID": "a"}, {"UID": "b"}]));
    });

    for card in ["a", "c"] {
        api.apply(&format!("pods/vip-{card}"), pod("", GPU, 1));
        let metadata = json!({"annotations": {"linkmap/gpu-uuid": card}});
        api.apply(
            &format!("pods/vip-{card}"),
            json!({"metadata": metadata, "spec": {"nodeName": "n", "priority": 2}}),
        );
    }
    wait_for(|| victims("urgent"), Value::is_null);
    wait_until(|| api.get("pods/urgent")["status"] == json!({}));
}

#[test]
fn a_nomination_is_cleared_too_if_other_pods_have_taken_the_nodes_cpus() {
    let api = cluster(&[]);
    api.apply("nodes/n", json!({"status": {"allocatable": {"cpu": "8"}}}));
    for (name, cpus) in [("fits", 2), ("lost", 4)] {
        let containers = json!([{"resources": {"requests": {"cpu": cpus, GPU: 1}}}]);
        api.apply(
            &format!("pods/{name}"),
            json!({"spec": {"containers": containers}, "status": {"nominatedNodeName": "n"}}),
        );
    }
    api.apply(
        "pods/vip",
        json!({"spec": {"nodeName": "n", "containers": [{"resources": {"requests": {"cpu": 6}}}]}}),
    );
    let manager = Manager::start(&api);
    assert!(manager.fits(&api, "fits") && manager.fits(&api, "lost"));
    manager.process.wait_for_log("default/lost is no longer nominated");
    assert_eq!(
        ["pods/fits", "pods/lost"].map(|path| api.get(path)["status"].take()),
        [json!({"nominatedNodeName": "n"}), json!({})]
    );
}
