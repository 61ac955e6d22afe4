mod brute_force;
mod machines;

use std::{cmp::Reverse, collections::HashMap};

use super::*;
use crate::{
    model::{DeviceInfo, Topology},
    testing::{fixture, graph_of, random_node, random_topology, topology_of},
};

fn pick_from_all(graph: &Graph, size: usize) -> Vec<usize> {
    pick(graph, Request { free: &(0..graph.size()).collect_vec(), size, ..Request::default() })
}

/// Makes the graph with these devices degraded.
fn with_faults(mut topology: Topology, faults: &[(usize, Degradation)]) -> Graph {
    faults.iter().for_each(|&(at, degradation)| topology.devices[at].set_degradation(degradation));
    Graph::new(&topology)
}

#[test]
fn four_linked_cards_beat_two_pairs_with_more_lanes() {
    let graph = graph_of(8, |a, b| match (a, b) {
        (0, 1) | (2, 3) => 24,
        (4, 5) => 0,
        _ => 8 * u32::from(a >= 4),
    });
    let [pairs, mesh] = [[0, 1, 2, 3], [4, 5, 6, 7]].map(|set| rate(&graph, &set));
    assert_eq!([(pairs.width, pairs.lanes), (mesh.width, mesh.lanes)], [(0, 48), (16, 40)]);
    assert_eq!(pick_from_all(&graph, 4), [4, 5, 6, 7]);
}

#[test]
fn the_lanes_to_a_switch_count_once() {
    let mut topology = topology_of(8, |_, b| if b == 7 { 10 } else { 12 });
    let widths = |topology: &Topology| {
        [&[0, 1][..], &[0, 1, 2, 3], &[0, 1, 2, 7]].map(|set| rate(&Graph::new(topology), set).width)
    };
    assert_eq!(widths(&topology), [12, 36, 30]);
    topology.devices.iter_mut().for_each(|device| device.switched = true);
    assert_eq!(widths(&topology), [12, 12, 10]);
}

#[test]
fn an_even_number_of_tiles_goes_by_lanes_and_an_odd_one_by_width() {
    let mut topology = topology_of(8, |a, b| if a / 2 == b / 2 { 32 } else { 4 * u32::from(a % 2 == b % 2) });
    assert_eq!(pick_from_all(&Graph::new(&topology), 4), [0, 2, 4, 6]);
    for (at, device) in topology.devices.iter_mut().enumerate() {
        device.tile_of = Some((at / 2).to_string());
    }
    let tiles = Graph::new(&topology);
    assert_eq!([pick_from_all(&tiles, 4), pick_from_all(&tiles, 3)], [vec![0, 1, 2, 3], vec![0, 2, 4]]);
    // The two tiles of a card need none of its links.
    let link_fault = with_faults(topology, &[(4, Degradation::Links), (5, Degradation::Links)]);
    assert_eq!(
        [pick_from_all(&link_fault, 2), pick_from_all(&link_fault, 6)],
        [vec![4, 5], vec![0, 1, 2, 3, 6, 7]]
    );
}

#[test]
fn a_degraded_card_is_taken_only_for_its_width_or_for_a_job_that_needs_no_links() {
    for size in [4, 40] {
        for lanes in [0, 8] {
            let graph = |degradation| with_faults(topology_of(size, |_, _| lanes), &[(1, degradation)]);
            for degradation in [Degradation::Links, Degradation::Card] {
                assert!((2..size).all(|size| !pick_from_all(&graph(degradation), size).contains(&1)));
            }
            assert_eq!(pick_from_all(&graph(Degradation::Links), 1), [1]);
        }
    }
    let pairs = || topology_of(4, |a, b| [[0, 4, 0, 0], [0; 4], [0, 0, 0, 24]][a][b]);
    assert_eq!(pick_from_all(&with_faults(pairs(), &[(3, Degradation::Card)]), 2), [2, 3]);
    let narrow_pair = |degradation| with_faults(pairs(), &[(0, degradation), (1, degradation)]);
    assert_eq!(pick_from_all(&narrow_pair(Degradation::Links), 1), [0]);
    assert_eq!(pick_from_all(&narrow_pair(Degradation::Card), 1), [2]);
}

#[test]
fn every_request_on_16_devices_is_exact() {
    assert!((1..=16).all(|optional| (0..=optional).all(|wanted| exact::is_affordable(16, optional, wanted))));
}

#[test]
fn the_bounded_search_keeps_the_promises_of_the_exact_one() {
    let mut rng = fastrand::Rng::with_seed(8);
    for _ in 0..60 {
        let devices = rng.usize(20..=90);
        let graph = Graph::new(&random_node(&mut rng, devices));
        let mut free = (0..devices).filter(|_| rng.u8(..9) > 0).collect_vec();
        rng.shuffle(&mut free);
        let size = rng.usize(3..=free.len());
        let must_include = free[..rng.usize(..3)].to_vec();
        let picked =
            pick(&graph, Request { free: &free, must_include: &must_include, size, require_links: false });
        assert_eq!(picked.iter().dedup().count(), size);
        assert!(
            must_include.iter().all(|at| picked.contains(at)) && picked.iter().all(|at| free.contains(at))
        );
        rng.shuffle(&mut free);
        assert_eq!(
            pick(&graph, Request { free: &free, must_include: &must_include, size, require_links: false }),
            picked
        );
    }
}

