//! Implements `linkmap-plugin cordon` and `uncordon`.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::{
    history::find_card,
    model::{Access, Address},
    report::status::Card,
    state::{Locked, Place, StateDir, Store},
};
use linkmap_daemon::process::print;

use super::dry_run::node_status;
use crate::{
    args::Args,
    inventory::cordons::{Cordon, CordonRecord, Target},
    report::node_status::{CardStatus, NodeStatus, socket},
};

const MAX_REASON_BYTES: usize = 1024;
/// An error lists this many of the known ids.
const MAX_LISTED: usize = 256;
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(300);

/// A target, with the first of its cards.
type Found<'a> = (Target, &'a CardStatus);

pub async fn cordon(args: &Args, id: &str, reason: Option<&str>) -> Result<()> {
    ensure!(
        reason.map_or(0, str::len) <= MAX_REASON_BYTES,
        "--reason is over the limit of {MAX_REASON_BYTES} bytes"
    );
    let status = node_status(args).await?;
    let found = find_by_any_name(args, &status, id)?;
    ensure!(!found.is_empty(), unknown(&status, id, &[]));
    if let Some(Card { id, resource, .. }) =
        found.iter().map(|(_, found)| &found.card).find(|card| card.followed)
    {
        bail!(
            "cannot cordon {id}: another plugin hands out {resource}, and knows nothing of linkmap's cordons; \
             use `kubectl cordon` on the node"
        );
    }
    let store = open(args);
    let mut cordons = store.lock();
    for (target, card) in &found {
        let earlier = all(&cordons).into_iter().find(|cordon| cordon.target == *target);
        let (earlier_reason, since) = earlier.map(|cordon| (cordon.reason, cordon.since)).unzip();
        let whole_card = card.partition_of.as_ref().filter(|_| *target == card.identity.whole_card());
        let cordon = Cordon {
            target: target.clone(),
            id: whole_card.unwrap_or(&card.id).clone(),
            pci: card.pci,
            reason: reason.map(String::from).or(earlier_reason.flatten()),
            since: since.unwrap_or_else(|| humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
        };
        add(&mut cordons, cordon);
    }
    cordons.save()?;
    drop(cordons);
    let (cards, _) = split_covered(&status, &found);
    report(args, &cards, true).await
}

pub async fn uncordon(args: &Args, id: &str) -> Result<()> {
    let status = node_status(args).await?;
    let id = id.trim();
    let (cards, others) = split_covered(&status, &find_by_any_name(args, &status, id)?);
    let covers_any = |cordon: &Cordon, cards: &[&CardStatus]| {
        cards.iter().any(|card| cordon.target.covers(&card.identity))
    };
    let store = open(args);
    let mut cordons = store.lock();
    let (covering, rest): (Vec<_>, Vec<_>) =
        all(&cordons).into_iter().partition(|cordon| covers_any(cordon, &cards));
    let of_absent_cards = rest.into_iter().filter(|cordon| !covers_any(cordon, &others)).collect_vec();

    // The id that an absent card had may be another's now, and then its address names it, if it has one.
    let is_named = |cordon: &&Cordon| {
        (cards.is_empty() || cordon.pci.is_none()) && cordon.id.eq_ignore_ascii_case(id)
            || cordon.pci.is_some() && cordon.pci == Address::from_typed(id)
    };
    if covering.is_empty() && of_absent_cards.iter().any(|cordon| is_named(&cordon)) {
        of_absent_cards.iter().filter(is_named).for_each(|cordon| remove(&mut cordons, cordon));
        cordons.save()?;
        return print(&format!(
            "removed the cordon of {}, which was for hardware that is not offered\n",
            id.escape_debug()
        ));
    }
    ensure!(!cards.is_empty(), unknown(&status, id, &of_absent_cards));
    let errors = cordons.contents().warnings();
    ensure!(
        !covering.is_empty() || errors.is_empty() || !cards.iter().any(|card| card.cordoned),
        errors.join("; ")
    );

    // A cordon can cover more, such as the other tile of a card. Each of those gets one of its own.
    let identities = status.cards.iter().map(|card| &card.identity).collect_vec();
    let mut kept = Vec::new();
    for cordon in &covering {
        for other in others.iter().filter(|card| cordon.target.covers(&card.identity)) {
            let target = other.identity.target(&identities);
            let narrower = Cordon { target, id: other.id.clone(), pci: other.pci, ..cordon.clone() };
            ensure!(
                !covers_any(&narrower, &cards),
                "{id:?} is a part of {}, which is cordoned; uncordon that",
                full_name(other)
            );
            kept.push(narrower);
        }
    }
    kept.into_iter().for_each(|cordon| add(&mut cordons, cordon));
    covering.iter().for_each(|cordon| remove(&mut cordons, cordon));
    cordons.save()?;
    drop(cordons);
    report(args, &cards, false).await
}

fn open(args: &Args) -> Store<CordonRecord> {
    StateDir::new(&args.features_dir, Access::ReadWrite).open(Place::Cordons)
}

fn all(cordons: &Locked<CordonRecord>) -> Vec<Cordon> {
    cordons.contents().records.values().map(|record| record.cordon.clone()).collect()
}

fn add(cordons: &mut Locked<CordonRecord>, cordon: Cordon) {
    let (name, record) = cordon.into_record(&cordons.contents());
    cordons.set(&name, record);
}

fn remove(cordons: &mut Locked<CordonRecord>, cordon: &Cordon) {
    let stored = cordons.contents();
    let of_target = stored.records.iter().filter(|(_, record)| record.cordon.target == cordon.target);
    of_target.for_each(|(name, _)| cordons.remove(name));
}

/// Returns what a name stands for, also if it is only the sidecar's, or that of a card which is offered in tiles.
fn find_by_any_name<'a>(args: &Args, status: &'a NodeStatus, name: &str) -> Result<Vec<Found<'a>>> {
    let found = find(status, name)?;
    if !found.is_empty() {
        return Ok(found);
    }
    find_card(&args.features_dir, name)?.map_or(Ok(found), |card| find(status, &card))
}

