//! Turns a node's accelerator links into Node Feature Discovery labels.

mod args;
mod failure;
mod http;
mod probe;
mod reading;
mod service;
mod show;
mod source;
mod status;
mod tls;
mod xe_links;
mod xpum;

use std::process::ExitCode;

use linkmap_daemon::{flags, log};

use crate::args::{Args, Command};

fn main() -> ExitCode {
    let args: Args = flags::parse();
    log::init(args.common.log_format, args.common.verbosity);
    linkmap_daemon::process::run(async {
        match &args.command {
            Some(Command::Show(show)) => show::run(&args, show).await,
            None => service::run(&args).await,
        }
    })
}
