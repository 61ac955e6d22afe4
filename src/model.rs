//! Models devices, their links, and the resources that they are offered as. No I/O.

mod allocation;
mod device;
mod edits;
mod graph;
mod pci;
pub mod quantity;
mod rdma;
mod resource;
mod source_info;
pub mod topology;

pub use self::{
    allocation::*, device::*, edits::*, graph::*, pci::*, rdma::*, resource::*, source_info::*, topology::*,
};
