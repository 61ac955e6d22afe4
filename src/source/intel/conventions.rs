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
    fn edit_container(&self, selection: &Selection, edits: &mut ContainerEdits) {
        let mut tiles = selection.devices.iter().collect_vec();
        tiles.sort_by_key(|tile| (tile.info.pci, tile.physical.tile()));
        let mut mask = Vec::new();
        let mut first = 0;
        for of_one_card in tiles.chunk_by(|a, b| a.info.pci == b.info.pci) {
            mask.extend(of_one_card.iter().filter_map(|tile| Some(first + tile.physical.tile()?)));
            first += of_one_card[0].info.tiles.unwrap_or(1);
        }
        edits.set_env("ZE_FLAT_DEVICE_HIERARCHY", "FLAT");
        edits.set_env("ZE_AFFINITY_MASK", mask.iter().join(","));
    }
}
