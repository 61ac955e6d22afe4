//! GetPreferredAllocation's work on 8 cards of 80 GiB in units of 256 MiB, from bytes to bytes.

use std::{hint::black_box, sync::Arc, time::Instant};

use itertools::Itertools;
use linkmap::topology::{DeviceInfo, Link};
use linkmap_plugin::{
    config,
    kubelet::proto::{Ids, Wish},
    resource::{Hint, Resource},
    source::{Card, Plain, Pool},
};
use prost::Message;

fn main() {
    let rule = config::parse("resources: [{source: nvidia, share: {memory: 256Mi}}]").unwrap().remove(0);
    let ids = (0..8).map(|card| format!("GPU-{card:08}-0000-0000-0000-000000000000")).collect_vec();
    let card = |id: &String| {
        Card::new(
            DeviceInfo { memory_mib: Some(80 << 10), ..DeviceInfo::new(id) },
            id.clone(),
            Default::default(),
        )
    };
    let links = ids.iter().tuple_combinations().map(|(a, b)| Link::new(a, b, 12)).collect();
    let pool = Pool {
        cards: ids.iter().map(card).collect(),
        links,
        ..Pool::new("example.com/memory".into(), &Plain)
    };
    let resource = Resource::new(Arc::new(rule), pool).unwrap();

    let mut available = resource.units.iter().map(|unit| unit.id.clone()).collect_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut available);
    for size in [1, 160, 320] {
        let request = Wish { available: available.clone(), must_include: Vec::new(), size }.encode_to_vec();
        let once = |_| {
            let start = Instant::now();
            black_box(
                Ids { ids: resource.prefer(&Wish::decode(&*request).unwrap(), &Hint::default()) }
                    .encode_to_vec(),
            );
            start.elapsed()
        };
        println!(
            "{size:>3} of {} ids: {:.2?}",
            available.len(),
            (0..101).map(once).sorted().nth(50).unwrap()
        );
    }
}
