//! Picks among the partitions of cards: first the fewest cards that have room, and then partitions on those.
//!
//! It ranks the smallest sets of cards as it does whole cards, with two more criteria after the lanes: the fewest
//! unused cards, and then the fewest free partitions. It fills the chosen cards from the one with most room on, so that
//! any partitions left over are on one card.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{
    Request,
    candidate::Candidate,
    exact,
    objective::{Best, Room},
    pick_devices,
};
use crate::model::Graph;

/// The free devices of one card. A card that is not partitioned is its own only device.
struct Card {
    /// Its first free device, which stands for it in the graph.
    first: usize,
    /// Lists the free devices that the pick does not have to include.
    optional: Vec<usize>,
    /// Is true if the pick must include one of its devices.
    is_fixed: bool,
    /// Is true if all of its devices are free.
    is_unused: bool,
}

/// Returns the chosen devices in ascending order.
pub fn pick(graph: &Graph, request: Request) -> Vec<usize> {
    let (free, must_include, wanted) = request.in_order(graph);
    let sizes = (0..graph.size()).counts_by(|device| graph.card(device));
    let card = |(card, devices): (usize, Vec<usize>)| {
        let optional = devices.iter().copied().filter(|device| !must_include.contains(device)).collect_vec();
        Card {
            first: devices[0],
            is_fixed: optional.len() < devices.len(),
            is_unused: devices.len() == sizes[&card],
            optional,
        }
    };
    let by_card = free.iter().copied().into_group_map_by(|&device| graph.card(device));
    let cards = by_card.into_iter().map(card).sorted_by_key(|card| card.first).collect_vec();

    // Taking the roomiest cards in full leaves free partitions on only one of them.
    let chosen = choose_cards(graph, &cards, wanted, request.require_links).into_iter().map(|at| &cards[at]);
    let in_order = chosen.sorted_by_key(|card| Reverse((card.is_fixed, card.optional.len())));
    let devices = in_order.flat_map(|card| &card.optional).take(wanted);
    devices.chain(&must_include).copied().sorted_unstable().collect()
}

/// Returns the positions of the best of the smallest sets of cards that have room.
fn choose_cards(graph: &Graph, cards: &[Card], wanted: usize, require_links: bool) -> Vec<usize> {
    let room = |at: &usize| cards[*at].optional.len();
    let (fixed, others): (Vec<_>, Vec<_>) = (0..cards.len()).partition(|&at| cards[at].is_fixed);
    let mut largest = Vec::new();
    let mut total = fixed.iter().map(room).sum::<usize>();
    for at in others.iter().sorted_by_key(|at| Reverse(room(at))) {
        if total < wanted {
            total += room(at);
            largest.push(*at);
        }
    }
    let Some(least) = largest.last().map(room) else { return fixed };

    let firsts = cards.iter().map(|card| card.first).collect_vec();
    if exact::is_affordable(cards.len(), others.len(), largest.len()) {
        let mut candidate = Candidate::new(graph, &firsts);
        fixed.iter().for_each(|&card| candidate.toggle(card));
        let cards = cards.iter().map(|card| (card.optional.len(), card.is_unused)).collect();
        let mut best = Best::new(require_links, Some(Room { cards, wanted }));
        exact::search(&mut candidate, &others, largest.len(), &mut best);
        return best.members().collect();
    }
    // There are too many sets to try. Any choice among the cards with the least room that will do has enough.
    let with =
        |holds: &dyn Fn(&usize) -> bool| (0..cards.len()).filter(holds).map(|at| firsts[at]).collect_vec();
    let must_include = with(&|at| cards[*at].is_fixed || room(at) > least);
    let free = with(&|at| room(at) == least);
    let size = fixed.len() + largest.len();
    let picked =
        pick_devices(graph, Request { free: &free, must_include: &must_include, size, require_links });
    firsts.iter().positions(|first| picked.contains(first)).collect()
}
