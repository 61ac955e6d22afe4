//! Spaces out the attempts at something that keeps failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Doubles its delay after each failure, up to a limit. Each wait is between one and two delays,
/// at random, since every node loses a server at the same moment.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        let builder = builder.with_jitter().without_max_times();
        Self { builder, delays: builder.build() }
    }

    /// Waits until the next attempt is due.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delays.next().unwrap_or_default()).await;
    }

    /// Starts again from the first delay. Call it after a success.
    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

/// The default suits a server across the network.
impl Default for Backoff {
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
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
        for _ in 0..2 {
            for delay in [1, 2, 4].into_iter().chain([8; 100]).map(Duration::from_secs) {
                let start = Instant::now();
                backoff.wait().await;
                assert!((delay..=delay * 2).contains(&start.elapsed()), "{:?}", start.elapsed());
            }
            backoff.reset();
        }
    }
}
