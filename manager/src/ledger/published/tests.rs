use serde_json::{from_value, json};

use super::*;
use crate::ledger::tests::{MEMORY, bound, memory, pairs, place, pod};

const BELIEVED: &str = "a";
const UNCHECKED: &str = "";
const REFUSED: &str = "linkmap-plugin has yet to publish a.b/memory in the node's linkmap/topology";
const DAY: u64 = 86_400;

/// A ledger and its clocks, which start one day after the node n was created.
struct Cluster {
    ledger: Ledger,
    now: Instant,
    clock: SystemTime,
}

fn node(uid: &str, annotation: Option<&str>, allocatable: u32) -> WatchedNode {
    let metadata =
        json!({"name": "n", "uid": uid, "annotations": annotation.map(|text| json!({ANNOTATION: text}))});
    from_value::<NodeObject>(json!({"metadata": metadata, "status": {"allocatable": {MEMORY: allocatable}}}))
        .unwrap()
        .into()
}

/// Returns an annotation that expires at this Unix time.
fn expiring(seconds: u64) -> String {
    let resources = node_annotation::decode(&memory()).unwrap().resources.into_iter().map(|(spec, _)| spec);
    node_annotation::encode(&resources.collect_vec(), Some(UNIX_EPOCH + Duration::from_secs(seconds)))
}

impl Cluster {
    fn start(node: WatchedNode, pods: Vec<linkmap_k8s::pod::Pod>) -> Self {
        let clock = UNIX_EPOCH + Duration::from_secs(DAY);
        let mut cluster = Self { ledger: Ledger::default(), now: Instant::now(), clock };
        cluster.ledger.apply_pods(WatchEvent::Listed(pods), cluster.now);
        cluster.apply(WatchEvent::Listed(vec![node]));
        cluster
    }

    fn apply(&mut self, event: WatchEvent<WatchedNode>) {
        self.ledger.apply_nodes(event, self.now, self.clock);
    }

    /// Lets time pass, and returns where a pod would then be placed.
    fn after(&mut self, seconds: u64) -> String {
        (self.now, self.clock) =
            (self.now + Duration::from_secs(seconds), self.clock + Duration::from_secs(seconds));
        self.ledger.expire(self.now);
        place(&self.ledger, &pod("p", MEMORY, 1))
    }
}

#[test]
fn an_annotation_is_believed_while_it_is_renewed_whatever_the_nodes_clock_says() {
    for skew in [0, 2 * DAY] {
        let mut cluster = Cluster::start(node("1", None, 16), Vec::new());
        for renewal in 0..5 {
            cluster.apply(WatchEvent::Applied(node("1", Some(&expiring(skew + renewal)), 16)));
            assert_eq!(cluster.after(230), BELIEVED);
        }
        // The kubelet's own writes renew nothing.
        cluster.apply(WatchEvent::Applied(node("1", Some(&expiring(skew + 4)), 16)));
        assert_eq!([cluster.after(69), cluster.after(1)], [BELIEVED, UNCHECKED]);
        cluster.apply(WatchEvent::Applied(node("1", Some(&expiring(skew + 4)), 15)));
        assert_eq!(cluster.after(0), UNCHECKED);
    }
}

#[test]
fn a_manager_that_starts_goes_by_the_stated_time_and_takes_an_annotation_without_one_for_expired() {
    let start = |text: &str| Cluster::start(node("1", Some(text), 16), Vec::new());
    // The API server may just have come back.
    let mut cluster = start(&expiring(DAY - 1));
    assert_eq!([cluster.after(19), cluster.after(1)], [REFUSED, UNCHECKED]);
    let mut cluster = start(&expiring(DAY + 30));
    assert_eq!([cluster.after(29), cluster.after(1)], [BELIEVED, UNCHECKED]);
    assert_eq!(start(&expiring(9 * DAY)).after(300), UNCHECKED);
    let mut timeless: serde_json::Value = memory().parse().unwrap();
    timeless.as_object_mut().unwrap().remove("expires");
    let mut cluster = start(&timeless.to_string());
    assert_eq!([cluster.after(19), cluster.after(1)], [REFUSED, UNCHECKED]);
}

