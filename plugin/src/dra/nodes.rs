//! Keeps each claim's spec on the claim's own hardware, when device nodes are renumbered and links move.
//!
//! The runtime follows no link in a CDI spec, and the kubelet does not prepare a claim again for a container that
//! restarts.

use std::collections::HashMap;

use itertools::Itertools;
use linkmap::{host::Host, model::DeviceNode};

use crate::{
    holders::{Holder, Owner, PreparedClaim, Snapshot},
    prepare::cdi::Targets,
};

/// Says which node each live holder would get now for each of its paths.
pub struct CurrentNodes<'a> {
    host: &'a Host,
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    holder: &'a Holder,
    path: &'a String,
    node: DeviceNode,
    /// Says whether sysfs shows the node to be the holder's hardware, and whether the holder has had its number.
    evidence: (bool, bool),
}

impl<'a> CurrentNodes<'a> {
    pub fn read(now: &'a Snapshot, host: &'a Host) -> Self {
        let devices = now.inventory().resources.iter().flat_map(|resource| resource.all_handed_out());
        let scanned = devices.filter(|device| !device.is_gone).flat_map(|device| &device.nodes);
        let by_hardware: HashMap<_, _> =
            scanned.filter_map(|node| Some((node.hardware.last()?, node))).into_group_map();

        let mut entries = Vec::new();
        for holder in now.holders.iter().filter(|holder| holder.owner.state().may_be_alive()) {
            let hardware = holder.node_ids.iter().filter_map(|id| by_hardware.get(id)).flatten();
            let hardware = hardware.copied().unique_by(|node| &node.number).collect_vec();
            for path in holder.paths.iter().filter(|path| path.starts_with("/dev/")) {
                let at_path = host.device_node(path);
                let is_link = at_path.as_ref().is_some_and(|node| node.target != *path);
                let is_its_kind =
                    |node: &&&DeviceNode| holder.paths.len() == 1 || kind(&node.target) == kind(path);
                let renumbered = hardware.iter().filter(is_its_kind).exactly_one().ok();
                let renumbered = renumbered.filter(|_| holder.owner.is_claim() && !is_link);
                let Some(node) = renumbered.and_then(|node| host.device_node(&node.target)).or(at_path)
                else {
                    continue;
                };
                let is_its_hardware = hardware.iter().any(|other| other.number == node.number);
                let evidence = (is_its_hardware, holder.node_ids.contains(&node.number));
                entries.push(Entry { holder, path, node, evidence });
            }
        }
        Self { host, entries }
    }

    /// Makes the claim's spec lead to its nodes as they are now. A path that leads to another holder's hardware leads
    /// nowhere in the spec, so that no container starts with it.
    pub fn update(&self, prepared: &mut PreparedClaim) {
        let is_its = |entry: &&Entry| matches!(&entry.holder.owner, Owner::Claim { uid, .. } if *uid == prepared.claim.uid);
        let paths =
            prepared.held.values().flat_map(|holder| &holder.paths).filter(|path| path.starts_with("/dev/"));
        let mut targets: Targets = paths.map(|path| (path.clone(), path.clone())).collect();
        for Entry { holder, path, node, evidence } in self.entries.iter().filter(is_its) {
            // The tiles and shares of one card have the same paths.
            let is_rival =
                |other: &&Entry| !is_its(other) && other.path != *path && other.node.number == node.number;
            if self.entries.iter().filter(is_rival).any(|rival| rival.evidence > *evidence) {
                targets.insert((*path).clone(), format!("{path} (leads to a device of another pod)"));
                continue;
            }
            targets.insert((*path).clone(), node.target.clone());
            let held = prepared
                .held
                .values_mut()
                .filter(|held| (&held.resource, &held.device) == (&holder.resource, &holder.device));
            held.for_each(|held| held.node_ids.extend(node.ids().cloned()));
        }
        prepared.spec.resolve_nodes(self.host, &targets);
    }
}

/// Returns a node's path without its numbers, which tells a card's render node from its other one.
fn kind(path: &str) -> String {
    path.replace(|c: char| c.is_ascii_digit(), "")
}
