use itertools::Itertools;

use super::{
    super::share::UnitCounts,
    pod::{ContainerRequest, MAX_STEPS, ResourceRequest},
    *,
};
use crate::{
    model::{Graph, Policy},
    testing::{graph_of, random_node, topology_of},
};

/// Cards 0 and 1 have 4 lanes, and 2 and 3 have 24. Each has four units.
fn taken(policy: Policy, free: [u32; 4], need: u32, require_links: bool) -> [u32; 4] {
    let graph = graph_of(4, |a, b| [[0, 4, 0, 0], [0; 4], [0, 0, 0, 24]][a][b]);
    let mut cards = free.map(|free| UnitCounts { free, used: 4 - free, taken: 0 });
    take(&graph, policy, &mut cards, need, require_links);
    cards.map(|card| card.taken)
}

#[test]
fn spread_goes_by_use_and_then_by_links() {
    assert_eq!(taken(Policy::Spread, [4, 4, 4, 4], 2, false), [0, 0, 1, 1]);
    assert_eq!(taken(Policy::Spread, [4, 4, 3, 3], 2, false), [1, 1, 0, 0]);
    assert_eq!(taken(Policy::Spread, [4, 3, 3, 3], 2, false), [1, 1, 0, 0]);
    assert_eq!(taken(Policy::Spread, [4, 1, 4, 2], 2, false), [1, 0, 1, 0]);
    assert_eq!(taken(Policy::Spread, [4, 1, 4, 2], 2, true), [0, 0, 1, 1]);
    assert_eq!(taken(Policy::Spread, [3, 0, 4, 0], 3, false), [1, 0, 2, 0]);
}

#[test]
fn pack_uses_few_cards_and_keeps_them_linked() {
    assert_eq!(taken(Policy::Pack, [4, 1, 4, 2], 2, false), [0, 0, 0, 2]);
    assert_eq!(taken(Policy::Pack, [4, 4, 4, 4], 6, false), [4, 2, 0, 0]);
    assert_eq!(taken(Policy::Pack, [4, 0, 3, 3], 6, true), [0, 0, 3, 3]);
}

#[test]
fn memory_goes_to_the_fullest_or_emptiest_card_that_fits_or_nowhere() {
    assert_eq!(taken(Policy::FullestCard, [4, 1, 3, 4], 2, false), [0, 0, 2, 0]);
    assert_eq!(taken(Policy::EmptiestCard, [3, 1, 2, 4], 2, false), [0, 0, 0, 2]);
    for policy in [Policy::FullestCard, Policy::EmptiestCard] {
        assert_eq!(taken(policy, [2, 2, 2, 2], 3, false), [0; 4]);
    }
}

#[test]
fn a_share_goes_to_a_degraded_card_only_if_the_sound_ones_would_not_do() {
    let mut topology = topology_of(3, |_, _| 1);
    topology.devices[0].degraded = true;
    let taken = |policy, free: [u32; 3], need| {
        let mut cards = free.map(|free| UnitCounts { free, used: 4 - free, taken: 0 });
        take(&Graph::new(&topology), policy, &mut cards, need, false);
        assert_eq!(cards.map(|card| card.free + card.taken), free);
        cards.map(|card| card.taken)
    };
    assert_eq!(taken(Policy::Spread, [4, 1, 2], 1), [0, 0, 1]);
    assert_eq!(taken(Policy::Spread, [4, 1, 2], 2), [0, 1, 1]);
    assert_eq!(taken(Policy::Spread, [4, 0, 2], 2), [1, 0, 1]);
    assert_eq!(taken(Policy::Pack, [2, 4, 3], 2), [0, 0, 2]);
    assert_eq!(taken(Policy::FullestCard, [2, 4, 1], 2), [0, 2, 0]);
    assert_eq!(taken(Policy::EmptiestCard, [4, 3, 1], 2), [0, 2, 0]);
    assert_eq!(taken(Policy::EmptiestCard, [4, 1, 1], 2), [2, 0, 0]);
}

#[test]
fn partitions_without_links_come_from_two_sound_cards_before_one_degraded_card() {
    let mut topology = topology_of(4, |_, _| 0);
    for (device, card) in topology.devices.iter_mut().zip(["a", "a", "b", "c"]) {
        (device.partition_of, device.degraded) = (Some(card.into()), card == "a");
    }
    let mut cards = [UnitCounts { free: 1, ..UnitCounts::default() }; 4];
    take(&Graph::new(&topology), Policy::Spread, &mut cards, 2, false);
    assert_eq!(taken_cards(&cards), [2, 3]);
}

