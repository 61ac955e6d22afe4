//! Compares the victims on random nodes with the cheapest of all sets of pods, and with the best cards that those free.
//!
//! For a long run: `LINKMAP_CASES=40000 cargo test -p linkmap-manager --lib brute_force -- --nocapture`

use std::cmp::Reverse;

use fastrand::Rng;
use linkmap::{
    model::{DeviceInfo, Graph, Link, Topology},
    pick::{Request, pick, rate},
};

use super::*;

const GIB_PER_CARD: u32 = 8;
const CPUS: u32 = 24;

/// Describes a pod. The node has memory cards, and whole cards that may have replicas.
#[derive(Clone, Debug, Default)]
struct Model {
    name: String,
    priority: i32,
    is_terminating: bool,
    cpu: u32,
    gib: u32,
    /// Its share of the time in tenths.
    time: u32,
    memory_card: usize,
    /// Lists the card of each unit. For the urgent pod only their number counts.
    cards: Vec<usize>,
}

#[derive(Debug)]
struct Case {
    memory_cards: usize,
    cards: usize,
    replicas: usize,
    links: Vec<(usize, usize, u32)>,
    max_pods: usize,
    pods: Vec<Model>,
    /// Lists each budget's allowance and pods.
    budgets: Vec<(usize, Vec<String>)>,
    urgent: Model,
    requires_links: bool,
    has_host_port: bool,
}

impl Model {
    fn holds_a_device(&self) -> bool {
        self.gib > 0 || !self.cards.is_empty()
    }

