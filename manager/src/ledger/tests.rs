mod scoring;

use std::time::{Duration, SystemTime};

use linkmap_k8s::{annotations::LINKMAP, pod::Container};
use serde_json::json;

use super::*;
use crate::{
    place::{self, Demands, Placement, Placer, Rejection},
    pod_request::PodRequest,
    state::State,
};

pub const GPU: &str = "a.b/gpu";
pub const MEMORY: &str = "a.b/memory";
const FAR_AHEAD: &str = "2999-01-01T00:00:00Z";

/// Cards a and b are linked, and so are c and d.
pub fn pairs(lanes: u32) -> String {
    let cards = ["a", "b", "c", "d"].map(|id| json!({"id": id, "units": 1}));
    let spec =
        json!({"name": GPU, "policy": "spread", "cards": cards, "links": [[0, 1, lanes], [2, 3, lanes]]});
    json!({"version": 1, "expires": FAR_AHEAD, "resources": [spec]}).to_string()
}

/// Cards a and b, of 8 GiB each.
pub fn memory() -> String {
    let cards = ["a", "b"].map(|id| json!({"id": id, "units": 8}));
    json!({"version": 1, "expires": FAR_AHEAD, "resources": [{"name": MEMORY, "policy": "one-card", "unit_mib": 1024, "cards": cards}]}).to_string()
}

pub fn pod(name: &str, resource: &str, size: u32) -> Pod {
    let containers = vec![Container {
        name: "c".into(),
        is_init: false,
        requests: [(resource.into(), size)].into_iter().collect(),
    }];
    Pod {
        uid: name.into(),
        kubelet_uid: name.into(),
        name: name.into(),
        namespace: "ns".into(),
        containers,
        ..Pod::default()
    }
}

fn with(mut pod: Pod, key: &str, value: &str) -> Pod {
    pod.annotations.insert(key.into(), value.into());
    pod
}

pub fn bound(pod: Pod, node: &str, cards: &str) -> Pod {
    Pod { node: Some(node.into()), ..with(pod, "linkmap/gpu-uuid", cards) }
}

pub fn timed(pod: Pod, request: &str, limit: &str) -> Pod {
    with(with(pod, "kubeshare/gpu_request", request), "kubeshare/gpu_limit", limit)
}

pub fn ledger_with<const N: usize>(nodes: [(&str, String); N], pods: Vec<Pod>) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.apply_nodes(
        WatchEvent::Listed(
            nodes
                .map(|(name, text)| WatchedNode {
                    name: name.into(),
                    annotation: Some(text),
                    ..WatchedNode::default()
                })
                .into(),
        ),
        Instant::now(),
        SystemTime::now(),
    );
    ledger.apply_pods(WatchEvent::Listed(pods), Instant::now());
    ledger
}

/// Its client is never used.
pub fn state_with<const N: usize>(nodes: [(&str, String); N]) -> Arc<State> {
    let state =
        State::new(kube::Config::new("http://127.0.0.1:1".parse().unwrap()).try_into().unwrap(), true);
    state.update(|ledger| *ledger = ledger_with(nodes, Vec::new()));
    Arc::new(state)
}

/// Places a pod on a node, and returns what `read` makes of that, or else the reason.
fn place_on<T>(
    ledger: &Ledger,
    node: &str,
    pod: &Pod,
    read: impl FnOnce(Placement) -> T,
) -> Result<T, String> {
    let request = PodRequest::of(pod)?;
    let demands = Demands::new(ledger, node, &request).map_err(Rejection::into_reason)?;
    Placer::default().place(&demands).map(read).map_err(Rejection::into_reason)
}

/// Returns the cards and the port, or the reason.
pub fn place(ledger: &Ledger, pod: &Pod) -> String {
    let describe = |placed: Placement| {
        placed.cards().join(",") + &placed.port.map(|port| format!(":{port}")).unwrap_or_default()
    };
    place_on(ledger, "n", pod, describe).unwrap_or_else(|reason| reason)
}

fn scores(ledger: &Ledger, pod: &Pod, nodes: [&str; 2]) -> Vec<u64> {
    place::normalize_scores(
        &nodes.map(|node| place_on(ledger, node, pod, |placed| placed.score()).unwrap()),
        true,
    )
}

fn reserve(ledger: &Ledger, mut pod: Pod, time: u128) -> Option<Pod> {
    let annotations = place_on(ledger, "n", &pod, |placed| placed.reservation("n", time)).ok()?;
    pod.annotate(annotations);
    Some(pod)
}

