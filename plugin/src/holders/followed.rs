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

    /// Says whether the other plugin offers devices of a followed resource, and this is not one of them.
    ///
    /// The kubelet lists only healthy ids, and none while that plugin restarts.
    pub fn is_left_out_by_other_plugin(&self, resource: &Resource, device: &Device) -> bool {
        let ids = || self.checkpoint.iter().flat_map(|checkpoint| checkpoint.registered_ids(&resource.name));
        resource.allocation.is_followed()
            && ids().next().is_some()
            && !ids().any(|id| is_id_of(&device.info.id, id))
    }

    /// Warns of each followed resource whose holders cannot be told.
    pub(super) fn followed_warnings(&self) -> Vec<String> {
        let warning = |resource: &Resource| {
            let Resource { name, source, .. } = resource;
            let id = self.unknown_id(resource)?;
            Some(format!(
                "a pod holds the id {id:?} of {name}, which is none of this rule's devices, so the labels {}.free-* are withdrawn \
                 until it ends; give the rule the other plugin's cards and `partitions`",
                source.name
            ))
        };
        self.served.resources.iter().filter_map(|resource| warning(resource)).collect()
    }
}
