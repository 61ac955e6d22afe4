//! Decides how many units to take from each card. The plugin and the manager both decide by this.

pub mod pod;

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{
    model::{Graph, MAX_DEVICES, Policy},
    pick::{Request, bridge, pick},
};

/// Counts one card's units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UnitCounts {
    pub free: u32,
    /// Counts the units that others hold.
    pub used: u32,
    /// Counts the units that this request has so far.
    pub taken: u32,
}

/// Moves `need` more units from `free` to `taken`, or as many as there are. From one card, it moves all or none.
/// With `require_links`, links connect the cards that have taken units, if they can.
pub fn take(graph: &Graph, policy: Policy, cards: &mut [UnitCounts], need: u32, require_links: bool) {
    let before = require_links.then(|| cards.to_vec());
    take_by_policy(graph, policy, cards, need, require_links);
    let Some(before) = before.filter(|_| !graph.is_connected(&taken_cards(cards))) else { return };

    let usable = before.iter().positions(|card| card.free + card.taken > 0).collect_vec();
    let groups =
        if graph.is_flat() { usable.iter().map(|&card| vec![card]).collect() } else { graph.groups(&usable) };
    let chosen_before = taken_cards(&before);
    let with_room = groups.into_iter().filter(|group| {
        chosen_before.iter().all(|card| group.contains(card))
            && group.iter().map(|&card| before[card].free).sum::<u32>() >= need
    });
    let rank = |counts: &Vec<UnitCounts>| {
        let chosen = taken_cards(counts);
        let spread = if policy == Policy::Spread { chosen.len() as isize } else { -(chosen.len() as isize) };
        let used: u32 = chosen.iter().map(|&card| counts[card].used).sum();
        (Reverse(spread), used, Reverse(graph.lanes_within(&chosen)))
    };
    let trials =
        with_room.take(MAX_DEVICES).filter_map(|group| take_connected(graph, policy, &before, &group, need));
    if let Some(best) = trials.min_by_key(rank) {
        cards.copy_from_slice(&best);
    }
}

/// Lists the cards that have taken units.
pub fn taken_cards(cards: &[UnitCounts]) -> Vec<usize> {
    cards.iter().positions(|card| card.taken > 0).collect()
}

/// Takes the units from one connected `group`, first from the cards that join those with units already.
fn take_connected(
    graph: &Graph,
    policy: Policy,
    before: &[UnitCounts],
    group: &[usize],
    need: u32,
) -> Option<Vec<UnitCounts>> {
    let (mut cards, bridge) = (before.to_vec(), bridge(graph, &taken_cards(before), group)?);
    for &card in &bridge {
        cards[card].free -= 1;
        cards[card].taken += 1;
    }
    take_among(graph, policy, &cards, group, need.checked_sub(bridge.len() as u32)?, true)
}

/// Returns the counts after taking the units from `among` alone, if all can be had and links connect what they must.
fn take_among(
    graph: &Graph,
    policy: Policy,
    before: &[UnitCounts],
    among: &[usize],
    need: u32,
    require_links: bool,
) -> Option<Vec<UnitCounts>> {
    let mut cards = before.iter().map(|&card| UnitCounts { free: 0, ..card }).collect_vec();
    among.iter().for_each(|&card| cards[card].free = before[card].free);
    take_by_policy(graph, policy, &mut cards, need, require_links);
    for (card, before) in cards.iter_mut().zip(before) {
        card.free = before.free + before.taken - card.taken;
    }
    let is_whole = taken_units(&cards) == taken_units(before) + need;
    (is_whole && (!require_links || graph.is_connected(&taken_cards(&cards)))).then_some(cards)
}

fn taken_units(cards: &[UnitCounts]) -> u32 {
    cards.iter().map(|card| card.taken).sum()
}

fn take_by_policy(
    graph: &Graph,
    policy: Policy,
    cards: &mut [UnitCounts],
    mut need: u32,
    require_links: bool,
) {
    while need > 0 {
        let with_free_units = cards.iter().positions(|card| card.free > 0).collect_vec();
        let chosen_before = taken_cards(cards);
        let round = Round { graph, cards, with_free_units, chosen_before, need, require_links };
        let (chosen, each) = match policy {
            Policy::Spread => (round.spread(), 1),
            Policy::Pack => (round.pack().into_iter().collect(), need),
            Policy::FullestCard | Policy::EmptiestCard => {
                (round.one_card(policy).into_iter().collect(), need)
            }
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
        self.fullest_with_room(&with_free_units).or_else(|| self.emptiest(&with_free_units))
    }

    fn emptiest(&self, among: &[usize]) -> Option<usize> {
        let emptiest = among.iter().copied().max_set_by_key(|&card| self.cards[card].free);
        // The first of several partitions must be on a card that has room for the others.
        let room = self.cards[*emptiest.first()?].free;
        self.best_of(&emptiest, if self.graph.has_partitions() { self.need.div_ceil(room) } else { 1 })
    }

    fn one_card(&self, policy: Policy) -> Option<usize> {
        match self.chosen_before[..] {
            [] if policy == Policy::EmptiestCard => {
                self.emptiest(&self.with_free_units).filter(|&card| self.cards[card].free >= self.need)
            }
            [] => self.fullest_with_room(&self.with_free_units),
            [card] => (self.cards[card].free >= self.need).then_some(card),
            _ => None,
        }
    }

    fn fullest_with_room(&self, among: &[usize]) -> Option<usize> {
        let with_room = among.iter().copied().filter(|&card| self.cards[card].free >= self.need);
        self.best_of(&with_room.min_set_by_key(|&card| self.cards[card].free), 1)
    }

    /// Returns the first of the `count` cards that are best linked to those chosen before, or else whose loss hurts least.
    fn best_of(&self, cards: &[usize], count: u32) -> Option<usize> {
        let request = Request {
            free: cards,
            must_include: &self.chosen_before,
            size: self.chosen_before.len() + count as usize,
            require_links: self.require_links,
        };
        pick(self.graph, request).into_iter().find(|card| !self.chosen_before.contains(card))
    }
}

#[cfg(test)]
mod tests;
