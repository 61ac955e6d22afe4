//! Cutting cards into the kubelet's ids.

use anyhow::{Result, bail};
use prost::Message;

use crate::{
    config::Share,
    kubelet::proto::{Device, DeviceList, NumaNode, NumaNodes},
    source::{Card, Pool},
};

/// The kubelet drops a longer device list, and only its own log says why.
const MAX_LIST_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub struct Unit {
    pub id: String,
    /// Positions in the pool's cards, and in that card's functions.
    pub card: usize,
    pub function: Option<usize>,
    pub healthy: bool,
}

/// The units, and a warning for each card that gives none.
pub fn cut(pool: &Pool, share: &Share) -> Result<(Vec<Unit>, Vec<String>)> {
    let memory = |card: &Card| card.device.memory_mib.or(share.card_memory.map(|size| size.0));
    let in_units =
        |card: &Card, unit: u64| u32::try_from(memory(card).unwrap_or(0) / unit).unwrap_or(u32::MAX);
    let replicas = pool.fixed_replicas.or(share.replicas);
    let shares = |card: &Card| share.memory.map(|unit| in_units(card, unit.0)).or(replicas);

    let fits = |shares: &dyn Fn(&Card) -> u32| {
        pool.cards.iter().map(|card| bytes(pool, card, 0, shares(card))).sum::<u64>() <= MAX_LIST_BYTES
    };
    if !fits(&|card| shares(card).unwrap_or(1)) {
        let remedy = match share.memory {
            Some(_) => format!(
                "the smallest unit that fits is {}Mi",
                first(|unit| fits(&|card| in_units(card, unit.into())))
            ),
            None => format!("at most {} replicas fit", first(|count| !fits(&|_| count)) - 1),
        };
        bail!("the device list of {} would be over the kubelet's limit of 4 MiB; {remedy}", pool.name);
    }

    let (mut units, mut warnings) = (Vec::new(), Vec::new());
    for (at, card) in pool.cards.iter().enumerate() {
        let unit = |id, function, healthy: bool| Unit {
            id,
            card: at,
            function,
            healthy: healthy && card.device.healthy,
        };
        match shares(card) {
            Some(0) => warnings.push(match memory(card) {
                Some(mib) => format!("{} is skipped: its {mib} MiB are less than one unit", card.device.id),
                None => format!(
                    "{} is skipped: its memory is unknown; state it with `card-memory`",
                    card.device.id
                ),
            }),
            Some(count) => {
                units.extend((0..count).map(|share| unit(pool.dialect.id(card, Some(share)), None, true)))
            }
            None if share.sriov.is_some() => {
                units.extend(
                    card.functions.iter().zip(0..).map(|(vf, at)| unit(vf.id.clone(), Some(at), vf.healthy)),
                );
            }
            None => units.push(unit(pool.dialect.id(card, None), None, true)),
        }
    }
    Ok((units, warnings))
}

pub fn entry(id: String, healthy: bool, card: &Card) -> Device {
    let topology = card.device.numa.map(|node| NumaNodes { nodes: vec![NumaNode { id: node.into() }] });
    Device { id, health: if healthy { "Healthy" } else { "Unhealthy" }.into(), topology }
}

/// What a range of a card's shares takes in the list at worst, when they are unhealthy. Ids only
/// grow with their number, so a range whose ends are equally long need not be spelled out.
fn bytes(pool: &Pool, card: &Card, start: u32, end: u32) -> u64 {
    if start == end {
        return 0;
    }
    let one = |share| {
        DeviceList { devices: vec![entry(pool.dialect.id(card, Some(share)), false, card)] }.encoded_len()
            as u64
    };
    if one(start) == one(end - 1) {
        return one(start) * u64::from(end - start);
    }
    bytes(pool, card, start, start.midpoint(end)) + bytes(pool, card, start.midpoint(end), end)
}

/// The first number from 1 on for which `holds`, given that it holds for all later ones.
fn first(holds: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (1, u32::MAX);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if holds(middle) { (low, middle) } else { (middle + 1, high) };
    }
    low
}
