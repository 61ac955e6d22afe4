//! Choosing the best-linked set of free devices. docs/picking.md gives the objective.

mod bounded;
mod exact;
mod split;

use itertools::Itertools;

use self::split::{Best, Split};
use crate::graph::Graph;

/// Devices are positions in the graph. Order and repeats play no part.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    pub free: &'a [usize],
    /// Counts as free, and towards the size.
    pub must: &'a [usize],
    pub size: usize,
    /// Rank a connected set above a wider one that is not.
    pub connected: bool,
}

/// The chosen devices in ascending order: all of `must`, and no more than are free.
pub fn pick(graph: &Graph, request: Request) -> Vec<usize> {
    let ordered = |devices: &mut dyn Iterator<Item = &usize>| {
        devices.copied().filter(|&device| device < graph.size()).sorted_unstable().dedup().collect_vec()
    };
    let must = ordered(&mut request.must.iter());
    let free = ordered(&mut request.free.iter().chain(request.must));
    let (fixed, optional): (Vec<_>, Vec<_>) =
        (0..free.len()).partition(|&at| must.binary_search(&free[at]).is_ok());
    let wanted = request.size.saturating_sub(must.len()).min(optional.len());
    if graph.is_flat() || wanted == 0 || wanted == optional.len() {
        return fixed.iter().chain(&optional[..wanted]).map(|&at| free[at]).sorted_unstable().collect();
    }

    let mut split = Split::new(graph, &free);
    fixed.iter().for_each(|&device| split.flip(device));
    let mut best = Best::new(request.connected);
    if exact::is_affordable(free.len(), optional.len(), wanted) {
        exact::search(&mut split, &optional, wanted, &mut best);
    } else {
        bounded::search(&mut split, &optional, wanted, &mut best);
    }
    best.members().map(|at| free[at]).collect()
}

#[cfg(test)]
mod tests;
