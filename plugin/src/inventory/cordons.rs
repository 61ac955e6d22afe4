//! Decides which devices a cordon takes out of service, whatever they are called now. No I/O.

use std::sync::Arc;

use itertools::Itertools;
use linkmap::{
    model::{Address, CardId, Device, PhysicalId, Resource, ResourceKind},
    report::status::CordonStatus,
    state::{Contents, Lifetime, Record, Store, VERSION},
};
use serde::{Deserialize, Serialize};

use crate::hash::short_name;

/// Keeps new pods from some hardware.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cordon {
    pub target: Target,
    /// The id that the device had at the time. Like `pci`, it only names a cordon whose device is gone.
    pub id: String,
    pub pci: Option<Address>,
    pub reason: Option<String>,
    /// The time, as in RFC 3339.
    pub since: String,
}

/// Wraps a cordon for its file.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CordonRecord {
    version: u64,
    pub cordon: Cordon,
}

impl Record for CordonRecord {
    const LIFETIME: Lifetime = Lifetime::Forever;
    const IF_UNREADABLE: &str = "unless a running plugin mends it, its cordon may not be in force, so remove the file and cordon the card again";
    const IF_UNWRITTEN: &str = "a restart may end a cordon";
}

impl Cordon {
    pub fn status(&self) -> CordonStatus {
        CordonStatus { reason: self.reason.clone(), since: self.since.clone() }
    }

    /// Returns its record, and the name under which that replaces an earlier cordon of the same target.
    pub fn into_record(self, stored: &Contents<CordonRecord>) -> (String, CordonRecord) {
        let earlier = stored.records.iter().find(|(_, record)| record.cordon.target == self.target);
        let name = match earlier {
            Some((name, _)) => name.clone(),
            None => short_name(&serde_json::json!(self.target).to_string()),
        };
        (name, CordonRecord { version: VERSION, cordon: self })
    }
}

/// Names hardware in a way that a reboot does not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Physical(PhysicalId),
    /// What sysfs says is behind a device node, such as a USB product and its serial number.
    Hardware(String),
}

/// All that a cordon can know a device by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceIdentity {
    physical: PhysicalId,
    pub pci: Option<Address>,
    hardware: Vec<String>,
}

impl From<&Device> for DeviceIdentity {
    fn from(Device { physical, info, nodes, .. }: &Device) -> Self {
        Self {
            physical: physical.clone(),
            pci: info.pci.or_else(|| nodes.iter().flat_map(|node| node.pci()).all_equal_value().ok()),
            hardware: nodes.iter().flat_map(|node| node.hardware.clone()).collect(),
        }
    }
}

impl DeviceIdentity {
    /// Returns the most lasting target that covers this device and no other of `all`.
    pub fn target(&self, all: &[&Self]) -> Target {
        if self.has_vendor_id() {
            return Target::Physical(self.physical.clone());
        }
        let spares_others = |target: &Target| {
            all.iter().all(|other| other.physical == self.physical || !target.covers(other))
        };
        let by_address = self.pci.map(|address| Target::Physical(CardId::Pci(address).into()));
        // The address comes last, since that of a disk is its controller's.
        let mut others = self.hardware.iter().cloned().map(Target::Hardware).chain(by_address);
        others
            .find(|target| target.covers(self) && spares_others(target))
            .unwrap_or(Target::Physical(self.physical.clone()))
    }

    /// Says whether it is a vendor's card, which has a lasting id of its own.
    fn has_vendor_id(&self) -> bool {
        !matches!(self.physical.card, CardId::Path(_) | CardId::InFile { .. })
    }

    /// Returns the target for all that is at a PCI address, if this device is there or is a part of what is.
    pub fn target_at(&self, address: Address) -> Option<Target> {
        let card = Target::Physical(CardId::Pci(address).into());
        if card.covers(self) {
            return Some(card);
        }
        (self.pci == Some(address)).then(|| self.whole_card())
    }

    /// Returns the target for the card that this is a tile or a partition of, however it is divided later.
    pub fn whole_card(&self) -> Target {
        Target::Physical(self.physical.whole())
    }
}

impl Target {
    /// Says whether the device has any of this hardware.
    pub fn covers(&self, device: &DeviceIdentity) -> bool {
        // A card with a UUID goes neither by address nor by sysfs, so that its replacement is not cordoned.
        let has_uuid = matches!(device.physical.card, CardId::Uuid(_));
        match self {
            Self::Physical(target) => {
                let is_there = device.pci.is_some_and(|address| target.card == CardId::Pci(address));
                target.overlaps(&device.physical) || !device.has_vendor_id() && is_there
            }
            Self::Hardware(name) => !has_uuid && device.hardware.contains(name),
        }
    }
}

