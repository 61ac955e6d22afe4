//! Divides the free devices into a pick and the rest, in a way that is cheap to change by one device.

use itertools::Itertools;

use crate::model::{Graph, MAX_LANES};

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
pub struct Candidate {
    pub picked: Vec<bool>,
    pub lanes: PairSums,
    pub closeness: PairSums,
    /// Is true if all pairs have the same lanes, as on a switch, so that only closeness can tell one pick
    /// from another.
    pub is_uniform: bool,
    widest: Vec<i32>,
    /// Lists the devices, those of the pick first, so that either side is a slice.
    order: Vec<usize>,
    position_in_order: Vec<usize>,
    count: usize,
    scratch: Vec<usize>,
}

impl Candidate {
    pub fn new(graph: &Graph, free: &[usize]) -> Self {
        let lanes = PairSums::new(free, |a, b| graph.lanes(a, b));
        let all = (0..free.len()).collect_vec();
        Self {
            picked: vec![false; free.len()],
            is_uniform: all.iter().tuple_combinations().map(|(&a, &b)| lanes.row(a)[b]).all_equal(),
            closeness: PairSums::new(free, |a, b| graph.closeness(a, b)),
            widest: all.iter().map(|&device| lanes.row(device).iter().copied().fold(0, i32::max)).collect(),
            lanes,
            order: all.clone(),
            position_in_order: all,
            count: 0,
            scratch: Vec::new(),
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
        self.position_in_order.swap(device, other);
        self.count = border + usize::from(joins);
    }

    pub fn is_connected(&mut self) -> bool {
        let queue = &mut self.scratch;
        queue.clear();
        queue.extend_from_slice(&self.order[..self.count]);
        let (mut visited, mut reached) = (0, 1);
        while visited < reached && reached < queue.len() {
            let row = self.lanes.row(queue[visited]);
            let unreached = reached..queue.len();
            for at in unreached {
                if row[queue[at]] > 0 {
                    queue.swap(at, reached);
                    reached += 1;
                }
            }
            visited += 1;
        }
        reached >= queue.len()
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
