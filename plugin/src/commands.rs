//! Implements the subcommands. Only `cordon`, `uncordon`, `forget` and `clean-up` change anything.

mod capture;
mod check;
mod clean_up;
mod cordon;
mod dry_run;
mod pick;
mod status;
mod test_release;
mod verify;

use anyhow::Result;
use linkmap_daemon::process::print;

use crate::args::{Args, Command};

pub async fn run(args: &Args, command: &Command) -> Result<()> {
    match command {
        Command::Check { from, json } => check::run(args, from.as_deref(), *json).await,
        Command::Capture(capture) => capture::run(args, capture).await,
        Command::Status { json } => status::run(args, *json).await,
        Command::Cordon { id, reason } => cordon::cordon(args, id, reason.as_deref()).await,
        Command::Uncordon { id } => cordon::uncordon(args, id).await,
        Command::Pick(pick) => pick::run(args, pick).await,
        Command::Verify { json } => verify::run(args, *json).await,
        Command::CleanUp => clean_up::run(args).await,
        Command::TestRelease(release) => test_release::run(release).await,
        Command::Forget { card } => print(&linkmap::history::forget(&args.features_dir, card)?),
    }
}
