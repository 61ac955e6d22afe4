//! Models a device as the physical thing that it is, whatever names it goes by.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{edits::ContainerEdits, pci::Address, topology::DeviceInfo};

/// Represents something that containers can be given: a card, a part of one, or a node under /dev.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub info: DeviceInfo,
    pub physical: PhysicalId,
    /// What a container needs in order to use this device.
    pub edits: ContainerEdits,
    /// Describes the device nodes among its edits that exist. The plugin fills this in, unless the source has.
    pub nodes: Vec<DeviceNode>,
    /// Names the device nodes without which the plugin lists the device as unhealthy. Labels ignore them.
    pub required_nodes: Vec<String>,
    /// The id that it had when a pod was given it, if it has been renamed since.
    pub held_id: Option<String>,
    /// Is true if its source no longer finds it.
    pub is_gone: bool,
    /// Is true if it is unhealthy only so that no pod gets it, as while another holds it under an old name.
    pub is_withheld: bool,
    /// Is true if an operator has taken it out of service, which says nothing of its health.
    pub is_cordoned: bool,
    /// The memory of its whole card, if it is a partition.
    pub card_memory_mib: Option<u64>,
    /// The number by which the vendor's runtime knows or sorts the card, for `limit: split` and `order: links`.
    pub slot: Option<u32>,
    /// Lists the virtual functions that are handed out in its place, under `share.sriov`.
    pub functions: Vec<Device>,
    /// Says how many containers may use it at once, where that differs among the devices of a resource with replicas.
    pub replicas: Option<u32>,
}

/// Identifies a whole card, or a part of one. No two resources may offer things that overlap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PhysicalId {
    pub card: CardId,
    /// Is empty for a whole card. A tile of a virtual function has two entries, the function's first.
    parts: Vec<Part>,
}

/// Identifies a card by the most lasting name that its source knows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CardId {
    Pci(Address),
    Uuid(String),
    /// A host path with its links resolved, such as that of a device node.
    Path(String),
    InFile {
        file: PathBuf,
        id: String,
    },
}

/// Identifies one of `count` equal parts. `index` tells it from the others. Where parts can differ in size, as MIG
/// instances do, `count` is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    pub kind: PartKind,
    pub index: u32,
    pub count: u32,
}

/// Lists the ways in which hardware divides a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartKind {
    Tile,
    Function,
    Partition,
}

impl Device {
    /// Makes a device that is a whole card.
    pub fn new(info: DeviceInfo, card: CardId, edits: ContainerEdits) -> Self {
        Self {
            info,
            physical: card.into(),
            edits,
            nodes: Vec::new(),
            required_nodes: Vec::new(),
            held_id: None,
            is_gone: false,
            is_withheld: false,
            is_cordoned: false,
            card_memory_mib: None,
            slot: None,
            functions: Vec::new(),
            replicas: None,
        }
    }

    /// Says whether a new pod may be given it.
    pub fn is_available(&self) -> bool {
        self.info.healthy && !self.is_cordoned
    }

    /// Says whether it is unhealthy through a fault of its own.
    pub fn has_failed(&self) -> bool {
        !self.info.healthy && !self.is_withheld
    }

    /// Lists it as unhealthy, though it may work.
    pub fn withhold(&mut self, reason: impl Into<String>) {
        self.is_withheld |= self.info.healthy;
        self.info.fail(reason);
    }

    /// Describes it as it is listed once its source no longer finds it.
    pub fn as_gone(&self) -> Self {
        let info = DeviceInfo { healthy: false, reason: Some("it is gone".into()), ..self.info.clone() };
        Self { info, is_gone: true, is_withheld: false, functions: Vec::new(), ..self.clone() }
    }

    /// Returns the id from which those of its units are made.
    pub fn offered_id(&self) -> &str {
        self.held_id.as_ref().unwrap_or(&self.info.id)
    }

    /// Returns its part of a card with this much memory. A partition has the fraction that its source reports.
    pub fn part_of_memory(&self, whole_mib: u64) -> u64 {
        let by_size = || (whole_mib.checked_mul(self.info.memory_mib?)?).checked_div(self.card_memory_mib?);
        by_size().unwrap_or_else(|| self.physical.part_of(whole_mib))
    }

    /// Makes a device that is one part of this one, with that part of its memory.
    pub fn part(&self, id: String, part: Part) -> Self {
        let memory_mib = self.info.memory_mib.map(|mib| part.of(mib));
        let info = DeviceInfo { id, memory_mib, ..self.info.clone() };
        Self { info, physical: self.physical.part(part), functions: Vec::new(), ..self.clone() }
    }
}

/// Describes what a host path leads to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceNode {
    pub path: String,
    /// The host path with every link resolved.
    pub target: String,
    /// Its device number, by which a container opens it, or else its inode. A rename changes neither.
    pub number: String,
    /// Names the hardware behind it, which a new device number does not change. Of several names, the first holds
    /// wherever the hardware is plugged in, and the last has its port.
    pub hardware: Vec<String>,
    /// The sysfs directory of all that it gives access to. That of a USB device or a disk contains those of its
    /// serial ports or partitions. On USB, the path starts at the device's own directory, so a hub contains nothing.
    pub sysfs: Option<PathBuf>,
}

