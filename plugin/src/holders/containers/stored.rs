//! Stores the holders of the device plugin API. Each container has its own record, which all plugins on the node share.

use std::collections::BTreeMap;

use itertools::Itertools;
use linkmap::state::{Lifetime, Record, Store};
use serde::{Deserialize, Serialize};

use crate::{
    hash::short_name,
    holders::holder::{Holder, Owner},
};

/// Lists the holders of one container and one resource.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ContainerRecord(pub Vec<Holder>);

impl Record for ContainerRecord {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "the holders in it may be known only by the kubelet's checkpoint";
    const IF_UNWRITTEN: &str = "after a restart, a held device that was renamed may be given out again";
}

/// Maps the name of each record to what this plugin has last read or written there.
pub type Saved = BTreeMap<String, ContainerRecord>;

pub fn name(Holder { owner, resource, .. }: &Holder) -> String {
    let container = if let Owner::Container { container, .. } = owner { container } else { "" };
    short_name(&format!("{} {container} {resource}", owner.pod().unwrap_or_default()))
}

/// Groups the containers' holders into records.
pub fn records(holders: &[Holder]) -> Saved {
    let stored = holders.iter().filter(|holder| !holder.owner.is_claim()).cloned().map(|mut holder| {
        if let Owner::Container { pod, container, .. } = holder.owner {
            holder.owner = Owner::container(pod, container);
        }
        holder
    });
    stored
        .into_group_map_by(name)
        .into_iter()
        .map(|(name, holders)| (name, ContainerRecord(holders)))
        .collect()
}

/// Stores how `wanted` differs from what was `saved`, and returns the holders that another plugin has stored since.
///
/// Those win for now, and the next call stores what this plugin has made of them. An allocation that the kubelet has
/// yet to record is left to the plugin that made it.
pub fn exchange(store: &Store<ContainerRecord>, saved: &mut Saved, mut wanted: Saved) -> Vec<Holder> {
    let mut locked = store.lock();
    let stored = locked.contents();
    let mut others = Vec::new();
    for (name, record) in &stored.records {
        if saved.get(name) != Some(record) && record.0.iter().all(|holder| holder.owner != Owner::Admitting) {
            others.extend(record.0.clone());
            saved.insert(name.clone(), record.clone());
            wanted.insert(name.clone(), record.clone());
        }
    }
    saved
        .keys()
        .chain(&stored.outdated)
        .filter(|name| !wanted.contains_key(*name))
        .for_each(|name| locked.remove(name));
    for (name, record) in wanted.iter().filter(|(name, record)| saved.get(*name) != Some(record)) {
        locked.set(name, record.clone());
    }
    // A failure is among the store's warnings, and the store tries again.
    drop(locked.save());
    *saved = wanted;
    others
}