#[test]
fn a_share_needs_room_on_one_card_and_takes_the_fullest() {
    let ledger = ledger_with(
        [("n", memory())],
        vec![bound(pod("p", MEMORY, 5), "n", "a"), bound(pod("q", MEMORY, 4), "n", "b")],
    );
    assert_eq!([3, 4].map(|size| place(&ledger, &pod("r", MEMORY, size))), ["a", "b"]);
    assert_eq!(place(&ledger, &pod("r", MEMORY, 5)), "no single card has 5 of a.b/memory (5120 MiB) free");
}

#[test]
fn a_share_that_is_spread_takes_the_emptiest_card_of_any_node() {
    let spread = || memory().replace("\"policy\"", "\"emptiest\":true,\"policy\"");
    let pods = vec![bound(pod("p", MEMORY, 5), "n", "a"), bound(pod("q", MEMORY, 4), "n", "b")];
    let ledger = ledger_with([("n", spread()), ("empty", spread())], pods);
    let small = pod("r", MEMORY, 1);
    assert_eq!([place(&ledger, &small), place(&ledger, &timed(small.clone(), "0.5", "1"))], ["b", "b:50051"]);
    assert_eq!(scores(&ledger, &small, ["n", "empty"]), [5, 10]);
}

#[test]
fn links_are_required_only_on_request() {
    let ledger = ledger_with([("n", pairs(4))], vec![bound(pod("p", GPU, 2), "n", "a,c")]);
    let pair = |links| place(&ledger, &with(pod("q", GPU, 2), "linkmap/links", links));
    assert_eq!(pair("prefer"), "b,d");
    assert_eq!(pair("Require"), "links connect no 2 of the free a.b/gpu");
    assert_eq!(pair("yes"), "linkmap/links must be require or prefer, not \"yes\"");
    assert_eq!(place(&ledger, &pod("q", "other.com/nic", 9)), "");
}

#[test]
fn a_pod_with_no_or_nonsense_cards_still_counts_and_an_ended_one_does_not() {
    let ended = Pod { ended: true, ..bound(pod("e", MEMORY, 8), "n", "a") };
    let ledger = ledger_with(
        [("n", memory())],
        vec![bound(pod("p", MEMORY, 5), "n", "all,,\n"), bound(pod("q", MEMORY, 5), "n", ""), ended],
    );
    assert_eq!(place(&ledger, &pod("r", MEMORY, 3)), "a");
    assert!(place(&ledger, &pod("r", MEMORY, 4)).starts_with("no single card"));

    let greedy = ledger_with([("n", pairs(4))], vec![bound(pod("p", GPU, 1), "n", "a,b,c,d")]);
    assert_eq!(place(&greedy, &pod("q", GPU, 3)), "b,c,d");
}

#[test]
fn time_is_placed_by_best_fit_with_a_port_of_its_own() {
    let running = |name, request, card, port| {
        with(bound(timed(pod(name, MEMORY, 1), request, "1"), "n", card), "linkmap/gpu-port", port)
    };
    let ledger = ledger_with(
        [("n", memory())],
        vec![running("p", "0.3", "a", "50051"), running("q", "0.7", "b", "50561")],
    );
    let with_time = |request, limit| place(&ledger, &timed(pod("r", MEMORY, 1), request, limit));
    assert_eq!(with_time("0.3", "0.5"), "b:50052");
    assert_eq!(with_time("0.31", "0.5"), "a:50052");
    assert_eq!(with_time("0.71", "1"), "no card with room for the memory has 0.71 of its time free");

    let good = timed(pod("r", MEMORY, 1), "0", "1");
    for (pod, reason) in [
        (timed(good.clone(), "NaN", "1"), "from 0 to 1"),
        (timed(good.clone(), "0,5", "1"), "from 0 to 1"),
        (timed(good.clone(), "0.5", "0.4"), "at least"),
        (with(pod("r", MEMORY, 1), "kubeshare/gpu_limit", "1"), "needs both"),
        (with(good.clone(), "kubeshare/gpu_mem", "1073741825"), "more than the pod's share"),
        (with(good.clone(), "kubeshare/gpu_mem", "lots"), "number of bytes"),
        (Pod { name: "p".repeat(45), ..good }, "at most 47"),
        (timed(pod("r", "other.com/nic", 1), "0", "1"), "needs a memory share"),
    ] {
        assert!(place(&ledger, &pod).contains(reason), "{}", place(&ledger, &pod));
    }
}

