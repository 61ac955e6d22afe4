//! Logs and spaces out the attempts at something that keeps failing.

use std::{collections::BTreeSet, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const MAX_CAUSES: usize = 32;

/// Logs each cause of a failure once, and then the recovery. Its delay doubles after each wait, up to a limit.
pub struct Retry {
    causes: BTreeSet<String>,
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Retry {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        let builder = builder.with_jitter().without_max_times();
        Self { causes: BTreeSet::new(), builder, delays: builder.build() }
    }

    pub fn failed(&mut self, message: String) {
        self.failed_with(&message, &message);
    }

    /// Logs `message` unless `cause` has been logged, for messages whose details vary while their cause does not.
    pub fn failed_with(&mut self, cause: &str, message: &str) {
        if self.causes.len() < MAX_CAUSES && self.causes.insert(cause.to_owned()) {
            tracing::warn!("{message}");
        }
    }

    /// Logs the recovery, and starts again from the first delay.
    pub fn succeeded(&mut self, message: &str) {
        self.log_recovery(message);
        self.reset_delay();
    }

    /// Logs `message` if there has been a failure. A connection counts as a success only once it has lasted.
    pub fn log_recovery(&mut self, message: &str) {
        if !std::mem::take(&mut self.causes).is_empty() {
            tracing::info!("{message}");
        }
    }

    /// Waits between one and two delays, at random, since every node loses a server at the same moment.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delays.next().unwrap_or_default()).await;
    }

    pub fn reset_delay(&mut self) {
        self.delays = self.builder.build();
    }
}

/// The default suits a server across the network.
impl Default for Retry {
    fn default() -> Self {
        Self::new(Duration::from_millis(200), Duration::from_secs(3))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn waits_double_up_to_the_limit_and_start_again_after_a_reset() {
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(8));
        for _ in 0..2 {
            for delay in [1, 2, 4].into_iter().chain([8; 100]).map(Duration::from_secs) {
                let start = Instant::now();
                retry.wait().await;
                assert!((delay..=delay * 2).contains(&start.elapsed()), "{:?}", start.elapsed());
            }
            retry.reset_delay();
        }
    }
}
