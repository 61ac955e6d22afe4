//! Reads the facts and the error counts of one card from its PCI directory.

use std::{collections::HashMap, io, ops::Range, path::Path, str::FromStr};

use anyhow::{Context, Error, anyhow, ensure};

use super::kfd::Kfd;
use crate::{
    history::Finding,
    host::{pcie, sysfs::attribute, text},
    model::Address,
    source::{
        prelude::*,
        tracker::{Checks, RawDevice},
    },
};

/// Names the fact that holds the PCI device id, in four hex digits.
pub const DEVICE_ID: &str = "device-id";
/// Names the fact that holds the number of the card's primary node. Its `node_number` is that of the render node.
pub const PRIMARY_NODE: &str = "primary-node";
/// Maps PCI device ids to models, since virtual functions, APUs and older cards have no `product_name`.
const MODELS: [(&str, &str); 20] = [
    ("66a1", "MI60 / MI50"),
    ("738c", "MI100"),
    ("7408", "MI250X"),
    ("740c", "MI250X / MI250"),
    ("740f", "MI210"),
    ("74a0", "MI300A"),
    ("74a1", "MI300X"),
    ("74a2", "MI308X"),
    ("74a5", "MI325X"),
    ("74a8", "MI308X HF"),
    ("74a9", "MI300X HF"),
    ("74b5", "MI300X VF"),
    ("74b6", "MI308X"),
    ("74b9", "MI325X VF"),
    ("74bc", "MI308X HF VF"),
    ("74bd", "MI300X HF"),
    ("75a0", "MI350X"),
    ("75a3", "MI355X"),
    ("75b0", "MI350X VF"),
    ("75b3", "MI355X VF"),
];
/// AMD numbers its discrete cards within this range of PCI device ids, and its APUs outside it. The MI300A is inside,
/// and has no carve-out.
const DISCRETE: Range<u16> = 0x6000..0x8000;
/// The kernel gives no attribute more than a page.
const MAX_BYTES: usize = 4096;

/// Describes the card. It fails if a container could not use it, and adds lesser faults of its files to `problems`.
pub fn describe(
    directory: &Path,
    address: Address,
    kfd: &Kfd,
    problems: &mut Vec<Error>,
) -> Result<RawDevice> {
    let first_node = |prefix| anyhow::Ok(list_numbered(directory.join("drm"), prefix)?.into_iter().min());
    let render = first_node("renderD")?.context("its drm directory has no render node")?;
    let primary = first_node("card")?;

    let device_id = keep(problems, device_id(directory)).flatten();
    let model = keep(problems, read_line::<String>(directory, "product_name")).flatten();
    let bytes = keep(problems, memory_bytes(directory, device_id));
    let by_kfd = || kfd.memory_mib(kfd.only_node(address, render)?);
    let numa = keep(problems, read_as(directory, "numa_node", |text| text.parse::<i32>().ok())).flatten();
    let info = DeviceInfo {
        model: model.filter(|name| !name.is_empty()),
        pci: Some(address),
        numa: numa.and_then(|node| node.try_into().ok()),
        memory_mib: bytes
            .and_then(|bytes| bytes.map(|bytes| bytes >> 20).filter(|&mib| mib > 0).or_else(by_kfd)),
        ..DeviceInfo::new(address)
    };
    let mut facts = vec![(PRIMARY_NODE, primary.map(|number| number.to_string()))];
    facts.extend(device_id.map(|id| (DEVICE_ID, Some(format!("{id:04x}")))));
    Ok(RawDevice {
        node_number: Some(render),
        checks: error_counts(directory, problems),
        facts,
        ..RawDevice::new(info)
    })
}

fn device_id(directory: &Path) -> Result<Option<u16>> {
    read_as(directory, "device", |id| {
        u16::from_str_radix(id.strip_prefix("0x").filter(|id| id.len() == 4)?, 16).ok()
    })
}

/// Says whether the card at this address is an APU whose VRAM is only a part of the memory that it can use.
pub fn has_carve_out(host: &Host, address: Address) -> bool {
    device_id(&pcie::directory(host, address)).ok().flatten().is_some_and(|id| !DISCRETE.contains(&id))
}

