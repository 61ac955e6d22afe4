//! Keeps one physical thing from being offered by two resources. No I/O.

use std::{collections::HashMap, path::Path};

use itertools::Itertools;
use linkmap::model::{CardId, Device, DeviceNode, PhysicalId, Resource, ResourceKind};

/// Records which resource has each physical thing, and each device node.
#[derive(Default)]
pub struct Assignments<'a> {
    cards: HashMap<&'a CardId, Vec<(&'a PhysicalId, &'a str)>>,
    /// Maps a node's number to its first owner and card, and whether it is offered as a device of its own.
    nodes: HashMap<&'a str, (&'a str, &'a CardId, bool)>,
    /// Maps a sysfs directory to the nodes that give access to it, or to a part of it.
    sysfs: HashMap<&'a Path, Vec<OfferedNode<'a>>>,
}

#[derive(Clone, Copy)]
struct OfferedNode<'a> {
    resource: &'a Resource,
    device: &'a Device,
    node: &'a DeviceNode,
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
    pub fn assign(&mut self, device: &'a Device, of: &'a Resource) -> Ownership<'a> {
        let resource = of.name.as_str();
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
        let offered = || nodes().map(|node| OfferedNode { resource: of, device, node });
        if let Some((node, other)) = offered().find_map(|new| Some((new.node, self.with_same_hardware(new)?)))
        {
            let what = format!("the hardware of {} and {}", other.node.target, node.target);
            return Ownership::Taken { what, owner: &other.resource.name };
        }

        for new in offered() {
            let directories = new.node.sysfs.iter().flat_map(|directory| directory.ancestors());
            directories.for_each(|directory| self.sysfs.entry(directory).or_default().push(new));
        }
        if !is_node {
            self.cards.entry(&physical.card).or_default().push((physical, resource));
        }
        for node in nodes() {
            self.nodes.entry(&node.number).or_insert((resource, &physical.card, is_device(node)));
        }
        ownership
    }

    /// Finds a node of another device that gives access to the same hardware, as a USB device's does to its serial port.
    fn with_same_hardware(&self, new: OfferedNode) -> Option<OfferedNode<'a>> {
        let directory = new.node.sysfs.as_deref()?;
        let inside = self.sysfs.get(directory).into_iter().flatten();
        let around = directory.ancestors().skip(1).flat_map(|outer| {
            let nodes = self.sysfs.get(outer).into_iter().flatten();
            nodes.filter(move |other| other.node.sysfs.as_deref() == Some(outer))
        });
        let has =
            |device: &Device, node: &DeviceNode| device.nodes.iter().any(|other| other.number == node.number);
        inside.chain(around).copied().find(|other| {
            // Vendors and topology files say themselves how their devices divide a card.
            let are_cards = new.device.physical.is_lasting() && other.device.physical.is_lasting();
            let are_shared = new.resource.is_shared(new.device) && other.resource.is_shared(other.device);
            !are_cards && !are_shared && !has(new.device, other.node) && !has(other.device, new.node)
        })
    }
}

/// Warns of each offered directory that contains another offered device. People offer /dev/dri like that on purpose.
pub fn directory_warnings<'a>(resources: impl Iterator<Item = &'a Resource>) -> Vec<String> {
    let mut offered = Vec::new();
    for resource in resources.filter(|resource| resource.kind != ResourceKind::Monitoring) {
        for device in resource.all_handed_out() {
            offered.extend(device.nodes.iter().map(|node| OfferedNode { resource, device, node }));
        }
    }
    let by_path: HashMap<_, _> = offered.iter().map(|one| (Path::new(&one.node.target), one)).collect();
    let nested = offered.iter().filter_map(|inner| {
        let bus = inner.node.usb_bus();
        let around = Path::new(&inner.node.target).ancestors().skip(1);
        let outer = around
            .chain(bus.iter().flat_map(|bus| Path::new(bus).ancestors()))
            .find_map(|path| by_path.get(path))?;
        Some((outer, inner)).filter(|_| !std::ptr::eq(outer.device, inner.device))
    });
    let distinct = nested.unique_by(|(outer, inner)| (&outer.node.target, &inner.resource.name));
    let warning = |(outer, inner): (&&OfferedNode, &OfferedNode)| {
        format!(
            "{} offers the directory {}, and {} offers {}, to which that leads, so a pod with the directory can open devices that other pods hold",
            outer.resource.name, outer.node.path, inner.resource.name, inner.node.target
        )
    };
    distinct.map(warning).collect()
}
