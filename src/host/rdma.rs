//! Reads the node's RDMA devices.

use std::{collections::HashMap, fs, io, os::unix::fs::DirEntryExt, path::Path};

use super::{
    Host, list_numbered,
    sysfs::{self, attribute, pci_ancestors_in},
    trace::{self, Look},
};
use crate::model::{Address, RdmaAccess};

pub const NODES: &str = "/dev/infiniband";
const DEVICES: &str = "sys/class/infiniband";
const VERBS: &str = "sys/class/infiniband_verbs";
/// A device with more ports is taken to be in switchdev mode.
const MAX_PORTS: usize = 2;

/// Describes an RDMA device that is a physical PCI function.
#[derive(Clone, Debug)]
pub struct RdmaDevice {
    pub name: String,
    pub address: Address,
    /// Lists its PCIe ancestors, from the root down.
    pub pcie: Vec<String>,
    pub is_infiniband: bool,
    pub ports: Vec<RdmaPort>,
}

/// Describes one port. What was not read, or could not be, is missing.
#[derive(Clone, Debug, Default)]
pub struct RdmaPort {
    pub number: u32,
    pub state: Option<PortState>,
    /// Counts how often its link has gone down. The count stops at 255.
    pub link_downed: Option<u64>,
    is_counter_refused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortState {
    Down,
    /// It has a link, which carries no data until the subnet manager has set it up.
    Waiting,
    Active,
}

/// Reads the devices again and again. It looks up where each is only once, since a node can have hundreds of
/// virtual functions.
#[derive(Default)]
pub struct RdmaReader {
    /// Maps each entry of the class, by its name and inode, to what it is.
    devices: HashMap<(String, u64), Option<RdmaDevice>>,
}

impl RdmaReader {
    /// Lists the devices that are `wanted`. It asks for their ports' state only if it `reads_ports`, since that
    /// reaches the firmware.
    pub fn read(
        &mut self,
        host: &Host,
        wanted: impl Fn(&RdmaDevice) -> bool,
        reads_ports: bool,
    ) -> Vec<RdmaDevice> {
        let class = host.path(DEVICES);
        let entries = fs::read_dir(trace::note(Look::Listed, &class)).into_iter().flatten().flatten();
        let mut earlier = std::mem::take(&mut self.devices);
        for key in entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.ino()))) {
            let device = earlier.remove(&key).map_or_else(|| locate(&class, &key.0), Ok);
            self.devices.extend(device.ok().map(|device| (key, device)));
        }
        let mut found = Vec::new();
        for device in self.devices.values_mut().flatten().filter(|device| wanted(device)) {
            for port in device.ports.iter_mut().filter(|_| reads_ports) {
                port.read(&class.join(format!("{}/ports/{}", device.name, port.number)));
            }
            found.push(device.clone());
        }
        found
    }
}

impl RdmaPort {
    fn read(&mut self, directory: &Path) {
        let state = attribute::<String>(directory.join("state"));
        self.state = match state.as_deref().and_then(|state| state.split(':').next()) {
            Some("1") => Some(PortState::Down),
            Some("2" | "3") => Some(PortState::Waiting),
            Some("4") => Some(PortState::Active),
            _ => None,
        };
        // A driver that refuses a read writes a line to the kernel's log each time.
        if !self.is_counter_refused {
            let text = sysfs::read(directory.join("counters/link_downed"));
            self.is_counter_refused =
                text.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
            self.link_downed = text.ok().and_then(|text| text.trim().parse().ok());
        }
    }
}

/// Describes a device, unless it is not for us to give out. It fails while the kernel is still adding the device.
fn locate(class: &Path, name: &str) -> anyhow::Result<Option<RdmaDevice>> {
    // ConnectX-8 has a second device on each function, for subnet management. In sysfs only its name shows that.
    if name.starts_with("smi") {
        return Ok(None);
    }
    let directory = class.join(name);
    let function = trace::found(directory.join("device")).canonicalize()?;
    // The name goes into a comma-joined list. Virtual functions are other plugins' to hand out.
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let address = function.file_name().and_then(|name| name.to_str()?.parse().ok());
    let Some(address) = address.filter(|_| is_plain && !trace::found(function.join("physfn")).is_symlink())
    else {
        return Ok(None);
    };
    let Some(numbers) = port_numbers(&directory) else { return Ok(None) };
    anyhow::ensure!(!numbers.is_empty(), "it has no ports yet");
    let layer = attribute::<String>(directory.join(format!("ports/{}/link_layer", numbers[0])));
    Ok(Some(RdmaDevice {
        name: name.into(),
        address,
        pcie: pci_ancestors_in(&function),
        is_infiniband: layer.as_deref() == Some("InfiniBand"),
        ports: numbers.into_iter().map(|number| RdmaPort { number, ..RdmaPort::default() }).collect(),
    }))
}

/// Lists a device's ports, unless it is in switchdev mode. It then has a port for each function of the network card,
/// and sysfs does not say which is the uplink: usually the last, but not with a bond or several planes.
fn port_numbers(device: &Path) -> Option<Vec<u32>> {
    let mut numbers = list_numbered(device.join("ports"), "").unwrap_or_default();
    numbers.sort_unstable();
    (numbers.len() <= MAX_PORTS).then_some(numbers)
}

/// Finds what a container needs in order to open each of these devices, and leaves out those that it cannot use.
pub fn access<'a>(host: &Host, names: impl Iterator<Item = &'a String>) -> Vec<RdmaAccess> {
    let verbs = host.path(VERBS);
    // A node's number is not that in its device's name.
    let numbers = list_numbered(&verbs, "uverbs").unwrap_or_default().into_iter();
    let with_device = |number| Some((attribute(verbs.join(format!("uverbs{number}/ibdev")))?, number));
    let numbers: HashMap<String, u32> = numbers.filter_map(with_device).collect();
    let directory = host.resolve(NODES);
    let access = |name: &String| {
        let node = Some(format!("uverbs{}", numbers.get(name)?))
            .filter(|node| trace::found(directory.join(node)).exists())?;
        let ports = port_numbers(&host.path(DEVICES).join(name))?;
        Some(RdmaAccess { name: name.clone(), ports, node: format!("{NODES}/{node}") })
    };
    names.filter_map(access).collect()
}
