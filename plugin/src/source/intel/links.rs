//! Joining the snapshot's links to the cards by PCI address. xpumanager's numbers are not sysfs's.

use itertools::Itertools;
use linkmap::topology::{Link, MAX_LANES, TileLink, Topology};

use crate::source::Card;

/// Measured, the other tile of a card is 8 to 11 times faster than a tile across an Xe Link.
const SIBLING_FACTOR: u32 = 8;
const PORT_LANES: u32 = 4;

pub fn between(cards: &[Card], snapshot: &Topology, by_tile: bool) -> Vec<Link> {
    let find = |id: &str, tile: u32| {
        let address = snapshot.devices[snapshot.position(id)?].pci?;
        cards.iter().find(|card| card.device.pci == Some(address) && (!by_tile || card.number == tile))
    };
    let mut links = Vec::new();
    for link in &snapshot.links {
        let whole = [TileLink { a: 0, b: 0, lanes: link.lanes }];
        for part in if by_tile && !link.tiles.is_empty() { &link.tiles } else { &whole[..] } {
            let ends = find(&link.a, part.a).zip(find(&link.b, part.b));
            links.extend(ends.map(|(a, b)| Link::new(&a.device.id, &b.device.id, part.lanes)));
        }
    }
    let widest = links.iter().map(|link| link.lanes).fold(PORT_LANES, u32::max);
    let siblings = cards.iter().tuple_combinations().filter(|(a, b)| a.claim == b.claim);
    links.extend(
        siblings.map(|(a, b)| Link::new(&a.device.id, &b.device.id, MAX_LANES.min(widest * SIBLING_FACTOR))),
    );
    links
}
