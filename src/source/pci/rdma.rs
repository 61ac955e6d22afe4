//! Adds the RDMA devices to a source's history, and pairs them with its cards. No I/O.

use itertools::Itertools;

use crate::{
    history::{BootTime, KnownCard, KnownCards, KnownRdma},
    host::rdma::{PortState, RdmaDevice},
    model::{Address, nearest_devices, shared_ancestors},
};

/// Takes in the devices that are `present`. One that is missing says nothing unless it `is_unplugged`, since it may
/// have been moved into a pod's network namespace.
pub fn record(
    known: &mut KnownCards,
    present: Vec<RdmaDevice>,
    is_unplugged: impl Fn(Address) -> bool,
    now: BootTime,
) {
    // When a network card's two functions are bonded, one device takes the place of both.
    let slot = |address: Address| Address { function: 0, ..address };
    let bonds = present.iter().filter(|device| device.name.contains("_bond_"));
    let bonds = bonds.map(|bond| slot(bond.address)).collect_vec();
    let is_present = |address: Address| present.iter().any(|device| device.address == address);
    known.rdma.retain(|&address, _| is_present(address) || !bonds.contains(&slot(address)));

    for (&address, device) in &mut known.rdma {
        device.age(now);
        if is_present(address) {
            continue;
        }
        // The kernel gives a lost device's name to the next one.
        if present.iter().any(|other| other.name == device.name) {
            device.name = address.into();
        }
        if is_unplugged(address) {
            device
                .ports
                .iter()
                .map(|port| port.number)
                .collect_vec()
                .into_iter()
                .for_each(|port| device.note_port(port, false, None, now));
        }
    }
    for RdmaDevice { name, address, pcie, is_infiniband, ports } in present {
        let device = known.rdma.entry(address).or_default();
        (device.name, device.pcie, device.is_infiniband) = (name, pcie, is_infiniband);
        for (port, state) in ports.iter().filter_map(|port| Some((port, port.state?))) {
            device.has_had_link |= state != PortState::Down;
            device.note_port(port.number, state == PortState::Active, port.link_downed, now);
        }
    }
    pair(known);
}

/// Names each card's nearest devices. Lost cards and devices keep their places, so that the others keep their partners.
fn pair(KnownCards { cards, rdma, .. }: &mut KnownCards) {
    // Two cards have one address if one has replaced the other.
    let places = cards
        .values()
        .sorted_by_key(|card| (card.info.pci, card.is_lost))
        .dedup_by(|a, b| a.info.pci == b.info.pci)
        .collect_vec();
    let nearness = |card: &KnownCard, device: &KnownRdma| {
        Some((device.has_had_link, shared_ancestors(&card.info.pcie, &device.pcie)?))
    };
    // NCCL cannot mix InfiniBand and RoCE. The lesser kind is taken to be for storage or management.
    let of_kind = |is_infiniband: bool| {
        rdma.values().filter(|device| device.is_infiniband == is_infiniband).collect_vec()
    };
    let rank = |devices: &Vec<&KnownRdma>| {
        let with_link = devices.iter().filter(|device| device.has_had_link).count();
        let near_cards =
            places.iter().filter(|card| devices.iter().any(|device| nearness(card, device).is_some()));
        (with_link > 0, near_cards.count(), with_link, devices.len())
    };
    let devices = std::cmp::max_by_key(of_kind(false), of_kind(true), rank);
    let nearest =
        nearest_devices(places.len(), devices.len(), |card, device| nearness(places[card], devices[device]));
    let names = |nearest: Vec<usize>| nearest.into_iter().map(|at| devices[at].name.clone()).collect_vec();
    let by_address =
        places.iter().map(|card| card.info.pci).zip(nearest.into_iter().map(names)).collect_vec();
    for card in cards.values_mut() {
        let names = by_address.iter().find(|(address, _)| *address == card.info.pci);
        card.info.rdma = names.map(|(_, names)| names.clone()).unwrap_or_default();
    }
}
