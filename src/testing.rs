//! Makes topologies for the unit tests.

use fastrand::Rng;
use itertools::Itertools;

use crate::model::{DeviceInfo, Graph, Link, Topology};

pub fn topology_of(size: usize, mut lanes: impl FnMut(usize, usize) -> u32) -> Topology {
    let links =
        (0..size).tuple_combinations().map(|(a, b)| Link::new(a.to_string(), b.to_string(), lanes(a, b)));
    Topology {
        devices: (0..size).map(|id| DeviceInfo::new(id.to_string())).collect(),
        links: links.filter(|link| link.lanes > 0).collect(),
        degraded: false,
    }
}

pub fn graph_of(size: usize, lanes: impl FnMut(usize, usize) -> u32) -> Graph {
    Graph::new(&topology_of(size, lanes))
}

/// Makes a topology with few distinct widths and places, so that ties are common.
pub fn random_topology(rng: &mut Rng, size: usize) -> Topology {
    let (density, widest) = (rng.u8(..=10), rng.u32(1..=4));
    let mut topology = topology_of(size, |_, _| if rng.u8(..10) < density { rng.u32(1..=widest) } else { 0 });
    if rng.u8(..4) > 0 {
        for device in &mut topology.devices {
            device.numa = rng.choice([None, Some(0), Some(1)]).unwrap();
            device.pcie = (0..rng.u8(..3)).map(|_| rng.u8(..2).to_string()).collect();
        }
    }
    topology
}
