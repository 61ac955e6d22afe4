//! Reaches the kubelet through its directories and sockets, for both of its APIs.

pub mod directory;
pub mod proto;
pub mod socket;
