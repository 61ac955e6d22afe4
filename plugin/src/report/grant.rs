//! Rates and explains the devices that a container or a claim was given, for both APIs. No I/O.

use itertools::Itertools;
use linkmap::{
    model::{Device, Graph, MAX_DEVICES, Resource, Sharing, count_lanes},
    pick::{Rating, rate, rate_idle, share::UnitCounts},
};

/// Every rating that [`Grant::quality`] gives.
pub const LINK_QUALITIES: [&str; 3] = ["full", "reduced", "none"];

/// What a set of devices was chosen from.
#[derive(Clone, Debug)]
pub struct Choice {
    /// Counts, for each of the resource's devices, the units that were free and those that the set had to include.
    pub units: Vec<UnitCounts>,
    pub requires_links: bool,
    /// Is true if a scheduler's annotation or the pod's other containers had a say, of which `pick` knows nothing.
    pub is_steered: bool,
}

/// Describes one set of devices that was given out.
pub struct Grant<'a> {
    pub resource: &'a Resource,
    /// Lists each device's position, with the units of it.
    given: Vec<(usize, u32)>,
    choice: Choice,
    pub is_connected: bool,
    rating: Rating,
    /// Rates the pick of that size on this node, were it idle.
    best: Rating,
}

impl<'a> Grant<'a> {
    /// Describes a grant. Without a `choice` that it can have come from, only what was given counts as free.
    pub fn new(
        resource: &'a Resource,
        graph: &Graph,
        given: Vec<(usize, u32)>,
        choice: Option<Choice>,
    ) -> Self {
        let had_room = |choice: &Choice| {
            given.iter().all(|&(at, units)| choice.units[at].free + choice.units[at].taken >= units)
        };
        let choice = choice.filter(had_room).unwrap_or_else(|| {
            let mut units = vec![UnitCounts::default(); resource.devices.len()];
            given.iter().for_each(|&(at, count)| units[at].free = count);
            Choice { units, requires_links: resource.allocation.requires_links(), is_steered: false }
        });
        let devices = given.iter().map(|(at, _)| *at).collect_vec();
        let idle = resource.devices.iter().positions(|device| device.is_available()).collect_vec();
        let best = match devices.len() {
            0 | 1 => Rating::default(),
            size => rate_idle(graph, &idle, size, choice.requires_links),
        };
        let rating = rate(graph, &devices);
        Self { resource, given, choice, is_connected: graph.is_connected(&devices), rating, best }
    }

    /// Rates the links, if it has several cards. They are `full` if an idle node could give no better ones, and `none`
    /// if they do not connect the cards.
    pub fn quality(&self) -> Option<&'static str> {
        (self.given.len() > 1 && self.resource.source.has_cards).then_some(match self.is_connected {
            false => "none",
            true if self.rating.percent_of(&self.best) < 100 => "reduced",
            true => "full",
        })
    }

    /// Words the end of the log line that names the devices, with the flags that make `pick` choose again.
    pub fn explain(&self) -> String {
        let Self {
            resource, given, rating, best, choice: Choice { units, requires_links, is_steered }, ..
        } = self;
        let links =
            if self.is_connected || resource.links.is_empty() { "" } else { ", which links do not connect" };
        let lanes = format!(
            "{links}, with {} ({} on an idle node) and width {} ({} on an idle node)",
            count_lanes(rating.lanes),
            best.lanes,
            rating.width,
            best.width
        );
        let start = if resource.source.has_cards { lanes } else { String::new() };
        let free = units.iter().filter(|counts| counts.free + counts.taken > 0).count();
        if free > MAX_DEVICES {
            return format!("{start}; {free} devices were free");
        }

        let list = |count: fn(&UnitCounts) -> u32| {
            let devices =
                resource.devices.iter().zip(units.iter().map(count)).filter(|(_, count)| *count > 0);
            let is_whole = resource.allocation.sharing() == Sharing::Whole;
            let name = |(device, count): (&Device, u32)| {
                if is_whole { device.info.id.clone() } else { format!("{}={count}", device.info.id) }
            };
            Some(devices.map(name).join(",")).filter(|list| !list.is_empty()).map(quoted)
        };
        let size: u32 = given.iter().map(|(_, units)| units).sum();
        let flags = [
            Some(format!("--resource {} --size {size}", resource.name)),
            list(|counts| counts.free + counts.taken).map(|free| format!("--free {free}")),
            list(|counts| counts.taken).map(|must| format!("--must {must}")),
            requires_links.then(|| "--require-links".into()),
        ];
        let offer = if *is_steered {
            "for the choice without the pod's annotation and other containers"
        } else {
            "to replay it"
        };
        format!("{start}; {offer}: pick {}", flags.iter().flatten().join(" "))
    }
}

/// Quotes a word for a shell, unless that needs none.
fn quoted(word: String) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || ",-./:=_".contains(c));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
