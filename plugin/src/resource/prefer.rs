//! Which of the available ids a container should get.

use std::collections::HashSet;

use itertools::Itertools;
use linkmap::share::{self, Policy, UnitCounts};

use super::Resource;
use crate::kubelet::proto::Wish;

/// What is known about the pod being admitted. It steers among available ids and can do no more.
#[derive(Clone, Debug, Default)]
pub struct Hint {
    /// Ids that other containers hold, whatever the kubelet says is available.
    pub held: HashSet<String>,
    /// The scheduler's choice for the whole pod.
    pub cards: Vec<String>,
    /// Ids that the pod's earlier containers got.
    pub given: Vec<String>,
    pub pod_size: u32,
    pub requires_links: bool,
}

impl Resource {
    /// Never fails, since that would fail the pod. A short answer is filled up by the kubelet.
    pub fn prefer(&self, wish: &Wish, hint: &Hint) -> Vec<String> {
        let (mut is_free, mut is_taken) = (vec![false; self.units.len()], vec![false; self.units.len()]);
        let available = wish.available.iter().filter(|id| !hint.held.contains(*id));
        available.filter_map(|id| self.by_id.get(id)).for_each(|&at| is_free[at] = self.units[at].healthy);
        wish.must_include.iter().filter_map(|id| self.by_id.get(id)).for_each(|&at| is_taken[at] = true);

        let mut before = vec![UnitCounts::default(); self.pool.cards.len()];
        for (at, unit) in self.units.iter().enumerate() {
            let card = &mut before[unit.card];
            match (is_taken[at], is_free[at]) {
                (true, _) => card.taken += 1,
                (false, true) => card.free += 1,
                (false, false) => card.used += 1,
            }
        }
        let need =
            u32::try_from(wish.size).unwrap_or(0).saturating_sub(before.iter().map(|card| card.taken).sum());
        let connected = self.requires_links() || hint.requires_links;
        let mut after = self.follow(&before, need, hint).unwrap_or_else(|| {
            let mut cards = before.clone();
            share::take(&self.graph, self.policy(), &mut cards, need, connected);
            cards
        });

        let mut ids = Vec::new();
        for (at, unit) in self.units.iter().enumerate() {
            let card = &mut after[unit.card];
            let is_new = !is_taken[at] && is_free[at] && card.taken > before[unit.card].taken;
            card.taken -= u32::from(is_new);
            if is_taken[at] || is_new {
                ids.push(unit.id.clone());
            }
        }
        ids
    }

    /// The stock after doing as the hint says, if that can be done in full.
    fn follow(&self, before: &[UnitCounts], need: u32, hint: &Hint) -> Option<Vec<UnitCounts>> {
        let position = |id: &String| self.pool.cards.iter().position(|card| card.device.id == *id);
        let mut named = hint.cards.iter().filter_map(position).collect_vec();
        let given = hint.given.iter().unique().filter_map(|id| Some(self.unit(id)?.card)).collect_vec();
        let mut cards = before.to_vec();
        let mut take = |card: usize, units: u32| {
            cards[card].free = cards[card].free.checked_sub(units)?;
            cards[card].taken += units;
            Some(())
        };

        if self.policy() == Policy::OneCard {
            // All of a pod's shares sit on one card, so it must have room for the later ones too.
            let rest = hint.pod_size.saturating_sub(given.len() as u32).max(need);
            let own_choice = || {
                let mut trial = before.to_vec();
                share::take(&self.graph, Policy::OneCard, &mut trial, rest, false);
                trial.iter().position(|card| card.taken > 0)
            };
            let started = before.iter().position(|card| card.taken > 0).or(given.first().copied());
            let annotated = named.first().copied().filter(|&card| before[card].free >= rest);
            take(started.or(annotated).or_else(own_choice)?, need)?;
            return Some(cards);
        }

        for card in given {
            named.iter().position(|&named| named == card).map(|at| named.remove(at));
        }
        let followed = named.into_iter().filter_map(|card| take(card, 1)).take(need as usize).count();
        let held = cards.iter().positions(|card| card.taken > 0).collect_vec();
        // Allocate would refuse such a set.
        let is_refused = self.requires_links() && !self.graph.is_connected(&held);
        (followed == need as usize && !is_refused).then_some(cards)
    }
}
