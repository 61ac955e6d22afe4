//! Ranks candidates, and keeps the best. docs/scheduling.md gives the reason for each criterion.

use std::cmp::Reverse;

use itertools::Itertools;

use super::candidate::Candidate;

/// Rates a candidate. The fields are compared in their order, and more is better.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Objective {
    /// Is false if the pick must be connected and is not.
    is_acceptable: bool,
    lanes: i64,
    is_connected: bool,
    /// Is set when the candidates are cards, of whose partitions the pick is made.
    waste: Option<Reverse<Waste>>,
    lanes_left_free: i64,
    lanes_after_next_picks: i64,
    closeness: i64,
    closeness_left_free: i64,
}

/// Says what each card has to give, so that only sets of cards with enough room are ranked.
pub struct Room {
    /// For each card, its optional devices and whether it is unused.
    pub cards: Vec<(usize, bool)>,
    pub wanted: usize,
}

/// Says how much a set of cards is broken up by a pick: the unused cards among them, and their room. Less is better.
type Waste = (usize, usize);

impl Room {
    /// Rates the picked cards, if they have enough room.
    fn waste(&self, picked: &[bool]) -> Option<Waste> {
        let cards = self.cards.iter().zip(picked).filter(|(_, is_picked)| **is_picked);
        let add = |(unused, room), (&(more, is_unused), _)| (unused + usize::from(is_unused), room + more);
        Some(cards.fold((0, 0), add)).filter(|(_, room)| *room >= self.wanted)
    }
}

/// The best candidate so far.
#[derive(Default)]
pub struct Best {
    require_links: bool,
    room: Option<Room>,
    objective: Objective,
    picked: Vec<bool>,
}

impl Best {
    pub fn new(require_links: bool, room: Option<Room>) -> Self {
        Self { require_links, room, ..Self::default() }
    }

    /// Keeps the candidate if it beats the best so far.
    pub fn consider(&mut self, candidate: &mut Candidate) {
        let waste = self.room.as_ref().map(|room| room.waste(&candidate.picked));
        if waste == Some(None) {
            return;
        }
        // The costly criteria start at their best, and are worked out only while the candidate can still win.
        let mut objective = Objective {
            is_acceptable: true,
            lanes: candidate.lanes.in_pick,
            is_connected: true,
            waste: waste.flatten().map(Reverse),
            lanes_left_free: candidate.lanes.in_rest,
            lanes_after_next_picks: i64::MAX,
            closeness: candidate.closeness.in_pick,
            closeness_left_free: candidate.closeness.in_rest,
        };
        if !candidate.is_uniform && objective >= self.objective {
            objective.is_connected = candidate.is_connected();
            objective.is_acceptable = objective.is_connected || !self.require_links;
            if objective >= self.objective {
                objective.lanes_after_next_picks = candidate.lanes_after_next_picks();
            }
        }
        // A tie goes to the set with the earliest devices, whose flags compare as greater.
        if (objective, &candidate.picked) > (self.objective, &self.picked) {
            self.objective = objective;
            self.picked.clone_from(&candidate.picked);
        }
    }

    /// Says whether toggling `device` would leave too few lanes in the pick for it to win.
    pub fn rules_out(&self, Candidate { picked, lanes, .. }: &Candidate, device: usize) -> bool {
        let change = i64::from(lanes.to_pick[device]);
        let lanes_after = if picked[device] { lanes.in_pick - change } else { lanes.in_pick + change };
        !self.require_links && lanes_after < self.objective.lanes
    }

    /// Says whether the best so far is connected, where it must be.
    pub fn is_acceptable(&self) -> bool {
        self.objective.is_acceptable
    }

    /// Returns the positions, among the free devices, of those in the best pick.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.picked.iter().positions(|&picked| picked)
    }
}
