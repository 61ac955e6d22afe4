//! Reads the keys of a config's rule into checked types. Each source's own keys are in its folder.

mod allocation;
mod common;
mod keys;
mod pattern;
mod source_info;
mod values;

pub use self::{allocation::*, common::*, keys::*, pattern::*, source_info::*, values::*};
