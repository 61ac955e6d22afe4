//! Checks what sysfs shows around any source's cards: their PCIe links, and the RDMA devices near them.

mod rdma;
mod width;

use itertools::Itertools;

pub use self::width::DriverWidth;
use self::width::LinkWidth;
use crate::{
    history::{Degradations, History, KnownCard, KnownCards, boot_time},
    host::{
        Host,
        pcie::{self, PciePath},
        rdma::{RdmaDevice, RdmaReader},
    },
    model::{Address, DeviceInfo, shared_ancestors},
};

/// Reads sysfs for one rule's scans.
#[derive(Default)]
pub struct PciReader {
    rdma: RdmaReader,
}

/// What sysfs showed at one moment.
pub struct PciReading<'a> {
    host: &'a Host,
    cards: Vec<CardReading>,
    rdma: Vec<RdmaDevice>,
    has_rdma_ports: bool,
}

struct CardReading {
    address: Address,
    ancestors: Vec<String>,
    /// Has each link from the card's own upwards.
    widths: Vec<Option<LinkWidth>>,
}

impl PciReader {
    /// Reads the PCIe links of these cards, and the RDMA devices near them. Each card comes with the width that its
    /// driver reports, if any. The devices' ports are read only with `rdma`.
    pub fn read<'a, 'b>(
        &mut self,
        host: &'a Host,
        cards: impl Iterator<Item = (&'b DeviceInfo, Option<DriverWidth>)>,
        rdma: bool,
    ) -> PciReading<'a> {
        let read = |(card, by_driver): (&DeviceInfo, _)| {
            let address = card.pci?;
            let path = PciePath::of(host, address);
            let widths = width::read(path.as_ref(), card.model.as_deref(), by_driver);
            Some(CardReading {
                address,
                ancestors: path.map(|path| path.ancestors).unwrap_or_default(),
                widths,
            })
        };
        let cards = cards.filter_map(read).collect_vec();
        let is_near = |device: &RdmaDevice| {
            cards.iter().any(|card| shared_ancestors(&card.ancestors, &device.pcie).is_some())
        };
        let has_place = cards.iter().any(|card| !card.ancestors.is_empty());
        let devices = if has_place { self.rdma.read(host, is_near, rdma) } else { Vec::new() };
        PciReading { host, cards, rdma: devices, has_rdma_ports: rdma }
    }

    /// Reads, records and describes in one step, for devices that no driver has described. A device that the history
    /// lacks under its address is added under its id.
    pub fn check(&mut self, host: &Host, history: &History, devices: &mut [DeviceInfo], rdma: bool) {
        let around = self.read(host, devices.iter().map(|device| (device, None)), rdma);
        if around.cards.iter().all(|card| card.ancestors.is_empty()) {
            return;
        }
        history.update(|known| {
            for (device, address) in devices.iter().filter_map(|device| Some((device, device.pci?))) {
                if !known.cards.contains_key(&address.to_string()) || device.id == address.to_string() {
                    let card = known.card(&device.id);
                    (card.info.pci, card.info.model) = (device.pci, device.model.clone());
                }
            }
            around.record(known);
            devices.iter_mut().for_each(|device| describe(known, device, rdma));
        });
    }
}

impl PciReading<'_> {
    /// Adds the reading to the history `known`, which must have its cards already.
    pub fn record(self, known: &mut KnownCards) {
        let reading_of = |card: &KnownCard| {
            self.cards.iter().find(|reading| !card.is_lost && card.info.pci == Some(reading.address))
        };
        for card in known.cards.values_mut() {
            if let Some(reading) = reading_of(card).filter(|reading| !reading.ancestors.is_empty()) {
                card.info.pcie.clone_from(&reading.ancestors);
            }
        }
        width::record(known, |card| Some(&reading_of(card)?.widths));
        let is_unplugged = |address| self.has_rdma_ports && !pcie::directory(self.host, address).exists();
        rdma::record(known, self.rdma, is_unplugged, boot_time());
    }
}

/// Gives a device the faults of its card's PCIe links, and its nearest RDMA devices unless it names some itself. Their
/// faults count only with `rdma`.
pub fn describe(known: &KnownCards, device: &mut DeviceInfo, rdma: bool) {
    let is_there =
        |card: &&KnownCard| !card.is_lost && card.info.pci.is_some() && card.info.pci == device.pci;
    let Some(card) = known.cards.values().find(is_there) else { return };
    if device.rdma.is_empty() {
        device.rdma.clone_from(&card.info.rdma);
    }
    Degradations::of_pci(card, known, if rdma { &device.rdma } else { &[] }).apply(device);
}