#[test]
fn the_bounded_search_finds_squares_on_a_torus_and_a_thin_chain_among_wide_pairs() {
    let step = |a: usize, b: usize| usize::min(a.abs_diff(b), 8 - a.abs_diff(b));
    let mut torus = topology_of(64, |a, b| u32::from(step(a / 8, b / 8) + step(a % 8, b % 8) == 1));
    // Closeness runs along the rows, and must not draw the set out into a line.
    for (at, device) in torus.devices.iter_mut().enumerate() {
        device.pcie = vec![(at / 8).to_string(), (at / 2).to_string()];
    }
    let torus = Graph::new(&torus);
    let free = (0..64).collect_vec();
    for size in 2..=16 {
        let Rating { width, lanes, .. } = rate(&torus, &pick_from_all(&torus, size));
        // Five cards have no ring, and sixteen reach around the torus in two rows.
        let best_width = match size {
            2 | 3 | 5 => 1,
            16 => 3,
            _ => 2,
        };
        assert_eq!(width, best_width, "{size}");
        assert_eq!(lanes, 2 * size as u64 - (2.0 * (size as f64).sqrt()).ceil() as u64, "{size}");
    }

    let pairs_and_a_chain =
        graph_of(64, |a, b| if a >= 58 { u32::from(b == a + 1) } else { 24 * u32::from(a / 2 == b / 2) });
    let request = Request { free: &free, must_include: &[], size: 6, require_links: false };
    assert_eq!(pick(&pairs_and_a_chain, request), [58, 59, 60, 61, 62, 63]);
}

#[test]
fn the_bounded_search_seldom_misses_the_greatest_width() {
    let mut rng = fastrand::Rng::with_seed(30);
    let (cases, mut misses, mut shortfall) = (150, 0, 0.0);
    for _ in 0..cases {
        let density = rng.u8(2..=9);
        let graph = graph_of(19, |_, _| if rng.u8(..10) < density { rng.u32(1..=4) } else { 0 });
        let (all, size) = ((0..19).collect_vec(), rng.usize(5..=14));
        assert!(!exact::is_affordable(19, 19, size));
        let mut best = Best::new(false, None);
        exact::search(&mut Candidate::new(&graph, &all), &all, size, &mut best);
        let [found, most] =
            [pick_from_all(&graph, size), best.members().collect()].map(|set| rate(&graph, &set).width);
        misses += usize::from(found < most);
        shortfall += (most - found) as f64 / most.max(1) as f64;
    }
    println!(
        "{misses} of {cases} missed, and the mean shortfall is {:.2}%",
        100.0 * shortfall / cases as f64
    );
    assert!(misses <= cases / 10, "{misses}");
}

#[test]
fn a_bridge_is_as_small_as_brute_force_finds() {
    let mut rng = fastrand::Rng::with_seed(11);
    for _ in 0..1500 {
        let size = rng.usize(1..=10);
        let graph = graph_of(size, |_, _| u32::from(rng.u8(..4) == 0));
        let (fixed, free): (Vec<_>, Vec<_>) = (0..size).partition(|_| rng.u8(..3) == 0);
        let connects = |bridge: &Vec<usize>| graph.is_connected(&[&fixed[..], bridge].concat());
        let found = bridge(&graph, &fixed, &free);
        assert!(found.iter().all(connects));
        let smallest = free.iter().copied().powerset().find(connects);
        assert_eq!(found.map(|set| set.len()), smallest.map(|set| set.len()), "{fixed:?} {graph:?}");
    }
}

#[test]
fn the_bounded_search_finds_a_connected_set_wherever_one_is_hidden() {
    let mut rng = fastrand::Rng::with_seed(12);
    for _ in 0..40 {
        // One narrow tree lies among wide pairs.
        let devices = rng.usize(40..=256);
        let size = rng.usize(4..=24);
        let mut free = (0..devices).collect_vec();
        rng.shuffle(&mut free);
        let (tree, pairs) = free.split_at(size);
        let mut lanes = HashMap::new();
        lanes.extend((1..size).map(|at| ((tree[at], tree[rng.usize(..at)]), 1)));
        lanes.extend(pairs.iter().tuples().map(|(&a, &b)| ((a, b), 24)));
        let graph = graph_of(devices, |a, b| *lanes.get(&(a, b)).or(lanes.get(&(b, a))).unwrap_or(&0));

        let must_include = tree[size - rng.usize(..4)..].to_vec();
        let request = Request { free: &free, must_include: &must_include, size, require_links: false };
        assert_eq!(pick(&graph, request), tree.iter().copied().sorted().collect_vec());
    }

    // Wide links lead away from the only path between the two that the kubelet insists on.
    let ring =
        graph_of(
            64,
            |a, b| if b == a + 1 { if b <= 7 { 1 } else { 24 } } else { 24 * u32::from(b - a == 63) },
        );
    let request =
        Request { free: &(0..64).collect_vec(), must_include: &[0, 7], size: 8, require_links: true };
    assert_eq!(pick(&ring, request), (0..8).collect_vec());
}

