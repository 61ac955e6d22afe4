//! What more than one of linkmap's programs needs. Internal: it offers no API.
#![doc(hidden)]

pub mod graph;
pub mod labels;
pub mod mesh;
pub mod pci;
pub mod publish;
pub mod text;
pub mod topology;

#[cfg(test)]
mod testing;
