//! Reads KFD's topology, in which each whole card or partition is a node.

use std::{
    cell::OnceCell,
    collections::HashMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use itertools::Itertools;

use crate::{host::sysfs, model::Address, source::prelude::*};

pub const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
const PLATFORM: &str = "/sys/devices/platform";
const XGMI: u64 = 11;
/// This is the weight of one hop between whole cards. KFD lists every pair of a hive, also those further apart.
const DIRECT: u64 = 15;

/// Reads the files when they are first needed, which for whole cards on a recent kernel is never.
pub struct Kfd<'a> {
    host: &'a Host,
    nodes: OnceCell<Nodes>,
    platform_devices: OnceCell<HashMap<u32, PlatformDevice>>,
}

#[derive(Default)]
struct Nodes {
    gpus: Vec<Node>,
    cpus: Vec<u32>,
    /// Lists those whose file is missing or incomplete.
    odd: Vec<u32>,
    is_any_denied: bool,
}

/// A linked card, unless its files do not say which it is, and the number of links to it.
pub type Peer = (Option<Address>, u64);

/// Describes a whole card or a partition.
pub struct Node {
    number: u32,
    pub render: u32,
    /// Is missing on old kernels.
    domain: Option<u32>,
    /// Its card's bus, device and function. For a partition, its index takes the function's place.
    location: u32,
}

/// Describes one of the devices that lend their nodes to each partition but a card's first. Idle ones exist too.
pub struct PlatformDevice {
    pub name: String,
    pub primary: Option<u32>,
}

