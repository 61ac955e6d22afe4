//! Chooses the cards of one resource for a pod, as the plugin would.

use std::cmp::Reverse;

use itertools::Itertools;
use linkmap::{
    model::{Graph, Policy},
    pick::share::{self, UnitCounts, pod::ResourceRequest},
};

use super::{Demand, Rejection, demand::TimeDemand};
use crate::{ledger::CardUse, pod_request::ALL_TIME};

const TOP_SCORE: u64 = 10;

/// The chosen cards, by their positions, and how good they are.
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

/// Chooses the card for a time share: the one with the least time left over, and then with the least memory.
/// Under `policy: spread` it is the one with the most memory, and then with the most time.
pub fn choose_by_time(demand: &Demand, time: &TimeDemand, uses: &[CardUse]) -> Result<Choice, Rejection> {
    let counts = demand.offered.counts(uses.iter().copied()).collect_vec();
    let with_room = counts.iter().positions(|card| card.free >= demand.units).collect_vec();
    let open = with_room.iter().copied().filter(|&card| time.is_open[card]).collect_vec();
    let fitting =
        open.iter().filter_map(|&card| Some((time.left_over(uses[card])?, counts[card].free, card)));
    let spreads = demand.offered.spec.policy == Policy::EmptiestCard;
    match if spreads { fitting.min_by_key(|&(left, free, _)| Reverse((free, left))) } else { fitting.min() } {
        Some((_, free, card)) if spreads => Ok(Choice { cards: vec![card], score: Score::Room(free.into()) }),
        Some((left, _, card)) => {
            Ok(Choice { cards: vec![card], score: Score::Fullness(thousandths(ALL_TIME - left, ALL_TIME)) })
        }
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

/// Turns the nodes' scores into the scheduler's 0 to 10, against the best of these nodes.
pub fn normalize_scores(scores: &[Option<Score>]) -> Vec<u64> {
    let most =
        |of: fn(Score) -> Option<u64>| scores.iter().flatten().copied().filter_map(of).fold(1, u64::max);
    let lanes = most(|score| if let Score::Lanes(lanes) = score { Some(lanes) } else { None });
    let cut = most(|score| if let Score::LanesLost(lanes) = score { Some(lanes) } else { None });
    let fill = most(|score| if let Score::Fullness(part) = score { Some(part) } else { None });
    let room = most(|score| if let Score::Room(units) = score { Some(units) } else { None });
    let score = |score: &Option<Score>| match *score {
        Some(Score::Lanes(value)) => TOP_SCORE * value / lanes,
        Some(Score::LanesLost(value)) => TOP_SCORE * (cut - value) / cut,
        Some(Score::Fullness(value)) => TOP_SCORE * value / fill,
        Some(Score::Room(value)) => TOP_SCORE * value / room,
        None => 0,
    };
    scores.iter().map(score).collect()
}

fn thousandths(part: u32, whole: u32) -> u64 {
    1000 * u64::from(part) / u64::from(whole.max(1))
}
