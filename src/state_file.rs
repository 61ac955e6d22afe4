//! Stores what a program must still know after a restart, but not after a reboot.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::host::{atomic_file, text};

const VERSION: u64 = 1;
/// A container sees the host's.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// What a node has takes a few kilobytes, and parsing takes many times the size of the text.
const MAX_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Document<T> {
    version: u64,
    boot_id: String,
    state: T,
}

/// Reads the state, unless the file is missing or was written before the last boot.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    if !path.exists() {
        return Ok(None);
    }
    let (text, boot_id) = (text::read(path)?, boot_id()?);
    let parse = || {
        ensure!(text.len() <= MAX_BYTES, "it is over the limit of 4 MiB");
        let file: Document<&RawValue> = serde_json::from_str(&text)?;
        if file.boot_id != boot_id {
            return Ok(None);
        }
        ensure!(file.version == VERSION, "it has version {}, and this program reads {VERSION}", file.version);
        Ok(Some(serde_json::from_str(file.state.get())?))
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces the file in one step.
pub fn save(path: &Path, state: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string(&Document { version: VERSION, boot_id: boot_id()?, state })? + "\n";
    atomic_file::replace(path, atomic_file::directory_of(path), text.as_bytes())
}

fn boot_id() -> Result<String> {
    Ok(text::read(BOOT_ID.as_ref())?.trim().to_owned())
}
