//! Orders a container's cards so that neighbouring ranks are well linked, which tensor parallelism relies on.
//!
//! For A100 cards with crossed bridges, NCCL plans 24 GB/s between neighbouring ranks, where the bridged pairs would
//! have 240.

use std::collections::HashMap;

use itertools::Itertools;

use super::rate;
use crate::model::Graph;

/// The work grows by half with each further card, and no node is known that has more and could gain.
const MAX_CARDS: usize = 16;

/// Returns the cards in an order in which the first two, the next two and so on are the widest pairs. Those pairs
/// make the widest fours in the same way. The order stays as it is unless another is better.
pub fn by_links(graph: &Graph, cards: &[usize]) -> Vec<usize> {
    let mut blocks = cards.iter().map(|&card| vec![card]).collect_vec();
    // Only a single card may be left over. Fours are of no use unless they divide the cards.
    let can_pair =
        |blocks: &[Vec<usize>]| blocks[0].len() == 1 || cards.len().is_multiple_of(2 * blocks[0].len());
    while blocks.len() > 2 && cards.len() <= MAX_CARDS && can_pair(&blocks) {
        let width =
            |(a, b): (usize, usize)| ((a, b), rate(graph, &[&blocks[a][..], &blocks[b]].concat()).width);
        let widths = (0..blocks.len()).tuple_combinations().map(width).collect();
        let order = best_pairing((0..blocks.len()).collect(), &widths, &mut HashMap::new()).order;
        blocks =
            order.chunks(2).map(|pair| pair.iter().flat_map(|&at| blocks[at].clone()).collect()).collect();
    }
    blocks.concat()
}

/// One way to pair up some blocks of cards.
#[derive(Clone)]
struct Pairing {
    /// Lists the pairs' widths from the narrowest up, which is how two pairings are compared.
    widths: Vec<u64>,
    /// Lists the blocks pair by pair, and then any that is left over.
    order: Vec<usize>,
}

/// Tries each partner for the first block. Of equally good pairings, the one with the earliest partners wins.
fn best_pairing(
    blocks: Vec<usize>,
    widths: &HashMap<(usize, usize), u64>,
    known: &mut HashMap<Vec<usize>, Pairing>,
) -> Pairing {
    let [first, _, ..] = blocks[..] else { return Pairing { widths: Vec::new(), order: blocks } };
    if let Some(pairing) = known.get(&blocks) {
        return pairing.clone();
    }
    let mut pairings = Vec::new();
    for &partner in &blocks[1..] {
        let others = blocks[1..].iter().copied().filter(|&block| block != partner).collect();
        let mut pairing = best_pairing(others, widths, known);
        pairing.widths.push(widths[&(first, partner)]);
        pairing.widths.sort_unstable();
        pairing.order.splice(..0, [first, partner]);
        pairings.push(pairing);
    }
    if !blocks.len().is_multiple_of(2) {
        let mut pairing = best_pairing(blocks[1..].to_vec(), widths, known);
        pairing.order.push(first);
        pairings.push(pairing);
    }
    let best =
        pairings.into_iter().reduce(|best, other| if other.widths > best.widths { other } else { best });
    known.entry(blocks).or_insert(best.expect("the first block has a partner")).clone()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph_of, random_topology};

    #[test]
    fn crossed_bridges_are_uncrossed_and_a_good_order_stays() {
        let crossed = graph_of(8, |a, b| 12 * u32::from(a / 4 == b / 4 && b - a == 2));
        assert_eq!(by_links(&crossed, &[0, 1, 2, 3]), [0, 2, 1, 3]);
        assert_eq!(by_links(&crossed, &[0, 1, 3]), [1, 3, 0]);
        assert_eq!(by_links(&crossed, &[0, 1, 4, 5]), [0, 1, 4, 5]);
        let all = (0..16).collect_vec();
        assert_eq!(by_links(&graph_of(16, |_, _| 6), &all), all);
    }

    #[test]
    fn pairs_of_one_mesh_come_together() {
        let interleaved = graph_of(8, |a, b| u32::from(a % 2 == b % 2));
        assert_eq!(by_links(&interleaved, &(0..8).collect_vec()), [0, 2, 4, 6, 1, 3, 5, 7]);
    }

    #[test]
    fn no_order_has_wider_pairs_and_none_is_changed_in_vain() {
        let mut rng = fastrand::Rng::with_seed(30);
        for _ in 0..300 {
            let size = rng.usize(..=7);
            let graph = Graph::new(&random_topology(&mut rng, size));
            let pairs = |order: &[usize]| {
                order.iter().tuples().map(|(&a, &b)| graph.lanes(a, b)).sorted().collect_vec()
            };
            let cards = (0..size).collect_vec();
            let order = by_links(&graph, &cards);
            assert_eq!(order.iter().copied().sorted().collect_vec(), cards);
            assert_eq!(Some(pairs(&order)), (0..size).permutations(size).map(|order| pairs(&order)).max());
            assert_eq!(order == cards, pairs(&order) == pairs(&cards), "{graph:?}");
        }
    }
}
