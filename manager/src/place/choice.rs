//! Chooses the cards of one resource for a pod, as the plugin would.

use itertools::Itertools;
use linkmap::{
    graph::Graph,
    share::{self, Policy, UnitCounts, pod::ResourceRequest},
};

/// Holds the chosen cards, by their positions, and how good they are.
pub struct Choice {
    /// Lists the cards in the order in which containers take them: once for each unit, but once only for a
    /// memory share.
    pub cards: Vec<usize>,
    pub score: Score,
}

/// Rates a choice, so that nodes can be ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Score {
    /// For one whole card, this counts the lanes between it and the cards that stay free. Fewer is better.
    LanesLost(u64),
    /// For a share, this says how full its card becomes, in thousandths.
    Fullness(u64),
    /// For a memory share that is spread, this counts the free units of its card.
    Room(u64),
    /// For several cards, this counts the lanes among them.
    Lanes(u64),
}

/// Holds everything that a choice depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct ChoiceInputs {
    pub graph_hash: u64,
    pub policy: Policy,
    pub counts: Vec<UnitCounts>,
    pub request: ResourceRequest,
}

impl ChoiceInputs {
    /// Chooses the cards. It returns nothing if links do not connect what they must.
    pub fn choose(&self, graph: &Graph) -> Option<Choice> {
        let size = self.request.units();
        let cards = if self.policy.is_one_card() {
            let mut counts = self.counts.clone();
            share::take(graph, self.policy, &mut counts, size, false);
            share::taken_cards(&counts)
        } else {
            self.request.plan(graph, self.policy, &self.counts)?.concat()
        };

        let score = match cards.iter().copied().unique().collect_vec()[..] {
            [card] if self.policy == Policy::EmptiestCard => Score::Room(self.counts[card].free.into()),
            [card] if self.policy.is_one_card() || self.counts[card].free + self.counts[card].used > 1 => {
                let UnitCounts { free, used, .. } = self.counts[card];
                Score::Fullness(thousandths(used + size, used + free))
            }
            [card] => {
                let others = self.counts.iter().positions(|card| card.free > 0);
                Score::LanesLost(others.map(|other| u64::from(graph.lanes(card, other))).sum())
            }
            ref several => Score::Lanes(graph.lanes_within(several)),
        };
        Some(Choice { cards, score })
    }
}

pub fn thousandths(part: u32, whole: u32) -> u64 {
    1000 * u64::from(part) / u64::from(whole.max(1))
}
