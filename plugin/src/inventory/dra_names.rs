//! Names the slice and its devices. No I/O.
//!
//! A claim keeps a device's name for as long as it is allocated, so the name must mean the same hardware after a
//! reboot and after an upgrade. It is a DNS label: at most 63 lower-case letters, digits and dashes.

use itertools::Itertools;
use linkmap::model::{CardId, Device, Part, PartKind, Resource};

use crate::hash::short_name;

const MAX_LABEL: usize = 63;
const MAX_OBJECT_NAME: usize = 253;

/// Returns the name of a node's slice. The chart's admission policy knows this rule too.
pub fn slice_name(node: &str) -> String {
    let name = format!("{node}-linkmap");
    if name.len() <= MAX_OBJECT_NAME { name } else { with_hash(node, node) }
}

/// Names each device that the resource hands out.
pub fn of_devices(resource: &Resource) -> Vec<String> {
    let names = resource.all_handed_out().map(name).collect_vec();
    // Sysfs cannot tell some nodes of one card apart, such as its I2C buses.
    let named = || resource.all_handed_out().zip(&names);
    let counts = named().filter(|(device, _)| !device.is_gone).counts_by(|(_, name)| name);
    let distinct = |(device, name): (&Device, &String)| match counts.get(name) {
        Some(2..) => with_hash(&device.info.id, &format!("{name} {}", device.info.id)),
        _ => name.clone(),
    };
    named().map(distinct).collect()
}

fn name(device: &Device) -> String {
    let card = match &device.physical.card {
        CardId::Pci(address) => slug(&format!("pci-{address}")),
        CardId::Uuid(uuid) if slug(uuid) == uuid.to_ascii_lowercase() => slug(uuid),
        CardId::Uuid(uuid) => with_hash(uuid, uuid),
        CardId::InFile { file, id } => with_hash(id, &format!("{} {id}", file.display())),
        // The kernel numbers nodes in the order in which it finds them, so a path is the last resort.
        CardId::Path(_) => match &device.nodes.iter().flat_map(|node| &node.hardware).collect_vec()[..] {
            [] => with_hash(&device.info.id, &device.info.id),
            hardware @ [first, ..] => with_hash(first, &hardware.iter().join(" ")),
        },
    };
    let parts = device.physical.parts().iter().map(|part| match part.kind {
        PartKind::Tile => format!("-tile{}", part.index),
        PartKind::Function => format!("-vf{}", part.index),
        PartKind::Partition => format!("-partition{}of{}", part.index, part.count),
    });
    let name = match device.physical.partition() {
        // A MIG instance of another size can come to have its index, so it goes by its own UUID.
        Some(Part { count: 0, .. }) => slug(&device.info.id),
        _ => card + &parts.collect::<String>(),
    };
    if (1..=MAX_LABEL).contains(&name.len()) { name } else { with_hash(&name, &name) }
}

/// Makes a label that starts with what fits of `text`, and is told from others by `identity`.
fn with_hash(text: &str, identity: &str) -> String {
    let hash = short_name(identity);
    let mut start = slug(text);
    start.truncate(MAX_LABEL - hash.len() - 1);
    slug(&format!("{start}-{hash}"))
}

fn slug(text: &str) -> String {
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .join("-")
        .to_ascii_lowercase()
}

#[cfg(test)]
mod tests;
