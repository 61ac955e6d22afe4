//! Runs the vendors' tools.

use std::{collections::BTreeMap, io::ErrorKind, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::Value;
use tokio::{process::Command, time::timeout};

const DEADLINE: Duration = Duration::from_secs(120);
const MAX_LINES_OF_ERROR: usize = 4;

/// Says that a tool is not on the PATH.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not on the PATH")]
pub struct NotInstalled(&'static str);

/// Runs tools, and keeps what they print.
#[derive(Default)]
pub struct Tools {
    /// Maps each command to its standard output and its standard error.
    pub printed: BTreeMap<String, [String; 2]>,
}

impl Tools {
    /// Runs the tool, and reads what it prints with `parse`. Every error names the command.
    pub async fn ask<T>(
        &mut self,
        tool: &'static str,
        args: &[&str],
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let command = format!("{tool} {}", args.join(" "));
        let running = Command::new(tool).args(args).stdin(Stdio::null()).kill_on_drop(true).output();
        let ended = timeout(DEADLINE, running).await.ok();
        let output = match ended
            .with_context(|| format!("`{command}` did not end within {} s", DEADLINE.as_secs()))?
        {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(NotInstalled(tool).into()),
            output => output.with_context(|| format!("cannot run `{command}`"))?,
        };
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        self.printed.insert(command.clone(), [stdout.to_string(), stderr.to_string()]);
        // The tools print most of their errors to standard output.
        let said = stderr.lines().chain(stdout.lines()).map(str::trim).filter(|line| !line.is_empty());
        ensure!(
            output.status.success(),
            "`{command}` failed ({}): {}",
            output.status,
            said.take(MAX_LINES_OF_ERROR).join(" ")
        );
        parse(&stdout).with_context(|| format!("cannot read what `{command}` prints"))
    }
}

/// Reads a tool's JSON, which may report an error whatever the exit code is.
pub fn json(text: &str) -> Result<Value> {
    let reply: Value = serde_json::from_str(text)?;
    if let Some(error) = reply.get("error") {
        bail!("it reports the error {error}");
    }
    Ok(reply)
}
