//! Holds one good reading of the node, and derives its labels.

use anyhow::Result;
use linkmap::{
    labels::{self, Label},
    topology::Topology,
};

use crate::{
    args::XeLinkFlags,
    xe_links::{self, XeLink},
};

/// Holds what one scrape, scan or file says of the node.
#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub topology: Topology,
    /// Lists the links between tiles, which only Intel's cards have.
    pub xe_links: Option<Vec<XeLink>>,
    pub warnings: Vec<String>,
}

impl Reading {
    pub fn labels(&self, source: &str, flags: &XeLinkFlags) -> Result<Vec<Label>> {
        let mut all = match &self.xe_links {
            Some(links) => xe_links::labels(links, flags)?,
            None => Vec::new(),
        };
        all.extend(labels::facts::labels(source, &self.topology)?);
        Ok(all)
    }

    pub fn warnings(&self, flags: &XeLinkFlags) -> Vec<String> {
        let left_out = self.xe_links.as_deref().and_then(|links| xe_links::left_out(links, flags));
        self.warnings.iter().cloned().chain(left_out).collect()
    }
}
