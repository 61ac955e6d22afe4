//! Times the slowest request on each graph, with every device free, and the time for `mesh-size`. Each graph is also
//! tried with a fifth of its devices degraded, on a switch, and as tiles.

use std::{
    collections::HashMap,
    hint::black_box,
    time::{Duration, Instant},
};

use itertools::Itertools;
use linkmap::{
    model::{DeviceInfo, Graph, Link, Topology},
    pick::{Request, mesh, pick},
};

fn main() {
    let torus = |side: usize| {
        let step = move |a: usize, b: usize| usize::min(a.abs_diff(b), side - a.abs_diff(b));
        move |a: usize, b: usize| 2 * u32::from(step(a / side, b / side) + step(a % side, b % side) == 1)
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let columns = ["plain", "degraded", "switched", "as tiles", "mesh-size"];
    println!("{:<28} {}", "graph", columns.map(|name| format!("{name:>10}")).join(" "));
    measure("8, switch", 8, |_, _| 12);
    measure("16, torus", 16, torus(4));
    measure(
        "16, tiles of 8 cards",
        16,
        |a, b| if a / 2 == b / 2 { 32 } else { 4 * u32::from(a % 2 == b % 2) },
    );
    measure("16, switch (every set ties)", 16, |_, _| 6);
    measure("16, switch, one link down", 16, |a, b| if (a, b) == (0, 1) { 0 } else { 6 });
    measure("16, no links", 16, |_, _| 0);
    measure("16, pairs", 16, |a, b| 12 * u32::from(a / 2 == b / 2));
    measure("16, two meshes, one link", 16, |a, b| {
        4 * u32::from(a / 8 == b / 8) + u32::from((a, b) == (7, 8))
    });
    measure("16, two meshes, thin links", 16, |a, b| if a / 8 == b / 8 { 16 } else { 1 });
    measure("16, random", 16, |_, _| rng.u32(..4));
    measure("64, no links", 64, |_, _| 0);
    measure("64, pairs", 64, |a, b| 12 * u32::from(a / 2 == b / 2));
    measure("64, switch, one link down", 64, |a, b| if (a, b) == (0, 1) { 0 } else { 6 });
    measure("64, meshes, thin links", 64, |a, b| if a / 8 == b / 8 { 16 } else { 1 });
    measure("64, torus", 64, torus(8));
    measure("64, random", 64, |_, _| rng.u32(..4));
    measure("256, random, 90% linked", 256, |_, _| if rng.u8(..10) == 0 { 0 } else { rng.u32(1..1000) });
    measure_partitions("8 x 8 partitions, mesh", 8, |_, _| 1, 16);
    measure_partitions("8 x 8 partitions, two meshes", 8, |a, b| u32::from(a / 4 == b / 4), 16);
    measure_partitions("8 x 8 partitions, no links", 8, |_, _| 0, 0);
    measure_partitions("16 x 4 partitions, torus", 4, torus(4), 16);
    measure_partitions("16 x 4 partitions, no links", 4, |_, _| 0, 0);
    measure_partitions("32 x 2 partitions, random", 2, |_, _| rng.u32(..4), 16);
}

/// Times picks among 64 partitions, on an idle node and with random ones taken, with and without `links: require`.
fn measure_partitions(
    name: &str,
    each: usize,
    mut lanes: impl FnMut(usize, usize) -> u32,
    sibling_lanes: u32,
) {
    let cards = (0..64 / each).tuple_combinations().map(|(a, b)| ((a, b), lanes(a, b)));
    let cards: HashMap<_, _> = cards.collect();
    let mut topology =
        topology(64, |a, b| cards.get(&(a / each, b / each)).copied().unwrap_or(sibling_lanes));
    let places = topology.devices.clone();
    for (at, device) in topology.devices.iter_mut().enumerate() {
        let card = &places[at / each * each];
        *device = DeviceInfo { id: device.id.clone(), partition_of: Some(card.id.clone()), ..card.clone() };
    }
    let (graph, mut rng) = (Graph::new(&topology), fastrand::Rng::with_seed(1));
    let mut slowest = Duration::ZERO;
    for (percent_taken, require_links) in [0, 5, 10, 20, 30, 50].into_iter().cartesian_product([false, true])
    {
        let free = (0..64).filter(|_| rng.u8(..100) >= percent_taken).collect_vec();
        for size in 1..=free.len() {
            let request = Request { free: &free, size, require_links, ..Request::default() };
            slowest = slowest.max(median(|| pick(&graph, request)));
        }
    }
    println!("{name:<28} {slowest:>10.2?}");
}

fn topology(size: usize, mut lanes: impl FnMut(usize, usize) -> u32) -> Topology {
    let place = |at: usize| DeviceInfo {
        numa: Some((2 * at / size) as u32),
        pcie: vec![(at / 4).to_string(), (at / 2).to_string()],
        ..DeviceInfo::new(at.to_string())
    };
    let links =
        (0..size).tuple_combinations().map(|(a, b)| Link::new(a.to_string(), b.to_string(), lanes(a, b)));
    Topology { devices: (0..size).map(place).collect(), links: links.collect(), degraded: false }
}

fn measure(name: &str, size: usize, lanes: impl FnMut(usize, usize) -> u32) {
    let (plain, free) = (topology(size, lanes), (0..size).collect_vec());
    let with = |change: &dyn Fn(usize, &mut DeviceInfo)| {
        let mut topology = plain.clone();
        topology.devices.iter_mut().enumerate().for_each(|(at, device)| change(at, device));
        Graph::new(&topology)
    };
    let graphs = [
        with(&|_, _| {}),
        with(&|at, device| device.degraded = at % 5 == 1),
        with(&|_, device| device.switched = true),
        with(&|at, device| device.tile_of = Some((at / 2).to_string())),
    ];
    let slowest = graphs.each_ref().map(|graph| {
        let time = |size| median(|| pick(graph, Request { free: &free, size, ..Request::default() }));
        // Each size of the largest graph would take minutes.
        let times = (1..=size).step_by(size.div_ceil(64)).map(time);
        format!("{:>10.2?}", times.max().unwrap())
    });
    println!("{name:<28} {} {:>10.2?}", slowest.join(" "), median(|| mesh::largest(&graphs[0], &free)));
}

fn median<T>(work: impl Fn() -> T) -> Duration {
    let once = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    };
    (0..7).map(once).sorted().nth(3).unwrap()
}
