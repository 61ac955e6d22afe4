//! Reads generic-device-plugin's config file, which has a top-level `devices`.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use super::groups::{Groups, config};
use crate::config::ResourceName;

/// Before its version 0.2.0, the default was squat.ai.
const DEFAULT_DOMAIN: &str = "devic.es";
/// Each resource takes a socket and two connections.
const MAX_DEVICES: usize = 256;
const MAX_WARNINGS: usize = 20;

#[derive(Deserialize)]
struct File {
    #[serde(alias = "device")]
    devices: Vec<Value>,
    domain: Option<String>,
}

#[derive(Deserialize)]
struct Device {
    name: String,
    groups: Option<Vec<Value>>,
}

/// Says whether a config is meant to be generic-device-plugin's, valid or not.
pub fn is_generic(document: &Value) -> bool {
    let has = |name: &str| {
        document.as_object().is_some_and(|keys| keys.keys().any(|key| key.eq_ignore_ascii_case(name)))
    };
    (has("devices") || has("device")) && !has("resources")
}

/// Returns the groups of each resource. Like that plugin it ignores a key that it does not know, but with a warning.
pub fn read(document: &Value) -> Result<Vec<Groups>> {
    let mut unknown = Vec::new();
    let File { devices, domain } = config::keys_of(document, &mut unknown)?;
    let domain = domain.as_deref().unwrap_or(DEFAULT_DOMAIN);
    let read = |(index, device)| read_device(device, domain).with_context(|| format!("devices[{index}]"));
    ensure!(devices.len() <= MAX_DEVICES, "`devices` is over the limit of {MAX_DEVICES} entries");
    let mut all: Vec<_> = devices.iter().enumerate().map(read).try_collect()?;
    let repeated = all.iter().map(|groups| groups.name.as_str()).duplicates().join(", ");
    ensure!(repeated.is_empty(), "several devices have the name {repeated}; put their groups into one");
    let top_level = ignored(unknown).map(|warning| format!("at the top of the file, the {warning}"));
    all.first_mut().context("`devices` lists none")?.warnings.extend(top_level);
    Ok(all)
}

fn read_device(device: &Value, domain: &str) -> Result<Groups> {
    let mut unknown = Vec::new();
    let Device { name, groups } = config::keys_of(device, &mut unknown)?;
    let name = ResourceName::try_from(format!("{domain}/{}", name.trim()))?;
    let groups = config::read(&groups.unwrap_or_default(), &mut unknown)?;
    Ok(Groups { name, groups, warnings: ignored(unknown).collect() })
}

fn ignored(unknown: Vec<String>) -> impl Iterator<Item = String> {
    unknown.into_iter().take(MAX_WARNINGS).map(|key| format!("{key} is ignored"))
}
