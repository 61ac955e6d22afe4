//! Follows the ports of RDMA devices, and says which are at fault. This is also the stored format. No I/O.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    counter::{Counter, RISES},
    time::{BootTime, dated},
};

/// gpud counts a port's flaps over this time too.
const FLAP_HOURS: u64 = 12;

/// Describes an RDMA device that has been near a card since the boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownRdma {
    pub name: String,
    /// Lists its PCIe ancestors, so that it stays its card's when it has gone.
    pub pcie: Vec<String>,
    pub is_infiniband: bool,
    /// Is true if a port has had a link. Otherwise the device may be unused.
    pub has_had_link: bool,
    /// Lists the ports that have been active.
    pub ports: Vec<KnownRdmaPort>,
}

/// Says how a port has fared since it was first up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownRdmaPort {
    pub number: u32,
    pub down_since: Option<BootTime>,
    /// Counts how often it was seen to go down, since the hardware's own count can be missing or full.
    pub seen_down: Counter,
    pub link_downed: Option<Counter>,
}

impl KnownRdma {
    /// Takes in how a port stands.
    pub fn note_port(&mut self, number: u32, is_up: bool, link_downed: Option<u64>, now: BootTime) {
        if is_up && self.ports.iter().all(|port| port.number != number) {
            self.ports.push(KnownRdmaPort { number, ..KnownRdmaPort::default() });
        }
        let Some(port) = self.ports.iter_mut().find(|port| port.number == number) else { return };
        let window = Duration::from_hours(FLAP_HOURS);
        port.seen_down.rise((!is_up && port.down_since.is_none()).into(), window, now);
        port.down_since = (!is_up).then(|| port.down_since.unwrap_or(now));
        port.link_downed = port.link_downed.take().or(link_downed.map(Counter::new));
        if let Some(counter) = &mut port.link_downed {
            let times = link_downed.map_or(0, |value| counter.advance(value));
            counter.rise(times, window, now);
        }
    }

    /// Lets the drops that are too old stop counting, also for a port that cannot be read.
    pub fn age(&mut self, now: BootTime) {
        let counters =
            self.ports.iter_mut().flat_map(|port| port.link_downed.iter_mut().chain([&mut port.seen_down]));
        counters.for_each(|counter| counter.rise(0, Duration::ZERO, now));
    }

    /// Gives the reason for each port that is down or flapping.
    pub fn faults(&self) -> impl Iterator<Item = String> {
        self.ports.iter().flat_map(|port| {
            let name = format!("port {} of its RDMA device {}", port.number, self.name);
            let flapping =
                port.link_downed.iter().chain([&port.seen_down]).filter_map(|counter| counter.since).min();
            let flaps = format!("{name} is flapping, and went down {RISES} times in {FLAP_HOURS} hours");
            let faults = [(format!("{name} is down"), port.down_since), (flaps, flapping)];
            faults.into_iter().filter(|(_, since)| since.is_some()).map(|(cause, since)| dated(&cause, since))
        })
    }
}
