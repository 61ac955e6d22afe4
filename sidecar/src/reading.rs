//! One good look at the node, and the labels that follow from it.

use anyhow::Result;
use linkmap::{
    labels::{self, Label},
    topology::Topology,
};

use crate::{
    args::XeLinkFlags,
    xe_links::{self, XeLink},
};

#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub topology: Topology,
    /// Only Intel's cards have them.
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
