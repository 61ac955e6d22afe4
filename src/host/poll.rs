//! Lets all of a program's polls wake it at the same moments. At rest, waking costs more than the polls do.

use std::{sync::LazyLock, time::Duration};

use tokio::time::{Instant, sleep_until};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Waits until the next whole multiple of `period`, which is at most that long.
pub async fn next_poll(period: Duration) {
    let (start, now) = (*START, Instant::now());
    let past = now.duration_since(start).as_nanos().checked_rem(period.as_nanos()).unwrap_or(0);
    sleep_until(now + period - Duration::from_nanos(past as u64)).await;
}
