//! Makes topologies for the unit tests.

use fastrand::Rng;
use itertools::Itertools;

use crate::model::{Degradation, DeviceInfo, Graph, Link, Topology};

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

/// Reads one of testdata/topologies.
pub fn fixture(name: &str) -> Graph {
    let path = format!("{}/testdata/topologies/{name}.json", env!("CARGO_MANIFEST_DIR"));
    Graph::new(&crate::host::read_topology(path.as_ref()).unwrap().topology)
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

/// Makes such a topology, whose devices may also be degraded, tiles or on a switch.
pub fn random_node(rng: &mut Rng, size: usize) -> Topology {
    let mut topology = random_topology(rng, size);
    let [has_faults, has_tiles, has_switch] = [2, 5, 5].map(|odds| rng.u8(..odds) == 0);
    for (at, device) in topology.devices.iter_mut().enumerate() {
        if has_faults && rng.u8(..3) == 0 {
            device.set_degradation(if rng.bool() { Degradation::Links } else { Degradation::Card });
        }
        device.tile_of = has_tiles.then(|| format!("card{}", at / 2));
        device.switched = has_switch;
    }
    topology
}
