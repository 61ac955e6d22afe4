mod brute_force;

use std::time::SystemTime;

use linkmap_k8s::{
    objects::{BudgetObject, NodeObject, PodObject},
    pod::Pod,
    watch::WatchEvent,
};
use serde_json::{Value, from_value, json};
use tokio::time::Instant;

use super::*;
use crate::ledger::tests::{GPU, MEMORY, memory, pairs};

/// Makes a pod that is labelled with its name.
fn pod(name: &str, priority: i32, requests: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "ns", "uid": name, "labels": {"name": name}});
    json!({"metadata": metadata, "spec": {"priority": priority, "containers": [{"resources": {"requests": requests}}]}})
}

fn patched(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

fn on(node: &str, cards: &str, pod: Value) -> Value {
    patched(
        pod,
        json!({"metadata": {"annotations": {"linkmap/gpu-uuid": cards}}, "spec": {"nodeName": node}}),
    )
}

fn node(name: &str, annotation: &str, allocatable: Value) -> Value {
    json!({"metadata": {"name": name, "annotations": {"linkmap/topology": annotation}}, "status": {"allocatable": allocatable}})
}

fn budget(name: &str, allowed: u32, pods: &[&str]) -> Value {
    let selector = json!({"matchExpressions": [{"key": "name", "operator": "In", "values": pods}]});
    json!({"metadata": {"name": name, "namespace": "ns"}, "spec": {"selector": selector}, "status": {"disruptionsAllowed": allowed}})
}

fn read(pod: &Value) -> Pod {
    from_value::<PodObject>(pod.clone()).unwrap().into()
}

struct Cluster(Ledger);

impl Cluster {
    fn new(nodes: &[Value], pods: &[Value]) -> Self {
        let mut ledger = Ledger::default();
        let nodes = nodes.iter().map(|node| from_value::<NodeObject>(node.clone()).unwrap().into());
        ledger.apply_nodes(WatchEvent::Listed(nodes.collect()), Instant::now(), SystemTime::now());
        ledger.apply_pods(WatchEvent::Listed(pods.iter().map(read).collect()), Instant::now());
        Self(ledger)
    }

    /// Makes the nodes n and m. Each card of 8 GiB holds two pods of 4 GiB, such as na1 and na2 on n's card a.
    fn with_full_cards() -> Self {
        let nodes = ["n", "m"].map(|name| node(name, &memory(), json!({MEMORY: 16, "cpu": 8, "pods": 110})));
        let names = itertools::iproduct!(["n", "m"], ["a", "b"], 1..=2);
        let pods = names.map(|(node, card, n)| {
            on(node, card, pod(&format!("{node}{card}{n}"), 0, json!({MEMORY: 4, "cpu": 1})))
        });
        Self::new(&nodes, &pods.collect_vec())
    }

    fn put(&mut self, pod: &Value) {
        self.0.apply_pods(WatchEvent::Applied(read(pod)), Instant::now());
    }

    fn edit(&mut self, uid: &str, edit: impl FnOnce(&mut Pod)) {
        let mut pod = Pod::clone(self.0.pod(uid).unwrap());
        edit(&mut pod);
        self.0.apply_pods(WatchEvent::Applied(pod), Instant::now());
    }

    fn set_budgets(&mut self, budgets: &[Value]) {
        let budgets = budgets.iter().map(|budget| from_value::<BudgetObject>(budget.clone()).unwrap().into());
        self.0.budgets.apply(WatchEvent::Listed(budgets.collect()));
    }

    fn victims(
        &self,
        pod: &Value,
        proposed: BTreeMap<String, Victims>,
        filtered: &str,
    ) -> BTreeMap<String, Victims> {
        let pod = read(pod);
        let clients = &KubeshareClients::new(true);
        let request = &PodRequest::of(&pod).unwrap();
        Preemption { ledger: &self.0, placer: &mut Placer::default(), clients, request }
            .run(proposed, |node| node == filtered)
    }

    /// Takes and returns victims as in `n:p,q m:r`. The filter has just refused n.
    fn preempt(&self, pod: &Value, proposed: &str) -> String {
        let parse = |(node, uids): (&str, &str)| {
            (
                node.to_owned(),
                Victims { uids: uids.split_terminator(',').map(String::from).collect(), violations: 0 },
            )
        };
        let proposed = proposed.split(' ').filter_map(|node| node.split_once(':')).map(parse).collect();
        self.victims(pod, proposed, "n")
            .iter()
            .map(|(node, victims)| format!("{node}:{}", victims.uids.join(",")))
            .join(" ")
    }
}

fn urgent(gib: u32) -> Value {
    pod("urgent", 10, json!({MEMORY: gib}))
}

#[test]
fn victims_come_from_one_card_and_a_node_where_none_help_is_dropped() {
    let mut cluster = Cluster::with_full_cards();
    assert_eq!(cluster.preempt(&urgent(8), "n:na1,nb1 m: unknown:x"), "m:mb1,mb2 n:nb1,nb2");
    assert_eq!(cluster.preempt(&urgent(9), "n:na1,na2,nb1"), "");
    assert_eq!(cluster.preempt(&pod("plain", 10, json!({"cpu": 6})), "n:na1,nb1 m:"), "n:na1,nb1");

    cluster.edit("nb2", |pod| pod.scheduling.priority = 10);
    assert_eq!(cluster.preempt(&urgent(8), "n:na1,nb1"), "n:na1,na2");
    cluster.edit("na2", |pod| pod.kubelet_uid = "static".into());
    assert_eq!(cluster.preempt(&urgent(8), "n:na1,nb1"), "");
}

#[test]
fn at_the_same_cost_victims_free_the_widest_cards_of_any_node_but_never_at_a_higher_one() {
    let wide_and_narrow = pairs(4).replace("[0,1,4]", "[0,1,24]");
    let nodes =
        [("n", wide_and_narrow), ("m", pairs(16))].map(|(name, text)| node(name, &text, json!({GPU: 4})));
    let names = itertools::iproduct!(["n", "m"], ["a", "b", "c", "d"]);
    let pods = names.map(|(node, card)| on(node, card, pod(&format!("{node}{card}"), 0, json!({GPU: 1}))));
    let mut cluster = Cluster::new(&nodes, &pods.collect_vec());
    let pair = pod("urgent", 10, json!({GPU: 2}));
    assert_eq!(cluster.preempt(&pair, "n:nb,nd m:mb,md"), "n:na,nb");

    cluster.edit("na", |pod| pod.scheduling.priority = 1);
    assert_eq!(cluster.preempt(&pair, "n:nb,nd"), "n:nc,nd");
    assert_eq!(cluster.preempt(&pair, "n:nb,nd m:mb,md"), "m:mc,md");
    ["mb", "mc"].into_iter().for_each(|uid| cluster.edit(uid, |pod| pod.scheduling.priority = 1));
    assert_eq!(cluster.preempt(&pair, "n:nb,nd m:ma,md"), "n:nc,nd");
}

#[test]
fn victims_free_linked_cards_if_the_pod_needs_those() {
    let pods = [("a", 3), ("b", 1), ("c", 4), ("d", 2)]
        .map(|(card, priority)| on("n", card, pod(card, priority, json!({GPU: 1}))));
    let cluster = Cluster::new(&[node("n", &pairs(4), json!({GPU: 4}))], &pods);
    let pair = |links| {
        patched(
            pod("urgent", 10, json!({GPU: 2})),
            json!({"metadata": {"annotations": {"linkmap/links": links}}}),
        )
    };
    assert_eq!(["require", "prefer"].map(|links| cluster.preempt(&pair(links), "n:d,b")), ["n:a,b", "n:d,b"]);
}

#[test]
fn a_victim_stays_if_the_scheduler_may_have_had_another_reason() {
    let mut cluster = Cluster::with_full_cards();
    cluster.put(&on("n", "", pod("plain", 1, json!({"cpu": 1}))));
    assert_eq!(cluster.preempt(&urgent(8), "n:na1,plain,nb1,unseen"), "n:plain,nb1,nb2,unseen");

    let with_port = patched(urgent(8), json!({"spec": {"initContainers": [{"ports": [{"hostPort": 80}]}]}}));
    assert_eq!(cluster.preempt(&with_port, "n:na1,nb1"), "n:na1,nb1,nb2");

    let avoiding = |name| {
        let terms = json!([{"labelSelector": {"matchLabels": {"name": name}}}]);
        let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
        patched(on("n", "a", pod("na1", 0, json!({MEMORY: 4}))), json!({"spec": {"affinity": affinity}}))
    };
    for (avoided, victims) in [("urgent", "n:na1,na2"), ("other", "n:nb1,nb2")] {
        cluster.put(&avoiding(avoided));
        assert_eq!(cluster.preempt(&urgent(8), "n:na1,nb1"), victims);
    }

    // Nothing that the manager can see calls for a victim now.
    cluster.edit("nb1", |pod| pod.ended = true);
    let with_volume = patched(urgent(4), json!({"spec": {"volumes": [{"persistentVolumeClaim": {}}]}}));
    assert_eq!([urgent(4), with_volume].map(|pod| cluster.preempt(&pod, "n:na2")), ["", "n:na2"]);
}

#[test]
fn victims_are_exchanged_only_for_those_that_free_enough_of_all_else() {
    let mut cluster = Cluster::with_full_cards();
    cluster.put(&on("n", "a", pod("na1", 1, json!({MEMORY: 4, "cpu": 4}))));
    let needing = |cpu| pod("urgent", 10, json!({MEMORY: 8, "cpu": cpu}));
    assert_eq!([3, 4].map(|cpu| cluster.preempt(&needing(cpu), "n:na1,nb1")), ["n:nb1,nb2", "n:na2,nb1,nb2"]);
    assert_eq!(cluster.preempt(&needing(5), "n:na1,nb1"), "n:na1,na2");
}

#[test]
fn budgets_count_before_priorities_and_without_them_the_schedulers_count_stands() {
    let mut cluster = Cluster::with_full_cards();
    cluster.edit("na1", |pod| pod.scheduling.priority = 9);
    let ask = |cluster: &Cluster| {
        let proposed = [("n".into(), Victims { uids: vec!["na2".into(), "nb1".into()], violations: 7 })];
        let Victims { uids, violations } =
            cluster.victims(&urgent(8), proposed.into(), "").remove("n").unwrap();
        format!("{} {violations}", uids.join(","))
    };
    assert_eq!(ask(&cluster), "nb1,nb2 7");
    cluster.set_budgets(&[budget("b", 1, &["nb1", "nb2"])]);
    assert_eq!(ask(&cluster), "na1,na2 0");
    cluster.set_budgets(&[budget("all", 0, &["na1", "na2", "nb1", "nb2"])]);
    assert_eq!(ask(&cluster), "nb1,nb2 2");
}

#[test]
fn asked_again_while_its_victims_end_it_names_no_others_on_any_node() {
    let mut cluster = Cluster::with_full_cards();
    let nominated = patched(urgent(8), json!({"status": {"nominatedNodeName": "n"}}));
    cluster.put(&nominated);
    ["nb1", "nb2"].iter().for_each(|uid| cluster.edit(uid, |pod| pod.is_terminating = true));
    cluster.set_budgets(&[budget("b", 0, &["nb1", "nb2"])]);
    assert_eq!(cluster.preempt(&nominated, "n:na1,nb1 m:ma1,mb1"), "n:nb1,nb2");
    // The scheduler has seen them go, and the manager has not.
    assert_eq!(cluster.preempt(&nominated, "m:ma1,mb1"), "");
    // The manager has, and the scheduler has not.
    ["nb1", "nb2"].iter().for_each(|uid| cluster.edit(uid, |pod| pod.ended = true));
    assert_eq!(cluster.preempt(&nominated, "n:na1,nb1 m:ma1,mb1"), "n:nb1");
    assert_eq!(cluster.preempt(&nominated, "n:na1,na2 m:ma1,mb1"), "");

    // The cleared card is not offered to a second pod, unless that is more urgent.
    let second = |priority| pod("second", priority, json!({MEMORY: 8}));
    assert_eq!([10, 11].map(|priority| cluster.preempt(&second(priority), "n:na1,na2")), ["n:na1,na2", ""]);
}

#[test]
fn a_search_that_runs_out_of_steps_still_names_no_needless_victim() {
    let cards = (0..64).map(|card| json!({"id": card.to_string(), "units": 1})).collect_vec();
    let links = (0..64).flat_map(|card| [1, 8].map(|step| (card, (card + step) % 64, 1))).collect_vec();
    let spec =
        json!({"name": GPU, "policy": "spread", "require_links": true, "cards": cards, "links": links});
    let pods =
        (0..64).map(|card| on("n", &card.to_string(), pod(&card.to_string(), card * 7 % 5, json!({GPU: 1}))));
    let cluster = Cluster::new(
        &[node("n", &json!({"version": 1, "resources": [spec]}).to_string(), json!({}))],
        &pods.collect_vec(),
    );
    assert_eq!(cluster.preempt(&pod("urgent", 10, json!({GPU: 40})), "n:").split(',').count(), 40);
}

#[test]
fn nor_does_it_name_dearer_ones_than_the_scheduler_did() {
    let cards = ["a", "b", "c", "d"].map(|id| json!({"id": id, "units": 80}));
    let annotation =
        json!({"version": 1, "resources": [{"name": MEMORY, "policy": "one-card", "cards": cards}]});
    let mut rng = fastrand::Rng::with_seed(17);
    let pods = itertools::iproduct!(["a", "b", "c", "d"], 0..20).map(|(card, n)| {
        let requests = json!({MEMORY: 3 + n % 2 * 2, "cpu": 1 + n % 5, "memory": rng.u32(1..20)});
        on("n", card, pod(&format!("{card}{n}"), if card == "d" { 0 } else { 5 }, requests))
    });
    let cluster = Cluster::new(
        &[node("n", &annotation.to_string(), json!({"cpu": 240, "memory": 1}))],
        &pods.collect_vec(),
    );
    let proposed = format!("n:{}", (0..17).map(|n| format!("d{n}")).join(","));
    let victims =
        cluster.preempt(&pod("urgent", 10, json!({MEMORY: 60, "cpu": 48, "memory": 200})), &proposed);
    assert!(
        victims.starts_with("n:d") && victims.matches('d').count() == victims.split(',').count(),
        "{victims}"
    );
}

#[test]
fn a_nominated_pod_is_taken_to_go_where_it_costs_the_next_one_least() {
    for (stuck, open) in [("a", "b"), ("b", "a")] {
        let share = |name, priority| pod(name, priority, json!({MEMORY: 4}));
        let ending = |name, card| {
            patched(on("n", card, share(name, 0)), json!({"metadata": {"deletionTimestamp": "now"}}))
        };
        let nominated = patched(share("nominated", 10), json!({"status": {"nominatedNodeName": "n"}}));
        let pods = [
            on("n", stuck, share("vip", 99)),
            ending("x", stuck),
            ending("y", open),
            on("n", open, share("low", 0)),
            nominated,
        ];
        assert_eq!(
            Cluster::new(&[node("n", &memory(), json!({}))], &pods).preempt(&urgent(8), "n:"),
            "n:low,y"
        );
    }
}
