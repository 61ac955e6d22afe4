//! Times the slowest request on each graph, with every device free, and the time for `mesh-size`.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use itertools::Itertools;
use linkmap::{
    graph::Graph,
    mesh,
    pick::{Request, pick},
    topology::{DeviceInfo, Link, Topology},
};

fn main() {
    let torus = |side: usize| {
        let step = move |a: usize, b: usize| usize::min(a.abs_diff(b), side - a.abs_diff(b));
        move |a: usize, b: usize| 2 * u32::from(step(a / side, b / side) + step(a % side, b % side) == 1)
    };
    let mut rng = fastrand::Rng::with_seed(1);
    println!("{:<28} {:>5} {:>12} {:>12}", "graph", "size", "pick", "mesh-size");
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
    measure("64, torus", 64, torus(8));
    measure("64, 8 x 8 partitions", 64, |a, b| if a / 8 == b / 8 { 8 } else { 1 });
    measure("64, random", 64, |_, _| rng.u32(..4));
    measure("256, random, 90% linked", 256, |_, _| if rng.u8(..10) == 0 { 0 } else { rng.u32(1..1000) });
}

fn measure(name: &str, size: usize, mut lanes: impl FnMut(usize, usize) -> u32) {
    let place = |at: usize| DeviceInfo {
        numa: Some((2 * at / size) as u32),
        pcie: vec![(at / 4).to_string(), (at / 2).to_string()],
        ..DeviceInfo::new(at.to_string())
    };
    let links =
        (0..size).tuple_combinations().map(|(a, b)| Link::new(a.to_string(), b.to_string(), lanes(a, b)));
    let topology =
        Topology { devices: (0..size).map(place).collect(), links: links.collect(), degraded: false };
    let (graph, free) = (Graph::new(&topology), (0..size).collect_vec());

    let time = |size| (median(|| pick(&graph, Request { free: &free, size, ..Request::default() })), size);
    let (slowest, at) = (1..=size).map(time).max().unwrap();
    println!("{name:<28} {at:>5} {slowest:>12.2?} {:>12.2?}", median(|| mesh::largest(&graph, &free)));
}

fn median<T>(work: impl Fn() -> T) -> Duration {
    let once = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    };
    (0..7).map(once).sorted().nth(3).unwrap()
}
