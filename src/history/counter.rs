//! Tells a counter that keeps rising from one that has risen once. This is also the stored format. No I/O.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::time::BootTime;

/// A counter is at fault once it has this many rises that still count.
pub const RISES: usize = 3;

/// Follows one of the hardware's counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    pub value: u64,
    /// Says until when each of its last rises counts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rises: Vec<BootTime>,
    /// Says since when it has been at fault. That lasts until no rise counts any more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<BootTime>,
}

impl Counter {
    /// Starts to follow a counter. What it has counted so far may be of any age, and is no fault.
    pub fn new(value: u64) -> Self {
        Self { value, ..Self::default() }
    }

    /// Takes in its value, and returns by how much that has grown. A counter that was reset has not grown.
    pub fn advance(&mut self, value: u64) -> u64 {
        value.saturating_sub(std::mem::replace(&mut self.value, value))
    }

    /// Takes in how often it has just risen, if at all. Each rise counts for the time of `window`.
    pub fn rise(&mut self, times: u64, window: Duration, now: BootTime) {
        self.rises.retain(|&until| now < until);
        self.since.take_if(|_| self.rises.is_empty());
        let until = now.saturating_add(window.as_millis() as u64);
        self.rises.extend(std::iter::repeat_n(until, times.min(RISES as u64) as usize));
        self.rises.drain(..self.rises.len().saturating_sub(RISES));
        if self.rises.len() == RISES {
            self.since.get_or_insert(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn it_is_at_fault_from_its_third_rise_in_the_window_until_a_window_has_none() {
        for (rises, faults) in [
            ("1100000", "0000000"),
            ("1010101", "0000000"),
            ("1101000000", "0001111000"),
            ("3001001000010", "1111111111000"),
        ] {
            let mut counter = Counter::default();
            let mut at_fault = rises.bytes().zip(0..).map(|(times, now)| {
                counter.rise((times - b'0').into(), Duration::from_millis(4), now);
                u8::from(counter.since.is_some())
            });
            assert_eq!(at_fault.join(""), faults, "{rises}");
        }
    }
}
