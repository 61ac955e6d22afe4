//! Decides how many units to take from each card. The plugin and the manager both decide by this.

use std::cmp::Reverse;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    graph::Graph,
    pick::{Request, pick},
};

/// Says from which cards a request's units come. Whole cards are `Spread` with one unit each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Takes distinct cards, the least used first, and among those the best linked.
    Spread,
    /// Takes as few cards as possible.
    Pack,
    /// Takes the fullest single card that has room.
    OneCard,
}

/// Counts one card's units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UnitCounts {
    pub free: u32,
    /// Counts the units that others hold.
    pub used: u32,
    /// Counts the units that this request has so far.
    pub taken: u32,
}

/// Moves `need` more units from `free` to `taken`, or as many as there are. `OneCard` moves all
/// or none. `require_links` ranks a set of cards that links connect above any other.
pub fn take(graph: &Graph, policy: Policy, cards: &mut [UnitCounts], mut need: u32, require_links: bool) {
    while need > 0 {
        let with_free_units = cards.iter().positions(|card| card.free > 0).collect_vec();
        let chosen_before = cards.iter().positions(|card| card.taken > 0).collect_vec();
        let round = Round { graph, cards, with_free_units, chosen_before, need, require_links };
        let (chosen, each) = match policy {
            Policy::Spread => (round.spread(), 1),
            Policy::Pack => (round.pack().into_iter().collect(), need),
            Policy::OneCard => (round.one_card().into_iter().collect(), need),
        };
        if chosen.is_empty() {
            return;
        }
        for card in chosen {
            let units = each.min(cards[card].free);
            cards[card].free -= units;
            cards[card].taken += units;
            need -= units;
        }
    }
}

struct Round<'a> {
    graph: &'a Graph,
    cards: &'a [UnitCounts],
    with_free_units: Vec<usize>,
    chosen_before: Vec<usize>,
    need: u32,
    require_links: bool,
}

impl Round<'_> {
    /// Returns the cards that each give one unit.
    fn spread(&self) -> Vec<usize> {
        let used = |card: &usize| self.cards[*card].used;
        let mut with_free_units =
            self.with_free_units.iter().copied().min_set_by_key(|&card| self.cards[card].taken);
        with_free_units.sort_by_key(used);
        let need = self.need as usize;
        if with_free_units.len() <= need {
            return with_free_units;
        }
        if self.cards[with_free_units[0]].taken > 0 {
            return with_free_units[..need].to_vec();
        }

        let best = |must_include: &[usize], free: &[usize]| {
            let (must_include, size) =
                ([&self.chosen_before, must_include].concat(), self.chosen_before.len() + need);
            pick(
                self.graph,
                Request { free, must_include: &must_include, size, require_links: self.require_links },
            )
        };
        let up_to = |level| &with_free_units[..with_free_units.partition_point(|card| used(card) <= level)];
        let level = used(&with_free_units[need - 1]);
        let least_used = best(
            &with_free_units[..with_free_units.partition_point(|card| used(card) < level)],
            up_to(level),
        );
        let mut chosen = if self.require_links && !self.graph.is_connected(&least_used) {
            let wider =
                with_free_units[need - 1..].iter().map(used).dedup().map(|level| best(&[], up_to(level)));
            wider.into_iter().find(|set| self.graph.is_connected(set)).unwrap_or(least_used)
        } else {
            least_used
        };
        chosen.retain(|card| !self.chosen_before.contains(card));
        chosen
    }

    fn pack(&self) -> Option<usize> {
        if let Some(&card) = self.chosen_before.iter().find(|&&card| self.cards[card].free > 0) {
            return Some(card);
        }
        let mut with_free_units = self.with_free_units.clone();
        if self.require_links {
            let everything = with_free_units.iter().chain(&self.chosen_before).copied().collect_vec();
            let suffices = |group: &Vec<usize>| {
                let room: u32 = group.iter().map(|&card| self.cards[card].free).sum();
                room >= self.need && self.chosen_before.iter().all(|card| group.contains(card))
            };
            let reachable = self.graph.groups(&everything).into_iter().filter(suffices).concat();
            let joins = |&card: &usize| {
                self.chosen_before.is_empty()
                    || self
                        .chosen_before
                        .iter()
                        .any(|&chosen_before| self.graph.lanes(chosen_before, card) > 0)
            };
            let linked = with_free_units
                .iter()
                .copied()
                .filter(|card| reachable.contains(card))
                .filter(joins)
                .collect_vec();
            if !linked.is_empty() {
                with_free_units = linked;
            }
        }
        let emptiest =
            || with_free_units.iter().copied().min_set_by_key(|&card| Reverse(self.cards[card].free));
        self.fullest_with_room(&with_free_units).or_else(|| self.best_of(&emptiest()))
    }

    fn one_card(&self) -> Option<usize> {
        match self.chosen_before[..] {
            [] => self.fullest_with_room(&self.with_free_units),
            [card] => (self.cards[card].free >= self.need).then_some(card),
            _ => None,
        }
    }

    fn fullest_with_room(&self, among: &[usize]) -> Option<usize> {
        let with_room = among.iter().copied().filter(|&card| self.cards[card].free >= self.need);
        self.best_of(&with_room.min_set_by_key(|&card| self.cards[card].free))
    }

    /// Returns the card that is best linked to those chosen before, or else whose loss hurts least.
    fn best_of(&self, cards: &[usize]) -> Option<usize> {
        let request = Request {
            free: cards,
            must_include: &self.chosen_before,
            size: self.chosen_before.len() + 1,
            require_links: self.require_links,
        };
        pick(self.graph, request).into_iter().find(|card| !self.chosen_before.contains(card))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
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
    fn memory_goes_to_the_fullest_card_that_fits_or_nowhere() {
        assert_eq!(taken(Policy::OneCard, [4, 1, 3, 4], 2, false), [0, 0, 2, 0]);
        assert_eq!(taken(Policy::OneCard, [2, 2, 2, 2], 3, false), [0; 4]);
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
            let policy = rng.choice([Policy::Spread, Policy::Pack, Policy::OneCard]).unwrap();
            take(&graph, policy, &mut after, need, rng.bool());

            assert!(
                before
                    .iter()
                    .zip(&after)
                    .all(|(a, b)| a.free + a.taken == b.free + b.taken && b.free <= a.free)
            );
            let free = |cards: &[UnitCounts]| cards.iter().map(|card| card.free).sum::<u32>();
            let moved = free(&before) - free(&after);
            if policy == Policy::OneCard {
                assert!(
                    moved == 0 || moved == need && after.iter().filter(|card| card.taken > 0).count() == 1
                );
            } else {
                assert_eq!(moved, need.min(free(&before)));
            }
        }
    }
}
