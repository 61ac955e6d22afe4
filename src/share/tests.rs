use super::{
    pod::{ContainerRequest, ResourceRequest},
    *,
};
use crate::testing::{graph_of, random_topology};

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
fn no_policy_takes_what_is_not_there_or_less_than_it_could() {
    let mut rng = fastrand::Rng::with_seed(9);
    for _ in 0..3000 {
        let size = rng.usize(..7);
        let graph = Graph::new(&random_topology(&mut rng, size));
        let counts = |_| UnitCounts { free: rng.u32(..5), used: rng.u32(..3), taken: rng.u32(..8) / 7 };
        let before = (0..size).map(counts).collect_vec();
        let (need, mut after) = (rng.u32(..9), before.clone());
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
        let (need, policy) = (rng.u32(1..9), rng.choice([Policy::Spread, Policy::Pack]).unwrap());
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

/// Says whether the containers can each have connected whole cards, if they keep the `reused` ones.
fn fits(graph: &Graph, free: &[usize], reused: &[usize], containers: &[ContainerRequest]) -> bool {
    let Some((first, later)) = containers.split_first() else { return true };
    free.iter().copied().combinations(first.units as usize - reused.len()).any(|added| {
        let (own, rest) = ([reused, &added].concat(), free.iter().filter(|card| !added.contains(card)));
        let reused = if first.is_init { &own[..] } else { &[] };
        graph.is_connected(&own) && fits(graph, &rest.copied().collect_vec(), reused, later)
    })
}

#[test]
fn a_pods_containers_get_linked_cards_whenever_brute_force_finds_them() {
    let (mut rng, mut planned) = (fastrand::Rng::with_seed(14), 0);
    for _ in 0..2000 {
        let size = rng.usize(2..9);
        let graph = graph_of(size, |_, _| rng.u32(..10).saturating_sub(6));
        let mut containers = (0..rng.u8(1..4))
            .map(|_| ContainerRequest { units: rng.u32(1..4), is_init: false })
            .collect_vec();
        if rng.bool() {
            containers.insert(0, ContainerRequest { units: rng.u32(1..=containers[0].units), is_init: true });
        }
        let is_possible = fits(&graph, &(0..size).collect_vec(), &[], &containers);
        let request = ResourceRequest { containers, links_each_container: true, links_whole_pod: false };
        let plan = request.plan(
            &graph,
            Policy::Spread,
            &vec![UnitCounts { free: 1, ..UnitCounts::default() }; size],
        );
        assert_eq!(plan.is_some(), is_possible, "{request:?} {graph:?}");
        assert!(plan.iter().flatten().flatten().all_unique());
        planned += usize::from(is_possible);
    }
    assert!(planned > 500, "{planned}");
}
