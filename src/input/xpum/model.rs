//! Builds a topology of cards from the rows about tiles.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::rows::{Rows, XeLink, device_id};
use crate::{
    history::{Degradations, KnownCard, KnownCards, LANES, LOST, dated, rewiring_hint},
    model::{DeviceInfo, Link, MAX_LANES, TileLink, Topology},
};

/// What a scrape says of the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scraped {
    pub topology: Topology,
    pub xe_links: Vec<XeLink>,
    pub warnings: Vec<String>,
}

/// Builds the reading of a scrape whose cards have been added to `known`, and adds its links too.
pub fn build(rows: &Rows, known: &mut KnownCards) -> Scraped {
    let certain = rows.devices().filter(|(number, _)| !rows.has_unknown_links(*number));
    let keys = known.cards.keys().cloned().collect_vec();
    let by_key = links(rows, |number| rows.key(number));
    known.note_links(&by_key, |key| keys.iter().any(|known| known == key));
    known.note_narrowed_links(&by_key, &certain.map(|(number, _)| rows.key(number)).collect_vec());

    let mut warnings = Vec::new();
    let device = |(number, mut info): (u32, DeviceInfo)| {
        info.unknown_links = rows.has_unknown_links(number);
        if let Some(card) = known.cards.get(&rows.key(number)) {
            info.fill_gaps(&card.info);
            Degradations::of(card).apply(&mut info);
            warnings.extend(card.findings.contains_key(LANES).then(|| rewiring_hint(&info.id)));
        }
        info
    };
    let devices = rows.devices().map(device).collect();
    let unlisted = known.cards.iter().filter(|(_, card)| card.is_lost).map(describe_unlisted).collect_vec();
    Scraped {
        topology: Topology { devices, links: links(rows, device_id), degraded: !unlisted.is_empty() },
        xe_links: rows.links.iter().copied().collect(),
        warnings: [unlisted, warnings].concat(),
    }
}

fn describe_unlisted((key, card): (&String, &KnownCard)) -> String {
    let gone = dated(&format!("the card {key} is not in the topology"), card.since.get(LOST).copied());
    let faults = Degradations::of(card).reason().map(|reason| format!(", and is at fault: {reason}"));
    format!("{gone}{}. If it was removed on purpose, run `forget {key}`", faults.unwrap_or_default())
}

/// Lists the links between cards, with the `name` of each end's number.
fn links(rows: &Rows, name: impl Fn(u32) -> String) -> Vec<Link> {
    // Where two rows disagree the wider wins, as it does in xe-links. They come in order of width.
    let widest: BTreeMap<_, _> = rows.links.iter().map(|link| (link.ends, link.lanes)).collect();
    let mut links = BTreeMap::new();
    for ((a, b), lanes) in widest.into_iter().filter(|((a, b), lanes)| a.device != b.device && *lanes > 0) {
        let link =
            links.entry((a.device, b.device)).or_insert_with(|| Link::new(name(a.device), name(b.device), 0));
        link.lanes = MAX_LANES.min(link.lanes + lanes);
        link.tiles.push(TileLink { a: a.tile, b: b.tile, lanes });
    }
    links.into_values().collect()
}