/// Returns what an id or a PCI address stands for. Under `share.sriov`, a virtual function stands for its card.
fn find<'a>(status: &'a NodeStatus, text: &str) -> Result<Vec<Found<'a>>> {
    let text = text.trim();
    let all = status.cards.iter().map(|card| &card.identity).collect_vec();
    // AMD's first partition has its card's address as its id. That means the card.
    let is_card = |id: &String| id.eq_ignore_ascii_case(text);
    if let Some(part) = status.cards.iter().find(|card| card.partition_of.as_ref().is_some_and(is_card)) {
        return Ok(vec![(part.identity.whole_card(), part)]);
    }
    let named = |is_same: fn(&str, &str) -> bool| {
        let has_name = |card: &&CardStatus| {
            let functions = card.functions.iter().map(|function| &function.id);
            [&card.id, &full_name(card)].into_iter().chain(functions).any(|name| is_same(name, text))
        };
        status.cards.iter().filter(has_name).collect_vec()
    };
    let exact = named(str::eq);
    let named = if exact.is_empty() { named(str::eq_ignore_ascii_case) } else { exact };
    if let Some(&card) = named.first() {
        let names = named.iter().map(|card| full_name(card)).join(", ");
        ensure!(named.len() == 1, "several cards have the id {text:?}; name one of {names}");
        return Ok(vec![(card.identity.target(&all), card)]);
    }
    let Some(address) = Address::from_typed(text) else { return Ok(Vec::new()) };
    let at_address = status.cards.iter().filter_map(|card| {
        let has_function = card.functions.iter().any(|function| function.pci == Some(address));
        let target =
            card.identity.target_at(address).or_else(|| has_function.then(|| card.identity.target(&all)));
        Some((target?, card))
    });
    Ok(at_address.unique_by(|(target, _)| target.clone()).collect())
}

/// Returns the cards that the targets cover, and the others.
fn split_covered<'a>(status: &'a NodeStatus, found: &[Found]) -> (Vec<&'a CardStatus>, Vec<&'a CardStatus>) {
    status.cards.iter().partition(|card| found.iter().any(|(target, _)| target.covers(&card.identity)))
}

fn full_name(card: &CardStatus) -> String {
    format!("{}/{}", card.resource, card.id)
}

fn unknown(status: &NodeStatus, id: &str, of_absent_cards: &[Cordon]) -> String {
    let cards = status.cards.iter().map(|card| (&card.id, card.pci));
    let known = cards.chain(of_absent_cards.iter().map(|cordon| (&cordon.id, cordon.pci))).collect_vec();
    let name =
        |(id, pci): &(&String, Option<Address>)| pci.map_or(id.to_string(), |pci| format!("{id} ({pci})"));
    if known.is_empty() {
        return format!("cannot find {id:?}, since no card is offered: {}", status.warnings.join("; "));
    }
    let listed = known.iter().take(MAX_LISTED).map(name).join(", ");
    let more = if known.len() > MAX_LISTED { ", and more that `status` lists" } else { "" };
    format!("this node has no card {id:?}; it has {listed}{more}")
}

/// Waits until the running plugins show the change, and then prints it.
async fn report(args: &Args, cards: &[&CardStatus], is_cordoned: bool) -> Result<()> {
    let started = Instant::now();
    let is_behind = |now: &CardStatus| {
        now.cordoned != is_cordoned && cards.iter().any(|card| card.identity == now.identity)
    };
    let note = loop {
        // A plugin takes a moment to notice, and each answer describes all of its devices.
        tokio::time::sleep(POLL).await;
        let Some(status) = socket::ask(&args.features_dir).await else {
            break format!(
                "No running plugin answered. The change is saved, and a plugin with --features-dir {} will apply it.\n",
                args.features_dir.display()
            );
        };
        if !status.cards.iter().any(is_behind) {
            break String::new();
        }
        ensure!(
            started.elapsed() < PATIENCE,
            "the change is stored, but the running plugin has not followed it; see its log"
        );
    };
    let line = |card: &&CardStatus| {
        let state = match (is_cordoned, card.cordoned) {
            (true, _) if card.holders.is_empty() => "is cordoned",
            (true, _) => "is cordoned; the pods that hold it keep running",
            (false, true) => "is uncordoned",
            (false, false) => "was not cordoned",
        };
        format!("{} of {} {state}\n", card.id, card.resource)
    };
    print(&(cards.iter().map(line).join("") + &note))
}