impl DeviceNode {
    /// Returns the address of the PCI device that it belongs to, if sysfs gives one.
    pub fn pci(&self) -> Option<Address> {
        self.hardware.iter().find_map(|name| name.strip_prefix("pci ")?.split('/').next()?.parse().ok())
    }

    /// Says whether it stands for all of a USB device, and so is no control node that devices could share.
    pub fn is_whole_device(&self) -> bool {
        self.target.starts_with("/dev/bus/usb/")
    }

    /// Returns the directory under /dev that has the raw node of its USB device, if it is on USB.
    pub fn usb_bus(&self) -> Option<String> {
        let bus: u32 = self.sysfs.as_ref()?.to_str()?.split_once('-')?.0.parse().ok()?;
        Some(format!("/dev/bus/usb/{bus:03}"))
    }

    /// Lists all that the node can be recognised by.
    pub fn ids(&self) -> impl Iterator<Item = &String> {
        [&self.path, &self.target, &self.number].into_iter().chain(&self.hardware)
    }
}

impl From<CardId> for PhysicalId {
    fn from(card: CardId) -> Self {
        Self { card, parts: Vec::new() }
    }
}

impl PhysicalId {
    /// Identifies one part of this card, or of this part.
    pub fn part(&self, part: Part) -> Self {
        Self { card: self.card.clone(), parts: [&self.parts[..], &[part]].concat() }
    }

    /// Lists how it is cut from its card. A whole card has no parts.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Says whether the two have any hardware in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        let first_difference =
            self.parts.iter().zip(&other.parts).find(|(a, b)| (a.kind, a.index) != (b.kind, b.index));
        // The partitions of two layouts are cut across each other.
        let cut_across =
            |a: &Part, b: &Part| a.kind != b.kind || a.kind == PartKind::Partition && a.count != b.count;
        self.card == other.card && first_difference.is_none_or(|(a, b)| cut_across(a, b))
    }

    /// Says whether it names hardware. A path does not, since another device can come to have it.
    pub fn is_lasting(&self) -> bool {
        !matches!(self.card, CardId::Path(_))
    }

    /// Returns this device's part of an amount that the whole card has, such as its memory.
    pub fn part_of(&self, whole: u64) -> u64 {
        self.parts.iter().fold(whole, |amount, part| part.of(amount))
    }

    /// Returns its index among the tiles of its card, if it is a tile.
    pub fn tile(&self) -> Option<u32> {
        self.parts.last().filter(|part| part.kind == PartKind::Tile).map(|part| part.index)
    }

    /// Says which partition of its card it is, if it is one.
    pub fn partition(&self) -> Option<Part> {
        self.parts.last().copied().filter(|part| part.kind == PartKind::Partition)
    }

    /// Identifies what a tile belongs to. Anything else stays as it is.
    pub fn without_tile(&self) -> Self {
        self.with_only(|kind| kind != PartKind::Tile)
    }

    /// Identifies what a tile or a partition belongs to. A virtual function counts as a card of its own.
    pub fn whole(&self) -> Self {
        self.with_only(|kind| kind == PartKind::Function)
    }

    fn with_only(&self, keeps: impl Fn(PartKind) -> bool) -> Self {
        let parts = self.parts.iter().copied().filter(|part| keeps(part.kind));
        Self { card: self.card.clone(), parts: parts.collect() }
    }
}

impl Part {
    fn of(self, whole: u64) -> u64 {
        whole / u64::from(self.count.max(1))
    }
}

impl fmt::Display for CardId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pci(address) => write!(f, "the card at {address}"),
            Self::Uuid(name) | Self::Path(name) => f.write_str(name),
            Self::InFile { file, id } => write!(f, "{id} in {}", file.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{PartKind::*, *};

    fn id(card: &str, parts: &[(PartKind, u32)]) -> PhysicalId {
        let whole = PhysicalId::from(CardId::Uuid(card.into()));
        parts.iter().fold(whole, |id, &(kind, index)| id.part(Part { kind, index, count: 2 }))
    }

    #[test]
    fn only_distinct_parts_of_one_kind_are_apart_on_a_card() {
        for (a, b, overlap) in [
            (&[][..], &[][..], true),
            (&[], &[(Partition, 1)], true),
            (&[(Tile, 0)], &[(Tile, 0)], true),
            (&[(Tile, 0)], &[(Tile, 1)], false),
            (&[(Tile, 0)], &[(Function, 1)], true),
            (&[(Function, 0)], &[(Function, 0), (Tile, 1)], true),
            (&[(Function, 0), (Tile, 1)], &[(Function, 1), (Tile, 1)], false),
        ] {
            assert_eq!(
                [id("x", a).overlaps(&id("x", b)), id("x", b).overlaps(&id("x", a))],
                [overlap; 2],
                "{a:?} {b:?}"
            );
            assert!(!id("x", a).overlaps(&id("y", b)));
        }
    }

    #[test]
    fn a_part_has_its_part_of_the_card() {
        let parts = [&[][..], &[(Tile, 1)], &[(Function, 0), (Tile, 1)]];
        assert_eq!(parts.map(|parts| id("x", parts).part_of(128)), [128, 64, 32]);
    }
}
