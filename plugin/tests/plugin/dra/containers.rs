//! Checks what a container gets that has several claims, or devices of both APIs.

use linkmap_tests::{intel::Gpu, vendor::Driver as FakeDriver};

use super::*;
use crate::order::{CROSSED_BRIDGES, UNCROSSED, order_in};

impl Node {
    /// Allocates each claim its devices, and binds the pod `p`. Each of its containers names some of the claims.
    fn allocate_to_containers(&self, claims: &[(&str, &str)], containers: &[&str]) {
        for (name, ids) in claims {
            let results: Value = ids.split(' ').map(|id| self.result("cards", id)).collect();
            let status =
                json!({"allocation": {"devices": {"results": results}}, "reservedFor": [{"uid": "p"}]});
            self.api.apply(&format!("resourceclaims/{name}"), json!({"status": status}));
        }
        let container = |(at, names): (usize, &&str)| {
            let claims: Value = names.split(' ').map(|name| json!({"name": name})).collect();
            json!({"name": format!("c{at}"), "resources": {"claims": claims}})
        };
        let claims: Value =
            claims.iter().map(|(name, _)| json!({"name": name, "resourceClaimName": name})).collect();
        let containers: Value = containers.iter().enumerate().map(container).collect();
        self.api.apply(
            "pods/p",
            json!({"spec": {"nodeName": "n", "resourceClaims": claims, "containers": containers}}),
        );
    }

    /// Prepares the claims `a` and `b`, and returns the variables of a container with both, in either order.
    #[track_caller]
    fn variables_of_both(&self, driver: &Driver) -> String {
        let [a, b] =
            driver.kubelet.prepare_all(&["a", "b"]).into_iter().map(Result::unwrap).collect_array().unwrap();
        let grant = self.grant("a b", a.iter().chain(&b));
        assert_eq!(self.grant("a b", b.iter().chain(&a)), grant);
        grant.iter().filter(|item| item.contains('=')).join(" ")
    }
}

#[test]
fn a_mask_covers_the_tiles_and_whole_cards_of_all_claims() {
    let rules = "source: intel, api: dra, unit: tile, name: a.b/tile, except: [0]}, {source: intel, api: dra, only: [0]";
    for (a, b, mask) in [("card1-tile0", "card2-tile1", "0,3"), ("card0", "card2-tile1", "0,1,3")] {
        let node = Node::new();
        (0..3).for_each(|at| Gpu { tiles: 2, ..Gpu::new(at, at) }.plug(&node.rig.root()));
        let driver = node.start(rules);
        node.allocate_to_containers(&[("a", a), ("b", b)], &["a b"]);
        assert_eq!(
            node.variables_of_both(&driver),
            format!("ZE_AFFINITY_MASK={mask} ZE_FLAT_DEVICE_HIERARCHY=FLAT")
        );
    }
}

#[test]
fn nvidias_variable_lists_the_cards_of_all_claims() {
    let (node, cards) = (Node::new(), FakeDriver::with("nvml", "", "ok\nok\nok"));
    let driver = node.start_with(node.command("source: nvidia, api: dra").envs(cards.env()));
    node.allocate_to_containers(&[("a", "GPU-2"), ("b", "GPU-0")], &["a b"]);
    assert_eq!(node.variables_of_both(&driver), "NVIDIA_VISIBLE_DEVICES=GPU-0,GPU-2");
}

#[test]
fn the_order_of_cards_covers_all_that_a_container_has_and_hides_none() {
    let start_with_nodes = |rules: &str, nodes| {
        let (node, cards) = (Node::new(), FakeDriver::with("nvml", "", CROSSED_BRIDGES));
        node.rig.touch(nodes);
        let driver = node.start_with(node.command(rules).envs(cards.env()));
        (node, cards, driver)
    };
    let start = |rules: &str| start_with_nodes(rules, "/dev/nvidiactl");
    let rule = "source: nvidia, api: dra, cdi-kind: a.b/c, order: links";

    let (node, _cards, driver) = start("source: nvidia, api: dra, order: links");
    node.allocate_to_containers(&[("a", "GPU-0 GPU-1"), ("b", "GPU-2 GPU-3")], &["a b"]);
    assert_contains(node.variables_of_both(&driver), UNCROSSED);

    // No spec can order these: the first two claims have no edits to add to, and the others have two containers.
    for (a, b, containers) in
        [("GPU-0 GPU-1", "GPU-2 GPU-3", &["a b"][..]), ("GPU-0 GPU-1 GPU-2 GPU-3", "GPU-4", &["a", "a b"])]
    {
        let (node, _cards, driver) = start_with_nodes(rule, "");
        node.allocate_to_containers(&[("a", a), ("b", b)], containers);
        assert!(!node.variables_of_both(&driver).contains("CUDA_"));
    }

    // The first request has an order of its own, and the whole claim needs none.
    let (node, _cards, driver) = start(rule);
    let results = [("x", "GPU-2"), ("x", "GPU-4"), ("x", "GPU-5"), ("y", "GPU-0")]
        .map(|(request, id)| node.result(request, id));
    node.allocate_results("a", json!(results));
    let devices = driver.kubelet.prepare("a").unwrap();
    let of_request = devices.iter().filter(|device| device.request_names == ["x"]);
    assert_contains(order_in(node.grant("a", of_request)), "CUDA_VISIBLE_DEVICES=1,2,0");
    assert_eq!(order_in(node.grant("a", &devices)), UNCROSSED.replace("0,2,1,3", "0,1,2,3"));

    let (node, cards, driver) = start(&format!(
        "{rule}, only: [5], name: a.b/other}}, {{source: nvidia, cdi-kind: a.b/c, order: links, except: [5]"
    ));
    let four = "GPU-0 GPU-1 GPU-2 GPU-3";
    assert_eq!(order_in(node.rig.kubelet.grant("nvidia.com/gpu", four)), UNCROSSED);
    node.rig.checkpoint(&[["p", "c0", "nvidia.com/gpu", four]]);
    // The container keeps its variable, though the links that called for it have gone.
    cards.set("ok - -\nok - -\nok - -\nok - -\nok 5 5\nok 4 4");
    wait_until(|| node.rig.cards()[0]["links"] == json!([]));
    node.allocate_to_containers(&[("a", "GPU-5")], &["a"]);
    assert_eq!(
        order_in(node.grant("a", &driver.kubelet.prepare("a").unwrap())),
        UNCROSSED.replace("0,2,1,3", "0,1,2,3,4")
    );
}

