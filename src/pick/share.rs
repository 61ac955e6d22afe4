//! Decides how many units to take from each card. The plugin and the manager both decide by this.

pub mod pod;

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{
    model::{Graph, MAX_DEVICES, Policy},
    pick::{Request, bridge, pick, rate, rating::is_degraded},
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
    let before = graph.has_degraded().then(|| cards.to_vec());
    take_from_any(graph, policy, cards, need, require_links);
    let Some(before) = before else { return };
    let chosen = taken_cards(cards);
    let rating = rate(graph, &chosen);
    if rating.degraded_cards() == 0 {
        return;
    }

    // A policy goes by use, which must not lead to a degraded card where as many sound ones would do as well.
    let sound = (0..cards.len()).filter(|&card| !is_degraded(graph, card, chosen.len() > 1)).collect_vec();
    let mut trial = only(&before, &sound);
    take_from_any(graph, policy, &mut trial, need, require_links);
    let instead = taken_cards(&trial);
    if (taken_units(&trial), instead.len()) == (taken_units(cards), chosen.len())
        && rate(graph, &instead) > rating
        && (!require_links || graph.is_connected(&instead))
    {
        cards.copy_from_slice(&with_taken(&before, &trial));
    }
}

/// Returns the counts as if only the `usable` cards had free units.
fn only(cards: &[UnitCounts], usable: &[usize]) -> Vec<UnitCounts> {
    let mut limited = cards.iter().map(|&card| UnitCounts { free: 0, ..card }).collect_vec();
    usable.iter().for_each(|&card| limited[card].free = cards[card].free);
    limited
}

/// Returns the counts that follow from those `before`, once the same units are taken as in a `trial`.
fn with_taken(before: &[UnitCounts], trial: &[UnitCounts]) -> Vec<UnitCounts> {
    let after = |(before, trial): (&UnitCounts, &UnitCounts)| UnitCounts {
        free: before.free + before.taken - trial.taken,
        ..*trial
    };
    before.iter().zip(trial).map(after).collect()
}

/// Does the same as [`take`], except that faults only break the policy's ties.
fn take_from_any(graph: &Graph, policy: Policy, cards: &mut [UnitCounts], need: u32, require_links: bool) {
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
        (Reverse(spread), used, Reverse(rate(graph, &chosen)))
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

/// Takes the units from one connected `group` alone, first from the cards that join those with units already.
/// It returns the new counts, if all units can be had and links connect their cards.
fn take_connected(
    graph: &Graph,
    policy: Policy,
    before: &[UnitCounts],
    group: &[usize],
    need: u32,
) -> Option<Vec<UnitCounts>> {
    let bridge = bridge(graph, &taken_cards(before), group)?;
    let mut cards = only(before, group);
    for &card in &bridge {
        cards[card].free -= 1;
        cards[card].taken += 1;
    }
    take_by_policy(graph, policy, &mut cards, need.checked_sub(bridge.len() as u32)?, true);
    let is_whole = taken_units(&cards) == taken_units(before) + need;
    (is_whole && graph.is_connected(&taken_cards(&cards))).then(|| with_taken(before, &cards))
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
            Policy::Pack => (Vec::from_iter(round.pack()), need),
            Policy::FullestCard | Policy::EmptiestCard => (Vec::from_iter(round.one_card(policy)), need),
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
        let mut cards = self.with_free_units.iter().copied().min_set_by_key(|&card| self.cards[card].taken);
        cards.sort_by_key(used);
        let need = self.need as usize;
        if cards.len() <= need || self.cards[cards[0]].taken > 0 {
            cards.truncate(need);
            return cards;
        }

        let up_to = |level| &cards[..cards.partition_point(|card| used(card) <= level)];
        let level = used(&cards[need - 1]);
        let below_level = &cards[..cards.partition_point(|card| used(card) < level)];
        let mut chosen = self.pick(up_to(level), &[&self.chosen_before, below_level].concat(), need);
        if self.require_links && !self.graph.is_connected(&chosen) {
            let levels = cards[need - 1..].iter().map(used).dedup();
            let mut wider = levels.map(|level| self.pick(up_to(level), &self.chosen_before, need));
            chosen = wider.find(|set| self.graph.is_connected(set)).unwrap_or(chosen);
        }
        chosen.retain(|card| !self.chosen_before.contains(card));
        chosen
    }

    fn pack(&self) -> Option<usize> {
        if let Some(&card) = self.chosen_before.iter().find(|&&card| self.cards[card].free > 0) {
            return Some(card);
        }
        let linked = if self.require_links { self.linked_cards() } else { Vec::new() };
        let among = if linked.is_empty() { &self.with_free_units } else { &linked };
        self.fullest_with_room(among).or_else(|| self.emptiest(among))
    }

    /// Lists the cards that are linked to one chosen before, if any is, and whose group has room for the request.
    fn linked_cards(&self) -> Vec<usize> {
        let Self { graph, cards, with_free_units, chosen_before, need, .. } = self;
        let suffices = |group: &Vec<usize>| {
            let room: u32 = group.iter().map(|&card| cards[card].free).sum();
            room >= *need && chosen_before.iter().all(|card| group.contains(card))
        };
        let everything = with_free_units.iter().chain(chosen_before).copied().collect_vec();
        let reachable = graph.groups(&everything).into_iter().filter(suffices).concat();
        let joins = |&card: &usize| {
            chosen_before.is_empty() || chosen_before.iter().any(|&chosen| graph.lanes(chosen, card) > 0)
        };
        with_free_units.iter().copied().filter(|card| reachable.contains(card)).filter(joins).collect()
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
        let picked = self.pick(cards, &self.chosen_before, count as usize);
        picked.into_iter().find(|card| !self.chosen_before.contains(card))
    }

    /// Picks a set that has `count` more cards than were chosen before.
    fn pick(&self, free: &[usize], must_include: &[usize], count: usize) -> Vec<usize> {
        let size = self.chosen_before.len() + count;
        pick(self.graph, Request { free, must_include, size, require_links: self.require_links })
    }
}

#[cfg(test)]
mod tests;
