//! Chooses the victims on one node.

use std::{cmp::Reverse, iter::once, sync::Arc};

use itertools::Itertools;
use linkmap::pick::{Rating, share::pod::MAX_STEPS};
use linkmap_k8s::pod::Pod;

use super::search::{Candidate, Search, Shortage, Trial};
use crate::{
    ledger::{Budget, CardUse, Charge, Ledger, Node, Usage, rank},
    place::{Demand, Demands, Placer},
    pod_request::ALL_TIME,
};

/// A pod that asks for several resources is tried on this many combinations of their cards.
const MAX_COMBINATIONS: usize = 4096;

type Holder = (Arc<Pod>, Vec<Charge>);

/// A node's usage while evictions are tried out.
struct NodeTrial<'a> {
    placer: &'a mut Placer,
    demands: &'a Demands<'a>,
    /// Lists the holders that may be evicted or spared, the most important first.
    candidates: &'a [&'a Holder],
    now: Usage,
    /// The usage once terminating pods have gone and nominated ones have come. The pod must fit in both.
    later: Usage,
}

/// Returns the UIDs of the cheapest victims after which the pod fits, given those that the scheduler has `proposed`,
/// and rates the cards that it then gets. It returns nothing if no victims help. It adds its work to `steps`.
pub fn choose_victims(
    placer: &mut Placer,
    node: &Node,
    demands: &Demands,
    proposed: &[String],
    steps: &mut usize,
) -> Option<(Vec<String>, Rating)> {
    let pod = demands.pod;
    let tally = node.tally_without(pod);
    let priority = pod.scheduling.priority;
    let nominated =
        node.nominated_beside(pod).filter(|other| other.scheduling.priority >= priority).collect_vec();

    let mut kept = proposed.iter().collect_vec();
    let (mut gone, mut holders) = (Vec::new(), Vec::new());
    // A pod that is being bound can have two reservations, of which one is unconfirmed.
    for holder in tally.holders.iter().dedup_by(|(a, _), (b, _)| a.uid == b.uid) {
        let other = &holder.0;
        let position = kept.iter().position(|uid| **uid == other.uid);
        if position.is_some() && may_be_in_the_way(other, pod) {
            gone.push(holder);
            continue;
        }
        position.map(|position| kept.remove(position));
        // The scheduler refuses a victim that it does not know on the node. A static pod outlives its mirror.
        let can_go = (other.node.is_some() || position.is_some()) && !other.is_static();
        holders.extend((can_go && other.scheduling.priority < priority).then_some(holder));
    }
    holders.sort_by_cached_key(|(pod, _)| (pod.is_terminating, rank(pod)));
    let (candidates, allowed) = price(demands.ledger, &holders, &kept);
    let of_requests = request_shortages(node, pod, &nominated, &holders, proposed, &kept);
    let proposed = holders.iter().positions(|(pod, _)| proposed.contains(&pod.uid)).collect_vec();

    let usages = placer.usages_beside(demands, &nominated, &tally);
    let cheapest_beside = |later| {
        let mut trial = NodeTrial { placer, demands, candidates: &holders, now: tally.usage.clone(), later };
        gone.iter().for_each(|holder| trial.set_holder_evicted(holder, true));
        let of_cards = |demand: &Demand| {
            demand.card_sets().iter().map(|cards| trial.shortages_on(demand, cards)).collect_vec()
        };
        let of_cards = demands.all.iter().map(of_cards).collect_vec();
        let ways = of_cards.iter().multi_cartesian_product().take(MAX_COMBINATIONS);
        let ways = ways.map(|shortages| shortages.into_iter().flatten().collect()).collect_vec();

        let mut search = |common| {
            Search::new(&candidates, allowed.clone(), &mut trial, steps).run(&ways, common, &proposed)
        };
        // Most often the pods that make room on the cards free enough of all else, and then far fewer must be tried.
        let mut found = search(&[])?;
        if !of_requests.iter().all(|shortage| shortage.is_ended_by(&found.1)) {
            found = search(&of_requests)?;
        }
        // Without a rating, the pod would not be placed after all.
        let ((_, Reverse(rating)), _) = found;
        Some((found, rating?))
    };
    let ((_, victims), rating) = usages.into_iter().filter_map(cheapest_beside).min()?;
    let uids = kept.into_iter().chain(victims.iter().map(|&victim| &holders[victim].0.uid));
    Some((uids.cloned().collect(), rating))
}

/// Says whether the scheduler may have chosen this `victim` for more than the resources that it frees.
fn may_be_in_the_way(victim: &Pod, pod: &Pod) -> bool {
    pod.scheduling.is_constrained
        || victim.scheduling.anti_affinity.iter().any(|selector| pod.scheduling.labels.matches(selector))
}