#[test]
fn no_policy_takes_what_is_not_there_or_less_than_it_could() {
    let mut rng = fastrand::Rng::with_seed(9);
    for _ in 0..3000 {
        let size = rng.usize(..7);
        let graph = Graph::new(&random_node(&mut rng, size));
        let counts = |_| UnitCounts { free: rng.u32(..5), used: rng.u32(..3), taken: rng.u32(..8) / 7 };
        let before = (0..size).map(counts).collect_vec();
        let need = rng.u32(..9);
        let mut after = before.clone();
        let policy =
            rng.choice([Policy::Spread, Policy::Pack, Policy::FullestCard, Policy::EmptiestCard]).unwrap();
        take(&graph, policy, &mut after, need, rng.bool());

        assert!(
            before.iter().zip(&after).all(|(a, b)| a.free + a.taken == b.free + b.taken && b.free <= a.free)
        );
        let free = |cards: &[UnitCounts]| cards.iter().map(|card| card.free).sum::<u32>();
        let moved = free(&before) - free(&after);
        if policy.is_one_card() {
            assert!(moved == 0 || moved == need && after.iter().filter(|card| card.taken > 0).count() == 1);
        } else {
            assert_eq!(moved, need.min(free(&before)));
        }
    }
}

#[test]
fn units_double_up_on_linked_cards_before_they_spread_to_unlinked_ones() {
    assert_eq!(taken(Policy::Spread, [4, 4, 4, 4], 3, true), [0, 0, 2, 1]);
    assert_eq!(taken(Policy::Spread, [4, 4, 1, 1], 4, true), [2, 2, 0, 0]);
    assert_eq!(taken(Policy::Spread, [4, 0, 2, 0], 3, true), [3, 0, 0, 0]);
}

#[test]
fn required_links_are_found_whenever_brute_force_finds_them() {
    let mut rng = fastrand::Rng::with_seed(13);
    for _ in 0..6000 {
        let size = rng.usize(1..9);
        let graph = graph_of(size, |_, _| rng.u32(..12).saturating_sub(8));
        let counts = |_| UnitCounts { free: rng.u32(..4), used: rng.u32(..3), taken: rng.u32(..6) / 5 };
        let before = (0..size).map(counts).collect_vec();
        let need = rng.u32(1..9);
        let policy = rng.choice([Policy::Spread, Policy::Pack]).unwrap();
        let fixed = taken_cards(&before);
        let suffices = |added: Vec<usize>| {
            let set = [&fixed[..], &added].concat();
            let room: u32 = set.iter().map(|&card| before[card].free).sum();
            (added.len() as u32..=room).contains(&need) && graph.is_connected(&set)
        };
        if before.iter().positions(|card| card.taken == 0 && card.free > 0).powerset().any(suffices) {
            let mut after = before.clone();
            take(&graph, policy, &mut after, need, true);
            assert!(graph.is_connected(&taken_cards(&after)), "{need} {policy:?} {before:?} {graph:?}");
            assert_eq!(taken_units(&after), taken_units(&before) + need);
        }
    }
}

/// Says whether some way of handing out the `free` units, each given by its card, links what must be linked.
fn can_be_served(
    graph: &Graph,
    request: &ResourceRequest,
    containers: &[ContainerRequest],
    [free, reusable, used]: [&[usize]; 3],
) -> bool {
    let is_linked = |units: &[usize]| graph.is_connected(&units.iter().copied().unique().collect_vec());
    let Some((first, later)) = containers.split_first() else {
        return !request.links_whole_pod || is_linked(used);
    };
    let without = |all: &[usize], some: &[usize]| {
        let mut rest = all.to_vec();
        for card in some {
            rest.remove(rest.iter().position(|other| other == card).unwrap());
        }
        rest
    };
    let reused = reusable.len().min(first.units as usize);
    let choices =
        |units: &[usize], size| units.iter().copied().sorted().combinations(size).unique().collect_vec();
    choices(reusable, reused).into_iter().cartesian_product(choices(free, first.units as usize - reused)).any(
        |(old, new)| {
            let container_cards = [&old[..], &new].concat();
            let reusable = if first.is_init { [reusable, &new].concat() } else { without(reusable, &old) };
            (!request.links_each_container || is_linked(&container_cards))
                && can_be_served(
                    graph,
                    request,
                    later,
                    [&without(free, &new), &reusable, &[used, &new].concat()],
                )
        },
    )
}

