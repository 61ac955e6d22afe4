//! Implements the subcommands. Only `cordon` changes anything.

pub mod check;
pub mod cordon;
mod dry_run;
pub mod pick;
pub mod status;
pub mod verify;
