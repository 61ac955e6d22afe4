//! Runs kubectl, and tells its failures apart.

use std::{
    ffi::OsString,
    io::{BufRead, BufReader, Read},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, de::DeserializeOwned};

use crate::output::tell;

/// A list of 5,000 nodes takes about a tenth of this.
const MAX_OUTPUT: u64 = 1 << 30;

/// Stands for kubectl with the user's flags.
pub struct Kubectl {
    flags: Vec<OsString>,
}

/// Says why kubectl has failed.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    /// The program that `exec` ran has failed.
    #[error("{message}")]
    Program { code: i32, message: String },
    #[error("{0}")]
    Other(String),
}

/// The objects that the API server has listed.
#[derive(Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
}

/// One line that a program of ours logs under `--log-format=json`.
#[derive(Deserialize)]
struct Logged {
    level: String,
    message: String,
}

impl Kubectl {
    pub fn new(flags: Vec<OsString>) -> Self {
        Self { flags }
    }

    /// Reads a path of the API. kubectl passes it through, which is many times as fast as its own printers are.
    pub fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<T> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        // The user's kuberc may set an output format, which does not go with --raw.
        let json = self.run(&["get", "--output=", &format!("--raw={path}?{query}")])?;
        serde_json::from_str(&json).with_context(|| format!("cannot read the API server's answer for {path}"))
    }

    /// Runs kubectl, and returns its output. What else it says, such as the address of a login page, is passed on.
    pub fn run(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new("kubectl");
        command
            .args(&self.flags)
            .args(args)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run kubectl; put it on the PATH")?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).context("kubectl has no output")?;
        let reader = thread::spawn(move || {
            let mut output = Vec::new();
            stdout.take(MAX_OUTPUT).read_to_end(&mut output).map(|_| output)
        });
        let mut errors = Vec::new();
        for line in BufReader::new(stderr).split(b'\n') {
            errors.extend(keep_if_error(&String::from_utf8_lossy(&line?)));
        }
        let output = reader.join().map_err(|_| anyhow!("cannot read kubectl's output"))??;
        if !child.wait()?.success() {
            return Err(Failure::of(errors).into());
        }
        errors.iter().for_each(|line| tell(line));
        Ok(String::from_utf8(output).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }
}

/// Returns a line of kubectl's standard error if it may explain a failure, and else shows it at once.
fn keep_if_error(line: &str) -> Option<String> {
    let starts =
        ["Error from server", "error: ", "command terminated", "Unable to connect", "The connection to"];
    match serde_json::from_str(line) {
        Ok(Logged { level, message }) if level == "ERROR" => return Some(message),
        Ok(Logged { message, .. }) => tell(&format!("warning: {message}")),
        Err(_) if starts.iter().any(|start| line.starts_with(start)) => return Some(line.into()),
        // This is the rest of what a program says of a command that it lacks.
        Err(_)
            if ["", "Usage:", "tip:", "For"]
                .contains(&line.split_whitespace().next().unwrap_or_default()) => {}
        Err(_) => tell(line),
    }
    None
}

impl Failure {
    fn of(mut lines: Vec<String>) -> Self {
        let last = lines.pop().unwrap_or_else(|| "kubectl has failed".into());
        let code = last.strip_prefix("command terminated with exit code ").and_then(|code| code.parse().ok());
        if let Some(code) = code {
            let message = Some(lines.join("; ")).filter(|message| !message.is_empty());
            Self::Program { code, message: message.unwrap_or(last) }
        } else if let Some(cause) = last.strip_prefix("Error from server (Forbidden): ") {
            Self::Forbidden(cause.into())
        } else if let Some(cause) = last.strip_prefix("Error from server (NotFound): ") {
            Self::NotFound(cause.into())
        } else {
            Self::Other(last.trim_start_matches("error: ").into())
        }
    }
}

/// Adds the remedy to the failure of a request that needs this `right`.
pub fn with_remedy(error: anyhow::Error, right: &str) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Failure::Forbidden(cause)) => {
            anyhow!("{cause}\nAsk your cluster's administrator for the right to {right}.")
        }
        Some(Failure::Other(cause)) if !cause.starts_with("Error from server (BadRequest)") => {
            anyhow!("{cause}\nCheck that `kubectl get nodes` works with the same flags.")
        }
        _ => error,
    }
}
