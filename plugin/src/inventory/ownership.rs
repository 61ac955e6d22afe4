//! Keeps one physical thing from being offered by two resources. No I/O.

use std::collections::HashMap;

use linkmap::device::{CardId, Device, PhysicalId};

/// Records which resource has each physical thing, and each device node.
#[derive(Default)]
pub struct Owners {
    cards: HashMap<CardId, Vec<(PhysicalId, String)>>,
    nodes: HashMap<String, String>,
}

/// Says whether a resource may offer a device.
#[derive(Debug, PartialEq)]
pub enum Ownership {
    Sole,
    /// It may, but a device of `owner` gives containers the same `node`, which may be a control node.
    SharesNode {
        node: String,
        owner: String,
    },
    /// It may not, since `owner` offers `what`.
    Taken {
        what: String,
        owner: String,
    },
}

impl Owners {
    /// Gives a device to `resource`, unless another resource has any of it.
    ///
    /// A node under /dev can be a device itself, so offering it and its card is offering one thing twice.
    pub fn assign(&mut self, device: &Device, resource: &str) -> Ownership {
        let other_owner = |id: &PhysicalId| {
            let mut owned = self.cards.get(&id.card)?.iter();
            let (_, owner) = owned.find(|(other, owner)| owner != resource && other.overlaps(id))?;
            Some(Ownership::Taken { what: id.card.to_string(), owner: owner.clone() })
        };
        let other_user = |node: &str| self.nodes.get(node).filter(|owner| *owner != resource).cloned();
        let nodes = || device.edits.host_nodes();

        let nodes_as_devices = nodes().map(|node| CardId::Path(node.into()).into());
        if let Some(taken) = nodes_as_devices.chain([device.physical.clone()]).find_map(|id| other_owner(&id))
        {
            return taken;
        }
        if let CardId::Path(node) = &device.physical.card
            && let Some(owner) = other_user(node)
        {
            return Ownership::Taken { what: node.clone(), owner };
        }
        let shared = nodes()
            .find_map(|node| Some(Ownership::SharesNode { node: node.into(), owner: other_user(node)? }));

        self.cards
            .entry(device.physical.card.clone())
            .or_default()
            .push((device.physical.clone(), resource.into()));
        for node in nodes() {
            self.nodes.entry(node.into()).or_insert_with(|| resource.into());
        }
        shared.unwrap_or(Ownership::Sole)
    }
}
