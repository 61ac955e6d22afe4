//! Offers the inventory to Kubernetes, with one module for each API. Each owns its state and its wire types.

pub mod device_plugin;
pub mod kubeshare;
pub mod node;