#[test]
fn a_reservation_is_confirmed_then_expires_and_never_blocks_its_own_pod() {
    let mut ledger = ledger_with([("n", pairs(4))], Vec::new());
    let now = Instant::now();
    let reserved = reserve(&ledger, pod("p", GPU, 3), 1).unwrap();
    let has_room = |ledger: &Ledger, name, size| reserve(ledger, pod(name, GPU, size), 2).is_some();
    ledger.reserve(Arc::new(reserved.clone()));
    assert!(!has_room(&ledger, "q", 2));

    ledger.apply_pods(WatchEvent::Applied(reserved.clone()), now);
    assert!(
        !ledger.is_unconfirmed("p")
            && has_room(&ledger, "q", 1)
            && !has_room(&ledger, "q", 2)
            && has_room(&ledger, "p", 4)
    );

    ledger.expire(now + RESERVATION_LIFE * 2);
    ledger.apply_pods(WatchEvent::Listed(vec![reserved]), now + RESERVATION_LIFE * 2);
    assert!(has_room(&ledger, "q", 4));
}

#[test]
fn a_reservation_that_is_kept_up_by_edits_lapses_once_and_for_all() {
    let mut ledger = ledger_with([("n", pairs(4))], Vec::new());
    let start = Instant::now();
    let reserved = reserve(&ledger, pod("forged", GPU, 4), 0).unwrap();
    let other = pod("q", GPU, 1);
    ledger.apply_pods(WatchEvent::Applied(Pod { is_gated: true, ..reserved.clone() }), start);
    assert_eq!(place(&ledger, &other), "a");

    let mut seconds_blocked = 0;
    for second in 0..200 {
        let now = start + Duration::from_secs(second);
        let edited = match second % 20 {
            0 => Some(with(reserved.clone(), "linkmap/gpu-assume-time", &second.to_string())),
            17 => Some(with(reserved.clone(), annotations::NODE, "elsewhere")),
            18 => Some(pod("forged", GPU, 4)),
            _ => None,
        };
        edited.into_iter().for_each(|pod| ledger.apply_pods(WatchEvent::Applied(pod), now));
        ledger.expire(now);
        if place(&ledger, &other) != "a" {
            let reason =
                "fewer than 1 of a.b/gpu are free, beside the reservation of the unbound pod ns/forged";
            assert_eq!(place(&ledger, &other), reason);
            seconds_blocked += 1;
        }
    }
    assert_eq!(seconds_blocked, 29);

    // The manager's own reservation for that pod still counts.
    ledger.reserve(Arc::new(reserved.clone()));
    ledger.apply_pods(WatchEvent::Applied(reserved), start + Duration::from_secs(200));
    assert!(!ledger.is_unconfirmed("forged") && place(&ledger, &other).contains("ns/forged"));
}

#[test]
fn room_that_was_cleared_for_a_nominated_pod_is_kept_from_all_but_more_urgent_ones() {
    let sized = |name, size, priority| {
        let mut pod = pod(name, MEMORY, size);
        pod.scheduling.priority = priority;
        pod
    };
    let nominated = |pod| Pod { nominated_node: Some("n".into()), ..pod };
    let ending = Pod { is_terminating: true, ..bound(pod("victim", MEMORY, 4), "n", "a") };
    let pods = vec![ending.clone(), bound(pod("p", MEMORY, 6), "n", "b"), nominated(sized("urgent", 7, 5))];
    let mut ledger = ledger_with([("n", memory())], pods);
    for _ in 0..2 {
        assert_eq!(place(&ledger, &sized("q", 2, 5)), "b");
        assert_eq!(place(&ledger, &sized("q", 3, 5)), "the room is kept for the nominated ns/urgent");
        assert_eq!([2, 3].map(|size| place(&ledger, &sized("q", size, 6))), ["b", "a"]);
        ledger.apply_pods(WatchEvent::Deleted(ending.clone()), Instant::now());
    }

    // Two that are nominated for the same room do not wait for each other.
    let rival = nominated(Pod { created: 1, ..sized("rival", 7, 5) });
    ledger.apply_pods(WatchEvent::Applied(rival.clone()), Instant::now());
    assert_eq!(place(&ledger, &nominated(sized("urgent", 7, 5))), "a");
    assert!(place(&ledger, &rival).contains("ns/urgent"));

    // A nomination that cannot come true keeps nothing.
    ledger.apply_pods(WatchEvent::Applied(bound(pod("r", MEMORY, 2), "n", "a")), Instant::now());
    assert_eq!(place(&ledger, &sized("q", 6, 0)), "a");
}

