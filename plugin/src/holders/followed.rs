//! Judges the resources of `api: none`, which another plugin hands out, by the kubelet's checkpoint. No I/O.

use linkmap::model::{Device, Resource};

use super::{
    containers::{
        adopt::may_have_got,
        other_plugins::{card_named_by, is_id_of},
    },
    snapshot::Snapshot,
};

impl Snapshot {
    /// Returns an id that a pod holds of a followed resource, and that names none of its devices. Any may then be held.
    pub fn unknown_id(&self, resource: &Resource) -> Option<&str> {
        let table = self.served.table(&resource.name).filter(|_| resource.allocation.is_followed())?;
        let entries = self.checkpoint.as_ref().ok()?.entries_of(&resource.name);
        entries.filter(|entry| self.liveness.of(&entry.pod).may_be_alive()).find_map(|entry| {
            let is_known = |id: &str| {
                table.unit(id).is_some()
                    || card_named_by(resource, id).is_some_and(|card| may_have_got(entry, card))
            };
            entry.ids.iter().map(String::as_str).find(|id| !is_known(id))
        })
    }

    /// Says whether another plugin has registered a followed resource, and does not list this device as healthy.
    pub fn is_left_out_by_other_plugin(&self, resource: &Resource, device: &Device) -> bool {
        let checkpoint = self.checkpoint.as_ref().ok().filter(|_| resource.allocation.is_followed());
        checkpoint.is_some_and(|checkpoint| {
            checkpoint.is_registered(&resource.name)
                && !checkpoint.registered_ids(&resource.name).any(|id| is_id_of(&device.info.id, id))
        })
    }

    /// Warns of each followed resource whose holders cannot be told, or of which no plugin offers anything.
    pub(super) fn followed_warnings(&self) -> Vec<String> {
        let warning = |resource: &Resource| {
            let Resource { name, source, .. } = resource;
            let checkpoint = self.checkpoint.as_ref().ok().filter(|_| resource.allocation.is_followed())?;
            let Some(id) = self.unknown_id(resource) else {
                let is_listed = |device| !self.is_left_out_by_other_plugin(resource, device);
                return (!checkpoint.is_registered(name) || !resource.devices.iter().any(is_listed)).then(|| {
                    format!("no plugin offers any of this rule's devices as {name}; check that it runs, and the rule's `name`")
                });
            };
            Some(format!(
                "a pod holds the id {id:?} of {name}, which is none of this rule's devices, so the labels {}.free-* are withdrawn \
                 until it ends; give the rule the other plugin's cards and `partitions`",
                source.name
            ))
        };
        self.served.resources.iter().filter_map(|resource| warning(resource)).collect()
    }
}
