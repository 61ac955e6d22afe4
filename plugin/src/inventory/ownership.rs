//! Keeps one physical thing from being offered by two resources. No I/O.

use std::collections::HashMap;

use linkmap::model::{CardId, Device, DeviceNode, PhysicalId, Resource};

/// Records which resource has each physical thing, and each device node.
#[derive(Default)]
pub struct Assignments<'a> {
    cards: HashMap<&'a CardId, Vec<(&'a PhysicalId, &'a str)>>,
    /// Maps a node's number to its first owner and card, and whether it is offered as a device of its own.
    nodes: HashMap<&'a str, (&'a str, &'a CardId, bool)>,
}

/// Says whether a resource may offer a device.
pub enum Ownership<'a> {
    Sole,
    /// It may, but a device of `owner` gives containers the same `node`, which may be a control node.
    SharesNode {
        node: &'a str,
        owner: &'a str,
    },
    /// It may not, since `owner` offers `what`.
    Taken {
        what: String,
        owner: &'a str,
    },
}

impl<'a> Assignments<'a> {
    /// Gives a device to `resource`, unless another resource has any of it.
    ///
    /// A node under /dev can be a device itself, so offering it and its card is offering one thing twice. A device
    /// of several nodes may share some, such as a sound card's control node.
    pub fn assign(&mut self, device: &'a Device, resource: &'a Resource) -> Ownership<'a> {
        let resource = resource.name.as_str();
        let physical = &device.physical;
        let is_node = !physical.is_lasting() && device.nodes.len() <= 1;
        let mut owned = self.cards.get(&physical.card).into_iter().flatten();
        if let Some((_, owner)) = owned.find(|(other, owner)| *owner != resource && other.overlaps(physical))
        {
            return Ownership::Taken { what: physical.card.to_string(), owner };
        }
        let nodes = || [device].into_iter().chain(&device.functions).flat_map(|device| &device.nodes);
        // A topology file may list any node for several of its devices.
        let is_device = |node: &DeviceNode| is_node || !physical.is_lasting() && node.is_whole_device();
        let mut ownership = Ownership::Sole;
        for node in nodes() {
            match self.nodes.get(&*node.number).copied().filter(|(owner, ..)| *owner != resource) {
                Some((owner, _, is_other_device)) if is_device(node) || is_other_device => {
                    return Ownership::Taken { what: node.target.clone(), owner };
                }
                // The partitions of one card all have its node.
                Some((_, card, _)) if *card == physical.card && physical.partition().is_some() => {}
                Some((owner, ..)) => ownership = Ownership::SharesNode { node: &node.path, owner },
                None => {}
            }
        }

        if !is_node {
            self.cards.entry(&physical.card).or_default().push((physical, resource));
        }
        for node in nodes() {
            self.nodes.entry(&node.number).or_insert((resource, &physical.card, is_device(node)));
        }
        ownership
    }
}
