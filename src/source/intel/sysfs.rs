//! Reads what the i915 and xe drivers say in sysfs.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;

use crate::{
    host::{
        sysfs::{self, attribute},
        trace,
    },
    model::{Address, PhysicalId},
    source::prelude::*,
};

pub const BY_PATH: &str = "/dev/dri/by-path";
const INTEL: &str = "0x8086";
/// Maps PCI device ids to models, since sysfs has no names and cards are offered before xpumanager can give any.
const MODELS: [(&str, &str); 4] =
    [("0x0bd5", "Max 1550"), ("0x0bda", "Max 1100"), ("0x56c0", "Flex 170"), ("0x56c1", "Flex 140")];

/// Describes one `cardN` of /sys/class/drm, which is a card or a virtual function.
pub struct DrmCard {
    /// The card with its device nodes, and no mounts.
    pub device: Device,
    pub pci_device_id: Option<String>,
    pub driver: String,
    /// The management nodes, which only monitoring needs.
    pub firmware_nodes: ContainerEdits,
    /// Counts its virtual functions.
    pub functions: u32,
    pub directory: PathBuf,
}

impl DrmCard {
    pub fn is_function(&self) -> bool {
        !self.device.physical.parts().is_empty()
    }
}

/// Lists Intel's cards in PCI order.
pub fn cards(host: &Host, watch: &mut PathWatch, scan: &mut Scan) -> Result<Vec<DrmCard>> {
    let class = host.path("sys/class/drm");
    [&class, &host.resolve("dev/dri"), &host.resolve(BY_PATH)].into_iter().for_each(|path| watch.add(path));
    let mut cards = Vec::new();
    for name in list_numbered(&class, "card")?.into_iter().map(|number| format!("card{number}")) {
        let directory = class.join(&name).join("device");
        let vendor: String = attribute(directory.join("vendor")).unwrap_or("unknown".into());
        match (vendor == INTEL).then(|| card(host, &name, &directory)) {
            Some(Ok(card)) => cards.push(card),
            Some(Err(error)) => scan.warnings.push(format!("{name} is skipped: {error:#}")),
            None => scan.skipped.push(format!("{name}: its vendor, {vendor}, is not Intel")),
        }
    }
    cards.sort_by_key(|card| card.device.info.pci);
    Ok(cards)
}

/// Lists the address of each card and virtual function, usable or not, with that of its card.
pub fn addresses(host: &Host) -> Result<Vec<(Address, Address)>> {
    let class = host.path("sys/class/drm");
    let directories =
        list_numbered(&class, "card")?.into_iter().map(|number| class.join(format!("card{number}/device")));
    let cards = directories
        .filter(|directory| attribute::<String>(directory.join("vendor")).as_deref() == Some(INTEL));
    let cards = cards.filter_map(|directory| Some((address_of(&directory).ok()?, directory))).collect_vec();
    let with_card = |(address, directory): &(Address, PathBuf)| {
        // The kernel takes `physfn` from a function before it removes the function, which is on its card's bus.
        let is_its_card = |(other, directory): &&(Address, PathBuf)| {
            (other.domain, other.bus) == (address.domain, address.bus)
                && other < address
                && trace::found(directory.join("sriov_totalvfs")).exists()
        };
        let by_bus = || cards.iter().find(is_its_card).map_or(*address, |(card, _)| *card);
        (*address, address_of(&directory.join("physfn")).unwrap_or_else(|_| by_bus()))
    };
    Ok(cards.iter().map(with_card).collect())
}

/// Lists those of a card's virtual functions that are ready for use.
pub fn functions(host: &Host, parent: &DrmCard, scan: &mut Scan) -> Vec<Device> {
    let list = || {
        let mut functions = Vec::new();
        for number in list_numbered(&parent.directory, "virtfn")?.into_iter().sorted() {
            let directory = parent.directory.join(format!("virtfn{number}"));
            if let Some(number) = list_numbered(directory.join("drm"), "card")?.first() {
                // `cards` has already warned of a function that cannot be read.
                functions.extend(card(host, &format!("card{number}"), &directory).map(|card| card.device));
            }
        }
        anyhow::Ok(functions)
    };
    list()
        .inspect_err(|error| scan.warnings.push(format!("{} is skipped: {error:#}", parent.device.info.id)))
        .unwrap_or_default()
}

