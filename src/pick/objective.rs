//! Ranks candidates, and keeps the best. docs/scheduling.md gives the reason for each criterion.
//!
//! It does not look for rings. The criterion of loose ends rules out only the plainest sets without one.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{
    candidate::Candidate,
    rating::{Rating, ranks_by_lanes, rate},
};

/// Rates a candidate, for its own job and then for later ones. The fields are compared in their order, and more is better.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Objective {
    /// Is false if the pick must be connected and is not.
    is_acceptable: bool,
    rating: Rating,
    /// Is set when the candidates are cards, of whose partitions the pick is made.
    waste: Option<Reverse<Waste>>,
    lanes_left_free: i64,
    /// Counts the devices whose only fault is in their links. A job that they cost nothing should use them up.
    link_faults: usize,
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
    objective: Option<Objective>,
    picked: Vec<bool>,
    /// Counts the pairs of devices that ratings have looked at.
    pub work: usize,
}

impl Best {
    pub fn new(require_links: bool, room: Option<Room>) -> Self {
        Self { require_links, room, ..Self::default() }
    }

    /// Keeps the candidate if it beats the best so far.
    pub fn consider(&mut self, candidate: &Candidate) {
        let waste = self.room.as_ref().map(|room| room.waste(&candidate.picked));
        if waste == Some(None) {
            return;
        }
        // The costly criteria start at their best, and are worked out only while the candidate can still win.
        let rating = candidate.rating_at_best(self.objective.map_or(0, |best| best.rating.width));
        let mut objective = Objective {
            is_acceptable: self.accepts(rating),
            rating,
            waste: waste.flatten().map(Reverse),
            lanes_left_free: candidate.lanes.in_rest,
            link_faults: candidate.link_faults(),
            lanes_after_next_picks: i64::MAX,
            closeness: candidate.closeness.in_pick,
            closeness_left_free: candidate.closeness.in_rest,
        };
        // A candidate that may tie in its rating is more likely to lose by what it leaves.
        let steps = match self.objective.is_some_and(|best| best.rating == rating) {
            true => [Self::set_next_picks, Self::set_rating],
            false => [Self::set_rating, Self::set_next_picks],
        };
        for step in steps {
            if !self.is_beaten_by(objective, candidate) {
                return;
            }
            step(self, &mut objective, candidate);
        }
        if self.is_beaten_by(objective, candidate) {
            self.objective = Some(objective);
            self.picked.clone_from(&candidate.picked);
        }
    }

    /// Says whether a candidate beats the best. A tie goes to the earliest devices, whose flags compare as greater.
    fn is_beaten_by(&self, objective: Objective, candidate: &Candidate) -> bool {
        (Some(objective), &candidate.picked) > (self.objective, &self.picked)
    }

    fn accepts(&self, rating: Rating) -> bool {
        rating.width > 0 || !self.require_links
    }

    fn set_rating(&mut self, objective: &mut Objective, candidate: &Candidate) {
        self.work += candidate.set().len().pow(2);
        objective.rating = rate(candidate.graph, candidate.set());
        objective.is_acceptable = self.accepts(objective.rating);
    }

    fn set_next_picks(&mut self, objective: &mut Objective, candidate: &Candidate) {
        if !candidate.is_uniform {
            self.work += (candidate.picked.len() - candidate.set().len()).pow(2) / 2;
            objective.lanes_after_next_picks = candidate.lanes_after_next_picks();
        }
    }

    /// Says whether toggling `device` would leave the pick too narrow to win.
    pub fn rules_out(&self, candidate: &Candidate, device: usize) -> bool {
        let Candidate { graph, picked, lanes, .. } = candidate;
        let Some(Objective { rating, .. }) = self.objective.filter(|_| !graph.has_partitions()) else {
            return false;
        };
        let (to_pick, size) = (i64::from(lanes.to_pick[device]), candidate.set().len() + 1);
        if ranks_by_lanes(graph, size) {
            let lanes_after = lanes.in_pick + if picked[device] { -to_pick } else { to_pick };
            !self.require_links && lanes_after < rating.lanes as i64
        } else {
            !picked[device] && to_pick < rating.width as i64
        }
    }

    /// Says whether links connect the best so far.
    pub fn is_connected(&self) -> bool {
        self.objective.is_some_and(|best| best.rating.width > 0)
    }

    /// Returns the positions, among the free devices, of those in the best pick.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.picked.iter().positions(|&picked| picked)
    }
}
