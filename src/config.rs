//! Reads the keys of a config's rule into checked types. Each source's own keys are in its folder.

mod allocation;
mod card_filter;
mod common;
mod keys;
mod pattern;
mod values;

pub use self::{allocation::MAX_REPLICAS, card_filter::*, common::*, keys::*, pattern::*, values::*};
