//! Finds the cheapest pods after whose eviction another fits.
//!
//! It is a branch and bound search. It starts with every candidate evicted, and tries to spare each in turn,
//! the most important first. The first set that it reaches so has no needless victim, and is the one that the
//! scheduler's own method would give. It then goes back wherever a cheaper set is still possible.

use std::{cmp::Reverse, iter::repeat_n, ops::Range};

use itertools::Itertools;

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

    /// Says whether the pod has its cards now. A further eviction must never make that false.
    fn fits(&mut self, steps_left: &mut usize) -> bool;
}

/// Rates a set of victims. Less is cheaper.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    broken_budgets: usize,
    /// Lists the victims' priorities from the highest down. So the fewest pods of the highest priority win,
    /// and then the fewest of the next.
    priorities: Vec<Option<i32>>,
}

/// Holds the cheapest victims so far, over several calls of [`Search::run`].
pub struct Search<'a, T> {
    candidates: &'a [Candidate],
    /// Counts the evictions that each budget still allows. It is negative for a broken one.
    allowed: Vec<i64>,
    trial: &'a mut T,
    /// Once these are used up, the search settles for the best set that it has.
    steps_left: usize,
    /// Among equally cheap sets, the one that spares the earliest candidate wins.
    best: Option<(Cost, Reverse<Vec<usize>>)>,
}

/// Holds one run's shortages, and how far it has got.
struct Run<'a> {
    shortages: &'a [&'a Shortage],
    /// Lists the candidates that free anything of those.
    useful: Vec<usize>,
    /// Lists the parts of `useful` that have one priority.
    levels: Vec<Range<usize>>,
    /// Holds `useful` for each shortage, with each level sorted by who frees the most.
    most_first: Vec<Vec<usize>>,
    evicted: Vec<usize>,
    /// Is true once this run has found a set as cheap as the best. Later ones lose a tie with it.
    has_matched_best: bool,
}

impl<'a, T: Trial> Search<'a, T> {
    /// Prepares a search among `candidates`, which are sorted with the most important first.
    pub fn new(candidates: &'a [Candidate], allowed: Vec<i64>, trial: &'a mut T, steps_left: usize) -> Self {
        Self { candidates, allowed, trial, steps_left, best: None }
    }

    /// Returns the positions of the cheapest victims that were found.
    pub fn into_victims(self) -> Option<Vec<usize>> {
        self.best.map(|(_, Reverse(victims))| victims)
    }

    /// Looks for victims that end these shortages, and after which the pod fits.
    pub fn run(&mut self, shortages: &[&Shortage]) {
        let frees = |&candidate: &usize| shortages.iter().any(|shortage| shortage.freed_by[candidate] > 0);
        let useful = (0..self.candidates.len()).filter(frees).collect_vec();
        let (mut levels, mut start) = (Vec::new(), 0);
        for level in useful.chunk_by(|&a, &b| self.candidates[a].priority == self.candidates[b].priority) {
            levels.push(start..start + level.len());
            start += level.len();
        }
        let sorted = |shortage: &&Shortage| {
            let key = |&at: &usize| Reverse((self.candidates[at].priority, shortage.freed_by[at]));
            useful.iter().copied().sorted_unstable_by_key(key).collect()
        };
        let most_first = shortages.iter().map(sorted).collect();
        let mut run =
            Run { shortages, useful, levels, most_first, evicted: Vec::new(), has_matched_best: false };

        if self.may_improve(&run, 0) {
            run.useful.iter().for_each(|&candidate| self.trial.set_evicted(candidate, true));
            if self.fits(&run, 0) {
                self.decide(&mut run, 0);
            }
            run.useful.iter().for_each(|&candidate| self.trial.set_evicted(candidate, false));
        }
    }

    /// Decides on the useful candidates from position `next` on, given that the pod fits if all of them go.
    fn decide(&mut self, run: &mut Run, next: usize) {
        let Some(&candidate) = run.useful.get(next) else { return self.offer(run) };
        self.trial.set_evicted(candidate, false);
        let can_stay = self.fits(run, next + 1);
        if can_stay && self.may_improve(run, next + 1) {
            self.decide(run, next + 1);
        }
        self.trial.set_evicted(candidate, true);

        run.evicted.push(candidate);
        self.candidates[candidate].budgets.iter().for_each(|&budget| self.allowed[budget] -= 1);
        if self.may_improve(run, next + 1) {
            self.decide(run, next + 1);
        }
        self.candidates[candidate].budgets.iter().for_each(|&budget| self.allowed[budget] += 1);
        run.evicted.pop();
    }

    /// Says whether the pod fits if the useful candidates from position `next` on go too.
    fn fits(&mut self, run: &Run, next: usize) -> bool {
        run.shortages
            .iter()
            .all(|shortage| shortage.is_ended_by(run.evicted.iter().chain(&run.useful[next..])))
            && self.trial.fits(&mut self.steps_left)
    }

    fn offer(&mut self, run: &mut Run) {
        let found = (self.cost_of(&run.evicted), Reverse(run.evicted.clone()));
        run.has_matched_best |= self.best.as_ref().is_none_or(|best| found.0 <= best.0);
        if self.best.as_ref().is_none_or(|best| found < *best) {
            self.best = Some(found);
        }
    }

    fn cost_of(&self, evicted: &[usize]) -> Cost {
        Cost {
            broken_budgets: self.allowed.iter().filter(|&&allowed| allowed < 0).count(),
            priorities: evicted.iter().map(|&candidate| self.candidates[candidate].priority).collect(),
        }
    }

    /// Says whether the choices that are left from position `next` on could beat the best set.
    fn may_improve(&mut self, run: &Run, next: usize) -> bool {
        let Some((best, _)) = &self.best else { return true };
        let Some(steps_left) = self.steps_left.checked_sub(1 + run.useful.len() / 16) else { return false };
        self.steps_left = steps_left;

        let mut least = self.cost_of(&run.evicted);
        let breaks_no_more = |candidate: usize| {
            self.candidates[candidate].budgets.iter().all(|&budget| self.allowed[budget] != 0)
        };
        if !self.add_fewest_victims(run, next, breaks_no_more, &mut least) {
            least.broken_budgets += 1;
            if !self.add_fewest_victims(run, next, |_| true, &mut least) {
                return false;
            }
        }
        least < *best || least == *best && !run.has_matched_best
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
