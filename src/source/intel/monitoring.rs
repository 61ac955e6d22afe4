//! Offers the resource through which xpumanager opens every card.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::sysfs::DrmCard;
use crate::source::prelude::*;

const ID: &str = "all";

/// Says whether there is a monitoring resource for each driver, a single one, or none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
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
        let mut by_name = BTreeMap::new();
        for card in cards {
            let name = match self {
                Self::Split => format!("gpu.intel.com/{}_monitoring", card.driver),
                Self::Single => "gpu.intel.com/monitoring".into(),
                Self::Off => break,
            };
            let all =
                Device::new(DeviceInfo::new(ID), CardId::Path("/dev/dri".into()), ContainerEdits::default());
            // Lost cards come last, so the device is gone only if all of its cards are.
            let all = by_name.entry(name).or_insert(if card.device.is_gone { all.as_gone() } else { all });
            all.edits.merge(&card.device.edits);
            all.edits.merge(&card.firmware_nodes);
        }
        by_name.into_iter().map(|(name, all)| Resource {
            devices: vec![all],
            kind: ResourceKind::Monitoring,
            ..CommonSettings::new(rule.source).resource(name, &NoVariable)
        })
    }
}

/// Says whether these ids are those of a monitoring resource, be it linkmap's or that of Intel's own plugin.
pub fn is_monitoring_resource(name: &str, ids: &[String]) -> bool {
    let name = name.strip_prefix("gpu.intel.com/");
    ids == [ID] && name.is_some_and(|name| name == "monitoring" || name.ends_with("_monitoring"))
}
