//! Finds the fewest devices that connect a given set, which graph theory calls a Steiner tree.

use itertools::Itertools;

use crate::model::Graph;

/// The work triples with each group, so more than this are joined in several rounds, perhaps by too many devices.
const MAX_GROUPS: usize = 8;
const UNREACHED: u32 = u32::MAX / 2;

/// Returns the fewest devices of `free` with which links connect `fixed`, if there are any that do.
pub fn bridge(graph: &Graph, fixed: &[usize], free: &[usize]) -> Option<Vec<usize>> {
    let mut set = fixed.to_vec();
    loop {
        let groups = graph.groups(&set);
        if groups.len() <= 1 {
            return Some(set.split_off(fixed.len()));
        }
        let ends = groups.iter().take(MAX_GROUPS).map(|group| group[0]).collect_vec();
        let tree = cheapest_tree(graph, &ends, &set, free)?;
        set = set.into_iter().chain(tree).unique().collect();
    }
}

/// The cheapest known tree that has some of the ends, and one further device as its root.
#[derive(Clone, Copy)]
struct Tree {
    /// Counts its devices that are not fixed, apart from the root.
    cost: u32,
    origin: Origin,
}

#[derive(Clone, Copy)]
enum Origin {
    End,
    /// It is the tree of the same ends at this neighbour, and one more link.
    Neighbour(usize),
    /// It is two trees at the same root, of which one has these ends.
    Merge(usize),
}

/// Connects `ends` by the method of Dreyfus and Wagner. A set of ends is a bit mask.
fn cheapest_tree(graph: &Graph, ends: &[usize], fixed: &[usize], free: &[usize]) -> Option<Vec<usize>> {
    // The fixed devices come first, and the ends first of all.
    let devices = ends.iter().chain(fixed).chain(free).copied().unique().collect_vec();
    let size = devices.len();
    let all_ends = (1 << ends.len()) - 1;
    let mut trees = vec![vec![Tree { cost: UNREACHED, origin: Origin::End }; size]; all_ends + 1];
    (0..ends.len()).for_each(|end| trees[1 << end][end].cost = 0);

    for mask in 1..=all_ends {
        for (part, root) in (1..mask).filter(|part| part & mask == *part).cartesian_product(0..size) {
            let cost = trees[part][root].cost + trees[mask - part][root].cost;
            if cost < trees[mask][root].cost {
                trees[mask][root] = Tree { cost, origin: Origin::Merge(part) };
            }
        }
        let row = &mut trees[mask];
        let mut open = (0..size).collect_vec();
        while let Some(cheapest) = open.iter().position_min_by_key(|&&root| row[root].cost) {
            let from = open.swap_remove(cheapest);
            let cost = row[from].cost + u32::from(from >= fixed.len());
            for &root in open.iter().filter(|&&root| graph.lanes(devices[from], devices[root]) > 0) {
                if cost < row[root].cost {
                    row[root] = Tree { cost, origin: Origin::Neighbour(from) };
                }
            }
        }
    }

    let mut members = Vec::new();
    let mut parts = vec![(all_ends, 0)];
    while let Some((mask, root)) = parts.pop() {
        members.push(devices[root]);
        match trees[mask][root].origin {
            Origin::End => {}
            Origin::Neighbour(from) => parts.push((mask, from)),
            Origin::Merge(part) => parts.extend([(part, root), (mask - part, root)]),
        }
    }
    (trees[all_ends][0].cost < UNREACHED).then_some(members)
}
