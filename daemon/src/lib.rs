//! What all of linkmap's programs do the same way: flags, logs, signals, retries and health
//! endpoints. The crate is internal, and promises no API.

pub mod flags;
pub mod log;
pub mod process;
pub mod retry;
pub mod status;
