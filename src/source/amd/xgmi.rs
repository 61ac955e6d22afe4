//! Finds the cards that xGMI links a card to directly. Being in one hive does not show that.

use std::{iter::repeat_n, path::Path};

use anyhow::{Context, ensure};

use super::{card, kfd::Kfd};
use crate::{driver::RawDevice, history::Port, pci::Address, source::prelude::*};

/// The other bits of an entry give the link's generation.
const HOPS: u8 = 7;
/// No card has more links than this to one other.
const MAX_LINKS: u64 = 16;
const MAX_MEMBERS: usize = 64;

/// Returns one port for each link. It returns nothing for a card of which no file speaks, such as one without a hive.
pub fn ports(directory: &Path, card: &RawDevice, kfd: &Kfd) -> Result<Option<Vec<Port>>> {
    let address = card.info.pci.context("it has no address")?;
    let by_kfd = || kfd.peers(kfd.only_node(address, card.node_number?)?);
    let hive = directory.join("xgmi_hive_info");
    let peers = match from_tables(directory, &hive, address) {
        Ok(Some(peers)) => Some(peers),
        Ok(None) if hive.exists() => Some(by_kfd().context(
            "its links are unknown, since this kernel lists them only in KFD, which needs a privileged container",
        )?),
        Ok(None) => by_kfd(),
        Err(error) => Some(by_kfd().ok_or(error).context("its links are unknown")?),
    };
    // Before MI200 the driver counts no links.
    let ports =
        |(peer, links): (Address, u64)| repeat_n(Port::Address(peer), links.clamp(1, MAX_LINKS) as usize);
    Ok(peers.map(|peers| peers.into_iter().flat_map(ports).collect()))
}

/// Lists each peer with the number of links, from the tables that have a column for each member of the hive.
fn from_tables(directory: &Path, hive: &Path, own: Address) -> Result<Option<Vec<(Address, u64)>>> {
    let entries = |text: &str| -> Option<Vec<u8>> {
        let entry = |word: &str| u8::from_str_radix(word, 16).ok().filter(|_| word.len() == 2);
        text.split_whitespace().map(entry).collect()
    };
    let table = |name| card::read_as(directory, name, entries);
    let Some((hops, links)) = table("xgmi_num_hops")?.zip(table("xgmi_num_links")?) else { return Ok(None) };
    // A card that could be in a hive has the tables even if it is in none.
    if !hive.exists() && hops.iter().all(|hops| hops & HOPS == 0) {
        return Ok(None);
    }
    let members = list_numbered(hive, "node")?;
    let last = members.iter().max().map_or(0, |&number| number as usize);
    ensure!(
        hops.len() == links.len() && (last.max(1)..=MAX_MEMBERS).contains(&hops.len()),
        "xgmi_num_hops has {} entries and xgmi_num_links has {}, for a hive of {last}",
        hops.len(),
        links.len()
    );

    let (mut peers, mut has_own_column) = (Vec::new(), false);
    for (number, (hops, links)) in (1..).zip(hops.into_iter().zip(links)) {
        // The link of a member that has gone leads nowhere.
        let member = hive.join(format!("node{number}")).canonicalize().ok();
        let Some(member) = member.and_then(|path| path.file_name()?.to_str()?.parse().ok()) else { continue };
        has_own_column |= member == own && hops & HOPS == 0;
        ensure!(u64::from(links) <= MAX_LINKS, "xgmi_num_links gives {links} links to {member}");
        peers.extend((hops & HOPS == 1).then_some((member, links.into())));
    }
    ensure!(has_own_column, "xgmi_hive_info does not list the card where xgmi_num_hops has it");
    Ok(Some(peers))
}
