//! Finds the largest mesh, which is a set of devices of which every two are directly linked.
//!
//! That is a maximum clique, so each search has a budget of steps. Real machines use a tiny part
//! of it. Past it the answer is the best mesh found: one that exists, though a better one might.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::model::{Graph, MAX_DEVICES};

const STEPS: usize = 2_000_000;

/// Describes the largest mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mesh {
    pub size: usize,
    /// The lanes of the narrowest link in the best mesh of that size.
    pub lanes: u32,
}

/// Finds the largest mesh among these devices of the graph.
pub fn largest(graph: &Graph, among: &[usize]) -> Mesh {
    let degree = |a: usize| among.iter().filter(|&&b| graph.lanes(a, b) > 0).count();
    let mut linked: Vec<_> = among.iter().copied().filter(|&a| degree(a) > 0).collect();
    linked.sort_by_cached_key(|&a| Reverse(degree(a)));
    linked.truncate(MAX_DEVICES);
    if linked.is_empty() {
        return Mesh { size: among.len().min(1), lanes: 0 };
    }

    let size = Search::run(graph, &linked, 1, 0, usize::MAX);
    let pairs = linked.iter().tuple_combinations();
    let widths =
        pairs.map(|(&a, &b)| graph.lanes(a, b)).filter(|&lanes| lanes > 0).sorted().dedup().collect_vec();
    let holds = |&width: &u32| Search::run(graph, &linked, width, size - 1, size) >= size;
    Mesh { size, lanes: widths[widths[1..].partition_point(holds)] }
}

#[derive(Clone, Copy, Default)]
struct Set([u64; MAX_DEVICES / 64]);

impl Set {
    fn of(members: impl Iterator<Item = usize>) -> Self {
        let mut set = Self::default();
        members.for_each(|member| set.0[member / 64] |= 1 << (member % 64));
        set
    }

    fn first(self) -> Option<usize> {
        let word = self.0.iter().position(|&word| word != 0)?;
        Some(word * 64 + self.0[word].trailing_zeros() as usize)
    }

    fn remove(&mut self, member: usize) {
        self.0[member / 64] &= !(1 << (member % 64));
    }

    fn and(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }

    fn without(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & !other.0[word]))
    }
}

/// Searches by branch and bound. A mesh takes at most one device from each colour of a greedy colouring.
struct Search {
    peers: Vec<Set>,
    best: usize,
    enough: usize,
    steps: usize,
}

impl Search {
    fn run(graph: &Graph, devices: &[usize], width: u32, best: usize, enough: usize) -> usize {
        let peers = |&a: &usize| Set::of(devices.iter().positions(|&b| graph.lanes(a, b) >= width));
        let mut search = Self { peers: devices.iter().map(peers).collect(), best, enough, steps: 0 };
        search.extend(0, Set::of(0..devices.len()));
        search.best
    }

    fn extend(&mut self, size: usize, mut candidates: Set) {
        self.best = self.best.max(size);
        for (device, colours) in self.colour(candidates).into_iter().rev() {
            if size + colours <= self.best || self.best >= self.enough || self.steps > STEPS {
                return;
            }
            self.extend(size + 1, candidates.and(self.peers[device]));
            candidates.remove(device);
        }
    }

    fn colour(&mut self, mut left: Set) -> Vec<(usize, usize)> {
        let mut coloured = Vec::new();
        let mut colours = 0;
        while left.first().is_some() {
            colours += 1;
            let mut unlinked = left;
            while let Some(device) = unlinked.first() {
                left.remove(device);
                unlinked.remove(device);
                unlinked = unlinked.without(self.peers[device]);
                coloured.push((device, colours));
            }
        }
        self.steps += coloured.len();
        coloured
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph_of, random_topology};

    #[test]
    fn equals_brute_force() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..400 {
            let size = rng.usize(0..=10);
            let graph = Graph::new(&random_topology(&mut rng, size));
            let among = (0..size).filter(|_| rng.u8(..5) > 0).collect_vec();
            let narrowest =
                |set: &[usize]| set.iter().tuple_combinations().map(|(&a, &b)| graph.lanes(a, b)).min();
            let meshes = among.iter().copied().powerset().filter(|set| narrowest(set) != Some(0));
            let (size, lanes) = meshes.map(|set| (set.len(), narrowest(&set).unwrap_or(0))).max().unwrap();
            assert_eq!(largest(&graph, &among), Mesh { size, lanes }, "{graph:?} {among:?}");
        }
    }

    #[test]
    fn hard_graphs_at_the_limit_end() {
        let all = (0..256).collect_vec();
        assert_eq!(largest(&graph_of(256, |_, _| 4), &all), Mesh { size: 256, lanes: 4 });
        // 2^128 largest meshes.
        assert_eq!(
            largest(&graph_of(256, |a, b| u32::from(a / 2 != b / 2)), &all),
            Mesh { size: 128, lanes: 1 }
        );

        let mut rng = fastrand::Rng::with_seed(2);
        let dense =
            largest(&graph_of(256, |_, _| if rng.u8(..10) == 0 { 0 } else { rng.u32(1..1000) }), &all);
        assert!((30..60).contains(&dense.size) && dense.lanes > 0, "{dense:?}");
    }
}
