//! Reads what `xpu-smi` says of Intel's cards.

use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use linkmap::{
    host::{Host, list_directory, sysfs},
    model::{Address, topology::matrix::Matrix},
};
use serde_json::Value;

use super::{
    compare::{Expected, ExpectedCard, Memory},
    tool::{Tools, json},
};

pub const TOOL: &str = "xpu-smi";

pub async fn read(tools: &mut Tools, host: &Host, snapshot: &Path) -> Result<Expected> {
    let version = tools.ask(TOOL, &["-v"], major_version).await.ok();
    let list = tools.ask(TOOL, &["discovery", "-j"], json).await?;
    let listed = list["device_list"].as_array().into_iter().flatten();
    let listed = listed.filter_map(|device| u32::try_from(number(&device["device_id"])?).ok()).collect_vec();
    let (numbers, lanes) = match tools.ask(TOOL, &["topology", "-m"], Matrix::parse).await {
        // On a node without cards it prints no matrix.
        Err(_) if listed.is_empty() => Default::default(),
        matrix => matrix.map(|matrix| (matrix.numbers.clone(), matrix.lanes()))?,
    };

    // The list leaves out virtual functions, which may be all that a virtual machine has.
    let mut cards = Vec::new();
    for number in listed.into_iter().chain(numbers).sorted().dedup() {
        let parse = |text: &str| card(&json(text)?, number, host);
        cards.push(tools.ask(TOOL, &["discovery", "-d", &number.to_string(), "-j"], parse).await?);
    }
    let is_function =
        |address: &String| host.path(&format!("sys/bus/pci/devices/{address}/physfn")).is_symlink();
    let functions = list_directory(host.path("sys/bus/pci/devices"))?.into_iter().filter(is_function);
    let other_addresses = functions.filter_map(|address| address.parse().ok()).collect();

    let links = if lanes.is_empty() && version > Some(1) {
        Err(format!("{TOOL} shows no Xe Links from version 2 on; version 1 does"))
    } else if lanes.is_empty() || snapshot.exists() {
        Ok(lanes.into())
    } else {
        Err(format!(
            "{TOOL} shows {}, but linkmap takes them from {}, which is missing; run `linkmap-sidecar --once` beside xpumanager",
            lanes.len(),
            snapshot.display()
        ))
    };
    Ok(Expected { tool: TOOL, cards, links, other_addresses })
}

fn card(properties: &Value, device_id: u32, host: &Host) -> Result<ExpectedCard> {
    let pci: Address =
        properties["pci_bdf_address"].as_str().context("it has no pci_bdf_address")?.parse()?;
    let node = properties["drm_device"].as_str().filter(|path| !path.is_empty());
    let functions: u32 =
        sysfs::attribute(host.path(&format!("sys/bus/pci/devices/{pci}/sriov_numvfs"))).unwrap_or(0);
    Ok(ExpectedCard {
        number: device_id,
        id: node.and_then(|path| path.strip_prefix("/dev/dri/")).map(String::from),
        pci,
        memory: number(&properties["memory_physical_size_byte"]).map(|bytes| Memory::Physical(bytes >> 20)),
        tiles: number(&properties["number_of_tiles"]).map(|tiles| tiles.max(1)),
        // It names the card node even on a host that has only the render node.
        node: node.filter(|path| host.has(path)).map(String::from),
        left_out: (functions > 0).then_some("its virtual functions are offered in its place"),
    })
}

/// Reads the first of the versions that the tool prints, which is its own.
fn major_version(text: &str) -> Result<u32> {
    let version = text.split_once("Version:").and_then(|(_, rest)| rest.trim_start().split('.').next());
    Ok(version.context("it has no version")?.trim_start_matches('v').parse()?)
}

/// Reads a number, which some versions print as a string.
fn number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}
