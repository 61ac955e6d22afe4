//! Keeps the list of holders in step with the plugin's allocations and the kubelet's checkpoint. No I/O.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use itertools::Itertools;
use linkmap::model::DeviceNode;

use super::adopt::{adopt, adopt_for_dra, adopt_from_other_resources, holders_of};
use crate::{
    frontend::device_plugin::{
        checkpoint::Checkpoint,
        units::{Served, UnitTable},
    },
    inventory::holders::{Holder, HolderState, drop_shared_ids},
};

/// The kubelet records an allocation within moments, or not at all.
const ADMISSION_TIME: Duration = Duration::from_secs(10);

/// Holds every container that may have a device.
pub struct HolderList {
    /// Lists those that are in the checkpoint.
    recorded: Vec<Holder>,
    /// Lists those that are not yet, each with the time of its allocation.
    admitting: Vec<(Holder, Instant)>,
    /// Points to the devices that the holders were last compared with.
    compared: Weak<Served>,
}

impl HolderList {
    /// Starts from the holders that an earlier process has stored.
    pub fn new(stored: Vec<Holder>, now: Instant) -> Self {
        let (admitting, recorded): (Vec<_>, _) = stored.into_iter().partition(|holder| holder.pod.is_empty());
        let admitting =
            admitting.into_iter().map(|holder| (Holder { state: HolderState::Admitting, ..holder }, now));
        Self { recorded, admitting: admitting.collect(), compared: Weak::new() }
    }

    pub fn all(&self) -> Vec<Holder> {
        self.recorded.iter().chain(self.admitting.iter().map(|(holder, _)| holder)).cloned().collect()
    }

    /// Notes that a container has just been given these ids.
    pub fn admit(&mut self, served: &Served, table: &UnitTable, ids: &[String], now: Instant) {
        self.admitting.retain(|(old, _)| old.resource != table.name() || !ids.contains(&old.unit.1));
        let holders = holders_of(served, table, ids.iter());
        self.admitting.extend(
            holders.into_iter().map(|holder| (Holder { state: HolderState::Admitting, ..holder }, now)),
        );
    }

    /// Drops the holders that have left the checkpoint, and adds those that are new in it.
    pub fn follow(&mut self, checkpoint: &Checkpoint, served: &Served, now: Instant) {
        let mut before = std::mem::take(&mut self.recorded);
        for entry in &checkpoint.entries {
            let table = served.resources.iter().find(|table| table.name() == entry.resource);
            let mut own = before.extract_if(.., |holder| entry.is_of(holder)).collect_vec();
            let is_guess = |holder: &Holder| {
                holder.physical.is_none() && table.is_some_and(|table| table.unit(&holder.unit.1).is_some())
            };
            if own.is_empty() || own.iter().any(is_guess) {
                let is_admitted = |(holder, _): &mut (Holder, _)| {
                    holder.resource == entry.resource && entry.ids.contains(&holder.unit.1)
                };
                if own.is_empty() {
                    own.extend(self.admitting.extract_if(.., is_admitted).map(|(holder, _)| holder));
                }
                let guesses = own.extract_if(.., |holder| is_guess(holder)).collect_vec();
                for mut found in table.map(|table| adopt(entry, served, table)).unwrap_or_default() {
                    if own.iter().all(|holder| holder.device != found.device) {
                        let guessed = guesses.iter().filter(|guess| guess.device == found.device);
                        found.node_ids.extend(guessed.flat_map(|guess| guess.node_ids.clone()).collect_vec());
                        own.push(found);
                    }
                }
            }
            own.extend(adopt_for_dra(entry, &own, served, table));
            // More of a foreign entry's devices can turn up later. Its holders have no unit of ours.
            let is_foreign = own.iter().all(|holder| holder.unit.0 == u32::MAX);
            if is_foreign || own.iter().any(|holder| holder.physical.is_none()) {
                let mut found = adopt_from_other_resources(entry, served);
                found.retain(|new| own.iter().all(|holder| holder.physical != new.physical));
                own.extend(found);
            }
            let (pod, container) = (&entry.pod, &entry.container);
            self.recorded.extend(own.into_iter().map(|holder| Holder {
                pod: pod.clone(),
                container: container.clone(),
                ..holder
            }));
        }
        self.admitting.retain(|(_, time)| now - *time < ADMISSION_TIME);
    }

    /// Takes in which nodes the devices share now.
    pub fn compare(&mut self, served: &Arc<Served>) {
        if !std::mem::replace(&mut self.compared, Arc::downgrade(served)).ptr_eq(&self.compared) {
            drop_shared_ids(&served.plain_resources(), &mut self.recorded);
        }
    }

    /// Takes in how each pod stands and is named, and where each holder's paths lead now.
    pub fn refresh(
        &mut self,
        pod: impl Fn(&str) -> (HolderState, Option<String>),
        resolve: impl Fn(&str) -> Option<DeviceNode>,
    ) {
        for holder in &mut self.recorded {
            (holder.state, holder.pod_name) = pod(&holder.pod);
        }
        for holder in self.recorded.iter_mut().chain(self.admitting.iter_mut().map(|(holder, _)| holder)) {
            // Only /dev is sure to answer at once.
            for node in
                holder.paths.iter().filter(|path| path.starts_with("/dev/")).filter_map(|path| resolve(path))
            {
                holder.node_ids.extend(node.ids().cloned());
            }
        }
    }
}
