//! Adds a driver's answer to what is known of its cards. No I/O.

use std::collections::HashMap;

use itertools::Itertools;

use super::{RawDevice, health, links, port_errors};
use crate::history::{BootTime, FABRIC, KnownCard, KnownCards, KnownPartition, LANES, Port};

/// Takes in the cards that have answered. A query that failed leaves its earlier answer in force.
pub fn record(known: &mut KnownCards, answering: Vec<RawDevice>, now: BootTime) {
    let partitions = answering
        .iter()
        .flat_map(|raw| raw.partitions.iter().flatten().map(|partition| (&partition.id, &raw.info.id)));
    let cards_of: HashMap<_, _> = partitions.collect();
    let is_renumbered = answering.iter().any(|raw| {
        let earlier = known.cards.get(&raw.info.id).and_then(|card| card.node_number);
        raw.node_number.is_some_and(|number| earlier != Some(number))
    });
    for card in known.cards.values_mut() {
        card.set_lost(card.is_lost || answering.iter().all(|raw| raw.info.id != card.info.id));
        // A reloaded driver can give the number, or a partition's id or nodes, to another card.
        card.node_number.take_if(|number| answering.iter().any(|raw| raw.node_number == Some(*number)));
        card.partitions.retain_mut(|partition| {
            if is_renumbered {
                partition.nodes.clear();
            }
            (card.is_lost || !is_renumbered)
                && cards_of.get(&partition.id).is_none_or(|id| **id == card.info.id)
        });
    }
    for raw in answering {
        update(known.card(&raw.info.id.clone()), raw, now);
    }
    let cards: Vec<&KnownCard> = known.cards.values().collect();
    let expected = cards.iter().map(|card| health::expected_ports(card, &cards)).collect_vec();
    let links = links::as_wired(&cards);
    known.note_links(&links, |_| true);
    for (card, expected) in known.cards.values_mut().zip(expected) {
        card.most_ports = card.most_ports.max(expected);
        if health::working_ports(card) >= card.most_ports {
            card.failed_ports.clear();
        }
    }
    let lost_lanes = |(key, card): (&String, &KnownCard)| {
        let peers = known.narrowed_links(key, &links).into_iter().map(|(peer, ..)| peer);
        health::lost_lanes(card, &peers.collect_vec())
    };
    let findings = known.cards.iter().map(lost_lanes).collect_vec();
    known.cards.values_mut().zip(findings).for_each(|(card, finding)| card.note(LANES, finding));
}

fn update(card: &mut KnownCard, raw: RawDevice, now: BootTime) {
    let RawDevice {
        mut info,
        node_number,
        ports,
        port_errors: counts,
        fabric,
        checks,
        facts,
        partitions,
        ..
    } = raw;
    info.fill_gaps(&card.info);
    card.set_info(info);
    card.node_number = node_number.or(card.node_number);
    if let Some(mut ports) = ports {
        for (port, earlier) in ports.iter_mut().zip(&card.ports).filter(|(port, _)| **port == Port::Unknown) {
            port.clone_from(earlier);
        }
        let has_worked =
            |at: &usize| card.failed_ports.contains(at) || card.ports.get(*at).is_some_and(Port::works);
        card.failed_ports = ports.iter().positions(|port| !port.works()).filter(has_worked).collect();
        card.ports = ports;
    }
    port_errors::record(card, &counts, now);
    if let Some(fabric) = fabric.filter(|fabric| *fabric != card.fabric) {
        card.fabric = fabric;
        card.since.insert(FABRIC.into(), now);
    }
    let mode = card.partition_mode().map(str::to_owned);
    checks.into_iter().for_each(|(check, finding)| card.note(&check, finding));
    if card.partition_mode() != mode.as_deref() {
        card.partitions.clear();
        card.partition_xids.clear();
    }
    if card.is_lost {
        // These were kept only to be listed as unhealthy.
        card.partitions.retain(|partition| !partition.nodes.is_empty());
    }
    if let Some(mut partitions) = partitions {
        for new in &mut partitions {
            let is_same = |old: &&KnownPartition| old.id == new.id && old.profile == new.profile;
            let earlier = card.partitions.iter().find(is_same);
            new.memory_mib = new.memory_mib.or_else(|| earlier?.memory_mib);
        }
        card.partitions = partitions;
    }
    for (name, value) in facts {
        match value {
            Some(value) => card.facts.insert(name.into(), value),
            None => card.facts.remove(name),
        };
    }
    if card.is_lost {
        card.set_lost(false);
        card.returned = Some(now);
    }
}
