//! Holds the front ends: the device plugin API, the writer of the Node, and the client of KubeShare's
//! protocol. Each reads the inventory, and owns its state and its wire types.

pub mod device_plugin;
pub mod kubeshare;
pub mod node;