fn card(host: &Host, name: &str, directory: &Path) -> Result<DrmCard> {
    let address = address_of(directory)?;
    let pci_device_id: Option<String> = attribute(directory.join("device"));
    let model = MODELS.iter().find(|(id, _)| pci_device_id.as_deref() == Some(id));
    let drm = directory.join("drm").join(name);
    let info = DeviceInfo {
        model: model.map(|(_, model)| format!("Intel(R) Data Center GPU {model}")),
        pci: Some(address),
        numa: attribute(directory.join("numa_node")),
        pcie: sysfs::pci_ancestors(directory),
        memory_mib: attribute::<u64>(drm.join("lmem_total_bytes")).map(|bytes| bytes >> 20),
        tiles: Some(count_tiles(directory, &drm, address)?),
        ..DeviceInfo::new(name)
    };
    let mut device = Device::new(info, CardId::Pci(address), nodes(host, directory)?);
    let parent = directory.join("physfn");
    if parent.is_symlink() {
        device.physical = function_id(address_of(&parent)?, address, count_functions(&parent));
    }
    Ok(DrmCard {
        device,
        pci_device_id,
        driver: last_name(directory.join("driver").read_link()).unwrap_or("i915".into()),
        firmware_nodes: firmware_nodes(host, directory)?,
        functions: count_functions(directory).max(directory.join("virtfn0").is_symlink().into()),
        directory: directory.to_owned(),
    })
}

/// Identifies one of the `count` virtual functions of a card.
pub fn function_id(card: Address, function: Address, count: u32) -> PhysicalId {
    // Its routing id tells a function from its siblings, with no search through the card's links.
    let index = function.bus << 8 | function.device << 3 | function.function;
    PhysicalId::from(CardId::Pci(card)).part(Part { kind: PartKind::Function, index, count })
}

fn last_name(path: std::io::Result<PathBuf>) -> Option<String> {
    path.ok()?.file_name()?.to_str().map(str::to_owned)
}

/// Returns the address that a link to a PCI function leads to.
fn address_of(directory: &Path) -> Result<Address> {
    last_name(trace::found(directory).read_link()).context("it has no device directory")?.parse()
}

fn count_functions(directory: &Path) -> u32 {
    attribute(directory.join("sriov_numvfs")).unwrap_or(0)
}

fn count_tiles(directory: &Path, drm: &Path, address: Address) -> Result<u32> {
    // An integrated GPU sits on bus 0, and its second gt is a media unit.
    let i915 = if address.bus == 0 { 1 } else { list_numbered(drm.join("gt"), "gt")?.len() };
    Ok(list_numbered(directory, "tile")?.len().max(i915).max(1) as u32)
}

/// Finds the card's device nodes. Computing needs only the render node, and a Kubernetes node that
/// is itself a container often has no other.
fn nodes(host: &Host, directory: &Path) -> Result<ContainerEdits> {
    let paths = |prefix| {
        let numbers = list_numbered(directory.join("drm"), prefix)?;
        anyhow::Ok(numbers.iter().map(|number| format!("/dev/dri/{prefix}{number}")).collect_vec())
    };
    let (primary, render) = (paths("card")?, paths("renderD")?);
    let required = if render.is_empty() { &primary } else { &render };
    ensure!(!required.is_empty(), "it has no device nodes");
    if let Some(missing) = required.iter().find(|path| !host.has(path)) {
        bail!("{missing} is missing");
    }
    Ok(host.existing_nodes(primary.iter().chain(&render)))
}

fn firmware_nodes(host: &Host, directory: &Path) -> Result<ContainerEdits> {
    let interfaces = list_directory(directory)?.into_iter().filter(|name| name.contains(".mei-"));
    let names: Vec<_> =
        interfaces.map(|name| list_directory(directory.join(name).join("mei"))).try_collect()?;
    Ok(host.existing_nodes(names.iter().flatten().map(|name| format!("/dev/{name}"))))
}
