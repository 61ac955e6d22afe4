//! Builds a topology of cards from the rows about tiles.

use std::collections::BTreeMap;

use super::{
    faults::PORTS,
    rows::{Rows, XeLink, device_id},
};
use crate::{
    history::KnownCards,
    model::{Degradation, DeviceInfo, Link, MAX_LANES, TileLink, Topology},
};

/// What a scrape says of the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scraped {
    pub topology: Topology,
    pub xe_links: Vec<XeLink>,
    pub warnings: Vec<String>,
}

/// Builds the reading of a scrape that has been added to `known`.
pub fn build(rows: &Rows, known: &KnownCards) -> Scraped {
    let device = |(number, mut info): (u32, DeviceInfo)| {
        if let Some(card) = known.cards.get(&rows.key(number)) {
            info.fill_gaps(&card.info);
            let kind = |check: &String| if check == PORTS { Degradation::Links } else { Degradation::Card };
            info.set_degradation(card.findings.keys().map(kind).max().unwrap_or(Degradation::None));
        }
        info
    };
    let unlisted = known.cards.iter().filter(|(_, card)| card.is_lost);
    let warnings: Vec<_> = unlisted
        .map(|(key, _)| format!("the card {key} is at fault and not in the topology. If it was removed on purpose, run `forget {key}`"))
        .collect();
    Scraped {
        topology: Topology {
            devices: rows.devices().map(device).collect(),
            links: links(rows),
            degraded: !warnings.is_empty(),
        },
        xe_links: rows.links.iter().copied().collect(),
        warnings,
    }
}

fn links(rows: &Rows) -> Vec<Link> {
    // Where two rows disagree the wider wins, as it does in xe-links. They come in order of width.
    let widest: BTreeMap<_, _> = rows.links.iter().map(|link| (link.ends, link.lanes)).collect();
    let mut links = BTreeMap::new();
    for ((a, b), lanes) in widest.into_iter().filter(|((a, b), lanes)| a.device != b.device && *lanes > 0) {
        let link = links
            .entry((a.device, b.device))
            .or_insert_with(|| Link::new(device_id(a.device), device_id(b.device), 0));
        link.lanes = MAX_LANES.min(link.lanes + lanes);
        link.tiles.push(TileLink { a: a.tile, b: b.tile, lanes });
    }
    links.into_values().collect()
}
