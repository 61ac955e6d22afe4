//! Keeps the holders of the device plugin API in step with the plugin's allocations and the kubelet's checkpoint.

pub mod adopt;
pub mod other_plugins;
pub mod stored;

use std::time::{Duration, Instant};

use itertools::Itertools;
use linkmap::{host::Host, model::DeviceNode};
use linkmap_k8s::pod::Pod;

use self::adopt::{adopt, adopt_for_dra, adopt_from_other_resources, holders_of};
use super::{
    checkpoint::{Checkpoint, Entry},
    holder::{Holder, Owner, UnitIndex},
    holdings::drop_shared_ids,
    liveness::Liveness,
};
use crate::inventory::units::{Served, UnitTable};

/// The kubelet records an allocation within moments, or not at all.
const ADMISSION_TIME: Duration = Duration::from_secs(10);

/// Lists every container that may have a device.
pub struct Containers {
    /// Lists those that are in the checkpoint.
    pub recorded: Vec<Holder>,
    /// Lists those that are not yet, each with the time of its allocation.
    admitting: Vec<(Holder, Instant)>,
}

impl Containers {
    /// Starts from the holders that an earlier process has stored.
    pub fn new(stored: impl Iterator<Item = Holder>, now: Instant) -> Self {
        let (admitting, recorded): (Vec<_>, _) = stored.partition(|holder| holder.owner == Owner::Admitting);
        Self { recorded, admitting: admitting.into_iter().map(|holder| (holder, now)).collect() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Holder> {
        self.recorded.iter().chain(self.admitting.iter().map(|(holder, _)| holder))
    }

    /// Notes that a container has just been given these ids.
    pub fn admit(&mut self, served: &Served, table: &UnitTable, ids: &[String], now: Instant) {
        self.admitting.retain(|(old, _)| old.resource != table.name() || !ids.contains(&old.unit.id));
        self.admitting.extend(holders_of(served, table, ids).into_iter().map(|holder| (holder, now)));
    }

    /// Takes in a holder that another plugin has stored. It replaces this plugin's, unless it is more of a guess.
    pub fn take_in(&mut self, stored: Holder) {
        let is_exact = |holder: &Holder| holder.physical.is_some() && holder.unit.index != UnitIndex::Foreign;
        let is_same = |holder: &&mut Holder| {
            stored::name(holder) == stored::name(&stored)
                && holder.device == stored.device
                && (is_exact(holder) || is_exact(&stored) || holder.physical == stored.physical)
        };
        match self.recorded.iter_mut().find(is_same) {
            Some(holder) if is_exact(holder) && !is_exact(&stored) => {}
            Some(holder) => *holder = stored,
            None => self.recorded.push(stored),
        }
    }

    /// Drops the holders that have left the checkpoint, and adds those that are new in it.
    pub fn follow(&mut self, checkpoint: &Checkpoint, served: &Served, now: Instant) {
        let mut before = std::mem::take(&mut self.recorded);
        for entry in &checkpoint.entries {
            let known = before.extract_if(.., |holder| entry.is_of(holder)).collect();
            let owner = Owner::container(entry.pod.clone(), entry.container.clone());
            let holders = self.holders_of_entry(entry, known, served);
            self.recorded.extend(holders.into_iter().map(|holder| Holder { owner: owner.clone(), ..holder }));
        }
        self.admitting.retain(|(_, time)| now - *time < ADMISSION_TIME);
    }

    /// Adds to the holders that an entry is known to have those that its allocation or the devices show.
    fn holders_of_entry(&mut self, entry: &Entry, mut holders: Vec<Holder>, served: &Served) -> Vec<Holder> {
        let table = served.table(&entry.resource);
        let is_guess = |holder: &Holder| {
            holder.physical.is_none() && table.is_some_and(|table| table.unit(&holder.unit.id).is_some())
        };
        let is_new = holders.is_empty();
        let admitted = self.admitting.extract_if(.., |(holder, _)| is_new && entry.has_unit_of(holder));
        holders.extend(admitted.map(|(holder, _)| holder));
        if is_new || holders.iter().any(is_guess) {
            let guesses = holders.extract_if(.., |holder| is_guess(holder)).collect_vec();
            for mut found in table.map(|table| adopt(entry, served, table)).unwrap_or_default() {
                if holders.iter().all(|holder| holder.device != found.device) {
                    let guessed = guesses.iter().filter(|guess| guess.device == found.device);
                    found.node_ids.extend(guessed.flat_map(|guess| guess.node_ids.clone()).collect_vec());
                    holders.push(found);
                }
            }
        }
        holders.extend(adopt_for_dra(entry, &holders, served));
        // More of a foreign entry's devices can turn up later.
        let is_foreign = holders.iter().all(|holder| holder.unit.index == UnitIndex::Foreign);
        if is_foreign || holders.iter().any(|holder| holder.physical.is_none()) {
            let mut found = adopt_from_other_resources(entry, served);
            found.retain(|new| holders.iter().all(|holder| holder.physical != new.physical));
            holders.extend(found);
        }
        holders
    }

    /// Takes in which nodes the devices share now.
    pub fn compare(&mut self, served: &Served) {
        drop_shared_ids(&served.resources, &mut self.recorded);
    }

    /// Takes in how each pod stands and is named, and where each holder's paths lead now.
    pub fn refresh(&mut self, liveness: &Liveness, host: &Host) {
        for holder in self.recorded.iter_mut().chain(self.admitting.iter_mut().map(|(holder, _)| holder)) {
            if let Owner::Container { pod, state, pod_name, .. } = &mut holder.owner {
                *state = liveness.of(pod);
                *pod_name = liveness.pods.by_kubelet_uid(pod).map(Pod::key);
            }
            let nodes = holder.nodes_now(host);
            holder.node_ids.extend(nodes.iter().flat_map(DeviceNode::ids).cloned());
        }
    }
}
