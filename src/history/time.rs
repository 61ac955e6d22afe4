//! Tells the time since the boot, and words it for people.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// Counts milliseconds since the boot, which no change to the clock affects.
pub type BootTime = u64;

pub fn boot_time() -> BootTime {
    uptime().as_millis() as u64
}

fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// Returns when the node booted, by the clock as it is set now.
pub fn booted_at() -> SystemTime {
    // A pause between reading the two clocks makes the result too late, and would change the text of a reason.
    let estimate = |_| {
        let uptime = uptime();
        SystemTime::now().checked_sub(uptime)
    };
    (0..3).filter_map(estimate).min().unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH)
}

/// Adds to the cause of a fault when that was first seen, if this is known.
pub fn dated(cause: &str, since: Option<BootTime>) -> String {
    // A time from a damaged file must not be one that cannot be printed.
    match since.map(|time| booted_at() + Duration::from_millis(time.min(boot_time()))) {
        Some(time) => format!("{cause} (since {})", humantime::format_rfc3339_seconds(time)),
        None => cause.into(),
    }
}
