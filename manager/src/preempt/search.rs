//! Finds the cheapest pods after whose eviction another fits.
//!
//! For each way to make room, such as each card, it first does as the scheduler does: it evicts every candidate,
//! and spares each that it can, the most important first. Where a lower bound on the cost shows that a cheaper
//! set may exist, a branch and bound search follows. A second one looks for better cards at the same cost.

use std::{
    cmp::{Ordering, Reverse},
    iter::repeat_n,
    ops::Range,
};

use itertools::Itertools;
use linkmap::pick::Rating;

/// After this many steps on one node, the search settles for the best set that it has.
const MAX_STEPS: usize = 10_000;

/// Describes a pod that may be evicted.
pub struct Candidate {
    /// Is missing for a pod that is ending anyway, which is cheaper than any other.
    pub priority: Option<i32>,
    /// Lists the positions of the disruption budgets that cover it.
    pub budgets: Vec<usize>,
}

/// Says how much of something must be freed.
pub struct Shortage {
    pub amount: i128,
    /// Says for each candidate how much its eviction frees at most.
    pub freed_by: Vec<u64>,
}

/// Is implemented by a node on which evictions are tried out.
pub trait Trial {
    /// Takes a candidate off the node, or puts it back.
    fn set_evicted(&mut self, candidate: usize, is_evicted: bool);

    /// Says whether the pod has its cards now. A further eviction must never make that false. It adds
    /// any search of its own to `steps`.
    fn fits(&mut self, steps: &mut usize) -> bool;

    /// Rates the cards that the pod would get now. A further eviction is taken never to lower that.
    fn rate(&mut self, steps: &mut usize) -> Option<Rating>;
}

/// Rates a set of victims. Less is cheaper.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    broken_budgets: usize,
    /// Lists the victims' priorities from the highest down. So the fewest pods of the highest priority win,
    /// and then the fewest of the next.
    priorities: Vec<Option<i32>>,
}

/// Ranks a set of victims by its cost, and then by the cards that it frees. Less is better.
pub type Rank = (Cost, Reverse<Option<Rating>>);

/// The cheapest victims so far.
pub struct Search<'a, T> {
    candidates: &'a [Candidate],
    /// Counts the evictions that each budget still allows. It is negative for a broken one.
    allowed: Vec<i64>,
    trial: &'a mut T,
    /// Among sets of equal rank, the one that spares the earliest candidate wins.
    best: Option<(Rank, Reverse<Vec<usize>>)>,
    /// Is false until the lowest cost is known, so that no steps go on cards before that.
    rates_cards: bool,
    /// The rank of the victims that were found before that. No others of their cost win a tie with them.
    to_beat: Option<Rank>,
    /// Counts the work done.
    steps: &'a mut usize,
}

/// One way to make room, and how far its search has got.
#[derive(Default)]
struct Run<'a> {
    shortages: Vec<&'a Shortage>,
    /// Lists the candidates that free anything of those.
    useful: Vec<usize>,
    /// Lists the parts of `useful` that have one priority.
    levels: Vec<Range<usize>>,
    /// A copy of `useful` for each shortage, with each level sorted by who frees the most.
    most_first: Vec<Vec<usize>>,
    evicted: Vec<usize>,
    /// Is true once this run has found a set as good as the best. Later ones lose a tie with it.
    has_matched_best: bool,
    last_step: usize,
}

impl<'a> Run<'a> {
    fn new(candidates: &[Candidate], shortages: Vec<&'a Shortage>) -> Self {
        let frees = |&candidate: &usize| shortages.iter().any(|shortage| shortage.freed_by[candidate] > 0);
        let useful = (0..candidates.len()).filter(frees).collect_vec();
        let (mut levels, mut start) = (Vec::new(), 0);
        for level in useful.chunk_by(|&a, &b| candidates[a].priority == candidates[b].priority) {
            levels.push(start..start + level.len());
            start += level.len();
        }
        let sorted = |shortage: &&Shortage| {
            let mut order = useful.clone();
            for level in &levels {
                order[level.clone()].sort_unstable_by_key(|&at| Reverse(shortage.freed_by[at]));
            }
            order
        };
        let most_first = shortages.iter().map(sorted).collect();
        Self { shortages, useful, levels, most_first, ..Self::default() }
    }
}

impl<'a, T: Trial> Search<'a, T> {
    /// Prepares a search among `candidates`, which are sorted with the most important first.
    pub fn new(
        candidates: &'a [Candidate],
        allowed: Vec<i64>,
        trial: &'a mut T,
        steps: &'a mut usize,
    ) -> Self {
        Self { candidates, allowed, trial, best: None, rates_cards: false, to_beat: None, steps }
    }

