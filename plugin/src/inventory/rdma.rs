//! Finds the device nodes of the RDMA devices that containers get with their cards, under `rdma: true`.

use std::sync::Arc;

use itertools::Itertools;
use linkmap::{
    host::{Host, rdma},
    model::Resource,
    source::Scan,
};

/// Fills in each resource's RDMA devices, and warns of each card that has none to give.
///
/// They are kept apart from the cards' own nodes, since several cards may share one, and no pod holds it.
pub fn resolve(host: &Host, scan: &mut Scan) {
    for resource in scan.resources.iter_mut().filter(|resource| resource.is_exclusive()) {
        let Resource { devices, rdma, common_edits, .. } = Arc::make_mut(resource);
        *rdma = rdma::access(host, devices.iter().flat_map(|device| &device.info.rdma).unique());
        if !rdma.is_empty() {
            common_edits.merge(&host.existing_nodes([format!("{}/rdma_cm", rdma::NODES)]));
        }
        for card in devices.iter().map(|device| &device.info).filter(|card| card.healthy) {
            let (id, missing) =
                (&card.id, card.rdma.iter().filter(|&name| rdma.iter().all(|found| found.name != *name)));
            let warning = |name| {
                format!(
                    "{id}: containers do not get {name}, which is in switchdev mode or has no node in {}",
                    rdma::NODES
                )
            };
            scan.warnings.extend(missing.map(warning));
            if card.rdma.is_empty() {
                scan.warnings.push(format!(
                    "{id} has no RDMA device for jobs on its PCIe switch, so containers get none"
                ));
            }
        }
    }
}
