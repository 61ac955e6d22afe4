//! Reads what `nvidia-smi` says of NVIDIA's cards.

use anyhow::{Context, Result, ensure};
use linkmap::{model::topology::matrix::Matrix, source::nvidia::DISPLAY_CARDS};
use roxmltree::{Document, Node, ParsingOptions};

use super::{
    compare::{Expected, ExpectedCard, Memory},
    tool::Tools,
};

pub const TOOL: &str = "nvidia-smi";

pub async fn read(tools: &mut Tools) -> Result<Expected> {
    // Unlike --query-gpu, this report has the minor numbers, which name the device nodes.
    let cards = tools.ask(TOOL, &["-q", "-x"], cards).await;
    // A capture needs the matrix even if the report cannot be read.
    let matrix = tools.ask(TOOL, &["topo", "-m"], Matrix::parse).await;
    let (cards, matrix) = (cards?, matrix?);
    ensure!(
        cards.iter().map(|card| card.number).eq(matrix.numbers.iter().copied()),
        "`{TOOL} -q -x` and `{TOOL} topo -m` list different cards"
    );
    Ok(Expected { tool: TOOL, cards, links: Ok(matrix.lanes().into()), other_addresses: Vec::new() })
}

/// Reads the XML report, which lists the cards in the order of their numbers.
fn cards(xml: &str) -> Result<Vec<ExpectedCard>> {
    let report =
        Document::parse_with_options(xml, ParsingOptions { allow_dtd: true, ..ParsingOptions::default() })?;
    let gpus = report.root_element().children().filter(|node| node.has_tag_name("gpu"));
    gpus.zip(0..).map(|(gpu, number)| card(gpu, number).with_context(|| format!("GPU {number}"))).collect()
}

fn card(gpu: Node, number: u32) -> Result<ExpectedCard> {
    // By path, since each MIG instance has elements of the same names.
    let text = |path: &str| {
        let mut names = path.split('/');
        let element =
            names.try_fold(gpu, |node, name| node.children().find(|child| child.has_tag_name(name)));
        element?.text().map(str::trim)
    };
    let left_out = if text("mig_mode/current_mig") == Some("Enabled") {
        Some("it is in MIG mode")
    } else {
        text("product_name").filter(|name| DISPLAY_CARDS.contains(name)).map(|_| "it is a display card")
    };
    let mib = text("fb_memory_usage/total").and_then(|total| total.strip_suffix(" MiB")?.parse().ok());
    let minor = text("minor_number").and_then(|minor| minor.parse::<u32>().ok());
    Ok(ExpectedCard {
        number,
        id: Some(text("uuid").context("it has no uuid")?.into()),
        pci: text("pci/pci_bus_id").or(gpu.attribute("id")).context("it has no pci_bus_id")?.parse()?,
        memory: mib.map(Memory::Exact),
        tiles: None,
        node: minor.map(|minor| format!("/dev/nvidia{minor}")),
        left_out,
    })
}
