//! Holds what linkmap's programs share: the model of devices and links, the picker, the labels, and
//! the sources that find devices. The crate is internal, and promises no API.
//!
//! Start with [`topology`] and [`pick`]. To add a source, start with `scan`.

pub mod atomic_file;
pub mod card_filter;
pub mod device;
pub mod device_node;
#[cfg(feature = "sources")]
mod driver;
pub mod edits;
pub mod graph;
pub mod history;
pub mod host;
pub mod label_file;
pub mod labels;
pub mod mesh;
pub mod path_watch;
pub mod pci;
pub mod pick;
pub mod quantity;
pub mod resource;
pub mod scan;
pub mod settings;
pub mod share;
#[cfg(feature = "sources")]
pub mod source;
pub mod sriov;
pub mod state_file;
pub mod text;
pub mod topology;

#[cfg(test)]
mod testing;