    /// Returns the best ranked victims that end the `common` shortages and those of one of the `ways`, and after
    /// which the pod fits. They never cost more than the `proposed` ones, if those would do.
    pub fn run(
        mut self,
        ways: &[Vec<&Shortage>],
        common: &[Shortage],
        proposed: &[usize],
    ) -> Option<(Rank, Vec<usize>)> {
        let common = common.iter().collect_vec();
        let (mut open, mut others) = (Vec::new(), Vec::new());
        self.spare_in_turn(proposed, &common);
        for way in ways {
            let run = Run::new(self.candidates, [&way[..], &common].concat());
            let Some(least) = self.least_cost(&run, 0) else { continue };
            if self.best.as_ref().is_none_or(|((cost, _), _)| least <= *cost) {
                match self.spare_in_turn(&run.useful, &run.shortages) {
                    Some(found) if found > least => open.push((found, run)),
                    Some(_) => others.push(run),
                    None => {}
                }
            }
        }
        open.sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut runs = open.into_iter().map(|(_, run)| run).collect_vec();
        self.branch(&mut runs);

        self.rates_cards = true;
        self.trim_best(&common);
        let (cheapest, _) = self.best.clone()?;
        self.set_evicted(0..self.candidates.len(), true);
        let has_better_cards = self.rating() < cheapest.1;
        self.set_evicted(0..self.candidates.len(), false);
        if has_better_cards {
            runs.extend(others);
            runs.iter_mut().for_each(|run| run.has_matched_best = false);
            self.to_beat = Some(cheapest);
            self.branch(&mut runs);
            self.trim_best(&common);
        }
        self.best.map(|(rank, Reverse(victims))| (rank, victims))
    }

    /// Searches each way to make room for better victims, with its part of the steps.
    fn branch(&mut self, runs: &mut [Run]) {
        let last_step = *self.steps + MAX_STEPS;
        for (left, run) in (1..=runs.len()).rev().zip(runs) {
            run.last_step = *self.steps + last_step.saturating_sub(*self.steps) / left;
            self.set_evicted(run.useful.iter().copied(), true);
            if self.may_improve(run, 0) {
                self.decide(run, 0);
            }
            self.set_evicted(run.useful.iter().copied(), false);
        }
    }

    /// Ranks the best victims anew. A search that was cut short can have left one that only its own way needs.
    fn trim_best(&mut self, common: &[&Shortage]) {
        if let Some((_, Reverse(victims))) = self.best.take() {
            self.spare_in_turn(&victims, common);
        }
    }

    /// Evicts `all`, and spares each that can stay. It returns the cost of the rest, unless all do not suffice.
    fn spare_in_turn(&mut self, all: &[usize], shortages: &[&Shortage]) -> Option<Cost> {
        self.set_evicted(all.iter().copied(), true);
        let suffice = self.fits(shortages, all, &[]);
        let mut victims = Vec::new();
        for (at, &candidate) in all.iter().enumerate() {
            self.trial.set_evicted(candidate, false);
            if suffice && !self.fits(shortages, &victims, &all[at + 1..]) {
                self.trial.set_evicted(candidate, true);
                victims.push(candidate);
            }
        }

        victims.iter().for_each(|&victim| self.charge_budgets(victim, 1));
        let cost = suffice.then(|| self.offer(&victims).0);
        victims.iter().for_each(|&victim| self.charge_budgets(victim, -1));
        self.set_evicted(victims.iter().copied(), false);
        cost
    }

    /// Decides on the useful candidates from position `next` on, given that the pod fits if all of them go.
    fn decide(&mut self, run: &mut Run, next: usize) {
        let Some(&candidate) = run.useful.get(next) else {
            let rank = self.offer(&run.evicted);
            run.has_matched_best |= self.best.as_ref().is_some_and(|best| best.0 == rank);
            return;
        };
        self.trial.set_evicted(candidate, false);
        if self.fits(&run.shortages, &run.evicted, &run.useful[next + 1..]) && self.may_improve(run, next + 1)
        {
            self.decide(run, next + 1);
        }
        self.trial.set_evicted(candidate, true);

        run.evicted.push(candidate);
        self.charge_budgets(candidate, 1);
        if self.may_improve(run, next + 1) {
            self.decide(run, next + 1);
        }
        self.charge_budgets(candidate, -1);
        run.evicted.pop();
    }

    fn set_evicted(&mut self, candidates: impl Iterator<Item = usize>, is_evicted: bool) {
        candidates.for_each(|candidate| self.trial.set_evicted(candidate, is_evicted));
    }

    fn charge_budgets(&mut self, candidate: usize, evictions: i64) {
        self.candidates[candidate].budgets.iter().for_each(|&budget| self.allowed[budget] -= evictions);
    }

    /// Says whether the pod fits, given that the `evicted` and the `undecided` candidates are off the node.
    fn fits(&mut self, shortages: &[&Shortage], evicted: &[usize], undecided: &[usize]) -> bool {
        *self.steps += 1;
        shortages.iter().all(|shortage| shortage.is_ended_by(evicted.iter().chain(undecided)))
            && self.trial.fits(self.steps)
    }

