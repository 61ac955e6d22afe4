//! Chooses the cards of one resource for a pod, as the plugin would.

use std::cmp::Reverse;

use itertools::Itertools;
use linkmap::{
    model::{Degradation, Graph, Policy},
    pick::{
        lanes_lost, rate,
        share::{self, UnitCounts, pod::ResourceRequest},
    },
};

use super::{
    Demand, Rejection,
    demand::TimeDemand,
    score::{Fit, Score},
};
use crate::{ledger::CardUse, pod_request::ALL_TIME};

/// The chosen cards, by their positions, and how good they are.
pub struct Choice {
    /// Lists the cards in the order in which containers take them: once for each unit, but once only for a
    /// memory share.
    pub cards: Vec<usize>,
    pub score: Score,
}

/// Everything that a choice depends on.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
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
        let (cards, rating) = if self.policy.is_one_card() {
            let mut counts = self.counts.clone();
            share::take(graph, self.policy, &mut counts, size, false);
            let cards = share::taken_cards(&counts);
            let rating = rate(graph, &cards);
            (cards, rating)
        } else {
            let plan = self.request.plan(graph, self.policy, &self.counts)?;
            (plan.concat(), *self.request.rate(graph, &self.counts, &plan).first()?)
        };

        let fit = match cards.iter().copied().unique().collect_vec()[..] {
            [card] if self.policy == Policy::EmptiestCard => Fit::Room(self.counts[card].free.into()),
            [card] if self.policy.is_one_card() || self.counts[card].free + self.counts[card].used > 1 => {
                let UnitCounts { free, used, .. } = self.counts[card];
                Fit::Fullness(thousandths(used + size, used + free))
            }
            [card] => {
                let others = self.counts.iter().positions(|card| card.free > 0).collect_vec();
                Fit::LanesLost(lanes_lost(graph, card, &others))
            }
            _ => Fit::Links,
        };
        let is_whole = self.counts.iter().all(|card| card.free + card.used <= 1);
        let free = is_whole.then(|| self.counts.iter().map(|card| card.free).sum());
        Some(Choice { cards, score: Score { fit, rating, free } })
    }
}

/// Chooses the card for a time share: the one with the least time left over, and then with the least memory.
/// Under `policy: spread` it is the one with the most memory, and then with the most time. A sound card comes first.
pub fn choose_by_time(demand: &Demand, time: &TimeDemand, uses: &[CardUse]) -> Result<Choice, Rejection> {
    let counts = demand.offered.counts(uses.iter().copied()).collect_vec();
    let with_room = counts.iter().positions(|card| card.free >= demand.units).collect_vec();
    let open = with_room.iter().copied().filter(|&card| time.is_open[card]).collect_vec();
    let graph = &demand.offered.graph;
    let fitting =
        open.iter().filter_map(|&card| Some((time.left_over(uses[card])?, counts[card].free, card)));
    let fitting =
        fitting.min_set_by_key(|&(.., card)| graph.degradation(card) == Degradation::Card).into_iter();
    let on = |card, fit| Choice {
        cards: vec![card],
        score: Score { fit, rating: rate(graph, &[card]), free: None },
    };
    let spreads = demand.offered.spec.policy == Policy::EmptiestCard;
    match if spreads { fitting.min_by_key(|&(left, free, _)| Reverse((free, left))) } else { fitting.min() } {
        Some((_, free, card)) if spreads => Ok(on(card, Fit::Room(free.into()))),
        Some((left, _, card)) => Ok(on(card, Fit::Fullness(thousandths(ALL_TIME - left, ALL_TIME)))),
        None if with_room.is_empty() => Err(demand.no_card_has_room()),
        None if open.is_empty() => Err(Rejection::Unschedulable(
            "no card with room is among those that the node listed for time shares".into(),
        )),
        None => {
            let request = f64::from(time.request) / f64::from(ALL_TIME);
            Err(Rejection::Unschedulable(format!(
                "no card with room for the memory has {request} of its time free"
            )))
        }
    }
}

fn thousandths(part: u32, whole: u32) -> u64 {
    1000 * u64::from(part) / u64::from(whole.max(1))
}
