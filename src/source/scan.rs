//! Defines what a source must provide. CONTRIBUTING.md walks through adding one.
//!
//! A source says which devices exist, what they are called, and what a container needs in order to
//! use them. It only reads. Sharing, picking and the kubelet are no concern of its.

use std::sync::Arc;

use anyhow::Result;

use crate::{
    config::{CardFilter, CardNames, CommonSettings, Keys},
    history::Histories,
    host::{Host, PathWatch},
    model::{DeviceInfo, Link, Resource, SourceInfo, Topology},
};

/// Describes a source and starts its scanner. It is implemented by the type that holds the source's own keys.
pub trait Source: Registered + Sized {
    const INFO: SourceInfo;

    /// Reads the source's own keys. It must ask for all of them before it gives up on a missing one,
    /// and may return `None` only after `keys` has recorded an error.
    fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self>;

    /// Makes a scanner, without any I/O. `histories` is for a source that must remember its cards.
    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner>;

    /// Says whether two rules look at the same devices, so that only `model`, `only` and `except` can set them apart.
    fn finds_same_devices(&self, _other: &Self) -> bool {
        true
    }
}

/// Marks a source that is in the registry, which alone implements this.
#[diagnostic::on_unimplemented(message = "add `{Self}` to `sources!` in src/source.rs")]
pub trait Registered {}

/// Finds one rule's devices, again and again. It runs on a thread of its own, so it may block.
pub trait Scanner {
    /// Lists the devices as they are now, and adds to `watch` the paths whose change calls for another scan.
    ///
    /// An error leaves the last good scan in force. A [`ListError`](crate::host::ListError) counts as
    /// an outage, and any other as bad input. Hardware that is absent or broken is no error.
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan>;

    /// Says whether to scan again for a change that no file reflects, such as an XID. The plugin asks each second.
    fn health_changed(&mut self) -> bool {
        false
    }
}

/// What one scan found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scan {
    pub resources: Vec<Arc<Resource>>,
    pub warnings: Vec<String>,
    /// Says which devices are left out because the rule does not suit the hardware.
    pub faults: Vec<String>,
    /// Lists the devices that are left out as a matter of course, each with its reason.
    pub skipped: Vec<String>,
    /// Is true if a card is at fault that cannot be listed.
    pub degraded: bool,
    /// Is true if the source itself lists a device that has gone, as unhealthy, for as long as it should be.
    pub lists_gone_devices: bool,
    /// Is set while the driver does not answer. It may yet start, so that is no error.
    pub outage: Option<DriverOutage>,
    /// Names a right that this program lacks, and without which some devices cannot be listed.
    pub missing_right: Option<String>,
    /// Describes the physical cards, for a source whose resources may hold their partitions in their place.
    pub whole_cards: Option<Topology>,
    /// Lists the labels that only this source has, each by the name of its fact, such as `clique`.
    pub facts: Vec<(&'static str, String)>,
    /// Lists the labels that the vendor's own labeller would write, each by its whole key.
    pub vendor_labels: Vec<(String, String)>,
    /// Lists how the keys start of those of both kinds that the driver has left unanswered.
    pub unknown_labels: Vec<String>,
    /// Lists the most links that the cards may have, if some of their ports are unknown.
    pub possible_links: Option<Vec<Link>>,
}

/// Says why a source's driver gives no answer.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverOutage {
    pub cause: String,
    /// Is true if only a new process can be expected to work. A container keeps the library version
    /// that it was created with, and `systemctl daemon-reload` can revoke its access to devices.
    pub needs_restart: bool,
    /// Is true if the driver has answered this process before.
    pub has_worked: bool,
}

impl DriverOutage {
    /// Makes an outage that may end by itself.
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), needs_restart: false, has_worked: false }
    }
}

/// Returns the error with which a program exits in order to be restarted.
pub fn restart_error(cause: &str) -> anyhow::Error {
    anyhow::anyhow!("{cause}; exiting, so that a restart brings a fresh library and access to the cards")
}

impl Scan {
    /// Returns the cards and their links, as the labels count them.
    pub fn topology(&self) -> Topology {
        let of_resources = || Topology {
            devices: self.resources.iter().flat_map(|resource| resource.topology().devices).collect(),
            links: self.resources.iter().flat_map(|resource| resource.links.clone()).collect(),
            degraded: false,
        };
        Topology { degraded: self.degraded, ..self.whole_cards.clone().unwrap_or_else(of_resources) }
    }

    /// Returns the items whose `cards` the filter keeps, and notes the others as skipped. `cards` must name all of
    /// the source's, one for each item.
    pub fn keep_chosen<T>(&mut self, filter: &CardFilter, items: Vec<T>, cards: &[CardNames]) -> Vec<T> {
        let chosen = filter.choose(cards);
        self.warnings.extend(chosen.warnings);
        let left_out = cards.iter().zip(&chosen.is_kept).filter(|(_, is_kept)| !**is_kept);
        left_out.filter_map(|(card, _)| card.ids.first()).for_each(|id| self.leave_out(id));
        items.into_iter().zip(chosen.is_kept).filter_map(|(item, is_kept)| is_kept.then_some(item)).collect()
    }

    /// Notes that `only` or `except` leaves a card out.
    pub fn leave_out(&mut self, id: &str) {
        self.skipped.push(format!("{id}: `only` or `except` leaves it out"));
    }

    /// Says whether the rule's `model` matches a card's model or its `alias`. If not, it notes the card as skipped.
    pub fn matches_model(&mut self, rule: &CommonSettings, card: &DeviceInfo, alias: Option<&str>) -> bool {
        let Some(pattern) = &rule.model else { return true };
        let names = || card.model.as_deref().into_iter().chain(alias);
        if names().any(|name| pattern.is_match(name)) {
            return true;
        }
        let model = names().next().unwrap_or("unknown");
        let pattern = pattern.as_str();
        self.skipped.push(format!("{}: its model, {model:?}, does not match {pattern:?}", card.id));
        false
    }
}
