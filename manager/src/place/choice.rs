//! The cards of one resource that a pod would get, chosen as the plugin would choose them.

use itertools::Itertools;
use linkmap::{
    graph::Graph,
    share::{self, Policy, Stock},
};

pub struct Choice {
    /// In the order in which containers take them: once for each unit, but once only for a memory share.
    pub cards: Vec<usize>,
    pub merit: Merit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Merit {
    /// One whole card: the lanes between it and the cards that stay free.
    Cuts(u64),
    /// A share: how full its card becomes, in thousandths.
    Fills(u64),
    /// Several cards: the lanes among them.
    Lanes(u64),
}

/// Everything that a choice depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct Question {
    pub wiring: u64,
    pub policy: Policy,
    pub stock: Vec<Stock>,
    pub size: u32,
    /// Each one's units, and whether later ones reuse them.
    pub containers: Vec<(u32, bool)>,
    /// The annotation is about the pod's cards. The plugin's rule is about each container's.
    pub links_pod: bool,
    pub links_containers: bool,
}

impl Question {
    /// None if links do not connect what they must.
    pub fn answer(&self, graph: &Graph) -> Option<Choice> {
        let mut stock = self.stock.clone();
        let connected = self.links_pod || self.links_containers && self.containers.len() == 1;
        share::take(graph, self.policy, &mut stock, self.size, connected);
        let best = held(&stock);
        if connected && !graph.is_connected(&best) {
            return None;
        }
        let cards = if self.policy == Policy::OneCard {
            best
        } else {
            let only_those =
                stock.iter().map(|card| Stock { free: card.taken, ..Stock::default() }).collect();
            self.deal(graph, only_those)
                .or_else(|| self.deal(graph, self.stock.clone()).filter(|_| !self.links_pod))?
        };

        let merit = match cards.iter().copied().unique().collect_vec()[..] {
            [card] if self.policy == Policy::OneCard || self.stock[card].free + self.stock[card].used > 1 => {
                let Stock { free, used, .. } = self.stock[card];
                Merit::Fills(thousandths(used + self.size, used + free))
            }
            [card] => {
                let others = self.stock.iter().positions(|card| card.free > 0);
                Merit::Cuts(others.map(|other| u64::from(graph.lanes(card, other))).sum())
            }
            ref several => Merit::Lanes(graph.lanes_within(several)),
        };
        Some(Choice { cards, merit })
    }

    /// Serves the containers in turn, as the kubelet does. `taken` is what init containers have left.
    fn deal(&self, graph: &Graph, mut stock: Vec<Stock>) -> Option<Vec<usize>> {
        let mut order = Vec::new();
        for &(mut units, is_reused) in &self.containers {
            let before = stock.clone();
            let need = units.saturating_sub(stock.iter().map(|card| card.taken).sum());
            share::take(graph, self.policy, &mut stock, need, self.links_pod || self.links_containers);
            if self.links_containers && need > 0 && !graph.is_connected(&held(&stock)) {
                return None;
            }
            for (at, card) in stock.iter_mut().enumerate() {
                order.extend(std::iter::repeat_n(at, (card.taken - before[at].taken) as usize));
                let kept = if is_reused { 0 } else { units.min(card.taken) };
                (card.taken, card.used, units) = (card.taken - kept, card.used + kept, units - kept);
            }
        }
        Some(order)
    }
}

fn held(stock: &[Stock]) -> Vec<usize> {
    stock.iter().positions(|card| card.taken > 0).collect()
}

pub fn thousandths(part: u32, whole: u32) -> u64 {
    1000 * u64::from(part) / u64::from(whole.max(1))
}
