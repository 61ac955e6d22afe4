//! Implements a Kubernetes device plugin and DRA driver that hands out the best-linked devices, whole or shared.
//! The crate is internal, and promises no API.
//!
//! The [`inventory`] finds the devices, [`holders`] knows who has them, and the `supervisor` decides from both what is
//! advertised. The front ends ([`device_plugin`], [`dra`], `node_annotation` and `time_shares`) offer that,
//! [`prepare`] works out what a container gets, and `report` tells people and the scheduler. `serve` connects them.

pub mod api_server;
pub mod args;
mod clock;
mod commands;
pub mod config;
pub mod device_plugin;
pub mod dra;
mod hash;
pub mod holders;
pub mod inventory;
pub mod kubelet;
mod node_annotation;
pub mod pods;
pub mod prepare;
mod report;
mod serve;
mod supervisor;
#[cfg(test)]
mod testing;
mod time_shares;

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
