//! Finds the cards that xGMI links a card to directly. Being in one hive does not show that.

use std::{ffi::OsString, iter::repeat_n, path::Path};

use anyhow::{Context, ensure};
use itertools::Itertools;

use super::{
    card,
    kfd::{Kfd, Peer},
};
use crate::{
    history::Port,
    host::trace,
    model::Address,
    source::{prelude::*, tracker::RawDevice},
};

const HIVE: &str = "xgmi_hive_info";
/// The other bits of an entry give the link's generation.
const HOPS: u8 = 7;
/// No card has more links than this to one other.
const MAX_LINKS: u64 = 16;
const MAX_MEMBERS: usize = 64;

/// Returns one port for each link. It returns nothing for a card of which no file speaks, such as one without a hive.
///
/// `driver` has a directory for each of the node's cards, which `all` lists.
pub fn ports(driver: &Path, all: &[Address], card: &RawDevice, kfd: &Kfd) -> Result<Option<Vec<Port>>> {
    let address = card.info.pci.context("it has no address")?;
    let card_with = |render| {
        all.iter()
            .copied()
            .find(|card| trace::found(driver.join(format!("{card}/drm/renderD{render}"))).exists())
    };
    let by_kfd = || kfd.peers(kfd.only_node(address, card.node_number?)?, card_with);
    let peers = match from_tables(driver, all, address) {
        Ok(Some(peers)) => Some(peers),
        Ok(None) if hive_of(driver, address).is_some() => Some(by_kfd().context(
            "its links are unknown: it lacks xgmi_num_hops or xgmi_num_links, and KFD's files, which only a privileged container can read, do not tell",
        )?),
        Ok(None) => by_kfd(),
        Err(error) => Some(by_kfd().ok_or(error).context("its links are unknown")?),
    };
    // Before MI200 the driver counts no links.
    let ports = |(peer, links): Peer| {
        repeat_n(peer.map_or(Port::Unknown, Port::Address), links.clamp(1, MAX_LINKS) as usize)
    };
    Ok(peers.map(|peers| peers.into_iter().flat_map(ports).collect()))
}

/// Lists the peers from the tables, which have a column for each member of the hive.
fn from_tables(driver: &Path, all: &[Address], address: Address) -> Result<Option<Vec<Peer>>> {
    let tables = table(driver, address, "xgmi_num_hops")?.zip(table(driver, address, "xgmi_num_links")?);
    let Some((hops, links)) = tables else { return Ok(None) };
    let Some(hive) = hive_of(driver, address) else {
        // A card that could be in a hive has the tables even if it is in none.
        ensure!(hops.iter().all(|hops| hops & HOPS == 0), "it has no {HIVE}");
        return Ok(None);
    };
    let members = driver.join(address.to_string()).join(HIVE);
    let last = list_numbered(&members, "node")?.into_iter().max().unwrap_or(0) as usize;
    ensure!(
        hops.len() == links.len() && (last.max(1)..=MAX_MEMBERS).contains(&hops.len()),
        "xgmi_num_hops has {} entries and xgmi_num_links has {}, for a hive of {last}",
        hops.len(),
        links.len()
    );
    ensure!(
        links.iter().all(|&count| u64::from(count) <= MAX_LINKS),
        "xgmi_num_links has an entry over {MAX_LINKS}"
    );

    // The list of members goes with the hive's first card. Each other card still has its own column at 0 hops.
    let has_own_column = |card: Address, column: usize| {
        let hops = table(driver, card, "xgmi_num_hops").ok().flatten().unwrap_or_default();
        hops.iter().positions(|hops| hops & HOPS == 0).eq([column])
            && hive_of(driver, card).as_ref() == Some(&hive)
    };
    let member = |column: usize| {
        let listed = members.join(format!("node{}", column + 1)).read_link().ok();
        let listed = listed.and_then(|path| path.file_name()?.to_str()?.parse().ok());
        listed.or_else(|| all.iter().copied().filter(|&card| has_own_column(card, column)).exactly_one().ok())
    };
    let at = |count: u8| hops.iter().positions(move |hops| hops & HOPS == count);
    ensure!(
        at(0).any(|column| member(column) == Some(address)),
        "xgmi_num_hops does not have 0 at the card's own place in {HIVE}"
    );
    Ok(Some(at(1).map(|column| (member(column), links[column].into())).collect()))
}

fn table(driver: &Path, card: Address, name: &str) -> Result<Option<Vec<u8>>> {
    let entry = |word: &str| u8::from_str_radix(word, 16).ok().filter(|_| word.len() == 2);
    card::read_as(&driver.join(card.to_string()), name, |text| text.split_whitespace().map(entry).collect())
}

/// Names a card's hive by the card that has its directory, to which the others have a symbolic link.
fn hive_of(driver: &Path, card: Address) -> Option<OsString> {
    let hive = trace::found(driver.join(card.to_string()).join(HIVE));
    let directory = hive.read_link().ok().or_else(|| hive.is_dir().then_some(hive))?;
    Some(directory.parent()?.file_name().unwrap_or_default().into())
}
