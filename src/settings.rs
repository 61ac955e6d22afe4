//! Reads the keys of a config's rule into checked types. Each source's own keys are in its folder.

pub mod allocation;
pub mod common;
pub mod keys;
pub mod source_info;
pub mod values;
