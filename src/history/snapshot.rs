//! Carries the sidecar's last reading to the plugin, as a topology file.

use anyhow::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    model::{Topology, topology::file::TopologyFile},
    state::{Lifetime, Record},
};

/// Wraps the text of a valid topology file.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub struct Snapshot(Box<RawValue>);

impl Record for Snapshot {
    const LIFETIME: Lifetime = Lifetime::Forever;
    const IF_UNREADABLE: &str = "the links stay as they were";
    const IF_UNWRITTEN: &str = "the plugin will not see new links";
}

impl Snapshot {
    pub fn new(topology: &Topology) -> Result<Self> {
        Ok(Self(RawValue::from_string(format!("{:#}", topology.to_json()))?))
    }

    pub fn parse(&self) -> Result<TopologyFile> {
        Topology::parse(self.0.get())
    }
}

impl TryFrom<Box<RawValue>> for Snapshot {
    type Error = Error;

    fn try_from(text: Box<RawValue>) -> Result<Self> {
        Topology::parse(text.get()).map(|_| Self(text))
    }
}

impl PartialEq for Snapshot {
    fn eq(&self, other: &Self) -> bool {
        self.0.get() == other.0.get()
    }
}