#[test]
fn no_pod_passes_while_the_annotation_of_a_new_node_is_on_its_way() {
    for is_seen_by_a_list in [false, true] {
        let mut cluster = Cluster::start(node("1", Some(&memory()), 16), Vec::new());
        // This one has long offered the resource, and never published it.
        let plain = || WatchedNode { name: "plain".into(), ..node("3", None, 16) };
        cluster.apply(WatchEvent::Applied(plain()));
        assert_eq!(cluster.after(0), BELIEVED);
        if !is_seen_by_a_list {
            cluster.apply(WatchEvent::Deleted(node("1", None, 16)));
            // The scheduler's watch may be ahead of the manager's, or behind it.
            assert_eq!([cluster.after(0), cluster.after(DAY)], [REFUSED; 2]);
            cluster.apply(WatchEvent::Applied(node("2", None, 0)));
            assert_eq!(cluster.after(DAY), REFUSED);
        }
        let again = node("2", None, 16);
        cluster.apply(if is_seen_by_a_list {
            WatchEvent::Listed(vec![again, plain()])
        } else {
            WatchEvent::Applied(again)
        });
        assert_eq!(cluster.after(60), REFUSED);
        // A plugin that is starting publishes its other resources first.
        cluster.apply(WatchEvent::Applied(node("2", Some(&pairs(4)), 16)));
        assert_eq!([cluster.after(59), cluster.after(1)], [REFUSED, UNCHECKED]);
        assert!(cluster.ledger.take_changed_nodes().ends_with(&["n".into()]));
    }
}

#[test]
fn nor_does_one_if_the_manager_starts_in_that_gap() {
    let mut running = bound(pod("running", MEMORY, 1), "n", "a");
    running.annotations.insert(annotations::NODE.into(), "n".into());
    let start =
        |created| Cluster::start(WatchedNode { created, ..node("2", None, 16) }, vec![running.clone()]);
    assert_eq!([start(DAY - 5).after(0), start(0).after(0)], [REFUSED, UNCHECKED]);
}

#[test]
fn nor_after_an_outage_of_the_api_server_the_plugin_or_the_node() {
    let text = expiring(DAY + 300);
    let outages = [
        (WatchEvent::Disconnected, WatchEvent::Resumed),
        (WatchEvent::Applied(node("1", Some(&text), 0)), WatchEvent::Applied(node("1", Some(&text), 16))),
        (
            WatchEvent::Applied(WatchedNode { is_down: true, ..node("1", Some(&text), 16) }),
            WatchEvent::Applied(node("1", Some(&text), 16)),
        ),
    ];
    for (start, end) in outages {
        let mut cluster = Cluster::start(node("1", Some(&text), 16), Vec::new());
        assert_eq!(cluster.after(0), BELIEVED);
        cluster.apply(start);
        cluster.after(DAY);
        cluster.apply(end);
        assert_eq!(cluster.after(19), REFUSED);
        cluster.apply(WatchEvent::Applied(node("1", Some(&expiring(0)), 16)));
        assert_eq!(cluster.after(0), BELIEVED);
    }
}

#[test]
fn a_resource_that_its_plugin_withdraws_passes_at_once() {
    let empty = json!({"version": 1, "resources": []}).to_string();
    let of_a_starting_plugin = pairs(4);
    for (before, after, outcome) in [
        (expiring(2 * DAY), Some(&*empty), UNCHECKED),
        (expiring(2 * DAY), None, REFUSED),
        (memory(), Some(&*of_a_starting_plugin), REFUSED),
    ] {
        let mut cluster = Cluster::start(node("1", Some(&before), 16), Vec::new());
        assert_eq!(cluster.after(0), BELIEVED);
        cluster.apply(WatchEvent::Applied(node("1", after, 16)));
        cluster.apply(WatchEvent::Applied(node("1", after.map(|text| format!("{text} ")).as_deref(), 16)));
        assert_eq!([cluster.after(119), cluster.after(1)], [outcome, UNCHECKED], "{after:?}");
    }
}

#[test]
fn so_does_one_whose_annotation_is_removed_after_it_has_expired() {
    let mut cluster = Cluster::start(node("1", Some(&expiring(DAY - 1)), 0), Vec::new());
    assert_eq!(cluster.after(DAY), REFUSED);
    cluster.apply(WatchEvent::Applied(node("1", None, 0)));
    assert_eq!(cluster.after(0), UNCHECKED);
}