/// Describes what each candidate costs, and returns how many evictions their budgets allow beside the `kept` victims.
fn price<'a>(ledger: &'a Ledger, candidates: &[&Holder], kept: &[&String]) -> (Vec<Candidate>, Vec<i64>) {
    let mut budgets = Vec::<&Budget>::new();
    let mut position = |budget: &'a Budget| {
        budgets.iter().position(|known| known.key == budget.key).unwrap_or_else(|| {
            budgets.push(budget);
            budgets.len() - 1
        })
    };
    let candidates = candidates.iter().map(|(pod, _)| Candidate {
        priority: (!pod.is_terminating).then_some(pod.scheduling.priority),
        budgets: ledger.budgets.covering(pod).map(&mut position).collect(),
    });
    let candidates = candidates.collect();
    let kept = kept.iter().filter_map(|uid| ledger.pod(uid)).flat_map(|pod| ledger.budgets.covering(pod));
    let spent = kept.map(position).collect_vec();
    let mut allowed = budgets.iter().map(|budget| i64::from(budget.allowed)).collect_vec();
    spent.into_iter().for_each(|budget| allowed[budget] -= 1);
    (candidates, allowed)
}

/// Lists what the candidates must free so that each of the pod's requests fits in the node's total.
///
/// The `proposed` victims are known to suffice, so it is never more than those that are not `kept` free. The
/// scheduler ignores a resource that the node does not list, or it would not have offered the node.
fn request_shortages(
    node: &Node,
    pod: &Pod,
    nominated: &[&Pod],
    candidates: &[&Holder],
    proposed: &[String],
    kept: &[&String],
) -> Vec<Shortage> {
    let others = node.pods().filter(|other| other.uid != pod.uid).chain(nominated.iter().copied());
    let others = others.filter(|other| !kept.contains(&&other.uid));
    let (exchangeable, staying): (Vec<_>, Vec<_>) = others.partition(|other| proposed.contains(&other.uid));
    let shortage = |resource: &str| {
        let sum =
            |pods: &[&Pod]| pods.iter().map(|pod| i128::from(pod.scheduling.request(resource))).sum::<i128>();
        let left_over = i128::from(node.allocatable(resource)?) - sum(&staying) - sum(&[pod]);
        let amount = sum(&exchangeable) - left_over.max(0);
        let freed_by = candidates.iter().map(|(pod, _)| pod.scheduling.request(resource));
        (amount > 0).then(|| Shortage { amount, freed_by: freed_by.collect() })
    };
    pod.scheduling.resources().filter_map(shortage).collect()
}

impl NodeTrial<'_> {
    fn set_holder_evicted(&mut self, (pod, charges): &Holder, is_evicted: bool) {
        let change = if is_evicted { Usage::remove } else { Usage::add };
        change(&mut self.now, charges);
        if !pod.is_terminating {
            change(&mut self.later, charges);
        }
    }

    fn uses(&self, demand: &Demand) -> impl Iterator<Item = CardUse> + Clone {
        self.now.cards[demand.at].iter().zip(&self.later.cards[demand.at]).map(|(now, later)| now.max(*later))
    }

    /// Lists what must be freed for the pod to get its units, and its time, from these cards.
    fn shortages_on(&self, demand: &Demand, cards: &[usize]) -> Vec<Shortage> {
        let freed_by = |part: fn(&Charge) -> u32| {
            let is_here = |charge: &&Charge| charge.resource == demand.at && cards.contains(&charge.card);
            let of = |(_, charges): &&Holder| {
                charges.iter().filter(is_here).map(|charge| u64::from(part(charge))).sum()
            };
            self.candidates.iter().map(of).collect()
        };
        let counts =
            demand.offered.counts(self.uses(demand)).enumerate().filter(|(card, _)| cards.contains(card));
        let free: i128 = counts.map(|(_, counts)| i128::from(counts.free)).sum();
        let units =
            Shortage { amount: i128::from(demand.units) - free, freed_by: freed_by(|charge| charge.units) };
        let used = self.uses(demand).nth(cards.first().copied().unwrap_or(0));
        let time = demand.time.as_ref().zip(used).map(|(time, used)| Shortage {
            amount: i128::from(time.request) + i128::from(used.time) - i128::from(ALL_TIME),
            freed_by: freed_by(|charge| charge.time),
        });
        once(units).chain(time).collect()
    }
}

impl Trial for NodeTrial<'_> {
    fn set_evicted(&mut self, candidate: usize, is_evicted: bool) {
        self.set_holder_evicted(self.candidates[candidate], is_evicted);
    }

    fn fits(&mut self, steps: &mut usize) -> bool {
        // The answer must not depend on the steps that are left, or a needless victim could result.
        let mut steps_left = MAX_STEPS;
        let fits = self.demands.all.iter().all(|demand| demand.fits(self.uses(demand), &mut steps_left));
        *steps += MAX_STEPS - steps_left;
        fits
    }

    fn rate(&mut self, steps: &mut usize) -> Option<Rating> {
        // A pick's work doubles with each free card, up to a limit. The steps must not depend on what is cached.
        for demand in self.demands.all.iter().filter(|demand| !demand.offered.spec.policy.is_one_card()) {
            let free = demand.offered.counts(self.uses(demand)).filter(|card| card.free > 0).count();
            *steps += 1 << free.clamp(6, 16) >> 6;
        }
        let placement = self.placer.choose(self.demands, &self.now.clone().max(&self.later)).ok()?;
        Some(placement.score()?.rating)
    }
}
