//! Reads and writes the text of one record, with its version and its lifetime.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{host::text, model::Access};

pub const VERSION: u64 = 1;
/// A container sees the host's.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// This stands for the boot id in a capture.
const CAPTURED: &str = "captured";
/// What a node has takes a few kilobytes, and parsing takes many times the size of the text.
const MAX_BYTES: usize = 4 << 20;

/// Marks a type that is stored as one JSON file.
pub trait Record: Serialize + DeserializeOwned + Clone + PartialEq + Send + Sync + 'static {
    const LIFETIME: Lifetime;
    /// Tells the operator what follows if a file cannot be read.
    const IF_UNREADABLE: &str;
    /// Tells the operator what follows if a file cannot be written.
    const IF_UNWRITTEN: &str;
}

/// Says for how long a record is valid.
#[derive(PartialEq)]
pub enum Lifetime {
    /// The store wraps the record in a version and the node's boot id.
    Boot,
    /// The record is the whole file, and must have the key `version` itself.
    Forever,
}

/// Says what a file turned out to hold.
pub enum Found<T> {
    Record(T),
    Nothing,
    EarlierBoot,
    /// Only another release of linkmap can read the file.
    OtherVersion(u64),
}

#[derive(Deserialize)]
struct Header {
    version: u64,
    boot_id: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct OfOneBoot<T> {
    version: u64,
    boot_id: String,
    state: T,
}

pub fn load<T: Record>(path: &Path, access: Access) -> Result<Found<T>> {
    if matches!(path.try_exists(), Ok(false)) {
        return Ok(Found::Nothing);
    }
    let text = text::read(path)?;
    let parse = || {
        ensure!(text.len() <= MAX_BYTES || T::LIFETIME == Lifetime::Forever, "it is over the limit of 4 MiB");
        let header: Header = serde_json::from_str(&text)?;
        Ok(match T::LIFETIME {
            Lifetime::Boot if !is_of_this_boot(&header.boot_id.context("it has no boot id")?, access)? => {
                Found::EarlierBoot
            }
            _ if header.version != VERSION => Found::OtherVersion(header.version),
            Lifetime::Boot => Found::Record(serde_json::from_str::<OfOneBoot<T>>(&text)?.state),
            Lifetime::Forever => Found::Record(serde_json::from_str(&text)?),
        })
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

pub fn to_text<T: Record>(state: &T) -> Result<String> {
    let json = match T::LIFETIME {
        Lifetime::Boot => serde_json::to_string(&OfOneBoot { version: VERSION, boot_id: boot_id()?, state })?,
        Lifetime::Forever => serde_json::to_string(state)?,
    };
    Ok(json + "\n")
}

/// Changes the text of a record of this boot, so that a replay on another machine takes it as valid.
pub fn for_capture(text: &str) -> Result<String> {
    Ok(text.replace(&boot_id()?, CAPTURED))
}

/// A program that hands out devices never takes a captured record as its node's.
fn is_of_this_boot(id: &str, access: Access) -> Result<bool> {
    Ok(id == CAPTURED && access == Access::ReadOnly || id == boot_id()?)
}

fn boot_id() -> Result<String> {
    Ok(text::read(BOOT_ID.as_ref())?.trim().to_owned())
}
