//! Implements a Kubernetes device plugin and DRA driver that hands out the best-linked devices, whole or shared.
//! The crate is internal, and promises no API.
//!
//! The [`inventory`] finds the devices, the [`frontend`]s offer them to Kubernetes, and [`prepare`]
//! works out what a container gets. `serve` connects them.

pub mod api_server;
pub mod args;
pub mod commands;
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

use linkmap_daemon::{flags, log, process};

use crate::args::{Args, Command};

/// Runs the program.
pub fn main() -> std::process::ExitCode {
    let args: Args = flags::parse();
    log::init(args.common.log_format, args.common.verbosity);
    let args = args.uses_service_flags().then(flags::parse_after_service_flags).flatten().unwrap_or(args);
    process::run(async {
        match &args.command {
            Some(Command::Check { json }) => commands::check::run(&args, *json).await,
            Some(Command::Status { json }) => commands::status::run(&args, *json).await,
            Some(Command::Cordon { id, reason }) => {
                commands::cordon::cordon(&args, id, reason.as_deref()).await
            }
            Some(Command::Uncordon { id }) => commands::cordon::uncordon(&args, id).await,
            Some(Command::Pick(pick)) => commands::pick::run(&args, pick).await,
            Some(Command::Verify { json }) => commands::verify::run(&args, *json).await,
            Some(Command::Forget { card }) => {
                process::print(&linkmap::history::forget(&args.features_dir, card)?)
            }
            None => serve::run(&args).await,
        }
    })
}
