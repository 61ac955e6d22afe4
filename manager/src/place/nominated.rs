//! Keeps room for the pods that the scheduler has nominated to a node.
//!
//! A nomination names no cards. So each such pod is given those that it would get, now if it can, and else once
//! the node's terminating pods have gone.

use std::cmp::Reverse;

use itertools::Itertools;
use linkmap_k8s::pod::Pod;

use super::{Demands, MAX_NAMED, Placement, Placer, Rejection};
use crate::{
    ledger::{Charge, Ledger, Node, Tally, Usage, rank},
    pod_request::PodRequest,
};

/// The nominated pods are moved out of the way of at most this many sets of cards.
const MAX_ARRANGEMENTS: usize = 16;

/// A node's usage now and once its terminating pods have gone, with some nominated pods added.
#[derive(Clone)]
struct Outlook {
    now: Usage,
    later: Usage,
    /// Says for each of those pods how soon it has its cards.
    arrivals: Vec<Arrival>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Arrival {
    Now,
    Later,
    Never,
}

impl Outlook {
    /// Makes the outlook of a pod that can wait for the terminating ones.
    fn patient(tally: &Tally) -> Self {
        Self { now: tally.without_terminating(), later: tally.without_terminating(), arrivals: Vec::new() }
    }

    /// Returns a usage in which only what is free both now and later is free.
    fn throughout(&self) -> Usage {
        self.now.clone().max(&self.later)
    }
}

impl Placer {
    /// Places a pod that fits beside the node's holders, so that the nominated pods keep their room.
    pub(super) fn place_beside_nominated<'a>(
        &mut self,
        node: &Node,
        demands: &'a Demands,
        tally: &Tally,
    ) -> Result<Placement<'a>, Rejection> {
        let pod = demands.pod;
        let outlook = Outlook { now: tally.usage.clone(), ..Outlook::patient(tally) };
        let mut others = node.nominated_beside(pod).filter(|other| other.may_hold_devices()).collect_vec();
        if let Some(placement) = self.place_beside(demands, &others, &outlook) {
            return Ok(placement);
        }
        others.retain(|other| other.scheduling.priority >= pod.scheduling.priority);
        // Of two equally urgent pods that were nominated for the same room, one must go first.
        if demands.is_nominated_here
            && self.place_beside(demands, &others, &Outlook::patient(tally)).is_none()
        {
            others.retain(|other| rank(other) < rank(pod));
        }
        self.place_beside(demands, &others, &outlook).ok_or_else(|| {
            let names = others.iter().take(MAX_NAMED).map(|other| other.key()).join(", ");
            Rejection::Unschedulable(format!("the room is kept for the nominated {names}"))
        })
    }

    /// Says whether the pod fits once the node's terminating pods have gone, beside the nominated ones ahead of it.
    pub fn fits_soon(&mut self, demands: &Demands) -> bool {
        let Demands { pod, node: Some(node), .. } = *demands else { return true };
        let ahead = node.nominated_beside(pod).filter(|other| rank(other) < rank(pod)).collect_vec();
        self.place_beside(demands, &ahead, &Outlook::patient(&node.tally_without(pod))).is_some()
    }

    /// Lists the usages that the node can have once its terminating pods have gone and the `nominated` have come.
    pub fn usages_beside(&mut self, demands: &Demands, nominated: &[&Pod], tally: &Tally) -> Vec<Usage> {
        let all = self.arrangements(demands, nominated, &Outlook::patient(tally));
        all.into_iter().map(|outlook| outlook.later).collect()
    }

    fn place_beside<'a>(
        &mut self,
        demands: &'a Demands,
        nominated: &[&Pod],
        outlook: &Outlook,
    ) -> Option<Placement<'a>> {
        let all = self.arrangements(demands, nominated, outlook);
        all.iter().find_map(|outlook| self.choose(demands, &outlook.throughout()).ok())
    }

    /// Lists ways to add the `nominated` pods. In the first they take what they like best. In each other one they
    /// leave alone some cards that the pod could use, and still get their own. Only a pod that is
    /// nominated here too, and no less urgent, can make one wait longer.
    fn arrangements(&mut self, demands: &Demands, nominated: &[&Pod], outlook: &Outlook) -> Vec<Outlook> {
        let ledger = demands.ledger;
        // A small pod that goes first can take the only room of a large one.
        let size =
            |pod: &&Pod| Reverse(pod.resources().into_iter().map(|resource| pod.units_of(resource)).max());
        let largest_first = nominated.iter().copied().sorted_by_key(size).collect_vec();
        let all_fit =
            !self.add_nominated(ledger, &largest_first, outlook.clone()).arrivals.contains(&Arrival::Never);
        let nominated = if all_fit { &largest_first } else { nominated };

        let mut all = vec![self.add_nominated(ledger, nominated, outlook.clone())];
        if all[0].arrivals.iter().all(|arrival| *arrival == Arrival::Never) {
            return all;
        }
        let may_be_delayed = |other: &Pod| {
            demands.is_nominated_here && other.scheduling.priority <= demands.pod.scheduling.priority
        };
        let latest = |(other, &arrival): (&&Pod, &Arrival)| {
            if may_be_delayed(other) { arrival.max(Arrival::Later) } else { arrival }
        };
        let latest = nominated.iter().zip(&all[0].arrivals).map(latest).collect_vec();
        let preferred = self.choose(demands, &outlook.throughout()).ok().map(|placement| placement.charges());
        let whole_sets = demands.all.iter().flat_map(|demand| {
            let whole = |card| Charge { resource: demand.at, card, units: u32::MAX, time: 0 };
            demand.card_sets().into_iter().map(move |cards| cards.into_iter().map(whole).collect_vec())
        });
        for left_alone in preferred.into_iter().chain(whole_sets).take(MAX_ARRANGEMENTS) {
            let mut other = outlook.clone();
            [&mut other.now, &mut other.later].into_iter().for_each(|usage| usage.add(&left_alone));
            other = self.add_nominated(ledger, nominated, other);
            [&mut other.now, &mut other.later].into_iter().for_each(|usage| usage.remove(&left_alone));
            let is_in_time = other.arrivals.iter().zip(&latest).all(|(arrival, latest)| arrival <= latest);
            if is_in_time && all.iter().all(|known| known.later != other.later) {
                all.push(other);
            }
        }
        all
    }

    fn add_nominated(&mut self, ledger: &Ledger, nominated: &[&Pod], mut outlook: Outlook) -> Outlook {
        for pod in nominated {
            let mut charges_beside = |usage: &Usage| {
                let request = PodRequest::of(pod).ok()?;
                let demands = Demands::new(ledger, pod.nominated_node.as_deref()?, &request).ok()?;
                Some(self.choose(&demands, usage).ok()?.charges())
            };
            let arrival = if let Some(charges) = charges_beside(&outlook.throughout()) {
                outlook.now.add(&charges);
                outlook.later.add(&charges);
                Arrival::Now
            } else if let Some(charges) = charges_beside(&outlook.later) {
                outlook.later.add(&charges);
                Arrival::Later
            } else {
                Arrival::Never
            };
            outlook.arrivals.push(arrival);
        }
        outlook
    }
}
