//! Hashes text for names that must be short and the same in every release.

use std::hash::Hasher;

pub fn number(text: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(text.as_bytes());
    hasher.finish()
}

/// Returns twelve hex digits that stand for any text.
pub fn short_name(text: &str) -> String {
    format!("{:012x}", number(text) & 0xffff_ffff_ffff)
}