#[test]
fn two_nominated_pods_that_fit_together_pass_in_either_order() {
    let spread = memory().replace("\"policy\"", "\"emptiest\":true,\"policy\"");
    let [small, large] = [("first", 4), ("second", 8)]
        .map(|(name, size)| Pod { nominated_node: Some("n".into()), ..pod(name, MEMORY, size) });
    let ledger = ledger_with(
        [("n", spread)],
        vec![bound(pod("p", MEMORY, 4), "n", "a"), small.clone(), large.clone()],
    );
    assert_eq!([place(&ledger, &small), place(&ledger, &large)], ["a", "b"]);
    assert!(place(&ledger, &pod("third", MEMORY, 4)).contains("the room is kept"));
}

#[test]
fn room_that_is_ready_stays_with_its_nominated_pod_while_other_pods_end() {
    let nominated = |name, size| Pod { nominated_node: Some("n".into()), ..pod(name, MEMORY, size) };
    let ending = |size| Pod { is_terminating: true, ..bound(pod("ending", MEMORY, size), "n", "a") };
    let (small, large) = (nominated("first", 4), nominated("second", 8));
    let pods = vec![bound(pod("p", MEMORY, 4), "n", "a"), ending(4), small.clone(), large.clone()];
    let ledger = ledger_with([("n", memory())], pods);
    assert_eq!(
        [place(&ledger, &small), place(&ledger, &large)],
        ["the room is kept for the nominated ns/second", "b"]
    );

    let ledger = ledger_with([("n", memory())], vec![ending(8), large]);
    assert!(place(&ledger, &pod("other", MEMORY, 6)).contains("ns/second"));
}