    fn to_json(&self) -> Value {
        let mut pod =
            pod(&self.name, self.priority, json!({"cpu": self.cpu, MEMORY: self.gib, GPU: self.cards.len()}));
        if self.time > 0 {
            pod["metadata"]["annotations"] =
                json!({"kubeshare/gpu_request": format!("0.{}", self.time), "kubeshare/gpu_limit": "1"});
        }
        pod["metadata"]["deletionTimestamp"] = json!(self.is_terminating.then_some("2030-01-01T00:00:00Z"));
        pod
    }
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let kind = rng.u8(..5);
        let cards = rng.usize(3..9);
        let memory_cards = rng.usize(1..4);
        let (has_memory, has_cards, has_time) = (kind <= 2, kind >= 2, kind == 0);
        let links = (0..cards)
            .tuple_combinations()
            .filter(|_| rng.u8(..5) < 2)
            .map(|(a, b)| (a, b, 1 + (a * b) as u32 % 3))
            .collect();
        let replicas = rng.choice([1, 1, 2]).unwrap();
        let mut units = (0..cards * replicas).map(|unit| unit % cards).collect_vec();
        rng.shuffle(&mut units);
        let mut left = vec![(GIB_PER_CARD, 10); memory_cards];
        let mut random_pod = |name: usize| {
            let memory_card = rng.usize(..memory_cards);
            let (gib_left, time_left) = &mut left[memory_card];
            let gib = if has_memory { rng.u32(..5).min(*gib_left) } else { 0 };
            let time = if has_time && gib > 0 { rng.u32(..6).min(*time_left) } else { 0 };
            (*gib_left, *time_left) = (*gib_left - gib, *time_left - time);
            let size = if has_cards { rng.choice([0, 1, 1, 1, 2]).unwrap() } else { 0 };
            let cards = units.split_off(units.len().saturating_sub(size));
            let priority = rng.choice([-1, 0, 0, 0, 1, 1, 2, 3]).unwrap();
            let is_terminating = rng.u8(..12) == 0;
            Model {
                name: name.to_string(),
                priority,
                is_terminating,
                cpu: rng.u32(..4),
                gib,
                time,
                memory_card,
                cards,
            }
        };
        let pods = (0..10).map(&mut random_pod).collect_vec();
        let some_pods =
            |rng: &mut Rng| pods.iter().filter(|_| rng.u8(..3) == 0).map(|pod| pod.name.clone()).collect();
        let budgets = (0..rng.u8(..4)).map(|_| (rng.usize(..3), some_pods(rng))).collect();
        let urgent = Model {
            name: "urgent".into(),
            priority: 3,
            cpu: rng.choice([0, 1, 12, 16]).unwrap(),
            gib: if has_memory { rng.u32(2..10) } else { 0 },
            time: if has_time { rng.u32(1..10) } else { 0 },
            cards: vec![0; if has_cards { rng.usize(1..6) } else { 0 }],
            ..Model::default()
        };
        let requires_links = rng.u8(..4) > 0;
        let has_host_port = rng.u8(..5) == 0;
        Self {
            memory_cards,
            cards,
            replicas,
            links,
            max_pods: rng.usize(8..14),
            pods,
            budgets,
            urgent,
            requires_links,
            has_host_port,
        }
    }

    fn staying<'a>(&'a self, victims: &'a [&Model]) -> impl Iterator<Item = &'a Model> {
        self.pods.iter().filter(|pod| victims.iter().all(|victim| victim.name != pod.name))
    }

    /// Says whether the scheduler's own filters pass the pod.
    fn totals_fit(&self, victims: &[&Model]) -> bool {
        let fits = |amount: fn(&Model) -> u32, total: usize| {
            amount(&self.urgent) == 0
                || self.staying(victims).chain([&self.urgent]).map(amount).sum::<u32>() <= total as u32
        };
        fits(|pod| pod.cpu, CPUS as usize)
            && fits(|_| 1, self.max_pods)
            && fits(|pod| pod.gib, self.memory_cards * GIB_PER_CARD as usize)
            && fits(|pod| pod.cards.len() as u32, self.cards * self.replicas)
    }

    fn cards_fit(&self, victims: &[&Model]) -> bool {
        let has_room = |card| {
            let here = || self.staying(victims).filter(|pod| pod.memory_card == card).chain([&self.urgent]);
            here().map(|pod| pod.gib).sum::<u32>() <= GIB_PER_CARD
                && here().map(|pod| pod.time).sum::<u32>() <= 10
        };
        let mut free = vec![self.replicas; self.cards];
        self.staying(victims).flat_map(|pod| &pod.cards).for_each(|&card| free[card] -= 1);
        let mut group = (0..self.cards).map(|card| if self.requires_links { card } else { 0 }).collect_vec();
        for &(a, b, _) in self.links.iter().filter(|&&(a, b, _)| free[a] > 0 && free[b] > 0) {
            let (from, to) = (group[a], group[b]);
            group.iter_mut().filter(|group| **group == from).for_each(|group| *group = to);
        }
        let units_in = |id: usize| {
            (0..self.cards).filter(|&card| group[card] == id).map(|card| free[card]).sum::<usize>()
        };
        (0..self.memory_cards).any(has_room)
            && (0..self.cards).any(|id| units_in(id) >= self.urgent.cards.len())
    }

    /// Returns the scheduler's choice: all less urgent pods, less each that it can spare in turn.
    fn proposed(&self) -> Option<Vec<&Model>> {
        let mut victims = self.pods.iter().filter(|pod| pod.priority < self.urgent.priority).collect_vec();
        victims.sort_by_key(|pod| pod.priority);
        for at in (0..victims.len()).rev() {
            let spared = victims.remove(at);
            if !self.totals_fit(&victims) {
                victims.insert(at, spared);
            }
        }
        self.totals_fit(&victims).then_some(victims)
    }

    fn cost(&self, victims: &[&Model]) -> (usize, Vec<Option<i32>>) {
        let is_broken = |(allowed, pods): &&(usize, Vec<String>)| {
            victims.iter().filter(|pod| !pod.is_terminating && pods.contains(&pod.name)).count() > *allowed
        };
        let priorities = victims.iter().map(|pod| (!pod.is_terminating).then_some(pod.priority));
        (self.budgets.iter().filter(is_broken).count(), priorities.sorted().rev().collect())
    }

    /// Rates the cards that the pod gets once these victims have gone, if it asks for several whole ones.
    fn rating(&self, victims: &[&Model]) -> Option<Rating> {
        let size = Some(self.urgent.cards.len()).filter(|&size| size > 1 && self.replicas == 1)?;
        let devices = (0..self.cards).map(|card| DeviceInfo::new(card.to_string())).collect();
        let links = self.links.iter().map(|&(a, b, lanes)| Link::new(a.to_string(), b.to_string(), lanes));
        let graph = &Graph::new(&Topology { devices, links: links.collect(), degraded: false });
        let is_free = |card: &usize| self.staying(victims).all(|pod| !pod.cards.contains(card));
        let free = (0..self.cards).filter(is_free).collect_vec();
        Some(rate(graph, &pick(graph, Request { free: &free, size, ..Request::default() })))
    }

    fn cluster(&self) -> Cluster {
        let cards = |prefix: &str, count, units: usize| {
            (0..count).map(|card| json!({"id": format!("{prefix}{card}"), "units": units})).collect_vec()
        };
        let annotation = json!({"version": 1, "resources": [
            {"name": GPU, "policy": "spread", "cards": cards("g", self.cards, self.replicas), "links": self.links},
            {"name": MEMORY, "policy": "one-card", "unit_mib": 1024, "cards": cards("m", self.memory_cards, GIB_PER_CARD as usize)},
        ]});
        let gib = self.memory_cards as u32 * GIB_PER_CARD;
        let allocatable =
            json!({"cpu": CPUS, "pods": self.max_pods, GPU: self.cards * self.replicas, MEMORY: gib});
        let bound = |pod: &Model| {
            let memory_card = (pod.gib > 0).then(|| format!("m{}", pod.memory_card));
            on(
                "n",
                &pod.cards.iter().map(|card| format!("g{card}")).chain(memory_card).join(","),
                pod.to_json(),
            )
        };
        let mut cluster = Cluster::new(
            &[node("n", &annotation.to_string(), allocatable)],
            &self.pods.iter().map(bound).collect_vec(),
        );
        let to_json = |(at, (allowed, pods)): (usize, &(usize, Vec<String>))| {
            budget(&at.to_string(), *allowed as u32, &pods.iter().map(String::as_str).collect_vec())
        };
        cluster.set_budgets(&self.budgets.iter().enumerate().map(to_json).collect_vec());
        cluster
    }

    fn ask(&self, cluster: &Cluster, proposed: &[&Model]) -> Vec<&Model> {
        let links = if self.requires_links { "require" } else { "prefer" };
        let init = json!([{"ports": [{"hostPort": u8::from(self.has_host_port)}]}]);
        let patch =
            json!({"metadata": {"annotations": {"linkmap/links": links}}, "spec": {"initContainers": init}});
        let proposed = format!("n:{}", proposed.iter().map(|pod| &pod.name).join(","));
        let answer = cluster.preempt(&patched(self.urgent.to_json(), patch), &proposed);
        answer.split([':', ',']).skip(1).map(|name| &self.pods[name.parse::<usize>().unwrap()]).collect()
    }
}

