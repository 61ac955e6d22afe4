use super::*;
use crate::testing::{graph_of, random_topology};

/// Returns the group that first fit gives a claim of this size.
fn first_fit(grouping: &Grouping, size: usize) -> Option<&Group> {
    let of_size = || grouping.groups.iter().filter(|group| group.devices.len() == size);
    grouping.order.iter().find_map(|device| of_size().find(|group| group.devices.contains(device)))
}

fn picked(graph: &Graph, free: &[usize], size: usize) -> Option<Vec<usize>> {
    Some(pick(graph, Request { free, size, require_links: true, ..Request::default() }))
        .filter(|devices| devices.len() == size && graph.is_connected(devices))
}

fn fixture(name: &str) -> Graph {
    let path = format!("{}/testdata/topologies/{name}.json", env!("CARGO_MANIFEST_DIR"));
    Graph::new(&crate::host::read_topology(path.as_ref()).unwrap().topology)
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
fn on_any_graph_groups_are_linked_and_apart_and_the_first_has_the_pickers_lanes() {
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = if seed % 40 == 0 { 20 } else { rng.usize(..=11) };
        let graph = Graph::new(&random_topology(&mut rng, size));
        let free = (0..size).filter(|_| rng.u8(..8) > 0).collect_vec();
        let grouping = Grouping::new(&graph, &free);
        assert_eq!(grouping.order.iter().copied().sorted().collect_vec(), free, "seed {seed}");

        let members =
            grouping.groups.iter().flat_map(|group| group.devices.iter().map(|at| (group.devices.len(), at)));
        assert!(
            members.clone().all_unique() && members.clone().all(|(_, at)| free.contains(at)),
            "seed {seed}"
        );
        for Group { devices, lanes } in &grouping.groups {
            assert!(graph.is_connected(devices) && *lanes == graph.lanes_within(devices), "seed {seed}");
        }
        for size in [1].into_iter().chain(SIZES) {
            let best = picked(&graph, &free, size).map(|devices| graph.lanes_within(&devices));
            assert!(first_fit(&grouping, size).map(|group| group.lanes) >= best, "seed {seed}, size {size}");
        }
    }
}

#[test]
fn every_pair_and_mesh_of_an_idle_node_is_a_group() {
    let sets = |graph: &Graph, size| {
        let grouping = Grouping::new(graph, &(0..graph.size()).collect_vec());
        let groups = grouping.groups.into_iter().filter(|group| group.devices.len() == size);
        groups.map(|group| (group.devices, group.lanes)).collect_vec()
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
