//! Carries the sidecar's last reading to the plugin, as a topology file.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use anyhow::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::time::booted_at;
use crate::{
    model::{Topology, topology::file::TopologyFile},
    state::{Lifetime, Record, Store},
};

/// While readings are good and say nothing new, the time of the file is renewed this often.
const RENEWAL: Duration = Duration::from_secs(60);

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

impl Store<Snapshot> {
    /// Says when the sidecar last found the source's snapshot to be true, to within a minute.
    pub fn confirmed_at(&self, source: &str) -> Option<SystemTime> {
        self.path(source).metadata().ok()?.modified().ok()
    }

    /// Says whether it has done so since the boot. Cards may have been rewired before that.
    pub fn is_of_this_boot(&self, source: &str) -> bool {
        self.confirmed_at(source).is_none_or(|time| time >= booted_at())
    }

    /// Returns the snapshot's age, if a sidecar with good readings would have renewed it by now.
    pub fn stale_age(&self, source: &str) -> Option<Duration> {
        self.confirmed_at(source)?.elapsed().ok().filter(|age| *age > 2 * RENEWAL)
    }

    /// Notes that the snapshot is still true.
    pub fn confirm(&self, source: &str) -> std::io::Result<()> {
        let is_recent =
            |time: SystemTime| time >= booted_at() && time.elapsed().is_ok_and(|age| age < RENEWAL);
        match self.confirmed_at(source) {
            Some(time) if !is_recent(time) => File::open(self.path(source))?.set_modified(SystemTime::now()),
            _ => Ok(()),
        }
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
