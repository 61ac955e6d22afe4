//! A topology as matrices, with each device known by its position.

use std::collections::HashMap;

use itertools::Itertools;

use super::topology::{Degradation, DeviceInfo, Topology};

/// The lanes and the closeness of every pair of devices, and all else that a pick depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Graph {
    size: usize,
    /// This and `closeness` are empty when nothing tells the devices apart, so that a large resource costs
    /// nothing.
    lanes: Vec<u32>,
    closeness: Vec<u32>,
    /// For each device, the position of the first on its card. It is empty if none is a partition or a tile.
    cards: Vec<usize>,
    has_partitions: bool,
    has_tiles: bool,
    /// This and `degradations` are empty unless they apply to some device.
    switched: Vec<bool>,
    degradations: Vec<Degradation>,
}

impl Graph {
    /// Builds the matrices, and leaves out links to devices that are not listed.
    pub fn new(topology: &Topology) -> Self {
        let Topology { devices, links, .. } = topology;
        let size = devices.len();
        let flat = Self {
            size,
            lanes: Vec::new(),
            closeness: Vec::new(),
            cards: cards_of(devices),
            has_partitions: devices.iter().any(|device| device.partition_of.is_some()),
            has_tiles: devices.iter().any(|device| device.tile_of.is_some()),
            switched: unless_all(false, devices.iter().map(|device| device.switched)),
            degradations: unless_all(Degradation::None, devices.iter().map(DeviceInfo::degradation)),
        };
        let has_place = |device: &DeviceInfo| device.numa.is_some() || !device.pcie.is_empty();
        if links.is_empty() && flat.cards.is_empty() && !devices.iter().any(has_place) {
            return flat;
        }

        let positions: HashMap<_, _> = devices.iter().map(|device| &device.id).zip(0..size).collect();
        let mut lanes = vec![0; size * size];
        for link in links {
            if let (Some(a), Some(b)) = (positions.get(&link.a), positions.get(&link.b))
                && a != b
            {
                lanes[a * size + b] = link.lanes;
                lanes[b * size + a] = link.lanes;
            }
        }
        let pairs = (0..size).flat_map(|a| (0..size).map(move |b| (a, b)));
        let closeness =
            pairs.map(|(a, b)| if a == b { 0 } else { closeness_of(&devices[a], &devices[b]) }).collect();
        Self { lanes, closeness, ..flat }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Says whether the devices have neither links nor places, so that only faults tell them apart.
    pub fn is_flat(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn has_partitions(&self) -> bool {
        self.has_partitions
    }

    pub fn has_tiles(&self) -> bool {
        self.has_tiles
    }

    pub fn has_degraded(&self) -> bool {
        !self.degradations.is_empty()
    }

    pub fn degradation(&self, device: usize) -> Degradation {
        self.degradations.get(device).copied().unwrap_or(Degradation::None)
    }

    pub fn is_switched(&self, device: usize) -> bool {
        self.switched.get(device).is_some_and(|&is_switched| is_switched)
    }

    /// Returns a number that the partitions or tiles of one card have in common, and no other device.
    pub fn card(&self, device: usize) -> usize {
        self.cards.get(device).copied().unwrap_or(device)
    }

    pub fn lanes(&self, a: usize, b: usize) -> u32 {
        self.lanes.get(a * self.size + b).copied().unwrap_or(0)
    }

    /// Counts the PCIe ancestors that two devices share, plus one each for a common NUMA node and a common card.
    pub fn closeness(&self, a: usize, b: usize) -> u32 {
        self.closeness.get(a * self.size + b).copied().unwrap_or(0)
    }

    /// Lists each linked pair of devices, with its lanes.
    pub fn links(&self) -> impl Iterator<Item = (usize, usize, u32)> {
        (0..if self.is_flat() { 0 } else { self.size })
            .tuple_combinations()
            .map(|(a, b)| (a, b, self.lanes(a, b)))
            .filter(|&(.., lanes)| lanes > 0)
    }

    /// Returns the sum of the lanes between the devices of `set`.
    pub fn lanes_within(&self, set: &[usize]) -> u64 {
        let from =
            |(at, &a): (usize, &usize)| set[..at].iter().map(|&b| u64::from(self.lanes(a, b))).sum::<u64>();
        set.iter().enumerate().map(from).sum()
    }

    /// Splits `set` into the groups that its own links connect.
    pub fn groups(&self, set: &[usize]) -> Vec<Vec<usize>> {
        let mut left: Vec<_> = set.iter().rev().copied().collect();
        let mut groups = Vec::new();
        while let Some(first) = left.pop() {
            let mut group = vec![first];
            let mut visited = 0;
            while let Some(&a) = group.get(visited) {
                group.extend(left.extract_if(.., |b| self.lanes(a, *b) > 0));
                visited += 1;
            }
            group.sort_unstable();
            groups.push(group);
        }
        groups
    }

    pub fn is_connected(&self, set: &[usize]) -> bool {
        self.groups(set).len() <= 1
    }
}

/// Collects the values, or none if each is the `usual` one.
fn unless_all<T: PartialEq>(usual: T, values: impl Iterator<Item = T> + Clone) -> Vec<T> {
    if values.clone().all(|value| value == usual) { Vec::new() } else { values.collect() }
}

fn cards_of(devices: &[DeviceInfo]) -> Vec<usize> {
    let cards = devices.iter().map(|device| device.partition_of.as_ref().or(device.tile_of.as_ref()));
    let mut first = HashMap::new();
    let cards = unless_all(None, cards).into_iter().enumerate();
    cards.map(|(at, card)| card.map_or(at, |card| *first.entry(card).or_insert(at))).collect()
}

fn closeness_of(a: &DeviceInfo, b: &DeviceInfo) -> u32 {
    let common = a.pcie.iter().zip(&b.pcie).take_while(|(a, b)| a == b).count() as u32;
    let shares_card = a.partition_of.is_some() && a.partition_of == b.partition_of;
    common + u32::from(a.numa.is_some() && a.numa == b.numa) + u32::from(shares_card)
}