#[test]
fn the_victims_are_the_cheapest_that_brute_force_finds_and_stay_the_same() {
    let mut rng = Rng::with_seed(15);
    let cases = std::env::var("LINKMAP_CASES").map_or(1500, |text| text.parse().unwrap());
    let (mut corrected, mut dropped) = (0, 0);
    for _ in 0..cases {
        let case = Case::random(&mut rng);
        let Some(proposed) = case.proposed() else { continue };
        let kept =
            proposed.iter().copied().filter(|pod| case.has_host_port || !pod.holds_a_device()).collect_vec();
        let optional =
            case.staying(&kept).filter(|pod| pod.holds_a_device() && pod.priority < case.urgent.priority);
        let all = optional.collect_vec().into_iter().powerset().map(|added| [&kept[..], &added].concat());
        let helps = |victims: &[&Model]| case.totals_fit(victims) && case.cards_fit(victims);
        let least = all
            .filter(|victims| helps(victims))
            .map(|victims| (case.cost(&victims), Reverse(case.rating(&victims))))
            .min();

        let mut cluster = case.cluster();
        let victims = case.ask(&cluster, &proposed);
        let Some((least, Reverse(best_cards))) = least else {
            assert!(victims.is_empty(), "{case:#?} {victims:?}");
            dropped += 1;
            continue;
        };
        assert_eq!(case.cost(&victims), least, "{case:#?} {proposed:?} {victims:?}");
        assert_eq!(case.rating(&victims), best_cards, "{case:#?} {proposed:?} {victims:?}");
        assert!(
            helps(&victims) && kept.iter().all(|pod| victims.iter().any(|victim| victim.name == pod.name))
        );
        assert!(
            victims.is_sorted_by_key(|pod| -pod.priority)
                && victims.iter().all(|pod| pod.priority < case.urgent.priority)
        );
        corrected += usize::from(case.cost(&proposed) != least);

        // Once the victims are terminating, they are named again, or else others that are ending anyway.
        victims.iter().for_each(|pod| cluster.edit(&pod.name, |pod| pod.is_terminating = true));
        let is_ending = |pod: &&Model| cluster.0.pod(&pod.name).unwrap().is_terminating;
        let again = case.ask(&cluster, &proposed);
        assert!(again.iter().all(is_ending), "{case:#?}");
        assert!(
            case.pods.iter().any(|pod| pod.is_terminating) || format!("{again:?}") == format!("{victims:?}"),
            "{case:#?}"
        );
    }
    println!("of {cases} cases, {corrected} were corrected and {dropped} dropped");
    assert!(corrected > cases / 5 && dropped > cases / 20, "{corrected} {dropped}");
}