#[test]
fn an_impossible_request_gets_what_there_is() {
    let graph = graph_of(4, |_, _| 1);
    assert_eq!(
        pick(&graph, Request { free: &[3, 3, 1, 99], must_include: &[], size: 9, require_links: false }),
        [1, 3]
    );
    assert_eq!(
        pick(&graph, Request { free: &[], must_include: &[2, 0], size: 1, require_links: false }),
        [0, 2]
    );
}

#[test]
fn on_a_cube_mesh_it_spares_the_pairs_that_stay_free() {
    let graph = fixture("cube-mesh");
    let pair =
        |free, must_include| pick(&graph, Request { free, must_include, size: 2, require_links: false });
    assert_eq!(pair(&[0, 1, 2, 3, 4, 5, 6, 7], &[]), [0, 3]);
    assert_eq!(pair(&[0, 1, 2, 6], &[]), [1, 2]);
    assert_eq!(pair(&[0, 2, 3, 5], &[0]), [0, 3]);
}

/// Cuts each card into this many partitions, or leaves it whole for 0. It also returns each device's card.
fn partitioned(cards: &Topology, counts: &[usize]) -> (Graph, Vec<usize>) {
    let card_of = (0..counts.len()).flat_map(|card| vec![card; counts[card].max(1)]).collect_vec();
    let between = Graph::new(cards);
    let lanes = |a: usize, b: usize| {
        if card_of[a] == card_of[b] { 16 } else { between.lanes(card_of[a], card_of[b]) }
    };
    let mut topology = topology_of(card_of.len(), lanes);
    for (device, &card) in topology.devices.iter_mut().zip(&card_of) {
        *device = DeviceInfo { id: device.id.clone(), ..cards.devices[card].clone() };
        device.partition_of = (counts[card] > 0).then(|| card.to_string());
    }
    (Graph::new(&topology), card_of)
}

#[test]
fn partitions_come_from_the_fewest_cards_then_the_best_linked_then_those_already_in_use() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..1500 {
        let count = rng.usize(1..6);
        let mut cards = random_topology(&mut rng, count);
        cards.devices.iter_mut().for_each(|card| card.degraded = rng.u8(..5) == 0);
        let counts = (0..count).map(|card| rng.usize(usize::from(card == 0)..4)).collect_vec();
        let (graph, card_of) = partitioned(&cards, &counts);
        let between = Graph::new(&cards);
        let free = (0..graph.size()).filter(|_| rng.u8(..4) > 0).collect_vec();
        let must_include = free.iter().copied().filter(|_| rng.u8(..8) == 0).collect_vec();
        let size = rng.usize(must_include.len()..=free.len());
        let rank = |set: &Vec<usize>| {
            let picked_cards = set.iter().map(|&device| card_of[device]).dedup().collect_vec();
            let room = |card: &usize| free.iter().filter(|&&device| card_of[device] == *card).count();
            let unused = picked_cards.iter().filter(|card| room(card) == counts[**card].max(1)).count();
            let links = rate(&between, &picked_cards);
            (picked_cards.len(), Reverse(links), unused, picked_cards.iter().map(room).sum::<usize>())
        };
        let request = Request { free: &free, must_include: &must_include, size, require_links: false };
        let sets = free.iter().copied().combinations(size);
        let sets = sets.filter(|set| must_include.iter().all(|at| set.contains(at))).collect_vec();
        let picked = pick(&graph, request);
        assert!(sets.contains(&picked), "{picked:?} for {request:?}");
        assert_eq!(Some(rank(&picked)), sets.iter().map(rank).min(), "{request:?} on {counts:?} {cards:?}");

        let linked = pick(&graph, Request { require_links: true, ..request });
        assert_eq!(graph.is_connected(&linked), sets.iter().any(|set| graph.is_connected(set)));
    }
}

#[test]
fn partitions_share_the_links_of_their_card() {
    let (graph, _) = partitioned(&topology_of(4, |_, _| 1), &[4; 4]);
    let ratings = [[0, 1, 2, 3], [0, 1, 4, 5], [0, 4, 8, 12]].map(|set| rate(&graph, &set));
    assert_eq!(ratings.map(|rating| rating.width), [48, 1, 3]);
    assert!(ratings.is_sorted_by(|a, b| a > b), "fewer cards must come first");
}

#[test]
fn among_too_many_cards_to_try_all_sets_partitions_still_come_from_the_fewest() {
    let counts = (0..40).map(|card| if card % 10 == 9 { 4 } else { 2 }).collect_vec();
    let (graph, card_of) = partitioned(&topology_of(40, |a, b| u32::from(a / 10 == b / 10)), &counts);
    let picked =
        pick(&graph, Request { free: &(0..graph.size()).collect_vec(), size: 25, ..Request::default() });
    assert_eq!((picked.len(), picked.iter().map(|&device| card_of[device]).dedup().count()), (25, 9));
}
