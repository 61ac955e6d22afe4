//! Adds the RDMA devices to a source's history, and pairs them with its cards. No I/O.

use itertools::Itertools;

use crate::{
    history::{BootTime, KnownCard, KnownCards, KnownRdma},
    host::rdma::RdmaDevice,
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
    for (&address, device) in &mut known.rdma {
        if present.iter().any(|other| other.address == address) {
            continue;
        }
        // The kernel gives a lost device's name to the next one.
        if present.iter().any(|other| other.name == device.name) {
            device.name = address.into();
        }
        if is_unplugged(address) {
            device
                .ports
                .keys()
                .copied()
                .collect_vec()
                .into_iter()
                .for_each(|port| device.note_port(port, false, None, now));
        }
    }
    for RdmaDevice { name, address, pcie, is_infiniband, ports } in present {
        let device = known.rdma.entry(address).or_default();
        (device.name, device.pcie, device.is_infiniband) = (name, pcie, is_infiniband);
        for (port, is_up) in ports.iter().filter_map(|port| Some((port, port.is_up?))) {
            device.note_port(port.number, is_up, port.link_downed, now);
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
        // A device whose ports have never been up may be unused.
        Some((!device.ports.is_empty(), shared_ancestors(&card.info.pcie, &device.pcie)?))
    };
    // NCCL cannot mix InfiniBand and RoCE. The kind that fewer cards have is taken to be for storage or management.
    let cards_with = |is_infiniband: bool| {
        let devices = || rdma.values().filter(|device| device.is_infiniband == is_infiniband);
        let is_up = places
            .iter()
            .filter_map(|card| devices().filter_map(|device| Some(nearness(card, device)?.0)).max())
            .collect_vec();
        (is_up.iter().filter(|&&is_up| is_up).count(), is_up.len())
    };
    let is_infiniband = cards_with(true) >= cards_with(false);
    let devices = rdma.values().filter(|device| device.is_infiniband == is_infiniband).collect_vec();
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
