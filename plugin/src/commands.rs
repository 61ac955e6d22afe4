//! Implements the subcommands, which explain and change nothing.

pub mod check;
pub mod pick;
pub mod verify;
