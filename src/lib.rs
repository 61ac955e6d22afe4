//! What more than one of linkmap's programs needs. Internal: it offers no API.
#![doc(hidden)]

pub mod atomic_file;
pub mod graph;
pub mod label_file;
pub mod labels;
pub mod mesh;
pub mod pci;
pub mod pick;
pub mod quantity;
pub mod share;
pub mod text;
pub mod topology;
pub mod vendor;

#[cfg(test)]
mod testing;
