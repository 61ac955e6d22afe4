use super::*;
use crate::testing::{fixture, graph_of, random_node, topology_of};

/// Returns the group that first fit gives a claim of this size.
fn first_fit(grouping: &Grouping, size: usize) -> Option<&Group> {
    let of_size = || grouping.groups.iter().filter(|group| group.devices.len() == size);
    grouping.order.iter().find_map(|device| of_size().find(|group| group.devices.contains(device)))
}

fn picked(graph: &Graph, free: &[usize], size: usize) -> Option<Vec<usize>> {
    Some(pick(graph, Request { free, size, require_links: true, ..Request::default() }))
        .filter(|devices| devices.len() == size && graph.is_connected(devices))
}

#[test]
fn first_fit_gives_the_pickers_set_whichever_cards_are_free() {
    let switch_with_dead_link = graph_of(8, |a, b| if (a, b) == (2, 5) { 0 } else { 6 });
    let meshes_with_dead_link = graph_of(8, |a, b| 8 * u32::from(a / 4 == b / 4 && (a, b) != (0, 1)));
    for graph in
        [fixture("bridged-pairs"), fixture("cube-mesh"), switch_with_dead_link, meshes_with_dead_link]
    {
        for free in (0..graph.size()).powerset() {
            let grouping = Grouping::new(&graph, &free);
            for size in 1..=8 {
                let given = first_fit(&grouping, size).map(|group| group.devices.clone());
                assert_eq!(given, picked(&graph, &free, size), "{size} of {free:?}");
            }
        }
    }
}

#[test]
fn on_any_graph_groups_are_linked_and_apart_and_the_first_is_as_good_as_the_pickers() {
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = if seed % 40 == 0 { 20 } else { rng.usize(..=11) };
        let graph = Graph::new(&random_node(&mut rng, size));
        let free = (0..size).filter(|_| rng.u8(..8) > 0).collect_vec();
        let grouping = Grouping::new(&graph, &free);
        assert_eq!(grouping.order.iter().copied().sorted().collect_vec(), free, "seed {seed}");

        let members =
            grouping.groups.iter().flat_map(|group| group.devices.iter().map(|at| (group.devices.len(), at)));
        assert!(
            members.clone().all_unique() && members.clone().all(|(_, at)| free.contains(at)),
            "seed {seed}"
        );
        for Group { devices, rating } in &grouping.groups {
            assert!(graph.is_connected(devices) && *rating == rate(&graph, devices), "seed {seed}");
        }
        for size in [1].into_iter().chain(SIZES) {
            let best = picked(&graph, &free, size).map(|devices| rate(&graph, &devices));
            assert!(first_fit(&grouping, size).map(|group| group.rating) >= best, "seed {seed}, size {size}");
        }
    }
}

#[test]
fn every_pair_and_mesh_of_an_idle_node_is_a_group() {
    let sets = |graph: &Graph, size| {
        let grouping = Grouping::new(graph, &(0..graph.size()).collect_vec());
        let groups = grouping.groups.into_iter().filter(|group| group.devices.len() == size);
        groups.map(|group| (group.devices, group.rating.lanes)).collect_vec()
    };
    assert_eq!(sets(&fixture("bridged-pairs"), 2), [(vec![2, 3], 24), (vec![0, 1], 4)]);
    assert_eq!(sets(&fixture("bridged-pairs"), 1), [(vec![0], 0), (vec![1], 0)]);
    assert_eq!(sets(&fixture("cube-mesh"), 4), [(vec![0, 1, 2, 3], 9), (vec![4, 5, 6, 7], 9)]);
}

#[test]
fn the_order_starts_with_the_best_pair_and_keeps_linked_devices_together() {
    let graph = graph_of(8, |a, b| match (a, b) {
        (0, 7) => 4,
        (3, 6) => 24,
        _ => 8 * u32::from([1, 2, 5].contains(&a) && [1, 2, 5].contains(&b)),
    });
    assert_eq!(Grouping::new(&graph, &(0..8).collect_vec()).order, [3, 6, 1, 2, 5, 0, 7, 4]);
}

#[test]
fn a_degraded_card_comes_last_with_or_without_a_group() {
    for (lanes, degraded) in [0, 8].into_iter().cartesian_product(0..4) {
        let mut topology = topology_of(4, |_, _| lanes);
        topology.devices[degraded].degraded = true;
        let grouping = Grouping::new(&Graph::new(&topology), &[0, 1, 2, 3]);
        assert_eq!(grouping.order[3], degraded);
        assert!(
            (1..4)
                .flat_map(|size| first_fit(&grouping, size))
                .all(|group| !group.devices.contains(&degraded))
        );
    }
}

#[test]
fn a_bare_count_gets_a_degraded_card_only_for_its_width() {
    let order = |degraded: usize| {
        let mut topology = topology_of(5, |a, b| if a / 2 == b / 2 { 24 - 2 * a as u32 } else { 0 });
        topology.devices[degraded].degraded = true;
        Grouping::new(&Graph::new(&topology), &[0, 1, 2, 3, 4]).order
    };
    assert_eq!([order(3), order(0)], [[0, 1, 2, 4, 3], [1, 0, 2, 3, 4]]);
}
