//! A Kubernetes device plugin that hands out the best-linked devices, whole or shared.
#![doc(hidden)]

mod args;
mod cluster;
mod commands;
pub mod config;
mod grant;
mod host;
pub mod kubelet;
mod limit;
mod plan;
pub mod resource;
mod shared;
pub mod source;
mod status;
mod supervisor;
mod time_shares;
mod worker;

use linkmap_daemon::{flags, log};

use crate::args::{Args, Command};

pub fn main() -> std::process::ExitCode {
    let args: Args = flags::parse();
    log::init(args.common.log_format, args.common.verbosity);
    linkmap_daemon::process::run(async {
        match &args.command {
            Some(Command::Check { json }) => commands::check::run(&args, *json).await,
            Some(Command::Pick(pick)) => commands::pick::run(pick),
            Some(Command::Verify { json }) => commands::verify::run(&args, *json).await,
            None => supervisor::run(&args).await,
        }
    })
}
