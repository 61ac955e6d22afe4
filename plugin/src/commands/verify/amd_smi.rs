//! Reads what `amd-smi` says of AMD's cards, from ROCm 6.1.2 on.

use anyhow::{Context, Result};
use itertools::Itertools;
use linkmap::{host::Host, model::Address, source::amd};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    compare::{Expected, ExpectedCard, Lanes, Memory},
    tool::{self, Tools},
};

pub const TOOL: &str = "amd-smi";
/// This is the weight of one hop over xGMI. The tool's own count of hops is 1 for any two cards of a hive.
const DIRECT: u64 = 15;

/// A card or a partition in `list`. The tool prints `"N/A"` for any value that it lacks.
#[derive(Deserialize)]
struct Listed {
    gpu: u32,
    /// For a partition, its index takes the function's place.
    bdf: Address,
    #[serde(default)]
    partition_id: Value,
    #[serde(default)]
    render: Value,
}

#[derive(Deserialize)]
struct Static {
    gpu: u32,
    vram: Value,
}

#[derive(Deserialize)]
struct Row {
    gpu: u32,
    links: Vec<Cell>,
}

#[derive(Deserialize)]
struct Cell {
    gpu: u32,
    link_type: String,
    weight: Value,
    /// Gives the speeds of one link and of all together, as in `50000-200000`.
    bandwidth: Value,
}

pub async fn read(tools: &mut Tools, host: &Host) -> Result<Expected> {
    // Only a capture needs the version.
    drop(tools.ask(TOOL, &["version"], |_| Ok(())).await);
    // The flag for the device nodes came with ROCm 6.4.
    let listed = match tools.ask(TOOL, &["list", "-e", "--json"], entries::<Listed>).await {
        Err(_) => tools.ask(TOOL, &["list", "--json"], entries).await,
        listed => listed,
    };
    let sizes = tools.ask(TOOL, &["static", "--vram", "--json"], entries::<Static>).await;
    let rows = tools.ask(TOOL, &["topology", "--json"], entries::<Row>).await;
    let (listed, sizes) = (listed?, sizes?);

    let firsts = listed.iter().filter(|gpu| !is_later_partition(gpu, &listed));
    let cards = firsts.map(|gpu| card(gpu, &listed, &sizes, host)).collect_vec();
    let has_pair = cards.iter().filter(|card| card.left_out.is_none()).count() > 1;
    let lanes = if has_pair { lanes(&rows?) } else { Lanes::default() };
    Ok(Expected { tool: TOOL, cards, links: Ok(lanes), other_addresses: Vec::new() })
}

/// Reads a list with an entry for each card. Warnings may come before it, and from ROCm 7 it may be wrapped.
fn entries<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    let lines = text.lines().skip_while(|line| !line.starts_with(['[', '{'])).join("\n");
    let mut reply = tool::json(Some(&lines).filter(|lines| !lines.is_empty()).context("it has no JSON")?)?;
    Ok(serde_json::from_value(reply.get_mut("gpu_data").map(Value::take).unwrap_or(reply))?)
}

fn shares_slot(a: &Listed, b: &Listed) -> bool {
    Address { function: 0, ..a.bdf } == Address { function: 0, ..b.bdf }
}

fn is_later_partition(gpu: &Listed, all: &[Listed]) -> bool {
    let has_earlier = all.iter().any(|other| other.gpu < gpu.gpu && shares_slot(gpu, other));
    has_earlier && gpu.partition_id.as_u64() != Some(0)
}

fn card(gpu: &Listed, all: &[Listed], sizes: &[Static], host: &Host) -> ExpectedCard {
    let is_partitioned = all.iter().any(|other| shares_slot(gpu, other) && is_later_partition(other, all));
    let size = sizes.iter().find(|entry| entry.gpu == gpu.gpu);
    // The tool's MB are MiB.
    let mib = size.and_then(|entry| entry.vram["size"]["value"].as_u64()).filter(|&mib| mib > 0);
    let render = gpu.render.as_str().filter(|name| name.starts_with("renderD"));
    ExpectedCard {
        number: gpu.gpu,
        id: Some(gpu.bdf.into()),
        pci: gpu.bdf,
        memory: if amd::has_carve_out(host, gpu.bdf) {
            Some(Memory::CarveOut)
        } else {
            mib.map(Memory::Exact)
        },
        tiles: None,
        node: render.map(|name| format!("/dev/dri/{name}")),
        left_out: is_partitioned.then_some("it is partitioned"),
    }
}

fn lanes(rows: &[Row]) -> Lanes {
    let cells = rows.iter().flat_map(|row| row.links.iter().map(move |cell| (row.gpu, cell)));
    let direct = cells.filter(|(_, cell)| cell.link_type == "XGMI" && cell.weight == DIRECT);
    // Some drivers give `0-0` for a direct link.
    let count = |cell: &Cell| {
        let (one, all) = cell.bandwidth.as_str()?.split_once('-')?;
        all.parse::<u32>().ok()?.checked_div(one.parse().ok()?)
    };
    Lanes(direct.map(|(from, cell)| ((from.min(cell.gpu), from.max(cell.gpu)), count(cell))).collect())
}