#[test]
fn a_pods_containers_get_linked_cards_whenever_brute_force_finds_them() {
    let mut rng = fastrand::Rng::with_seed(14);
    let mut planned = 0;
    for _ in 0..10_000 {
        let size = rng.usize(2..10);
        let shares = rng.choice([1, 1, 3]).unwrap();
        let graph = graph_of(size, |_, _| rng.u32(..10).saturating_sub(6));
        let counts =
            |_| UnitCounts { free: rng.u32(..=shares).max(rng.u32(..2)), used: rng.u32(..shares), taken: 0 };
        let counts = (0..size).map(counts).collect_vec();
        let containers =
            (0..rng.u8(1..5)).map(|_| ContainerRequest { units: rng.u32(1..4), is_init: rng.u8(..4) == 0 });
        let request = ResourceRequest {
            containers: containers.collect(),
            links_each_container: rng.u8(..4) > 0,
            links_whole_pod: rng.bool(),
        };
        let free = (0..size).flat_map(|card| vec![card; counts[card].free as usize]).collect_vec();
        let is_possible = can_be_served(&graph, &request, &request.containers, [&free, &[], &[]]);

        let plan = request.plan(&graph, rng.choice([Policy::Spread, Policy::Pack]).unwrap(), &counts);
        let fits = request.fits(&graph, &counts, &mut { MAX_STEPS });
        assert_eq!([plan.is_some(), fits], [is_possible; 2], "{request:?} {counts:?} {graph:?}");
        let Some(units) = plan.map(|plan| plan.concat()) else { continue };
        assert_eq!(units.len(), request.units() as usize);
        assert!(units.iter().counts().iter().all(|(&&card, &taken)| taken as u32 <= counts[card].free));
        assert!(can_be_served(&graph, &request, &request.containers, [&units, &[], &[]]));
        planned += 1;
    }
    assert!(planned > 2000, "{planned}");
}

#[test]
fn each_container_gets_a_wide_set_though_a_narrow_one_would_connect_the_whole_pod() {
    let graph = graph_of(8, |a, b| if a >= 4 { 4 } else { 24 * u32::from(a / 2 == b / 2) });
    let counts = [UnitCounts { free: 1, ..UnitCounts::default() }; 8];
    let plan = |units, links_whole_pod| {
        let containers = vec![ContainerRequest { units, is_init: false }; 4 / units as usize];
        let request = ResourceRequest { containers, links_each_container: false, links_whole_pod };
        let plan = request.plan(&graph, Policy::Spread, &counts).unwrap();
        (plan.concat(), request.rate(&graph, &counts, &plan)[0].width)
    };
    assert_eq!(plan(2, false), (vec![0, 1, 2, 3], 24));
    assert_eq!([plan(2, true), plan(1, false)], [(); 2].map(|()| (vec![4, 5, 6, 7], 12)));
}

#[test]
fn containers_are_packed_into_the_meshes_or_the_torus_of_a_large_node() {
    let fits = |graph: &Graph, sizes: &[u32]| {
        let containers = sizes.iter().map(|&units| ContainerRequest { units, is_init: false }).collect();
        let request = ResourceRequest { containers, links_each_container: true, links_whole_pod: false };
        let counts = vec![UnitCounts { free: 1, ..UnitCounts::default() }; graph.size()];
        request.plan(graph, Policy::Spread, &counts).is_some()
    };
    let meshes = |cards: usize, each: usize| graph_of(cards, |a, b| u32::from(a / each == b / each));
    assert!(fits(&meshes(32, 16), &[5, 6, 10, 11]));
    assert!(fits(&meshes(64, 8), &[[3; 8], [5; 8]].concat()));
    assert!(fits(&meshes(256, 32), &[[12; 8], [20; 8]].concat()));
    assert!(!fits(&meshes(64, 8), &[5; 9]));

    let is_next = |a: usize, b: usize| [1, 3].contains(&a.abs_diff(b));
    let torus = graph_of(16, |a, b| {
        u32::from(a / 4 == b / 4 && is_next(a, b) || a % 4 == b % 4 && is_next(a / 4, b / 4))
    });
    assert!(fits(&torus, &[2; 8]) && fits(&torus, &[3, 3, 3, 3, 4]));
    assert!(fits(&graph_of(64, |a, b| u32::from(a.abs_diff(b) == 1)), &[7, 9, 16, 32]));
}