#[test]
fn a_malformed_resource_costs_only_itself() {
    let mut annotation: serde_json::Value = memory().parse().unwrap();
    let cards: Vec<_> = (0..257).map(|card| json!({"id": card.to_string(), "units": 1})).collect();
    annotation["resources"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": GPU, "policy": "spread", "cards": cards}));
    let ledger = ledger_with([("n", annotation.to_string())], Vec::new());
    assert_eq!([MEMORY, "other.com/nic"].map(|resource| place(&ledger, &pod("p", resource, 1))), ["a", ""]);
    assert!(place(&ledger, &pod("p", GPU, 1)).contains("malformed"));
}

/// Two managers follow one log of writes, each as far behind as chance has it.
#[test]
fn two_managers_never_both_hand_out_a_card_and_a_restart_loses_nothing() {
    let mut rng = fastrand::Rng::with_seed(11);
    let mut conflicts = 0;
    for _ in 0..200 {
        let mut managers =
            [(); 2].map(|()| (ledger_with([("n", memory())], Vec::new()), 0, Vec::<Pod>::new()));
        let mut log = Vec::<Pod>::new();
        let mut stored = HashMap::default();
        for step in 0..60 {
            let (ledger, seen, waiting) = &mut managers[rng.usize(..2)];
            let mut writes = Vec::new();
            if rng.u8(..3) == 0 {
                let wanted =
                    timed(pod(&step.to_string(), MEMORY, rng.u32(1..6)), &format!("0.{}", rng.u8(..6)), "1");
                if let Some(reserved) = reserve(ledger, wanted, step) {
                    ledger.reserve(Arc::new(reserved.clone()));
                    waiting.push(reserved.clone());
                    writes.push(reserved);
                }
            } else if let Some(next) = log.get(*seen) {
                ledger.apply_pods(WatchEvent::Applied(next.clone()), Instant::now());
                *seen += 1;
            }
            for reserved in waiting.extract_if(.., |reserved| !ledger.is_unconfirmed(&reserved.uid)) {
                let fits = ledger.node("n").unwrap().has_room_for(&reserved);
                conflicts += u32::from(!fits);
                writes.push(if fits {
                    Pod { node: Some("n".into()), ..reserved }
                } else {
                    Pod { annotations: Default::default(), ..reserved }
                });
            }
            stored.extend(writes.iter().map(|pod| (pod.uid.clone(), pod.clone())));
            log.extend(writes);
        }

        let placed: Vec<_> = stored.values().filter(|pod| pod.node.is_some()).collect();
        for card in ["a", "b"] {
            let here = || placed.iter().filter(|pod| pod.annotated_cards(LINKMAP) == [card]);
            assert!(here().map(|pod| pod.units_of(MEMORY)).sum::<u32>() <= 8);
            assert!(
                here().map(|pod| PodRequest::of(pod).unwrap().time.unwrap().request).sum::<u32>()
                    <= 1_000_000
            );
        }
        assert!(itertools::Itertools::all_unique(
            &mut placed.iter().map(|pod| pod.annotation(annotations::PORT))
        ));

        let (ledger, seen, _) = &mut managers[0];
        log[*seen..]
            .iter()
            .for_each(|pod| ledger.apply_pods(WatchEvent::Applied(pod.clone()), Instant::now()));
        let restarted = ledger_with([("n", memory())], stored.into_values().collect());
        assert_eq!(
            ledger.node("n").unwrap().tally_without(&Pod::default()).usage,
            restarted.node("n").unwrap().tally_without(&Pod::default()).usage
        );
    }
    assert!(conflicts > 50, "only {conflicts} conflicts were tried");
}

#[test]
fn each_container_gets_linked_cards_of_the_pods() {
    let mut two = pod("p", GPU, 2);
    two.containers.push(two.containers[0].clone());
    let wired = |links: &str, rule: bool| {
        let text = pairs(4).replace("[[0,1,4],[2,3,4]]", &format!("{links},\"require_links\":{rule}"));
        ledger_with([("n", text)], Vec::new())
    };
    let required = with(two.clone(), "linkmap/links", "require");
    assert_eq!(place(&wired("[[0,2,24],[1,3,24],[2,3,4]]", false), &required), "a,c,b,d");
    assert_eq!(place(&wired("[[0,2,4],[1,3,4]]", true), &two), "a,c,b,d");
    assert!(place(&wired("[[0,2,4],[1,3,4]]", false), &required).starts_with("links connect no"));
    assert!(place(&wired("[[0,1,4],[0,2,4],[0,3,4]]", true), &two).starts_with("links connect no"));

    two.containers[0].is_init = true;
    two.containers[0].requests.insert(GPU.into(), 1);
    assert_eq!(place(&wired("[[0,2,4],[1,3,24]]", true), &two), "b,d");
}

#[test]
fn two_resources_may_use_the_same_card_ids() {
    let resources = [pairs(4), memory()]
        .map(|text| serde_json::from_str::<serde_json::Value>(&text).unwrap()["resources"][0].take());
    let mut ledger =
        ledger_with([("n", json!({"version": 1, "resources": resources}).to_string())], Vec::new());
    let mut both = pod("p", GPU, 1);
    both.containers[0].requests.insert(MEMORY.into(), 8);
    assert!(ledger.node("n").unwrap().has_room_for(&reserve(&ledger, both.clone(), 1).unwrap()));

    ledger.apply_pods(WatchEvent::Applied(bound(both, "n", "a,b")), Instant::now());
    assert_eq!([place(&ledger, &pod("q", GPU, 3)), place(&ledger, &pod("q", MEMORY, 8))], ["b,c,d", "a"]);
}

#[test]
fn no_table_is_emptied_while_the_annotation_does_not_show_its_cards() {
    let running = with(bound(timed(pod("p", MEMORY, 1), "0.5", "1"), "n", "a"), "linkmap/gpu-port", "50051");
    let beside_gpus = |memory: &str| pairs(4).replace("[{\"cards\"", &format!("[{memory}{{\"cards\""));
    let no_cards = format!(r#"{{"name": "{MEMORY}", "policy": "one-card", "cards": []}},"#);
    for annotation in [beside_gpus(""), beside_gpus(&no_cards), beside_gpus(&no_cards.replace("[]", "7"))] {
        let mut ledger = ledger_with([("n", memory())], vec![running.clone()]);
        let node = WatchedNode { name: "n".into(), annotation: Some(annotation), ..WatchedNode::default() };
        ledger.apply_nodes(WatchEvent::Applied(node), Instant::now(), SystemTime::now());
        assert_eq!(place(&ledger, &pod("q", GPU, 1)), "a");
        assert!(ledger.node("n").unwrap().quotas().is_none());
    }
}

#[test]
fn edited_or_copied_annotations_cannot_break_a_table() {
    let running = |name, created, request, port| Pod {
        created,
        ..with(bound(timed(pod(name, MEMORY, 1), request, "1"), "n", "a"), "linkmap/gpu-port", port)
    };
    let pods = vec![
        running("copy", 3, "0.5", "50051"),
        running("p", 1, "0.5", "50051"),
        running("q", 2, "1", "50052"),
    ];
    let quotas = ledger_with([("n", memory())], pods).node("n").unwrap().quotas().unwrap();
    let table: Vec<_> = quotas.iter().map(|(_, quota)| (quota.pod.as_str(), quota.request)).collect();
    assert_eq!(table, [("ns/p", 0.5), ("ns/q", 0.5)]);
}