#[test]
fn a_claim_is_refused_with_the_remedy_where_no_spec_suits_all_of_its_containers() {
    let node = Node::new();
    let driver = node.start(&dra_rule(""));
    node.allocate_to_containers(&[("a", "gpu0"), ("b", "gpu1")], &["a", "a b"]);
    let first = driver.kubelet.prepare("a").unwrap();
    let refusal = driver.kubelet.prepare("b").unwrap_err();
    assert_contains(&refusal, "the container c1 of default/p cannot get exactly its devices");
    assert_contains(&refusal, "Put the requests into one claim");
    assert_eq!(node.grant("a", &first), ["LINKMAP_EXAMPLE_COM_ACCEL=gpu0"]);
}

#[test]
fn a_claim_takes_in_what_its_container_has_through_the_device_plugin_api() {
    let node = Node::new();
    (0..2).for_each(|at| Gpu { tiles: 2, ..Gpu::new(at, at) }.plug(&node.rig.root()));
    let driver = node
        .start("source: intel, api: dra, unit: tile, name: a.b/tile, only: [1]}, {source: intel, only: [0]");
    node.rig.kubelet.allocate("gpu.intel.com/i915", "card0-0").unwrap();
    node.rig.checkpoint(&[["p", "c0", "gpu.intel.com/i915", "card0-0"]]);
    node.allocate_to_containers(&[("a", "card1-tile1")], &["a"]);
    assert_eq!(node.grant("a", &driver.kubelet.prepare("a").unwrap())[0], "ZE_AFFINITY_MASK=0,1,3");
}

#[test]
fn two_claims_whose_nodes_have_one_path_are_refused() {
    let node = Node::new();
    node.rig.touch("/dev/a /dev/b");
    let groups = "{paths: [{path: /dev/a, mountPath: /dev/x}]}, {paths: [{path: /dev/b, mountPath: /dev/x}]}";
    let driver = node.start(&format!("source: dev, api: dra, name: {ACCEL}, groups: [{groups}]"));
    node.allocate_to_containers(&[("a", "/dev/a"), ("b", "/dev/b")], &["a b"]);
    driver.kubelet.prepare("a").unwrap();
    assert_contains(driver.kubelet.prepare("b").unwrap_err(), "would each be /dev/x in one container");
}

/// After Kubernetes 1.34, the claim of a pod with extended resources has init containers reuse later containers' requests.
#[test]
fn an_init_container_that_reuses_requests_gets_all_their_cards_or_the_claim_is_refused() {
    for (keys, mappings, expected) in [
        ("", "main:a init:a init:b", Ok(["GPU-0,GPU-1,GPU-2,GPU-3", "GPU-0,GPU-1"])),
        ("", "main:a other:b init:a init:b", Err("with `cdi-kind`")),
        ("cdi-kind: a.b/c", "main:a other:b init:a init:b", Ok(["GPU-0,GPU-1,GPU-2,GPU-3", "GPU-0,GPU-1"])),
    ] {
        let (node, cards) = (Node::new(), FakeDriver::with("nvml", "", "ok\nok\nok\nok"));
        let driver =
            node.start_with(node.command(&format!("source: nvidia, api: dra, {keys}")).envs(cards.env()));
        let results: Value = ["a", "a", "b", "b"]
            .iter()
            .zip(0..)
            .map(|(request, card)| node.result(request, &format!("GPU-{card}")))
            .collect();
        let status = json!({"allocation": {"devices": {"results": results}}, "reservedFor": [{"uid": "p"}]});
        node.api.apply("resourceclaims/made", json!({"status": status}));
        let mappings = mappings.split(' ').filter_map(|mapping| mapping.split_once(':')).collect_vec();
        let listed: Value = mappings
            .iter()
            .map(|(name, request)| json!({"containerName": name, "requestName": request}))
            .collect();
        let status =
            json!({"extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings": listed}});
        node.api.apply("pods/p", json!({"spec": {"nodeName": "n"}, "status": status}));

        let cards_of = |devices: &[Device], container: &str| {
            let requests = mappings.iter().filter(|(name, _)| *name == container);
            let used = requests.flat_map(|(_, request)| {
                devices.iter().filter(move |device| device.request_names == [*request])
            });
            node.grant("made", used).iter().filter_map(|item| Some(item.split_once('=')?.1)).join(",")
        };
        match (driver.kubelet.prepare("made"), expected) {
            (Ok(devices), Ok(expected)) => {
                assert_eq!(["init", "main"].map(|name| cards_of(&devices, name)), expected)
            }
            (Err(refusal), Err(part)) => assert_contains(refusal, part),
            (other, _) => panic!("{mappings:?}: {other:?}"),
        }
    }
}
