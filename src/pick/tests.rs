use std::{cmp::Reverse, collections::HashMap, fs, path::Path};

use super::*;
use crate::{
    model::Topology,
    testing::{graph_of, random_topology, topology_of},
};

/// Follows the objective, word for word.
fn brute_force(topology: &Topology, request: Request) -> Vec<usize> {
    let has = |set: &[usize], id: &str| set.iter().any(|&at| topology.devices[at].id == id);
    let inside = |set: &[usize]| {
        topology.links.iter().filter(|link| has(set, &link.a) && has(set, &link.b)).collect_vec()
    };
    let lanes = |set: &[usize]| inside(set).iter().map(|link| link.lanes).sum::<u32>();
    let minus =
        |set: &[usize], other: &[usize]| set.iter().copied().filter(|at| !other.contains(at)).collect_vec();
    let next = |rest: &[usize], size| {
        rest.iter()
            .copied()
            .combinations(size)
            .map(|taken| lanes(&taken) + lanes(&minus(rest, &taken)))
            .max()
            .unwrap_or(0)
    };
    let near = |set: &[usize]| -> u32 {
        let pairs = set.iter().map(|&at| &topology.devices[at]).tuple_combinations();
        pairs
            .map(|(a, b)| {
                let common =
                    (0..=a.pcie.len()).rfind(|&length| b.pcie.starts_with(&a.pcie[..length])).unwrap();
                common as u32 + u32::from(a.numa.is_some() && a.numa == b.numa)
            })
            .sum()
    };
    let connected = |set: &[usize]| {
        let mut parts = (1..set.len()).flat_map(|size| set.iter().copied().combinations(size));
        u32::from(parts.all(|part| lanes(&part) + lanes(&minus(set, &part)) < lanes(set)))
    };
    let candidates = request.free.iter().copied().sorted().combinations(request.size);
    let rank = |set: &Vec<usize>| {
        let rest = minus(request.free, set);
        let first = if request.require_links { connected(set) } else { 0 };
        let keys = [
            first,
            lanes(set),
            connected(set),
            lanes(&rest),
            next(&rest, 1) + next(&rest, 2),
            near(set),
            near(&rest),
        ];
        (keys, Reverse(set.clone()))
    };
    candidates.filter(|set| request.must_include.iter().all(|at| set.contains(at))).max_by_key(rank).unwrap()
}

#[test]
fn equals_a_brute_force_of_the_objective() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..3000 {
        let devices = rng.usize(1..=9);
        let topology = random_topology(&mut rng, devices);
        let mut free = (0..devices).filter(|_| rng.u8(..6) > 0).collect_vec();
        rng.shuffle(&mut free);
        let size = rng.usize(..=free.len());
        let must_include = &free[..if rng.bool() { 0 } else { rng.usize(..=size) }];
        let request = Request { free: &free, must_include, size, require_links: rng.u8(..4) == 0 };
        assert_eq!(
            pick(&Graph::new(&topology), request),
            brute_force(&topology, request),
            "{request:?} {topology:?}"
        );
    }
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
        let graph = Graph::new(&random_topology(&mut rng, devices));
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
fn the_bounded_search_finds_squares_on_a_torus_and_a_connected_set_on_demand() {
    let step = |a: usize, b: usize| usize::min(a.abs_diff(b), 8 - a.abs_diff(b));
    let mut torus = topology_of(64, |a, b| u32::from(step(a / 8, b / 8) + step(a % 8, b % 8) == 1));
    // Closeness runs along the rows, and must not draw the set out into a line.
    for (at, device) in torus.devices.iter_mut().enumerate() {
        device.pcie = vec![(at / 8).to_string(), (at / 2).to_string()];
    }
    let torus = Graph::new(&torus);
    let free = (0..64).collect_vec();
    for size in 2..=16 {
        let picked = pick(&torus, Request { free: &free, size, ..Request::default() });
        assert_eq!(torus.lanes_within(&picked), 2 * size as u64 - (2.0 * (size as f64).sqrt()).ceil() as u64);
    }

    let pairs_and_a_chain =
        graph_of(64, |a, b| if a >= 58 { u32::from(b == a + 1) } else { 24 * u32::from(a / 2 == b / 2) });
    let request = Request { free: &free, must_include: &[], size: 6, require_links: true };
    assert_eq!(pick(&pairs_and_a_chain, request), [58, 59, 60, 61, 62, 63]);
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
        let request = Request { free: &free, must_include: &must_include, size, require_links: true };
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
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/topologies/cube-mesh.json");
    let graph = Graph::new(&crate::host::read_topology(&path).unwrap().topology);
    let pair =
        |free, must_include| pick(&graph, Request { free, must_include, size: 2, require_links: false });
    assert_eq!(pair(&[0, 1, 2, 3, 4, 5, 6, 7], &[]), [0, 3]);
    assert_eq!(pair(&[0, 1, 2, 6], &[]), [1, 2]);
    assert_eq!(pair(&[0, 2, 3, 5], &[0]), [0, 3]);
}

