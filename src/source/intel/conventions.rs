//! Supplies the ids of Intel's cards and tiles, and the variables that select tiles.

use itertools::Itertools;

use crate::source::prelude::*;

/// Names a card as Intel's plugin does, where a whole card is its own share 0.
#[derive(Debug)]
pub struct CardConventions;

impl Conventions for CardConventions {
    fn unit_id(&self, card: &str, share: Option<u32>) -> String {
        format!("{card}-{}", share.unwrap_or(0))
    }
}

/// Names tiles, and shows a container only its own.
#[derive(Debug)]
pub struct TileConventions;

impl Conventions for TileConventions {
    fn unit_id(&self, tile: &str, share: Option<u32>) -> String {
        share.map_or_else(|| tile.into(), |share| format!("{tile}-{share}"))
    }

    /// Sets Level Zero's mask, which numbers the tiles of the cards that the container can open, in PCI order.
    fn edit_container(&self, all: &[Selection], at: usize, edits: &mut ContainerEdits) {
        let of_intel = all.iter().filter(|other| other.resource.source == all[at].resource.source);
        let given = of_intel
            .flat_map(|other| if other.functions.is_empty() { &other.devices } else { &other.functions });
        let given = given.sorted_by_key(|device| (device.info.pci, device.physical.tile())).collect_vec();
        let mut mask = Vec::new();
        let mut first = 0;
        for of_one_card in given.chunk_by(|a, b| a.info.pci == b.info.pci) {
            let count = of_one_card[0].info.tiles.unwrap_or(1);
            let tiles = |device: &&Device| device.physical.tile().map_or(0..count, |tile| tile..tile + 1);
            mask.extend(of_one_card.iter().flat_map(tiles).map(|tile| first + tile));
            first += count;
        }
        edits.set_env("ZE_FLAT_DEVICE_HIERARCHY", "FLAT");
        edits.set_env("ZE_AFFINITY_MASK", mask.iter().join(","));
    }
}
