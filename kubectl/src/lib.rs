//! Implements `kubectl linkmap`. The crate is internal, and promises no API.
//!
//! It reaches the cluster only by running kubectl, and so has kubectl's logins, proxies and flags, and no other rights.

mod args;
mod capture;
mod evaluate;
mod kubectl;
mod node_pods;
mod nodes;
mod output;
pub mod simulation;
mod status;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use linkmap::report::printable_lines;

use crate::{
    args::{Args, Command},
    kubectl::Kubectl,
    node_pods::{NodePods, Program},
};

/// Runs the program.
pub fn main() -> ExitCode {
    let Err(error) = run(Args::parse()) else { return ExitCode::SUCCESS };
    output::tell(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn run(Args { command, namespace, kubectl }: Args) -> Result<()> {
    let kubectl = Kubectl::new(kubectl.0);
    let pods_on = |node: &str| NodePods::find(&kubectl, namespace.as_deref(), node);
    let in_plugin =
        |node: &str, words: &[&str]| pods_on(node)?.plugin()?.run(&kubectl, Program::Plugin, words);
    let text = match command {
        Command::Nodes { selector, output } => nodes::run(&kubectl, selector.as_deref(), output)?,
        Command::Status { node, output, svg } => {
            status::run(&kubectl, &pods_on(&node)?, output, svg.as_deref())?
        }
        Command::Cordon { node, card, reason } => {
            let reason = reason.map(|reason| format!("--reason={reason}"));
            let words = ["cordon"].into_iter().chain(reason.as_deref()).chain(["--", &card]);
            in_plugin(&node, &words.collect::<Vec<_>>())?
        }
        Command::Uncordon { node, card } => in_plugin(&node, &["uncordon", "--", &card])?,
        Command::Forget { node, card } => {
            let pods = pods_on(&node)?;
            let container = pods.plugin_or_sidecar()?;
            container.run(&kubectl, container.program, &["forget", "--", &card])?
        }
        Command::Evaluate(evaluate) => evaluate::run(&evaluate)?,
        Command::Capture { node, file } => capture::run(&kubectl, &pods_on(&node)?, file)?,
    };
    linkmap_daemon::process::print(&printable_lines(&text))
}
