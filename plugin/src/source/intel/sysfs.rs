//! What the i915 and xe drivers say in sysfs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    pci::{self, Address, attribute},
    topology::DeviceInfo,
};

use crate::{
    grant::Grant,
    host::{Host, names_in, numbered},
    source::{Card, Scan, Stamps},
};

pub const BY_PATH: &str = "/dev/dri/by-path";
const INTEL: &str = "0x8086";
/// sysfs has no names, and cards are offered before xpumanager can give any.
const MODELS: [(&str, &str); 4] =
    [("0x0bd5", "Max 1550"), ("0x0bda", "Max 1100"), ("0x56c0", "Flex 170"), ("0x56c1", "Flex 140")];

pub struct Gpu {
    /// Its grant holds only its device nodes.
    pub card: Card,
    pub driver: String,
    /// The management nodes, which only monitoring needs.
    pub firmware: Grant,
    pub has_functions: bool,
    pub is_function: bool,
    directory: PathBuf,
}

/// In PCI order.
pub fn gpus(host: &Host, watch: &mut Stamps, scan: &mut Scan) -> Vec<Gpu> {
    let class = host.path("sys/class/drm");
    [&class, &host.path("dev/dri"), &host.path(BY_PATH)].into_iter().for_each(|path| watch.add(path));
    let mut gpus = Vec::new();
    for name in names_in(&class).iter().filter(|name| numbered(name, "card").is_some()) {
        let directory = class.join(name).join("device");
        match attribute::<String>(directory.join("vendor")) {
            Some(vendor) if vendor == INTEL => match gpu(host, name, &directory) {
                Ok(gpu) => gpus.push(gpu),
                Err(error) => scan.warnings.push(format!("{name} is skipped: {error:#}")),
            },
            vendor => scan.skipped.push(format!(
                "{name}: its vendor, {}, is not Intel",
                vendor.as_deref().unwrap_or("unknown")
            )),
        }
    }
    gpus.sort_by_key(|gpu| gpu.card.device.pci);
    gpus
}

/// The card's virtual functions that are ready for use.
pub fn functions(host: &Host, parent: &Gpu) -> Vec<Card> {
    let numbers =
        names_in(&parent.directory).into_iter().filter_map(|name| numbered(&name, "virtfn")).sorted();
    let function = |number| {
        let directory = parent.directory.join(format!("virtfn{number}"));
        let name =
            names_in(directory.join("drm")).into_iter().find(|name| numbered(name, "card").is_some())?;
        Some(gpu(host, &name, &directory).ok()?.card)
    };
    numbers.filter_map(function).collect()
}

fn gpu(host: &Host, name: &str, directory: &Path) -> Result<Gpu> {
    let last_name = |path: std::io::Result<PathBuf>| path.ok()?.file_name()?.to_str().map(str::to_owned);
    let address: Address =
        last_name(directory.canonicalize()).context("it has no device directory")?.parse()?;
    let product: Option<String> = attribute(directory.join("device"));
    let model = MODELS.iter().find(|(id, _)| product.as_deref() == Some(id));
    let drm = directory.join("drm").join(name);
    let device = DeviceInfo {
        model: model.map(|(_, model)| format!("Intel(R) Data Center GPU {model}")),
        pci: Some(address),
        numa: attribute(directory.join("numa_node")),
        pcie: pci::ancestors(directory),
        memory_mib: attribute::<u64>(drm.join("lmem_total_bytes")).map(|bytes| bytes >> 20),
        tiles: Some(tiles(directory, &drm, address)),
        ..DeviceInfo::new(name)
    };
    let card = Card::new(device, format!("the card at {address}"), nodes(host, directory)?);
    Ok(Gpu {
        card: Card { alias: product, number: numbered(name, "card").unwrap_or(0), ..card },
        driver: last_name(directory.join("driver").read_link()).unwrap_or("i915".into()),
        firmware: firmware(host, directory),
        has_functions: attribute::<u32>(directory.join("sriov_numvfs")).is_some_and(|count| count > 0),
        is_function: directory.join("physfn").is_symlink(),
        directory: directory.to_owned(),
    })
}

fn tiles(directory: &Path, drm: &Path, address: Address) -> u32 {
    let count = |directory: &Path, prefix| {
        names_in(directory).iter().filter_map(|name| numbered(name, prefix)).count() as u32
    };
    // An integrated GPU sits on bus 0, and its second gt is a media unit.
    let i915 = if address.bus == 0 { 1 } else { count(&drm.join("gt"), "gt") };
    count(directory, "tile").max(i915).max(1)
}

/// Finds the card's device nodes. Computing needs only the render node, and a Kubernetes node that
/// is itself a container often has no other.
fn nodes(host: &Host, directory: &Path) -> Result<Grant> {
    let names = names_in(directory.join("drm"));
    let paths = |prefix| {
        let own = names.iter().filter(move |name| numbered(name, prefix).is_some());
        own.map(|name| format!("/dev/dri/{name}")).collect_vec()
    };
    let (primary, render) = (paths("card"), paths("renderD"));
    let required = if render.is_empty() { &primary } else { &render };
    ensure!(!required.is_empty(), "it has no device nodes");
    if let Some(missing) = required.iter().find(|path| !host.has(path)) {
        anyhow::bail!("{missing} is missing");
    }
    Ok(Grant::of_nodes(primary.iter().chain(&render).filter(|path| host.has(path))))
}

fn firmware(host: &Host, directory: &Path) -> Grant {
    let interfaces = names_in(directory).into_iter().filter(|name| name.contains(".mei-"));
    let nodes = interfaces
        .flat_map(|name| names_in(directory.join(name).join("mei")))
        .map(|name| format!("/dev/{name}"));
    Grant::of_nodes(nodes.filter(|path| host.has(path)))
}
