//! Divides the free devices into a pick and the rest, in a way that is cheap to change by one device.

use itertools::Itertools;

use super::{rating::Rating, width};
use crate::model::{Degradation, Graph, MAX_LANES};

/// Sums one measure of pairs, such as lanes, inside the pick and inside the rest. The limits on lanes and
/// devices keep one device's sums within 32 bits.
pub struct PairSums {
    size: usize,
    pairs: Vec<i32>,
    /// The sum from each device to all the free ones.
    pub to_all: Vec<i32>,
    pub to_pick: Vec<i32>,
    pub in_pick: i64,
    pub in_rest: i64,
}

impl PairSums {
    fn new(free: &[usize], measure: impl Fn(usize, usize) -> u32) -> Self {
        let pairs = free
            .iter()
            .cartesian_product(free)
            .map(|(&a, &b)| measure(a, b).min(MAX_LANES) as i32)
            .collect_vec();
        let to_all: Vec<i32> = pairs.chunks(free.len()).map(|row| row.iter().sum()).collect();
        let in_rest = to_all.iter().map(|&sum| i64::from(sum)).sum::<i64>() / 2;
        Self { size: free.len(), pairs, to_all, to_pick: vec![0; free.len()], in_pick: 0, in_rest }
    }

    pub fn row(&self, device: usize) -> &[i32] {
        &self.pairs[device * self.size..][..self.size]
    }

    pub fn to_rest(&self, device: usize) -> i32 {
        self.to_all[device] - self.to_pick[device]
    }

    fn shift(&mut self, device: usize, joins: bool) {
        let sign = if joins { 1 } else { -1 };
        self.in_pick += sign * i64::from(self.to_pick[device]);
        self.in_rest -= sign * i64::from(self.to_rest(device));
        let row = self.to_pick.iter_mut().zip(&self.pairs[device * self.size..]);
        if joins {
            row.for_each(|(sum, pair)| *sum += pair);
        } else {
            row.for_each(|(sum, pair)| *sum -= pair);
        }
    }
}

/// One possible pick among the free devices, with the sums that rate it.
pub struct Candidate<'a> {
    pub graph: &'a Graph,
    pub picked: Vec<bool>,
    pub lanes: PairSums,
    pub closeness: PairSums,
    /// Is true if all pairs have the same lanes, as on a switch, so that every pick leaves the same lanes to later
    /// ones.
    pub is_uniform: bool,
    widest: Vec<i32>,
    /// Lists the devices, those of the pick first, so that either side is a slice.
    order: Vec<usize>,
    /// Lists the same by their positions in the graph.
    in_graph: Vec<usize>,
    position_in_order: Vec<usize>,
    count: usize,
}

impl<'a> Candidate<'a> {
    pub fn new(graph: &'a Graph, free: &[usize]) -> Self {
        let lanes = PairSums::new(free, |a, b| graph.lanes(a, b));
        let all = (0..free.len()).collect_vec();
        Self {
            graph,
            picked: vec![false; free.len()],
            is_uniform: all.iter().tuple_combinations().map(|(&a, &b)| lanes.row(a)[b]).all_equal(),
            closeness: PairSums::new(free, |a, b| graph.closeness(a, b)),
            widest: all.iter().map(|&device| lanes.row(device).iter().copied().fold(0, i32::max)).collect(),
            lanes,
            order: all.clone(),
            position_in_order: all,
            count: 0,
            in_graph: free.to_vec(),
        }
    }

    pub fn toggle(&mut self, device: usize) {
        let joins = !self.picked[device];
        self.picked[device] = joins;
        self.lanes.shift(device, joins);
        self.closeness.shift(device, joins);

        let border = if joins { self.count } else { self.count - 1 };
        let other = self.order[border];
        self.order.swap(border, self.position_in_order[device]);
        self.in_graph.swap(border, self.position_in_order[device]);
        self.position_in_order.swap(device, other);
        self.count = border + usize::from(joins);
    }

    /// Lists the picked devices by their positions in the graph, in no particular order.
    pub fn set(&self) -> &[usize] {
        &self.in_graph[..self.count]
    }

    /// Returns a rating that the pick cannot beat, by cutting off the device with the fewest lanes into it. If that
    /// leaves the width `to_beat` in reach, it tries one more cut.
    pub fn rating_at_best(&self, to_beat: u64) -> Rating {
        let picked =
            self.order[..self.count].iter().map(|&device| (self.lanes.to_pick[device] as u64, device));
        let (mut at_most, weakest) = picked.min_by_key(|(lanes, _)| *lanes).unwrap_or_default();
        if at_most >= to_beat.max(1) {
            let other_cut = width::to_switch(self.graph, self.set()).or_else(|| self.cut_around(weakest));
            at_most = at_most.min(other_cut.unwrap_or(u64::MAX));
        }
        Rating::at_best(self.graph, self.set(), self.lanes.in_pick as u64, at_most)
    }

    /// Counts the lanes that leave a device and those at its wide links, unless they are the whole pick.
    fn cut_around(&self, device: usize) -> Option<u64> {
        let (picked, links) = (&self.order[..self.count], self.lanes.row(device));
        let is_inside = |other: usize| other == device || 2 * links[other] > self.widest[device];
        let side = |inside: bool| picked.iter().copied().filter(move |&other| is_inside(other) == inside);
        let inside = Some(side(true).count()).filter(|&count| count < picked.len())?;
        let smaller = 2 * inside < picked.len();
        Some(side(smaller).map(|a| side(!smaller).map(|b| self.lanes.row(a)[b] as u64).sum::<u64>()).sum())
    }

    /// Counts the picked devices whose only fault is in their links.
    pub fn link_faults(&self) -> usize {
        let degradations = self.set().iter().map(|&device| self.graph.degradation(device));
        let link_faults = degradations.filter(|&degradation| degradation == Degradation::Links);
        if self.graph.has_degraded() { link_faults.count() } else { 0 }
    }

    /// Returns the lanes kept when one more device is taken from the rest, plus the same for a pair.
    pub fn lanes_after_next_picks(&self) -> i64 {
        let lanes = &self.lanes;
        let rest = &self.order[self.count..];
        let Some(single) = rest.iter().map(|&device| lanes.to_rest(device)).min() else { return 0 };
        let mut pair = i32::MAX;
        for (at, &a) in rest.iter().enumerate() {
            let lanes_of_a = lanes.to_rest(a);
            if lanes_of_a + single - 2 * self.widest[a] < pair {
                let row = lanes.row(a);
                pair = rest[at + 1..]
                    .iter()
                    .map(|&b| lanes_of_a + lanes.to_rest(b) - 2 * row[b])
                    .fold(pair, i32::min);
            }
        }
        lanes.in_rest - i64::from(single) + if rest.len() < 2 { 0 } else { lanes.in_rest - i64::from(pair) }
    }
}
