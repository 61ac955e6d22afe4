//! Gives a container the RDMA devices that are nearest to its cards. No I/O.

use itertools::Itertools;
use linkmap::model::{ContainerEdits, RdmaAccess, Selection};

/// Adds the nodes for one of `all` that a container gets, and names the devices of all to NCCL and RCCL.
pub fn add(selection: &Selection, all: &[Selection], edits: &mut ContainerEdits) {
    if devices(selection).next().is_none() {
        return;
    }
    devices(selection).for_each(|device| edits.add_node(&device.node, "rw"));
    let ports =
        all.iter().flat_map(devices).flat_map(|device| device.ports.iter().map(|port| (&device.name, port)));
    // Without the `=`, mlx5_1 would match mlx5_10 too.
    let list = ports.sorted().dedup().map(|(name, port)| format!("{name}:{port}")).join(",");
    edits.set_env("NCCL_IB_HCA", format!("={list}"));
}

fn devices(Selection { resource, devices, .. }: &Selection) -> impl Iterator<Item = &RdmaAccess> {
    resource.rdma.iter().filter(|rdma| devices.iter().any(|card| card.info.rdma.contains(&rdma.name)))
}
