//! Reads the descriptions of a node that come as text: xpumanager's metrics, and the files that `--from` names.

pub mod failure;
pub mod file;
pub mod xpum;
