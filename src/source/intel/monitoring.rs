//! Offers the resource through which xpumanager opens every card.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::sysfs::DrmCard;
use crate::source::prelude::*;

/// Says whether there is a monitoring resource for each driver, a single one, or none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Monitoring {
    #[default]
    Off,
    Split,
    Single,
}

impl Monitoring {
    /// Makes the resources, each of one device. They are for watching only, so they take no card from others.
    ///
    /// They never have by-path mounts. Level Zero's Sysman looks a card up in sysfs by the name of the
    /// file that it opened, so with those mounts xpumanager would find no card.
    pub fn resources(self, cards: &[DrmCard], rule: &CommonSettings) -> impl Iterator<Item = Resource> {
        let mut by_name = BTreeMap::<_, ContainerEdits>::new();
        for card in cards {
            let name = match self {
                Self::Split => format!("gpu.intel.com/{}_monitoring", card.driver),
                Self::Single => "gpu.intel.com/monitoring".into(),
                Self::Off => break,
            };
            let edits = by_name.entry(name).or_default();
            edits.merge(&card.device.edits);
            edits.merge(&card.firmware_nodes);
        }
        by_name.into_iter().map(|(name, edits)| Resource {
            devices: vec![Device::new(DeviceInfo::new("all"), CardId::Path("/dev/dri".into()), edits)],
            kind: ResourceKind::Monitoring,
            ..CommonSettings::new(rule.source).resource(name, &NoVariable)
        })
    }
}
