//! Turns a node's accelerator links into Node Feature Discovery labels. The crate is internal, and
//! promises no API.

pub mod args;
mod capture;
mod http;
mod pcie_metrics;
mod peers;
mod reader;
mod reading;
mod scan_thread;
mod service;
mod show;
mod status;
mod tls;
mod xe_links;

use std::process::ExitCode;

use linkmap_daemon::{flags, log};

use crate::args::{Args, Command};

/// Runs the program.
pub fn main() -> ExitCode {
    let args: Args = flags::parse();
    log::init(args.common.log_format, args.common.verbosity);
    let args = args.uses_service_flags().then(flags::parse_after_service_flags).flatten().unwrap_or(args);
    linkmap_daemon::process::run(async {
        match &args.command {
            Some(Command::Show { svg, json }) => {
                show::run(&capture::replay(&args)?, svg.as_deref(), *json).await
            }
            Some(Command::Capture) => capture::run(&args).await,
            Some(Command::Forget { card }) => {
                linkmap_daemon::process::print(&linkmap::history::forget(args.features_dir(), card)?)
            }
            None => service::run(&args).await,
        }
    })
}