/// Returns the mean share of the best possible lanes that jobs of several devices get, in percent.
fn churn_score(graph: &Graph, trace: &str) -> f64 {
    let all = (0..graph.size()).collect_vec();
    let mut free = all.clone();
    let mut jobs = HashMap::new();
    let mut best = HashMap::new();
    let mut shares = Vec::new();
    for line in trace.lines() {
        let Some((job, size)) = line[1..].split_once(' ') else {
            free.extend(jobs.remove(&line[1..]).into_iter().flatten());
            continue;
        };
        let request = Request { size: size.parse().unwrap(), ..Request::default() };
        let picked = pick(graph, Request { free: &free, ..request });
        if request.size > 1 {
            let ideal = || graph.lanes_within(&pick(graph, Request { free: &all, ..request }));
            shares.push(
                graph.lanes_within(&picked) as f64 / *best.entry(request.size).or_insert_with(ideal) as f64,
            );
        }
        free.retain(|device| !picked.contains(device));
        jobs.insert(job, picked);
    }
    assert!(shares.iter().all(|&share| share <= 1.0), "the pick on the idle machine was not the best");
    100.0 * shares.iter().sum::<f64>() / shares.len() as f64
}

#[test]
fn churn_scores_match_their_reference() {
    let testdata = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata");
    for samples in [testdata].into_iter().chain(std::env::var_os("LINKMAP_SAMPLES").map(Into::into)) {
        let read = |name: &str| fs::read_to_string(samples.join("churn").join(name)).unwrap();
        for row in serde_json::from_str::<Vec<serde_json::Value>>(&read("baseline.json")).unwrap() {
            let topology = crate::host::read_topology(
                &samples.join("topologies").join(row["topology"].as_str().unwrap()),
            );
            let graph = Graph::new(&topology.unwrap().topology);
            let score = churn_score(&graph, &read(row["trace"].as_str().unwrap()));
            let lead = score - row["reference"].as_f64().unwrap();
            println!("{} {} {score:.2} {lead:+.2}", row["topology"], row["trace"]);
            assert!(
                if graph.size() <= 16 { lead.abs() <= 0.01 } else { lead >= -0.5 },
                "{score:.2} for {row}"
            );
        }
    }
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
        device.partition_of = (counts[card] > 0).then(|| card.to_string());
    }
    (Graph::new(&topology), card_of)
}

#[test]
fn partitions_come_from_the_fewest_cards_then_the_best_linked_then_those_already_in_use() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..1500 {
        let count = rng.usize(1..6);
        let cards = random_topology(&mut rng, count);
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
            let links = (between.lanes_within(&picked_cards), between.is_connected(&picked_cards));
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
fn among_too_many_cards_to_try_all_sets_partitions_still_come_from_the_fewest() {
    let counts = (0..40).map(|card| if card % 10 == 9 { 4 } else { 2 }).collect_vec();
    let (graph, card_of) = partitioned(&topology_of(40, |a, b| u32::from(a / 10 == b / 10)), &counts);
    let picked =
        pick(&graph, Request { free: &(0..graph.size()).collect_vec(), size: 25, ..Request::default() });
    assert_eq!((picked.len(), picked.iter().map(|&device| card_of[device]).dedup().count()), (25, 9));
}
