//! Chooses the cards of one resource for a pod, as the plugin would.

use itertools::Itertools;
use linkmap::{
    graph::Graph,
    share::{self, Policy, UnitCounts},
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
    /// For several cards, this counts the lanes among them.
    Lanes(u64),
}

/// Holds everything that a choice depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct ChoiceInputs {
    pub graph_hash: u64,
    pub policy: Policy,
    pub counts: Vec<UnitCounts>,
    pub size: u32,
    /// Lists each container's units, and whether it is an init container, whose units later ones reuse.
    pub containers: Vec<(u32, bool)>,
    /// The pod's annotation requires links among all of its cards, and the plugin's rule among each
    /// container's.
    pub pod_requires_links: bool,
    pub rule_requires_links: bool,
}

impl ChoiceInputs {
    /// Chooses the cards. It returns nothing if links do not connect what they must.
    pub fn choose(&self, graph: &Graph) -> Option<Choice> {
        let mut counts = self.counts.clone();
        let connected = self.pod_requires_links || self.rule_requires_links && self.containers.len() == 1;
        share::take(graph, self.policy, &mut counts, self.size, connected);
        let best = taken_cards(&counts);
        if connected && !graph.is_connected(&best) {
            return None;
        }
        let cards = if self.policy == Policy::OneCard {
            best
        } else {
            let only_those =
                counts.iter().map(|card| UnitCounts { free: card.taken, ..UnitCounts::default() }).collect();
            self.assign_to_containers(graph, only_those).or_else(|| {
                self.assign_to_containers(graph, self.counts.clone()).filter(|_| !self.pod_requires_links)
            })?
        };

        let score = match cards.iter().copied().unique().collect_vec()[..] {
            [card]
                if self.policy == Policy::OneCard || self.counts[card].free + self.counts[card].used > 1 =>
            {
                let UnitCounts { free, used, .. } = self.counts[card];
                Score::Fullness(thousandths(used + self.size, used + free))
            }
            [card] => {
                let others = self.counts.iter().positions(|card| card.free > 0);
                Score::LanesLost(others.map(|other| u64::from(graph.lanes(card, other))).sum())
            }
            ref several => Score::Lanes(graph.lanes_within(several)),
        };
        Some(Choice { cards, score })
    }

    /// Serves the containers in turn, as the kubelet does. `taken` is what init containers have left.
    fn assign_to_containers(&self, graph: &Graph, mut counts: Vec<UnitCounts>) -> Option<Vec<usize>> {
        let mut order = Vec::new();
        for &(mut units, is_reused) in &self.containers {
            let before = counts.clone();
            let need = units.saturating_sub(counts.iter().map(|card| card.taken).sum());
            share::take(
                graph,
                self.policy,
                &mut counts,
                need,
                self.pod_requires_links || self.rule_requires_links,
            );
            if self.rule_requires_links && need > 0 && !graph.is_connected(&taken_cards(&counts)) {
                return None;
            }
            for (at, card) in counts.iter_mut().enumerate() {
                order.extend(std::iter::repeat_n(at, (card.taken - before[at].taken) as usize));
                let kept = if is_reused { 0 } else { units.min(card.taken) };
                (card.taken, card.used, units) = (card.taken - kept, card.used + kept, units - kept);
            }
        }
        Some(order)
    }
}

fn taken_cards(counts: &[UnitCounts]) -> Vec<usize> {
    counts.iter().positions(|card| card.taken > 0).collect()
}

pub fn thousandths(part: u32, whole: u32) -> u64 {
    1000 * u64::from(part) / u64::from(whole.max(1))
}