/// Warns of bad files, and of each cordon that covers no device while one with its id is offered, as after a
/// topology file was renamed.
pub fn warnings(resources: &[Arc<Resource>], store: &Store<CordonRecord>) -> Vec<String> {
    let devices = || resources.iter().flat_map(|resource| &resource.devices);
    let contents = store.contents();
    let missed = contents.records.iter().filter(|(_, CordonRecord { cordon, .. })| {
        devices().any(|device| device.info.id == cordon.id && !device.is_cordoned)
            && !devices().any(|device| device.is_cordoned && cordon.target.covers(&device.into()))
    });
    let missed = missed.map(|(name, record)| {
        let mut followed = resources.iter().filter(|resource| resource.allocation.is_followed());
        let covers = |device: &Device| record.cordon.target.covers(&device.into());
        if let Some(resource) = followed.find(|resource| resource.devices.iter().any(covers)) {
            let (id, name) = (&record.cordon.id, &resource.name);
            return format!("the cordon of {id} has no effect, since another plugin hands out {name}");
        }
        format!(
            "{} is offered, since the cordon in {} is for other hardware that had this id",
            record.cordon.id,
            store.path(name).display()
        )
    });
    contents.warnings().into_iter().chain(missed).collect()
}

/// Marks the devices that are cordoned, and copies only their resources. Intel's monitoring resource is never cordoned,
/// nor is one that another plugin hands out.
pub fn apply<'a>(
    resources: impl Iterator<Item = &'a Arc<Resource>>,
    cordons: &Contents<CordonRecord>,
) -> Vec<Arc<Resource>> {
    let mut resources = resources.cloned().collect_vec();
    let is_cordoned = |device: &Device| {
        let identity = DeviceIdentity::from(device);
        cordons.records.values().any(|record| record.cordon.target.covers(&identity))
    };
    let may_have_cordons = |resource: &Resource| {
        !cordons.records.is_empty()
            && resource.kind != ResourceKind::Monitoring
            && !resource.allocation.is_followed()
    };
    for resource in resources.iter_mut().filter(|resource| may_have_cordons(resource)) {
        for at in resource.devices.iter().positions(is_cordoned).collect_vec() {
            Arc::make_mut(resource).devices[at].is_cordoned = true;
        }
    }
    resources
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapter(node: &str, serial: &str, port: &str) -> DeviceIdentity {
        let hardware = [format!("usb 0403:6001 {serial}"), format!("usb 0403:6001 {serial} {port}")];
        let hardware = hardware.map(|name| name + "/0/tty/ttyUSB").into();
        DeviceIdentity { physical: CardId::Path(format!("/dev/{node}")).into(), pci: None, hardware }
    }

    #[test]
    fn an_adapter_is_known_by_its_serial_number_in_any_port_and_under_any_name() {
        let (chosen, other) = (adapter("ttyUSB0", "A1", "1-1"), adapter("ttyUSB1", "B2", "1-2"));
        let target = chosen.target(&[&chosen, &other]);
        assert!(
            target.covers(&adapter("ttyUSB1", "A1", "1-2"))
                && !target.covers(&adapter("ttyUSB0", "B2", "1-1"))
        );

        let pinned = linkmap_tests::read_json(linkmap_tests::testdata("formats/cordon-v1-hardware.json"));
        assert_eq!(Cordon::deserialize(&pinned["cordon"]).unwrap().target, target);
    }

    #[test]
    fn a_disk_is_known_by_its_wwid_and_not_by_its_controller() {
        let disk = |wwid: &str| DeviceIdentity {
            physical: CardId::Path("/dev/sda".into()).into(),
            pci: "0:00:17.0".parse().ok(),
            hardware: vec![format!("disk {wwid}/0")],
        };
        assert!(!disk("bad").target(&[&disk("bad")]).covers(&disk("good")));
    }

    #[test]
    fn a_cordon_on_a_cards_node_holds_once_the_card_is_offered_by_its_vendors_source() {
        let address = "0:19:00.0".parse().unwrap();
        let with_node = |card: CardId| DeviceIdentity {
            physical: card.into(),
            pci: Some(address),
            hardware: vec!["pci 0000:19:00.0/drm/renderD".into()],
        };
        let (node, card) =
            (with_node(CardId::Path("/dev/dri/renderD128".into())), with_node(CardId::Pci(address)));
        assert!(node.target(&[&node]).covers(&card));
        assert_eq!(card.target(&[&card]), Target::Physical(CardId::Pci(address).into()));
    }

    #[test]
    fn of_two_adapters_with_one_serial_number_it_is_the_one_in_that_port() {
        let (chosen, twin) = (adapter("ttyUSB0", "0", "1-1"), adapter("ttyUSB1", "0", "1-2"));
        let target = chosen.target(&[&chosen, &twin]);
        assert!(target.covers(&adapter("ttyUSB1", "0", "1-1")) && !target.covers(&twin));
    }

    #[test]
    fn a_files_device_is_known_by_its_address_and_a_replaced_card_is_another() {
        let at = |card: CardId| DeviceIdentity {
            physical: card.into(),
            pci: "0:1a:00.0".parse().ok(),
            hardware: Vec::new(),
        };
        let in_file = |id: &str| at(CardId::InFile { file: "f".into(), id: id.into() });
        assert!(in_file("a").target(&[&in_file("a")]).covers(&in_file("b")));
        assert!(!in_file("a").target(&[&in_file("a"), &in_file("b")]).covers(&in_file("b")));

        let [old, new] = ["GPU-a", "GPU-b"].map(|uuid| at(CardId::Uuid(uuid.into())));
        for target in [old.target(&[&old]), old.target_at(old.pci.unwrap()).unwrap()] {
            assert!(target.covers(&old) && !target.covers(&new));
        }
    }
}
