//! Makes Intel's `xe-links` labels.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    input::xpum::{Tile, XeLink},
    labels::{self, Label},
    model::{TileLink, Topology},
};

use crate::args::XeLinkFlags;

pub fn labels(links: &[XeLink], flags: &XeLinkFlags) -> Result<Vec<Label>> {
    let kept = kept(links, flags.lane_count, flags.allow_subdeviceless_links);
    let value =
        kept.iter().map(|(a, b)| format!("{}.{}-{}.{}", a.device, a.tile, b.device, b.tile)).join("_");
    labels::split(&flags.label_namespace, "xe-links", &value)
}

/// Returns a warning if `xe-links` lacks links only because their cards have no tiles.
pub fn left_out(links: &[XeLink], flags: &XeLinkFlags) -> Option<String> {
    let all = kept(links, flags.lane_count, true);
    (all != kept(links, flags.lane_count, flags.allow_subdeviceless_links)).then(|| {
        "xe-links leaves out the links of cards without tiles; pass -allow-subdeviceless-links to include them".into()
    })
}

fn kept(links: &[XeLink], lanes: u64, subdeviceless: bool) -> BTreeSet<(Tile, Tile)> {
    let passes = |link: &&XeLink| u64::from(link.lanes) >= lanes && (link.on_subdevice || subdeviceless);
    links.iter().filter(passes).map(|link| link.ends).collect()
}

/// Lists the links of a topology file that stands in for xpumanager. Its devices are numbered by position.
pub fn of_topology(topology: &Topology) -> Vec<XeLink> {
    let mut links = Vec::new();
    for link in &topology.links {
        let Some((a, b)) = topology.position(&link.a).zip(topology.position(&link.b)) else { continue };
        let whole = [TileLink { a: 0, b: 0, lanes: link.lanes }];
        let on_subdevice = topology.devices[a].tiles.is_some_and(|tiles| tiles > 1);
        for part in if link.tiles.is_empty() { &whole[..] } else { &link.tiles } {
            let from = Tile { device: a as u32, tile: part.a };
            let to = Tile { device: b as u32, tile: part.b };
            links.push(XeLink { ends: (from.min(to), from.max(to)), lanes: part.lanes, on_subdevice });
        }
    }
    links
}
