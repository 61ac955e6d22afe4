//! Words what a set of devices has.

pub fn count_lanes(lanes: u64) -> String {
    format!("{lanes} lane{}", if lanes == 1 { "" } else { "s" })
}
