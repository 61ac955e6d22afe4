//! Searches when there are too many candidates to try: it grows a set from each device, then improves that by
//! swaps.
//!
//! Above 64 devices, it starts from only some of them. It may miss the best set: on 150 random nodes of 19 devices, it
//! missed the greatest width 12 times, and was 0.7% below it on average. It is limited by steps and not by time, so
//! that the same request always gets the same answer.

use std::collections::HashSet;

use itertools::Itertools;

use super::{candidate::Candidate, objective::Best};

const MAX_SWAPS: usize = 8;
/// This limits the pairs of devices that are looked at. Up to 64 devices, every start fits; above that, some
/// are skipped.
const BUDGET: usize = 10_000_000;
/// This limits the same for the last swaps, which go by the whole objective.
const RATING_BUDGET: usize = 1_500_000;

/// Says how growth breaks a tie in lanes. Each rule alone misses many best sets.
#[derive(Clone, Copy)]
enum Tie {
    FewestLinks,
    MostLinks,
    Nearest,
}

pub fn search(candidate: &mut Candidate, optional: &[usize], wanted: usize, best: &mut Best) {
    const TIES: [Tie; 3] = [Tie::FewestLinks, Tie::MostLinks, Tie::Nearest];
    let per_start = TIES.len() * (MAX_SWAPS + 4) * wanted * candidate.picked.len();
    let stride = (optional.len() * per_start).div_ceil(BUDGET).max(1);
    let mut seen = HashSet::new();
    for start in (0..optional.len()).step_by(stride) {
        for tie in TIES {
            grow(candidate, optional, &optional[start..=start], wanted, tie);
            // A swap may disconnect the set, so each one on the way is offered.
            for swaps in 0..=MAX_SWAPS {
                if !seen.insert(candidate.picked.clone()) {
                    break;
                }
                best.consider(candidate);
                if swaps == MAX_SWAPS {
                    break;
                }
                let Some((leaves, joins)) = best_swap(candidate, optional) else { break };
                candidate.toggle(leaves);
                candidate.toggle(joins);
            }
            clear(candidate, optional);
        }
    }
}

/// Offers the one set that grows from `seed`. It is connected if the seed is, and its group is large enough.
pub fn search_from(
    candidate: &mut Candidate,
    optional: &[usize],
    seed: &[usize],
    wanted: usize,
    best: &mut Best,
) {
    grow(candidate, optional, seed, wanted, Tie::FewestLinks);
    best.consider(candidate);
    clear(candidate, optional);
}

/// Offers each set that differs from the best by one swap, and does so again while that finds a better one.
///
/// The search goes by lanes, which are cheap to follow. This mends what a sum hides, such as one thinly linked device.
pub fn improve(candidate: &mut Candidate, optional: &[usize], best: &mut Best) {
    let last_work = best.work + RATING_BUDGET;
    let mut before = Vec::new();
    while best.work < last_work && !best.members().eq(before.iter().copied()) {
        before = best.members().collect();
        let (inside, outside): (Vec<usize>, Vec<usize>) = optional.iter().partition(|at| before.contains(at));
        inside.iter().for_each(|&device| candidate.toggle(device));
        for &leaves in &inside {
            candidate.toggle(leaves);
            for &joins in &outside {
                if best.work < last_work && !best.rules_out(candidate, joins) {
                    best.work += 2 * candidate.picked.len();
                    candidate.toggle(joins);
                    best.consider(candidate);
                    candidate.toggle(joins);
                }
            }
            candidate.toggle(leaves);
        }
        clear(candidate, optional);
    }
}

fn clear(candidate: &mut Candidate, optional: &[usize]) {
    for &device in optional {
        if candidate.picked[device] {
            candidate.toggle(device);
        }
    }
}

fn grow(candidate: &mut Candidate, optional: &[usize], seed: &[usize], wanted: usize, tie: Tie) {
    seed.iter().for_each(|&device| candidate.toggle(device));
    let mut left = optional.to_vec();
    left.retain(|&device| !candidate.picked[device]);
    for _ in seed.len()..wanted {
        let Candidate { lanes, closeness, .. } = &*candidate;
        let (tie_break, sign) = match tie {
            Tie::FewestLinks => (&lanes.to_all, -1),
            Tie::MostLinks => (&lanes.to_all, 1),
            Tie::Nearest => (&closeness.to_pick, 1),
        };
        // The lanes to the set come first. One number compares faster than a pair.
        let cost = |&&device: &&usize| {
            -(i64::from(lanes.to_pick[device]) << 32) - i64::from(sign * tie_break[device])
        };
        if let Some(next) = left.iter().position_min_by_key(cost) {
            candidate.toggle(left.remove(next));
        }
    }
}

/// Returns the swap that gains most lanes in the pick, and then in the rest.
fn best_swap(Candidate { picked, lanes, .. }: &Candidate, optional: &[usize]) -> Option<(usize, usize)> {
    let (inside, outside): (Vec<usize>, Vec<usize>) = optional.iter().partition(|&&device| picked[device]);
    let (mut most, mut swap) = ((0, 0), None);
    let most_gained = outside.iter().map(|&joins| lanes.to_pick[joins]).max()?;
    for &leaves in &inside {
        if most_gained - lanes.to_pick[leaves] < most.0 {
            continue;
        }
        let row = lanes.row(leaves);
        for &joins in &outside {
            let in_pick = lanes.to_pick[joins] - lanes.to_pick[leaves] - row[joins];
            let gain = (in_pick, in_pick + lanes.to_all[leaves] - lanes.to_all[joins]);
            if gain > most {
                (most, swap) = (gain, Some((leaves, joins)));
            }
        }
    }
    swap
}
