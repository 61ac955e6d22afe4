//! Ranks nodes by the cards that a pod would get on each.

use std::{cmp::Reverse, collections::BTreeMap};

use linkmap::pick::Rating;

const TOP_SCORE: u64 = 10;
/// A node is this far behind one with fewer degraded cards. The scheduler's own scores can outweigh a point or two.
const DEGRADED_GAP: u64 = 3;

/// Says how good a choice is, so that nodes can be ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    pub fit: Fit,
    pub rating: Rating,
    /// Counts the node's free devices, if the pod takes whole ones. Of otherwise equal nodes, the fullest is best.
    pub free: Option<u32>,
}

/// Says what ranks a choice, beside its degraded cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// For one whole card, this counts the lanes between it and the cards that stay free. Fewer is better.
    LanesLost(u64),
    /// For a share, this says how full its card becomes, in thousandths.
    Fullness(u64),
    /// For a memory share that is spread, this counts the free units of its card.
    Room(u64),
    /// Several cards are ranked by their rating alone.
    Links,
}

/// Turns the nodes' scores into the scheduler's 0 to 10, against the best of these nodes. If it `packs`, the
/// fullest of the best nodes are a point ahead of the others, so that whole nodes stay free.
pub fn normalize_scores(scores: &[Option<Score>], packs: bool) -> Vec<u64> {
    let mut by_rating = BTreeMap::new();
    let (mut most_lost, mut fullest, mut most_room, mut has_degraded_card) = (1, 1, 1, false);
    // This has the fewest and the most free devices among equal nodes.
    let mut free_range = BTreeMap::new();
    for Score { fit, rating, free } in scores.iter().flatten() {
        if let Some(free) = free.filter(|_| packs) {
            let (fewest, most) = free_range.entry((*fit, *rating)).or_insert((free, free));
            (*fewest, *most) = (free.min(*fewest), free.max(*most));
        }
        has_degraded_card |= rating.degraded_cards() > 0;
        match *fit {
            Fit::LanesLost(lanes) => most_lost = lanes.max(most_lost),
            Fit::Fullness(part) => fullest = part.max(fullest),
            Fit::Room(units) => most_room = units.max(most_room),
            Fit::Links => _ = by_rating.insert(Reverse(*rating), 0),
        }
    }
    score_ratings(&mut by_rating);

    let score = |Score { fit, rating, .. }: Score| {
        let (value, most) = match fit {
            Fit::Links => return by_rating[&Reverse(rating)],
            Fit::LanesLost(lanes) => (most_lost - lanes, most_lost),
            Fit::Fullness(part) => (part, fullest),
            Fit::Room(units) => (units, most_room),
        };
        // Any sound card is ahead of any degraded one.
        let (low, high) = match (has_degraded_card, rating.degraded_cards()) {
            (false, _) => (0, TOP_SCORE),
            (true, 0) => (TOP_SCORE / 2, TOP_SCORE),
            (true, _) => (0, TOP_SCORE / 2 - DEGRADED_GAP),
        };
        low + (high - low) * value / most
    };
    // Among the other nodes, a point less could lose the lead over worse links.
    let top = scores.iter().flatten().map(|&node| score(node)).max();
    let packed = |node: Score| match (node.free, free_range.get(&(node.fit, node.rating))) {
        (Some(free), Some(&(fewest, most))) if fewest < most && Some(score(node)) == top => {
            score(node).max(1) - u64::from(free > fewest)
        }
        _ => score(node),
    };
    scores.iter().map(|node| node.map_or(0, packed)).collect()
}

/// Scores each rating by its share of the best one's width, and at least a point below the next better one.
/// Only a set that is not connected gets 0.
fn score_ratings(by_rating: &mut BTreeMap<Reverse<Rating>, u64>) {
    let Some(&Reverse(best)) = by_rating.keys().next() else { return };
    let mut better: Option<(Rating, u64)> = None;
    for (&Reverse(rating), score) in by_rating {
        let share = TOP_SCORE * rating.percent_of(&best) / 100;
        let ceiling = better.map_or(TOP_SCORE, |(better, score)| {
            score.saturating_sub(if rating.degraded_cards() > better.degraded_cards() {
                DEGRADED_GAP
            } else {
                1
            })
        });
        *score = share.min(ceiling).max(u64::from(rating.width > 0));
        better = Some((rating, *score));
    }
}
