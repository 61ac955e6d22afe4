//! Words the facts that both the table and the picture show.

use linkmap::model::DeviceInfo;

/// Names what is wrong with a device, if anything.
pub fn state(device: &DeviceInfo) -> Option<&'static str> {
    if device.healthy { device.degraded.then_some("degraded") } else { Some("unhealthy") }
}

/// Replaces the characters that a terminal would obey, or that XML would refuse.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}
