//! Finds out whether a card is whole, and lists its partitions if not.

use std::path::Path;

use anyhow::{Context, Error, anyhow, bail, ensure};
use itertools::Itertools;

use super::{
    card::{self, PRIMARY_NODE, node_paths},
    kfd::{self, Kfd, Node},
};
use crate::{
    history::{Finding, KnownCard, KnownPartition},
    source::{prelude::*, tracker::RawDevice},
};

/// Names the fact that holds the card's compute and memory modes, as in `spx_nps1`.
pub const PROFILE: &str = "profile";
/// Maps each compute mode to the most partitions that a card has in it.
const MODES: [(&str, u32); 5] = [("SPX", 1), ("DPX", 2), ("TPX", 3), ("QPX", 4), ("CPX", MOST)];
const MOST: u32 = 8;

/// What a card's files say of its layout.
struct Layout {
    /// Counts the most partitions that it can have. It is 1 for a whole card.
    count: u32,
    description: String,
    profile: Option<String>,
}

/// Adds the card's layout. It fails, and adds nothing, if the files do not say what that is.
pub fn add_to(
    card: &mut RawDevice,
    known: Option<&KnownCard>,
    directory: &Path,
    kfd: &Kfd,
    strategy: PartitionStrategy,
    problems: &mut Vec<Error>,
) -> Result<()> {
    let (address, render) = card.info.pci.zip(card.node_number).context("it has no render node")?;
    let stated = stated_layout(directory, known, strategy);
    // Without platform devices there can be no partitions. Virtual functions can give their mode as UNKNOWN.
    let count_nodes = || (!kfd.platform_devices().is_empty()).then(|| kfd.nodes_of(address, render).len());
    let keeps_last_layout = |known: &KnownCard| known.facts.contains_key(PROFILE) || count_nodes().is_some();
    let layout = match stated {
        Ok(Some(layout)) => layout,
        Err(error) if known.is_some_and(keeps_last_layout) => return Err(error),
        Err(error) if count_nodes() == Some(0) => {
            bail!("{error:#}; a privileged container could tell from KFD whether the card is whole")
        }
        silent => {
            problems.extend(silent.err());
            let count = if count_nodes() > Some(1) { MOST } else { 1 };
            Layout { count, description: "KFD lists partitions of it".into(), profile: None }
        }
    };

    if layout.count > 1 && strategy != PartitionStrategy::Skip {
        let nodes = kfd.nodes_of(address, render);
        let may_lack_some = nodes.len() < layout.count as usize;
        if may_lack_some && kfd.is_denied() {
            card.missing_right = Some(format!(
                "{}, and its partitions in {} cannot be read. The container needs to be privileged; in the chart, \
                 set `partitions: single` or `mixed` on the rule",
                layout.description,
                kfd::NODES
            ));
        } else {
            let doubt = may_lack_some.then(|| kfd.doubt(address, render)).flatten();
            let has_last_answer = known.is_some_and(|known| {
                known.partition_mode() == Some(&layout.description) && !known.partitions.is_empty()
            });
            if doubt.is_none() || !has_last_answer {
                card.partitions = list(card, &nodes, &layout, kfd).map_err(|error| problems.push(error)).ok();
            }
            problems.extend(doubt.map(|doubt| anyhow!("a partition may be missing, since {doubt}")));
        }
    }
    card.checks
        .push(("partitions".into(), (layout.count > 1).then_some(Finding::Partitioned(layout.description))));
    card.facts.push((PROFILE, layout.profile));
    Ok(())
}

/// Reads the card's compute and memory modes. Cards before the MI300 have none.
fn stated_layout(
    directory: &Path,
    known: Option<&KnownCard>,
    strategy: PartitionStrategy,
) -> Result<Option<Layout>> {
    let last_profile = known.and_then(|known| known.facts.get(PROFILE));
    let find_mode = |text: &str| MODES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    let Some((mode, count)) = card::read_as(directory, "current_compute_partition", find_mode)? else {
        ensure!(last_profile.is_none(), "current_compute_partition has gone");
        return Ok(None);
    };
    let find_memory_mode = |text: &str| text.to_ascii_lowercase().strip_prefix("nps")?.parse::<u8>().ok();
    let prefix = format!("{}_nps", mode.to_ascii_lowercase());
    let profile = match card::read_as(directory, "current_memory_partition", find_memory_mode) {
        Ok(Some(memory)) => Some(format!("{prefix}{memory}")),
        _ if last_profile.is_some_and(|profile| profile.starts_with(&prefix)) => last_profile.cloned(),
        // Only `mixed` needs it, to name the resource.
        Err(error) if strategy == PartitionStrategy::Mixed => return Err(error),
        Ok(None) | Err(_) => None,
    };
    Ok(Some(Layout { count, description: format!("it is in {mode} mode"), profile }))
}

/// Describes each of a card's nodes as a partition. The first has the card's own id and device nodes.
fn list(card: &RawDevice, nodes: &[&Node], layout: &Layout, kfd: &Kfd) -> Result<Vec<KnownPartition>> {
    let Layout { count, description, profile } = layout;
    ensure!(!nodes.is_empty(), "{description}, but {} has none of its partitions", kfd::NODES);
    let fits = |node: &&Node| {
        node.index() < *count && (node.index() == 0) == (Some(node.render) == card.node_number)
    };
    ensure!(
        nodes.iter().all(fits)
            && nodes.iter().map(|node| node.index()).all_unique()
            && nodes.iter().map(|node| node.render).all_unique(),
        "{description}, but {} has {}",
        kfd::NODES,
        nodes.iter().map(|node| format!("partition {} on renderD{}", node.index(), node.render)).join(", ")
    );
    let card_primary = card.fact(PRIMARY_NODE).and_then(|number| number.parse().ok());
    let partition = |node: &&Node| {
        let lender = kfd.platform_devices().get(&node.render);
        KnownPartition {
            id: lender.map_or(card.info.id.clone(), |device| device.name.clone()),
            part: Part { kind: PartKind::Partition, index: node.index(), count: *count },
            profile: profile.clone(),
            memory_mib: kfd.memory_mib(node),
            nodes: node_paths(node.render, lender.map_or(card_primary, |device| device.primary)),
        }
    };
    Ok(nodes.iter().map(partition).collect())
}
