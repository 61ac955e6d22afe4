//! Lets tests shorten the plugin's long waits.

use std::{num::NonZeroU32, time::Duration};

/// Runs a number of times as fast as real time.
#[derive(Clone, Copy, Debug)]
pub struct Clock(pub NonZeroU32);

impl Clock {
    /// Returns how long a wait really takes.
    pub fn real(self, wait: Duration) -> Duration {
        wait / self.0.get()
    }
}
