//! Joins the snapshot's links to the cards by PCI address. xpumanager's numbers are not sysfs's.

use itertools::Itertools;

use crate::{
    model::{MAX_LANES, TileLink, Topology},
    source::prelude::*,
};

/// The other tile of a card has been measured as 8 to 11 times faster than a tile across an Xe Link.
const SIBLING_FACTOR: u32 = 8;
const PORT_LANES: u32 = 4;

/// Returns the snapshot's links, with the cards' addresses at their ends.
pub fn by_address(snapshot: &Topology) -> Vec<Link> {
    let address = |id: &str| snapshot.devices[snapshot.position(id)?].pci.map(String::from);
    let link = |link: &Link| Some(Link { a: address(&link.a)?, b: address(&link.b)?, ..link.clone() });
    snapshot.links.iter().filter_map(link).collect()
}

/// Returns those links among `devices`, which are all tiles if `by_tile`, and else all cards.
pub fn between(devices: &[Device], by_address: &[Link], by_tile: bool) -> Vec<Link> {
    let present = devices.iter().filter(|device| !device.is_gone);
    let find = |address: &str, tile: u32| {
        let address = address.parse().ok();
        present.clone().find(|device| {
            device.info.pci == address && device.physical.tile().is_none_or(|index| index == tile)
        })
    };
    let mut links = Vec::new();
    for link in by_address {
        let whole = [TileLink { a: 0, b: 0, lanes: link.lanes }];
        for part in if by_tile && !link.tiles.is_empty() { &link.tiles } else { &whole[..] } {
            let ends = find(&link.a, part.a).zip(find(&link.b, part.b));
            links.extend(ends.map(|(a, b)| Link::new(&a.info.id, &b.info.id, part.lanes)));
        }
    }
    let widest = links.iter().map(|link| link.lanes).fold(PORT_LANES, u32::max);
    let siblings = present.tuple_combinations().filter(|(a, b)| a.info.pci == b.info.pci);
    links.extend(
        siblings.map(|(a, b)| Link::new(&a.info.id, &b.info.id, MAX_LANES.min(widest * SIBLING_FACTOR))),
    );
    links
}