/// Reads the size of the memory that the card computes in.
///
/// An APU's VRAM is a carve-out of the system's memory. The driver allocates from GTT instead, if that is larger.
fn memory_bytes(directory: &Path, device_id: Option<u16>) -> Result<Option<u64>> {
    let vram = read_line(directory, "mem_info_vram_total")?;
    if device_id.is_none_or(|id| DISCRETE.contains(&id)) {
        return Ok(vram);
    }
    Ok(read_line(directory, "mem_info_gtt_total")?.map(|gtt: u64| gtt.max(vram.unwrap_or(0))))
}

/// Returns the paths of a render node and its primary node, in that order.
pub fn node_paths(render: u32, primary: Option<u32>) -> Vec<String> {
    let primary = primary.map(|number| format!("/dev/dri/card{number}"));
    [format!("/dev/dri/renderD{render}")].into_iter().chain(primary).collect()
}

/// Gives each card without a model that of another with its device id, or else the usual one for that id.
pub fn name_the_nameless(cards: &mut [RawDevice]) {
    let named =
        cards.iter().filter_map(|card| Some((card.fact(DEVICE_ID)?.to_owned(), card.info.model.clone()?)));
    let usual = MODELS.map(|(id, model)| (id.to_owned(), format!("AMD Instinct {model}")));
    let models: HashMap<_, _> = usual.into_iter().chain(named).collect();
    for card in cards.iter_mut().filter(|card| card.info.model.is_none()) {
        card.info.model = card.fact(DEVICE_ID).and_then(|id| models.get(id)).cloned();
    }
}

/// Checks each block's count of uncorrectable errors. It leaves `xgmi_error` alone, since reading that clears it.
fn error_counts(directory: &Path, problems: &mut Vec<Error>) -> Checks {
    let names =
        keep(problems, list_directory(directory.join("ras")).map_err(Error::from)).unwrap_or_default();
    let check = |name: &String| {
        let block = name.strip_suffix("_err_count")?;
        // Some blocks can never be queried, and none can during a reset.
        let text: String = attribute(directory.join("ras").join(name))?;
        let count = text.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse::<u64>().ok());
        let count = keep(problems, count.with_context(|| format!("ras/{name} has no count")))?;
        let finding = Finding::Degraded(format!("its {block} block has had uncorrectable errors"));
        Some((name.clone(), (count > 0).then_some(finding)))
    };
    names.iter().filter_map(check).collect()
}

fn keep<T>(problems: &mut Vec<Error>, result: Result<T>) -> Option<T> {
    result.map_err(|error| problems.push(error)).ok()
}

/// Reads a file of sysfs. It returns nothing if the driver has no such file.
fn read(directory: &Path, name: &str) -> Result<Option<String>> {
    let text = match text::read(&directory.join(name)) {
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::NotFound) => {
            return Ok(None);
        }
        text => text.map_err(|error| anyhow!("cannot read {name}: {}", error.root_cause()))?,
    };
    ensure!(text.len() <= MAX_BYTES, "{name} is over the limit of {MAX_BYTES} bytes");
    Ok(Some(text))
}

/// Reads a file in the same way, and fails if `parse` refuses its text without the space around it.
pub fn read_as<T>(directory: &Path, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    read(directory, name)?.map(|text| parse_as(name, &text, parse)).transpose()
}

/// Reads a name or a size. Only the newline that the kernel ends it with shows that it is whole.
fn read_line<T: FromStr>(directory: &Path, name: &str) -> Result<Option<T>> {
    let Some(text) = read(directory, name)? else { return Ok(None) };
    let value = parse_as(name, &text, |text| text.parse().ok())?;
    ensure!(text.is_empty() || text.contains('\n'), "{name} may be cut short, since it has no newline");
    Ok(Some(value))
}

fn parse_as<T>(name: &str, text: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
    let text = text.trim();
    parse(text)
        .with_context(|| format!("cannot make sense of {name}: {:?}", &text[..text.floor_char_boundary(80)]))
}
