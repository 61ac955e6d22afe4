//! Runs a vendor's tool.

use std::{io::ErrorKind, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tokio::{process::Command, time::timeout};

const DEADLINE: Duration = Duration::from_secs(120);
const MAX_LINES_OF_ERROR: usize = 4;

/// Says that a tool is not on the PATH.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not on the PATH")]
pub struct NotInstalled(&'static str);

/// Runs the tool, and reads what it prints with `parse`. Every error names the command.
pub async fn ask<T>(tool: &'static str, args: &[&str], parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let command = format!("`{tool} {}`", args.join(" "));
    let running = Command::new(tool).args(args).stdin(Stdio::null()).kill_on_drop(true).output();
    let ended = timeout(DEADLINE, running).await;
    let output =
        match ended.ok().with_context(|| format!("{command} did not end within {} s", DEADLINE.as_secs()))? {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(NotInstalled(tool).into()),
            output => output.with_context(|| format!("cannot run {command}"))?,
        };
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    // Both tools print their errors to standard output.
    let said = stderr.lines().chain(stdout.lines()).map(str::trim).filter(|line| !line.is_empty());
    ensure!(
        output.status.success(),
        "{command} failed ({}): {}",
        output.status,
        said.take(MAX_LINES_OF_ERROR).join(" ")
    );
    parse(&stdout).with_context(|| format!("cannot read what {command} prints"))
}
