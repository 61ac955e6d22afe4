//! Finds a resource's links that are narrower than its source's history has them. No I/O.

use itertools::Itertools;
use linkmap::model::{Device, Graph, Resource, Topology, count_lanes};

/// Describes a link between two devices, or from one to its switch.
pub struct Narrowed {
    /// Lists the positions of its ends among the resource's devices.
    pub ends: Vec<usize>,
    text: String,
}

/// Lists the resource's links that have fewer lanes than they have had.
pub fn narrowed(resource: &Resource) -> Vec<Narrowed> {
    let Some(links) = resource.widest_links.clone() else { return Vec::new() };
    let (widest, now) =
        (Graph::new(&Topology { links, ..resource.topology() }), Graph::new(&resource.topology()));
    let devices = &resource.devices;
    let known = devices.iter().positions(shows_links).collect_vec();
    // The lanes between two parts of one card are only a weight for the picker.
    let peers = |at: usize| {
        known.iter().copied().filter(move |&other| devices[other].physical.card != devices[at].physical.card)
    };
    let link = |ends: Vec<usize>, to: &str, lanes: u32, most: u32| {
        let (from, width) = (&devices[ends[0]].info.id, count_lanes(lanes.into()));
        (lanes < most)
            .then(|| Narrowed { text: format!("{from} to {to} has {width}, down from {most}"), ends })
    };
    let mut all = Vec::new();
    for &at in &known {
        // A card that has lost all its lanes no longer shows that it is on a switch.
        let was_switched = peers(at).any(|peer| widest.lanes(at, peer) > 0 && devices[peer].info.switched);
        let to_switch = devices[at].info.lanes_to_switch(peers(at).map(|peer| now.lanes(at, peer)));
        match to_switch.or(was_switched.then_some(0)) {
            Some(lanes) => {
                let most = peers(at).map(|peer| widest.lanes(at, peer)).max();
                all.extend(link(vec![at], "the switch", lanes, most.unwrap_or(0)));
            }
            None => all.extend(peers(at).filter(|&peer| peer > at).filter_map(|peer| {
                link(vec![at, peer], &devices[peer].info.id, now.lanes(at, peer), widest.lanes(at, peer))
            })),
        }
    }
    all
}

/// Says whether `narrowed` can tell how every link stands that has an end at a `wanted` position.
pub fn are_known(resource: &Resource, wanted: impl Fn(usize) -> bool) -> bool {
    let position = |id: &String| resource.devices.iter().position(|device| device.info.id == *id);
    let mut links = resource
        .widest_links
        .iter()
        .flatten()
        .filter_map(|link| Some([position(&link.a)?, position(&link.b)?]));
    links.all(|ends| {
        !ends.into_iter().any(&wanted) || ends.iter().all(|&at| shows_links(&resource.devices[at]))
    })
}

/// Says whether a device's links are known. One that has failed reports none, which says nothing about them.
fn shows_links(device: &Device) -> bool {
    !device.has_failed() && !device.info.unknown_links
}

/// Words some narrowed links, with the reasons of the cards at their ends, which name the ports and the time.
pub fn message(resource: &Resource, links: &[&Narrowed]) -> Option<String> {
    let ends = links.iter().flat_map(|link| &link.ends).map(|&at| &resource.devices[at]);
    let reasons =
        ends.unique_by(|device| &device.physical.card).filter_map(|device| device.info.degradation_warning());
    let texts = links.iter().map(|link| &link.text).join("; ");
    let first = format!("a link of {} has narrowed: {texts}", resource.name);
    (!links.is_empty()).then(|| [first].into_iter().chain(reasons).join(". "))
}
