//! One good reading of the node, and the labels that follow from it.

use anyhow::Result;
use linkmap::{
    input::xpum::{Scraped, XeLink},
    labels::{self, Label, Labels},
    model::{DeviceInfo, Topology},
};

use crate::{args::XeLinkFlags, xe_links};

/// What one scrape, scan or file says of the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub topology: Topology,
    /// Lists the links between tiles, which only Intel's cards have.
    pub xe_links: Option<Vec<XeLink>>,
    /// Lists the labels that do not follow from the topology, such as a clique or a vendor's own.
    pub other_labels: Vec<Label>,
    /// Lists how the keys start of the labels that the source has left unanswered.
    pub unknown_labels: Vec<String>,
    pub warnings: Vec<String>,
    /// The topology as the source gave it, if `--only`, `--except` or the checks of sysfs have changed it since.
    pub unfiltered: Option<Topology>,
}

impl From<Scraped> for Reading {
    fn from(Scraped { topology, xe_links, warnings }: Scraped) -> Self {
        Self { topology, xe_links: Some(xe_links), warnings, ..Self::default() }
    }
}

impl Reading {
    /// Changes the devices for the labels, and not for the plugin.
    pub fn edit_devices(&mut self, edit: impl FnOnce(&mut [DeviceInfo])) {
        let before = self.topology.devices.clone();
        edit(&mut self.topology.devices);
        if self.topology.devices != before && self.unfiltered.is_none() {
            self.unfiltered = Some(Topology { devices: before, ..self.topology.clone() });
        }
    }

    /// Takes out some devices, each given by its position and its number in `xe_links`.
    pub fn leave_out(&mut self, devices: &[(usize, u32)]) {
        let all = self.unfiltered.get_or_insert_with(|| self.topology.clone());
        let is_kept = |id: &String| devices.iter().all(|&(at, _)| all.devices[at].id != *id);
        self.topology.devices.retain(|device| is_kept(&device.id));
        self.topology.links.retain(|link| is_kept(&link.a) && is_kept(&link.b));
        if let Some(links) = &mut self.xe_links {
            links.retain(|XeLink { ends: (a, b), .. }| {
                devices.iter().all(|(_, number)| ![a.device, b.device].contains(number))
            });
        }
    }

    /// Returns what the plugin is told. That has every card and nothing from sysfs, since the plugin's rules choose and
    /// check for themselves.
    pub fn snapshot(&self) -> &Topology {
        self.unfiltered.as_ref().unwrap_or(&self.topology)
    }

    pub fn labels(&self, source: &str, flags: &XeLinkFlags) -> Result<Labels> {
        let mut all = match &self.xe_links {
            Some(links) => xe_links::labels(links, flags)?,
            None => Vec::new(),
        };
        all.extend(labels::facts::labels(source, &self.topology)?);
        all.extend_from_slice(&self.other_labels);
        Ok(Labels::new(all, self.unknown_labels.clone()))
    }

    pub fn warnings(&self, flags: &XeLinkFlags) -> Vec<String> {
        let left_out = self.xe_links.as_deref().and_then(|links| xe_links::left_out(links, flags));
        self.warnings.iter().cloned().chain(left_out).collect()
    }
}

#[cfg(test)]
mod tests;
