//! What linkmap's programs share. The crate is internal, and promises no API.
//!
//! Start with [`model`] and [`pick`]. To add a source, start with `source`.

#[cfg(feature = "sources")]
pub mod capture;
pub mod config;
pub mod history;
pub mod host;
#[cfg(feature = "sources")]
pub mod input;
pub mod labels;
pub mod model;
pub mod pick;
pub mod report;
#[cfg(feature = "sources")]
pub mod source;
pub mod state;

#[cfg(test)]
mod testing;
