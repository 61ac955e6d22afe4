//! Pods of both APIs come and go, while accidents of every kind follow each other at random.
//!
//! No device may have two holders, and no running pod may be killed but by a reboot, or by a kubelet that admits its
//! pods before it has the device list. The kubelet may reject a new pod only for a known cause. For a long run, of
//! about 22 minutes:
//!
//! `LINKMAP_EVENTS=500 LINKMAP_SEED=4 tests/cluster/run accidents::mixed --show-output`

mod node;
mod pods;

use std::collections::BTreeMap;

use fastrand::Rng;
use linkmap_tests::{cluster::*, dra::*, wait_for};

use self::{
    node::{Accident, Node, RESOURCES},
    pods::Pods,
};
use crate::dra::churn::wait_until_all_is_unprepared;

cluster_test!(no_device_has_two_holders_no_pod_is_killed_and_all_ends_up_offered);
fn no_device_has_two_holders_no_pod_is_killed_and_all_ends_up_offered() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let seed = setting("LINKMAP_SEED", 1);
    let events = setting("LINKMAP_EVENTS", quick_or_full(Accident::ALL.len(), 100));
    let mut rng = Rng::with_seed(seed as u64);
    let mut node = Node::start();
    let mut pods = Pods::default();
    let mut counts = BTreeMap::<_, usize>::new();
    let mut coming = Vec::new();
    for event in 0..events {
        if coming.is_empty() {
            coming = Accident::ALL.to_vec();
            rng.shuffle(&mut coming);
        }
        pods.churn(&node, &mut rng);
        let accident = coming.pop().unwrap();
        println!("seed {seed}, event {event}: {accident:?}");
        *counts.entry(accident).or_default() += 1;
        pods.note(accident);
        node.suffer(accident, &mut rng);
    }
    pods.check(&node);

    node.mend();
    sh("kubectl delete pods --all --wait=false");
    wait_until_all_is_unprepared();
    let is_dra = |at: &usize| node.is_dra(*at);
    let (claimed, counted): (Vec<_>, Vec<_>) = (0..RESOURCES.len()).partition(is_dra);
    let free = || devices(&slice()).iter().filter(|device| device["taints"].is_null()).count();
    wait_for(free, |&free| free == claimed.iter().map(|&at| RESOURCES[at].1).sum::<usize>());
    for at in counted {
        wait_for_allocatable(&format!("example.com/{}", RESOURCES[at].0), RESOURCES[at].1 as u32);
    }
    pods.take_everything(&node);
    println!("seed {seed}: {counts:?}\n{}", pods.summary());
}