impl<'a> Kfd<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self { host, nodes: OnceCell::new(), platform_devices: OnceCell::new() }
    }

    /// Says whether this process seems to lack the right to read the GPUs' nodes.
    pub fn is_denied(&self) -> bool {
        self.nodes().is_any_denied || self.nodes().gpus.is_empty()
    }

    /// Lists the readable nodes of the card with this render node, by their index.
    pub fn nodes_of(&self, card: Address, render: u32) -> Vec<&Node> {
        let is_partition =
            |node: &Node| node.is_in_slot_of(card) && self.platform_devices().contains_key(&node.render);
        let nodes = self.nodes().gpus.iter().filter(|node| node.render == render || is_partition(node));
        nodes.sorted_by_key(|node| node.location).collect()
    }

    /// Says why `nodes_of` may lack a partition of this card, if there is a reason to think so.
    pub fn doubt(&self, card: Address, render: u32) -> Option<String> {
        let in_slot = self.nodes().gpus.iter().filter(|node| node.is_in_slot_of(card));
        let mut renders = in_slot.map(|node| node.render).filter(|&other| other != render);
        match renders.find(|other| !self.platform_devices().contains_key(other)) {
            Some(other) => Some(format!("no amdgpu_xcp device in {PLATFORM} has renderD{other}")),
            None => Some(format!("{NODES}/{}/properties is incomplete", self.nodes().odd.iter().min()?)),
        }
    }

    /// Returns the node of a card, if it is whole and that is readable.
    pub fn only_node(&self, card: Address, render: u32) -> Option<&Node> {
        self.nodes_of(card, render).into_iter().exactly_one().ok()
    }

    pub fn memory_mib(&self, node: &Node) -> Option<u64> {
        let bank = properties(&self.directory(node.number).join("mem_banks/0")).ok()?;
        Some(bank.get("size_in_bytes")? >> 20).filter(|&mib| mib > 0)
    }

    /// Lists the cards that a whole card is directly linked to, if its own files can be read.
    ///
    /// Old kernels give only a part of a card's address, so there `card_with` finds it by its render node.
    pub fn peers(&self, node: &Node, card_with: impl Fn(u32) -> Option<Address>) -> Option<Vec<Peer>> {
        let directory = self.directory(node.number).join("io_links");
        let mut peers = Vec::new();
        // Every card has at least its link to a CPU.
        for name in list_directory(&directory).ok().filter(|names| !names.is_empty())? {
            let link = properties(&directory.join(name)).ok()?;
            let get = |key| link.get(key).copied();
            if (get("type")?, get("weight")?) == (XGMI, DIRECT) {
                // Some CPUs are on xGMI too. Before MI200, both bandwidths are 0.
                let to = u32::try_from(get("node_to")?).ok()?;
                let peer = self.nodes().gpus.iter().find(|peer| peer.number == to);
                let address = peer
                    .and_then(|peer| peer.domain.map(|_| peer.address()).or_else(|| card_with(peer.render)));
                let lanes = get("max_bandwidth")?.checked_div(get("min_bandwidth")?).unwrap_or(1);
                peers.extend((!self.nodes().cpus.contains(&to)).then_some((address, lanes)));
            }
        }
        Some(peers)
    }

    /// Maps the number of each render node to its platform device.
    pub fn platform_devices(&self) -> &HashMap<u32, PlatformDevice> {
        self.platform_devices.get_or_init(|| {
            let directory = self.host.path(PLATFORM);
            let device = |name: String| {
                // Drivers differ in whether an underscore or a dot comes before the number.
                let number: u32 = name.strip_prefix("amdgpu_xcp")?.strip_prefix(['_', '.'])?.parse().ok()?;
                let node =
                    |prefix| list_numbered(directory.join(&name).join("drm"), prefix).ok()?.into_iter().min();
                let device = PlatformDevice { name: format!("amdgpu_xcp_{number}"), primary: node("card") };
                Some((node("renderD")?, device))
            };
            list_directory(&directory).unwrap_or_default().into_iter().filter_map(device).collect()
        })
    }

    fn nodes(&self) -> &Nodes {
        self.nodes.get_or_init(|| {
            let mut nodes = Nodes::default();
            for number in list_numbered(self.host.path(NODES), "").unwrap_or_default() {
                match properties(&self.directory(number)) {
                    Ok(cpu) if cpu.get("simd_count") == Some(&0) => nodes.cpus.push(number),
                    Ok(gpu) if let Some(node) = Node::new(number, &gpu) => nodes.gpus.push(node),
                    other => {
                        nodes.is_any_denied |=
                            other.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
                        nodes.odd.push(number);
                    }
                }
            }
            nodes
        })
    }

    fn directory(&self, node: u32) -> PathBuf {
        self.host.path(&format!("{NODES}/{node}"))
    }
}

impl Node {
    /// Describes a GPU's node, unless it lacks a key.
    fn new(number: u32, properties: &HashMap<String, u64>) -> Option<Self> {
        let get = |key| u32::try_from(*properties.get(key)?).ok();

        Some(Self {
            number,
            render: get("drm_render_minor")?,
            domain: get("domain"),
            location: get("location_id")?,
        })
    }

    /// Returns its index among the partitions of its card.
    pub fn index(&self) -> u32 {
        self.location & 7
    }

    fn is_in_slot_of(&self, card: Address) -> bool {
        let address = self.address();
        self.domain.is_none_or(|domain| domain == card.domain)
            && (address.bus, address.device) == (card.bus, card.device)
    }

    fn address(&self) -> Address {
        let (bus, device) = (self.location >> 8, self.location >> 3 & 31);
        Address { domain: self.domain.unwrap_or(0), bus, device, function: self.index() }
    }
}

/// Reads a directory's file of keys and numbers. A last line without its newline may be cut short, and is left out.
fn properties(directory: &Path) -> io::Result<HashMap<String, u64>> {
    let entry = |line: &str| {
        let (key, value) = line.strip_suffix('\n')?.split_whitespace().collect_tuple()?;
        Some((key.to_owned(), value.parse().ok()?))
    };
    Ok(sysfs::read(directory.join("properties"))?.split_inclusive('\n').filter_map(entry).collect())
}
