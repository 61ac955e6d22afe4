//! Turns a driver's cards into resources, whole or as their partitions, in the same way for every vendor. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::{DriverCard, DriverScan};
use crate::{
    config::CommonSettings,
    history::KnownPartition,
    host::Host,
    model::{Degradation, Device, DeviceInfo, Link, PartitionStrategy, Resource, Topology},
    source::scan::Scan,
};

/// Supplies what differs between vendors.
pub trait Vendor {
    /// Says how wide the link between two partitions of one card counts. It is 0 if they have none.
    const SIBLING_LANES: u32;

    /// Makes the device for a whole card, or with the edits for one of its partitions. The caller gives a
    /// partition its own id and facts.
    fn device(
        &self,
        host: &Host,
        card: &DriverCard,
        partition: Option<&KnownPartition>,
        scan: &mut Scan,
    ) -> Device;

    /// Returns the resource that has this card or partition under `partitions: mixed`, unless it is the usual one.
    fn mixed_name(&self, card: &DriverCard, partition: Option<&KnownPartition>) -> Option<String>;
}

/// Completes the scan with its cards' resources. `usual` is the rule's resource, with no devices yet.
pub fn offer<V: Vendor>(
    vendor: &V,
    host: &Host,
    rule: &CommonSettings,
    usual: Resource,
    found: DriverScan,
) -> Scan {
    let DriverScan { cards, links, widest_links, mut scan, .. } = found;
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for card in &cards {
        let partitions = card.partitions.iter().flatten().map(Some);
        for partition in partitions.chain(card.partitions.is_none().then_some(None)) {
            let known = partition.map(|(known, _)| known);
            let mut device = vendor.device(host, card, known, &mut scan);
            if let Some((known, info)) = partition {
                device.physical = device.physical.part(known.part);
                device.info = info.clone();
                let sizes = card.partitions.iter().flatten().map(|(known, _)| known.memory_mib);
                device.card_memory_mib = card.info.memory_mib.or_else(|| sizes.sum());
            }
            let name = vendor.mixed_name(card, known).filter(|_| rule.partitions == PartitionStrategy::Mixed);
            let name = name.map(|name| if usual.unit_mib().is_some() { name + "-memory" } else { name });
            by_name.entry(name.unwrap_or_else(|| usual.name.clone())).or_default().push(device);
        }
        match &card.missing_right {
            Some(right) => _ = scan.missing_right.get_or_insert_with(|| format!("{}: {right}", card.info.id)),
            None if card.partitions.as_ref().is_some_and(Vec::is_empty) => {
                scan.warnings.push(format!("{} is set up for partitions, and none is known", card.info.id))
            }
            None => {}
        }
    }
    if rule.partitions == PartitionStrategy::Single {
        scan.warnings.extend(unlike_sizes(&cards, &usual.name));
    }
    for (name, devices) in by_name {
        let links = links_among(&devices, &links, V::SIBLING_LANES);
        let widest = links_among(&devices, &widest_links, V::SIBLING_LANES);
        let mut resource = Resource { name, devices, links, ..usual.clone() };
        resource.set_widest_links(widest);
        scan.resources.push(Arc::new(resource));
    }
    scan.whole_cards =
        Some(Topology { devices: cards.iter().map(whole_card).collect(), links, degraded: false });
    scan
}

/// Warns if a pod that asks for one of `resource` cannot know how much of a card it gets.
fn unlike_sizes(cards: &[DriverCard], resource: &str) -> Option<String> {
    let partitions = cards.iter().flat_map(|card| card.partitions.iter().flatten());
    let whole = cards.iter().any(|card| card.partitions.is_none()).then_some("whole cards");
    let sizes =
        partitions.filter_map(|(known, _)| known.profile.as_deref()).chain(whole).unique().collect_vec();
    (sizes.len() > 1).then(|| {
        format!(
            "{resource} has devices of different sizes ({}); `partitions: mixed` offers them apart",
            sizes.join(", ")
        )
    })
}

/// Links each two devices as their cards are linked.
fn links_among(devices: &[Device], cards: &[Link], sibling_lanes: u32) -> Vec<Link> {
    let infos = devices.iter().map(|device| &device.info);
    let by_card =
        infos.map(|info| (info.partition_of.as_ref().unwrap_or(&info.id), &info.id)).into_group_map();
    let on = |card: &String| by_card.get(card).into_iter().flatten().copied();
    let across = cards.iter().flat_map(|link| {
        on(&link.a).cartesian_product(on(&link.b)).map(|(a, b)| Link::new(a, b, link.lanes))
    });
    let within =
        by_card.keys().sorted().filter(|_| sibling_lanes > 0).flat_map(|card| on(card).tuple_combinations());
    across.chain(within.map(|(a, b)| Link::new(a, b, sibling_lanes))).collect()
}

/// Describes the card for the labels. One partition's fault leaves it healthy, but degraded.
fn whole_card(DriverCard { info, partitions, .. }: &DriverCard) -> DeviceInfo {
    let Some(partitions) = partitions else { return info.clone() };
    let healthy = partitions.iter().filter(|(_, info)| info.healthy).count();
    let mut card = DeviceInfo { partitions: Some(healthy as u32), ..info.clone() };
    if info.healthy && healthy < partitions.len() {
        card.set_degradation(Degradation::Card);
    }
    card
}
