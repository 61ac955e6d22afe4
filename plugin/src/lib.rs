//! Implements a Kubernetes device plugin and DRA driver that hands out the best-linked devices, whole or shared.
//! The crate is internal, and promises no API.
//!
//! The [`inventory`] finds the devices, the [`frontend`]s offer them to Kubernetes, and [`prepare`]
//! works out what a container gets. `serve` connects them.

pub mod api_server;
pub mod args;
mod commands;
pub mod config;
pub mod frontend;
mod hash;
pub mod inventory;
pub mod node_status;
pub mod pods;
pub mod prepare;
mod serve;
mod status;
#[cfg(test)]
mod testing;

use futures::FutureExt;
use linkmap_daemon::{flags, log, process};

use crate::args::Args;

/// Runs the program.
pub fn main() -> std::process::ExitCode {
    let args: Args = flags::parse();
    log::init(args.common.log_format, args.common.verbosity);
    let args = args.uses_service_flags().then(flags::parse_after_service_flags).flatten().unwrap_or(args);
    process::run(async {
        match &args.command {
            // Behind a trait object, the commands' code stays out of the service's memory.
            Some(command) => commands::run(&args, command).boxed_local().await,
            None => serve::run(&args).await,
        }
    })
}
