//! Finds the fewest lanes whose loss would split a set of devices, which graph theory calls a minimum cut.

use itertools::Itertools;

use crate::model::Graph;

/// Returns the width of a set that its links connect.
pub fn of_connected(graph: &Graph, set: &[usize]) -> u64 {
    let mut lanes = Vec::with_capacity(set.len().pow(2));
    set.iter().for_each(|&a| lanes.extend(set.iter().map(|&b| u64::from(graph.lanes(a, b)))));
    min_cut(&mut lanes, set.len()).min(to_switch(graph, set).unwrap_or(u64::MAX))
}

/// Returns the fewest lanes that a device of the set has to a switch, if any is on one. All of such a device's links
/// are the same lanes, so it has as many as its widest.
pub fn to_switch(graph: &Graph, set: &[usize]) -> Option<u64> {
    let switched = set.iter().filter(|&&device| graph.is_switched(device));
    switched.filter_map(|&a| set.iter().map(|&b| graph.lanes(a, b)).max()).min().map(u64::from)
}

/// Follows Stoer and Wagner, who merge two devices in each round. As Nagamochi and Ibaraki do, it merges all that no
/// smaller cut can part.
fn min_cut(lanes: &mut [u64], size: usize) -> u64 {
    let mut totals = lanes.chunks(size.max(1)).map(|row| row.iter().sum::<u64>()).collect_vec();
    let mut least = totals.iter().copied().min().unwrap_or(0);
    // In so dense a set, no cut is smaller than that around one device. This covers every mesh of equal links.
    if least >= lanes.iter().fold(0, |widest, &link| link.max(widest)) * (size as u64 / 2) {
        return least;
    }

    // This lists each device that is left, with its lanes to those before it.
    let mut order = (0..size).map(|device| (device, 0)).collect_vec();
    while order.len() > 1 {
        let mut cut = 0;
        for at in 0..order.len() - 1 {
            let next = order[at..].iter().position_max_by_key(|(_, to_earlier)| *to_earlier).unwrap_or(0);
            order.swap(at, at + next);
            let (device, to_earlier) = order[at];
            cut = cut + totals[device] - 2 * to_earlier;
            least = least.min(cut).min(totals[device]);
            let row = &lanes[device * size..][..size];
            order[at + 1..].iter_mut().for_each(|(later, to_earlier)| *to_earlier += row[*later]);
        }
        // To part a device from the one before it takes at least its lanes to the earlier ones.
        order.dedup_by(|&mut (device, to_earlier), &mut (kept, _)| {
            if to_earlier >= least {
                totals[kept] = totals[kept] + totals[device] - 2 * lanes[kept * size + device];
                for other in 0..size {
                    lanes[kept * size + other] += lanes[device * size + other];
                    lanes[other * size + kept] = lanes[kept * size + other];
                }
            }
            to_earlier >= least
        });
        order.iter_mut().for_each(|(_, to_earlier)| *to_earlier = 0);
    }
    least
}
