//! Exports the width, speed and errors of the PCIe links between each card and its root port.

use linkmap::{
    host::{Host, pcie::PciePath},
    model::{Address, DeviceInfo},
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

pub type Labels = Vec<(&'static str, String)>;

/// What sysfs says of one card's links. Each figure has the address of the device that gives it.
#[derive(Default)]
pub struct PcieFigures {
    lanes: Vec<(Address, u32)>,
    speeds: Vec<(Address, f64)>,
    errors: Vec<(Address, &'static str, u64)>,
}

impl PcieFigures {
    pub fn read(host: &Host, card: &DeviceInfo) -> Self {
        let Some(path) = card.pci.and_then(|address| PciePath::of(host, address)) else {
            return Self::default();
        };
        Self {
            lanes: path.links.iter().filter_map(|link| Some((link.address, path.lanes(link)?))).collect(),
            speeds: path.links.iter().filter_map(|link| Some((link.address, path.speed(link)?))).collect(),
            errors: path.links.iter().flat_map(|link| link.errors()).collect(),
        }
    }
}

/// Registers the figures of these cards, each with the labels that name it.
pub fn register<'a>(registry: &mut Registry, cards: impl Iterator<Item = (Labels, &'a PcieFigures)>) {
    let (lanes, speeds) = (Family::<Labels, Gauge>::default(), Family::<Labels, Gauge>::default());
    let errors = Family::<Labels, Counter>::default();
    for (card, figures) in cards {
        let at = |device: &Address| [card.clone(), vec![("device", device.to_string())]].concat();
        for (device, count) in &figures.lanes {
            lanes.get_or_create(&at(device)).set((*count).into());
        }
        for (device, speed) in &figures.speeds {
            speeds.get_or_create(&at(device)).set(*speed as i64);
        }
        for (device, severity, count) in &figures.errors {
            errors
                .get_or_create(&[at(device), vec![("severity", severity.to_string())]].concat())
                .inc_by(*count);
        }
    }
    registry.register("pcie_link_lanes", "Lanes of a PCIe link between a card and its root port", lanes);
    registry.register("pcie_link_transfers_per_second", "Speed of that link, which drops at idle", speeds);
    registry.register("pcie_errors", "Errors that either end of such a link has reported", errors);
}