    /// Keeps these victims, which are off the node, if they are the best so far. It returns their rank.
    fn offer(&mut self, victims: &[usize]) -> Rank {
        let rank = (self.cost_of(victims), self.rating());
        let offered = (rank.clone(), Reverse(victims.to_vec()));
        if self.best.as_ref().is_none_or(|best| offered < *best) {
            self.best = Some(offered);
        }
        rank
    }

    fn rating(&mut self) -> Reverse<Option<Rating>> {
        Reverse(self.rates_cards.then(|| self.trial.rate(self.steps)).flatten())
    }

    fn cost_of(&self, evicted: &[usize]) -> Cost {
        Cost {
            broken_budgets: self.allowed.iter().filter(|&&allowed| allowed < 0).count(),
            priorities: evicted.iter().map(|&candidate| self.candidates[candidate].priority).collect(),
        }
    }

    /// Says whether the choices that are left from position `next` on could beat the best set, with steps to spare.
    fn may_improve(&mut self, run: &Run, next: usize) -> bool {
        *self.steps += run.useful.len() * run.shortages.len() / 32;
        let Some(((cost, rating), _)) = self.best.as_ref().filter(|_| *self.steps < run.last_step) else {
            return false;
        };
        let best = *rating;
        // The undecided candidates are off the node, so none of the choices can free better cards than it has now.
        let order = self.least_cost(run, next).map(|least| least.cmp(cost));
        match order.map(|order| order.then_with(|| self.rating().cmp(&best))) {
            Some(Ordering::Less) => true,
            Some(Ordering::Equal) => {
                !run.has_matched_best && self.best.as_ref().map(|best| &best.0) != self.to_beat.as_ref()
            }
            Some(Ordering::Greater) | None => false,
        }
    }

    /// Returns a cost that the choices from position `next` on cannot beat, unless none of them would do.
    fn least_cost(&self, run: &Run, next: usize) -> Option<Cost> {
        let mut least = self.cost_of(&run.evicted);
        let breaks_no_more = |candidate: usize| {
            self.candidates[candidate].budgets.iter().all(|&budget| self.allowed[budget] != 0)
        };
        if self.add_fewest_victims(run, next, breaks_no_more, &mut least) {
            return Some(least);
        }
        least.broken_budgets += 1;
        self.add_fewest_victims(run, next, |_| true, &mut least).then_some(least)
    }

    /// Adds to `cost` the least that further victims among the `usable` must cost. It returns false if all of
    /// them would not do. For one shortage that is exact.
    fn add_fewest_victims(
        &self,
        run: &Run,
        next: usize,
        usable: impl Fn(usize) -> bool,
        cost: &mut Cost,
    ) -> bool {
        let first = run.useful.get(next).copied().unwrap_or(usize::MAX);
        let amounts = |shortage: usize, part: Range<usize>| {
            let left = run.most_first[shortage][part]
                .iter()
                .filter(|&&candidate| candidate >= first && usable(candidate));
            left.map(move |&candidate| i128::from(run.shortages[shortage].freed_by[candidate]))
        };
        // This holds how much more than each shortage the undecided candidates could free.
        let surplus = |(at, shortage): (usize, &&Shortage)| {
            shortage.freed(&run.evicted) + amounts(at, 0..run.useful.len()).sum::<i128>() - shortage.amount
        };
        let mut surpluses = run.shortages.iter().enumerate().map(surplus).collect_vec();
        if surpluses.iter().any(|&surplus| surplus < 0) {
            return false;
        }
        for level in run.levels.iter().filter(|level| level.end > next) {
            let needed = |(at, &surplus): (usize, &i128)| {
                let mut missing = amounts(at, level.clone()).sum::<i128>() - surplus;
                let is_needed = |amount: &i128| {
                    let is_short = missing > 0;
                    missing -= amount;
                    is_short
                };
                amounts(at, level.clone()).take_while(is_needed).count()
            };
            let count = surpluses.iter().enumerate().map(needed).max().unwrap_or(0);
            for (at, surplus) in surpluses.iter_mut().enumerate() {
                *surplus -= amounts(at, level.clone()).skip(count).sum::<i128>();
            }
            cost.priorities.extend(repeat_n(self.candidates[run.useful[level.start]].priority, count));
        }
        true
    }
}

impl Shortage {
    pub fn is_ended_by<'a>(&self, victims: impl IntoIterator<Item = &'a usize>) -> bool {
        self.freed(victims) >= self.amount
    }

    fn freed<'a>(&self, victims: impl IntoIterator<Item = &'a usize>) -> i128 {
        victims.into_iter().map(|&victim| i128::from(self.freed_by[victim])).sum()
    }
}
