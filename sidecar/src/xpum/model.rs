//! Builds a topology of cards from the rows about tiles.

use std::collections::BTreeMap;

use itertools::Itertools;
use linkmap::topology::{DeviceInfo, Link, MAX_LANES, TileLink, Topology};

use super::rows::Rows;
use crate::reading::Reading;

pub fn build(rows: &Rows, ports: &BTreeMap<Option<u32>, bool>) -> Reading {
    let tiles_by_card = rows.tiles.iter().map(|tile| tile.device).dedup_with_count();
    let devices = tiles_by_card
        .map(|(tiles, number)| device(rows, number, tiles as u32, ports.get(&Some(number)) == Some(&true)))
        .collect_vec();
    let any_fault = ports.values().any(|&fault| fault) || !rows.uncorrectable.is_empty();
    let degraded = any_fault && !devices.iter().any(|device| device.degraded);
    Reading {
        topology: Topology { devices, links: links(rows), degraded },
        xe_links: Some(rows.links.iter().copied().collect()),
        warnings: Vec::new(),
    }
}

fn id(device: u32) -> String {
    format!("gpu{device}")
}

fn device(rows: &Rows, number: u32, tiles: u32, has_bad_port: bool) -> DeviceInfo {
    let card = rows.cards.get(&number).cloned().unwrap_or_default();
    let has_errors = card.pci.is_some() && rows.uncorrectable.contains(&card.pci);
    DeviceInfo {
        model: card.model,
        pci: card.pci,
        numa: card.numa,
        tiles: Some(tiles),
        degraded: has_errors || has_bad_port,
        ..DeviceInfo::new(id(number))
    }
}

fn links(rows: &Rows) -> Vec<Link> {
    // Where two rows disagree the wider wins, as it does in xe-links. They come in order of width.
    let widest: BTreeMap<_, _> = rows.links.iter().map(|link| (link.ends, link.lanes)).collect();
    let mut links = BTreeMap::new();
    for ((a, b), lanes) in widest.into_iter().filter(|((a, b), lanes)| a.device != b.device && *lanes > 0) {
        let link =
            links.entry((a.device, b.device)).or_insert_with(|| Link::new(id(a.device), id(b.device), 0));
        link.lanes = MAX_LANES.min(link.lanes + lanes);
        link.tiles.push(TileLink { a: a.tile, b: b.tile, lanes });
    }
    links.into_values().collect()
}
