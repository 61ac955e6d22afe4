//! Joins the snapshot's links to the cards by PCI address. xpumanager's numbers are not sysfs's.

use itertools::Itertools;

use crate::{
    model::{MAX_LANES, TileLink, Topology},
    source::prelude::*,
};

/// The other tile of a card has been measured as 8 to 11 times faster than a tile across an Xe Link.
const SIBLING_FACTOR: u32 = 8;
const PORT_LANES: u32 = 4;

/// Returns the links among `devices`, which are all tiles if `by_tile`, and else all cards.
pub fn between(devices: &[Device], snapshot: &Topology, by_tile: bool) -> Vec<Link> {
    let find = |id: &str, tile: u32| {
        let address = snapshot.devices[snapshot.position(id)?].pci?;
        devices.iter().find(|device| {
            device.info.pci == Some(address) && device.physical.tile().is_none_or(|own| own == tile)
        })
    };
    let mut links = Vec::new();
    for link in &snapshot.links {
        let whole = [TileLink { a: 0, b: 0, lanes: link.lanes }];
        for part in if by_tile && !link.tiles.is_empty() { &link.tiles } else { &whole[..] } {
            let ends = find(&link.a, part.a).zip(find(&link.b, part.b));
            links.extend(ends.map(|(a, b)| Link::new(&a.info.id, &b.info.id, part.lanes)));
        }
    }
    let widest = links.iter().map(|link| link.lanes).fold(PORT_LANES, u32::max);
    let siblings = devices.iter().tuple_combinations().filter(|(a, b)| a.info.pci == b.info.pci);
    links.extend(
        siblings.map(|(a, b)| Link::new(&a.info.id, &b.info.id, MAX_LANES.min(widest * SIBLING_FACTOR))),
    );
    links
}
