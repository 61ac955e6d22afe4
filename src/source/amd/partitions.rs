//! Finds out whether a card is whole, and lists its partitions if not.

use std::path::Path;

use anyhow::{Context, Error, bail, ensure};
use itertools::Itertools;

use super::{
    card::{self, PRIMARY_NODE},
    devices::node_paths,
    kfd::{self, Kfd, Node},
};
use crate::{
    driver::RawDevice,
    history::{Finding, KnownPartition},
    source::prelude::*,
};

/// Names the fact that holds the card's compute and memory modes, as in `spx_nps1`.
pub const PROFILE: &str = "profile";
/// Maps each compute mode to the most partitions that a card has in it.
const MODES: [(&str, u32); 5] = [("SPX", 1), ("DPX", 2), ("TPX", 3), ("QPX", 4), ("CPX", MOST)];
const MOST: u32 = 8;

/// Adds the card's layout. It fails, and adds nothing, if the files do not say whether the card is whole.
///
/// KFD stands in for a mode that cannot be read only if the card `is_new`. Otherwise the last answer is better.
pub fn add_to(
    card: &mut RawDevice,
    directory: &Path,
    kfd: &Kfd,
    strategy: PartitionStrategy,
    is_new: bool,
    problems: &mut Vec<Error>,
) -> Result<()> {
    let (address, render) = card.info.pci.zip(card.node_number).context("it has no render node")?;
    let find_mode = |text: &str| MODES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    let stated = card::read_as(directory, "current_compute_partition", find_mode);
    // Without platform devices there can be no partitions. Virtual functions can give their mode as UNKNOWN.
    let count_nodes = || (!kfd.platform_devices().is_empty()).then(|| kfd.nodes_of(address, render).len());
    let (mode, count) = match stated {
        Ok(Some((mode, count))) => (Some(mode), count),
        Err(error) if count_nodes().is_some_and(|count| count == 0 || !is_new) => return Err(error),
        silent => {
            problems.extend(silent.err());
            (None, if count_nodes() > Some(1) { MOST } else { 1 })
        }
    };
    let find_memory_mode = |text: &str| text.to_ascii_lowercase().strip_prefix("nps")?.parse::<u8>().ok();
    let memory_mode =
        mode.map(|_| card::read_as(directory, "current_memory_partition", find_memory_mode)).transpose();
    let profile = match memory_mode {
        // Only `mixed` needs it, to name the resource.
        Err(error) if strategy == PartitionStrategy::Mixed => return Err(error),
        Err(_) => None,
        Ok(memory) => Some(
            mode.zip(memory.flatten())
                .map(|(mode, memory)| format!("{}_nps{memory}", mode.to_ascii_lowercase())),
        ),
    };

    let how = mode.map_or("KFD lists partitions of it".into(), |mode| format!("it is in {mode} mode"));
    if count > 1 && strategy != PartitionStrategy::Skip {
        let nodes = kfd.nodes_of(address, render);
        if nodes.len() < count as usize && kfd.is_denied() {
            card.missing_right = Some(format!(
                "{how}, and its partitions in {} cannot be read. The container needs to be privileged, which the chart \
                 makes it where the rule states `partitions`",
                kfd::NODES
            ));
        } else {
            let profile = profile.clone().flatten();
            card.partitions =
                list(card, &nodes, count, profile, kfd).map_err(|error| problems.push(error)).ok();
        }
    }
    card.checks.push(("partitions".into(), (count > 1).then_some(Finding::Partitioned(how))));
    card.facts.extend(profile.map(|profile| (PROFILE, profile)));
    Ok(())
}

/// Describes each of a card's nodes as a partition. The first has the card's own id and device nodes.
fn list(
    card: &RawDevice,
    nodes: &[&Node],
    count: u32,
    profile: Option<String>,
    kfd: &Kfd,
) -> Result<Vec<KnownPartition>> {
    let fits = nodes
        .iter()
        .all(|node| node.index() < count && (node.index() == 0) == (Some(node.render) == card.node_number));
    if !fits
        || !nodes.iter().map(|node| node.index()).all_unique()
        || !nodes.iter().map(|node| node.render).all_unique()
    {
        bail!("KFD's nodes do not fit its partition mode");
    }
    ensure!(!nodes.is_empty(), "KFD lists none of its partitions");
    let own_primary = card
        .facts
        .iter()
        .find(|(name, _)| *name == PRIMARY_NODE)
        .and_then(|(_, number)| number.as_ref()?.parse().ok());
    let partition = |node: &&Node| {
        let lender = kfd.platform_devices().get(&node.render);
        KnownPartition {
            id: lender.map_or(card.info.id.clone(), |device| device.name.clone()),
            part: Part { kind: PartKind::Partition, index: node.index(), count },
            profile: profile.clone(),
            memory_mib: kfd.memory_mib(node),
            nodes: node_paths(node.render, lender.map_or(own_primary, |device| device.primary)),
        }
    };
    Ok(nodes.iter().map(partition).collect())
}
