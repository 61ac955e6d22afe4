//! Reads the PCIe links between a card and its root port.

use std::path::{Path, PathBuf};

use super::{
    Host,
    sysfs::{attribute, pci_ancestors_in},
};
use crate::model::Address;

/// These are the widths that PCIe has. A link that is down, asleep or virtual gives 0, 63 or 255.
const WIDTHS: [u32; 7] = [1, 2, 4, 8, 12, 16, 32];
/// No card has a wider link.
pub const FULL_WIDTH: u32 = 16;
/// QEMU, VMware, Amazon and Google make up the ports of their virtual machines.
const HYPERVISORS: [&str; 4] = ["0x1b36", "0x15ad", "0x1d0f", "0x1ae0"];
const AMD: &str = "0x1002";
/// The bridge just above a Vega 10, as in the MI25, has the id that AMD's processors have.
const AMD_CPUS: &str = "0x1022";
const VGA_CLASS: &str = "0x0300";
/// Maps each severity to the file of its errors, and to the line that has their sum.
const ERRORS: [(&str, &str, &str); 3] = [
    ("correctable", "aer_dev_correctable", "TOTAL_ERR_COR"),
    ("nonfatal", "aer_dev_nonfatal", "TOTAL_ERR_NONFATAL"),
    ("fatal", "aer_dev_fatal", "TOTAL_ERR_FATAL"),
];

/// Describes the way from a card to its root port.
pub struct PciePath {
    card: PathBuf,
    is_awake: bool,
    /// Lists the host bridge and the ports above the card, from the root down.
    pub ancestors: Vec<String>,
    /// Lists the links from the card's own upwards. It leaves out the one to a bridge inside the card.
    pub links: Vec<PcieLink>,
}

/// Represents one link.
pub struct PcieLink {
    /// The address of its lower end.
    pub address: Address,
    device: PathBuf,
    /// Its upper end. A virtual machine may show none.
    port: Option<(Address, PathBuf)>,
}

/// Says how wide a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Width {
    pub lanes: u32,
    /// Counts the most lanes that both ends have.
    pub allowed: u32,
}

impl PciePath {
    /// Finds the card with this address, if sysfs has it.
    pub fn of(host: &Host, address: Address) -> Option<Self> {
        let target = directory(host, address).read_link().ok()?;
        let card = host.path("sys/bus/pci/devices").join(&target);
        let address_of = |path: &Path| path.file_name()?.to_str()?.parse().ok();
        let mut functions: Vec<_> =
            card.ancestors().map_while(|path| Some((address_of(path)?, path.to_owned()))).collect();
        functions.reverse();
        // From the root down, a port and the device below it take turns. The two halves of a switch have no link between them.
        let link = |ends: &[(Address, PathBuf)]| {
            let ((address, device), above) = ends.split_last()?;
            Some(PcieLink { address: *address, device: device.clone(), port: above.first().cloned() })
        };
        let mut links: Vec<_> = functions.chunks(2).rev().filter_map(link).collect();
        if let [PcieLink { port: Some((_, port)), .. }, _, ..] = &links[..]
            && vendor(port)
                .zip(vendor(&card))
                .is_some_and(|(bridge, card)| bridge == card || (&*bridge, &*card) == (AMD_CPUS, AMD))
        {
            links.remove(0);
        }
        let is_awake = attribute::<String>(card.join("power/runtime_status"))
            .is_none_or(|state| state == "active" || state == "unsupported");
        Some(Self { ancestors: pci_ancestors_in(&target), card, is_awake, links })
    }

    /// Reads the width of each link, where that says something about its health.
    pub fn widths(&self, model: Option<&str>) -> Vec<Option<Width>> {
        self.links.iter().map(|link| self.width(link, model)).collect()
    }

    fn width(&self, link: &PcieLink, model: Option<&str>) -> Option<Width> {
        let (_, port) = link.port.as_ref()?;
        let lanes = self.lanes(link)?;
        if lanes >= FULL_WIDTH {
            return Some(Width { lanes, allowed: lanes });
        }
        let ends = [&link.device, port];
        let is_at_full_speed = || {
            let [a, b] = ends.map(|end| speed(end, "max_link_speed"));
            speed(&link.device, "current_link_speed")
                .zip(a.zip(b))
                .is_some_and(|(now, (a, b))| now >= a.min(b))
        };
        let [a, b] = ends.map(|end| lanes_in(end, "max_link_width"));
        let is_telling = !link.is_virtual() && (!self.narrows_at_idle(model) || is_at_full_speed());
        Some(Width { lanes, allowed: a?.min(b?) }).filter(|_| is_telling)
    }

    /// Reads a link's lanes, unless the card is asleep. Reading would wake it.
    pub fn lanes(&self, link: &PcieLink) -> Option<u32> {
        self.is_awake.then(|| lanes_in(&link.device, "current_link_width"))?
    }

    /// Reads a link's transfers per second, in the same way.
    pub fn speed(&self, link: &PcieLink) -> Option<f64> {
        self.is_awake.then(|| speed(&link.device, "current_link_speed"))?
    }

    /// Says whether the card may give up lanes to save power, as graphics cards do and those for data centres do not.
    pub fn narrows_at_idle(&self, model: Option<&str>) -> bool {
        let is_instinct = model.is_some_and(|model| model.to_lowercase().contains("instinct"));
        attribute::<String>(self.card.join("class")).is_some_and(|class| class.starts_with(VGA_CLASS))
            || !is_instinct && vendor(&self.card).as_deref() == Some(AMD)
    }
}

impl PcieLink {
    /// Says whether a hypervisor hides the port, and so what the slot allows.
    pub fn is_virtual(&self) -> bool {
        self.port.as_ref().is_none_or(|(_, port)| vendor(port).is_some_and(|id| HYPERVISORS.contains(&&*id)))
    }

    /// Lists the errors that each end has counted, by its address and their severity.
    pub fn errors(&self) -> Vec<(Address, &'static str, u64)> {
        let ends = [(self.address, &self.device)]
            .into_iter()
            .chain(self.port.iter().map(|(address, port)| (*address, port)));
        let of_end = |(address, directory): (Address, &PathBuf)| {
            ERRORS.map(|(severity, file, total)| {
                let text: String = attribute(directory.join(file))?;
                let count = text.lines().find_map(|line| line.strip_prefix(total)?.trim().parse().ok())?;
                Some((address, severity, count))
            })
        };
        ends.flat_map(of_end).flatten().collect()
    }
}

/// Returns the link in sysfs to the PCI function with this address.
pub fn directory(host: &Host, address: Address) -> PathBuf {
    host.path(&format!("sys/bus/pci/devices/{address}"))
}

fn vendor(directory: &Path) -> Option<String> {
    attribute(directory.join("vendor"))
}

fn lanes_in(directory: &Path, file: &str) -> Option<u32> {
    attribute(directory.join(file)).filter(|lanes| WIDTHS.contains(lanes))
}

/// Reads a speed such as `16.0 GT/s PCIe`, in transfers per second.
fn speed(directory: &Path, file: &str) -> Option<f64> {
    let text: String = attribute(directory.join(file))?;
    let giga: f64 = text.split_once("GT/s")?.0.trim().parse().ok()?;
    Some(giga * 1e9).filter(|speed| speed.is_normal())
}
