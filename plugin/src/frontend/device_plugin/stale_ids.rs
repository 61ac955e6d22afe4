//! Finds ids in the kubelet's checkpoint that another plugin may have given out. No I/O.

use std::{collections::HashSet, sync::Arc};

use linkmap::model::{Device, Resource};

use super::{
    checkpoint::{Checkpoint, Entry},
    units::UnitTable,
};
use crate::inventory::holders::Holder;

/// Removes each resource that another plugin seems to serve, if `may_skip` allows it. Returns a warning for those,
/// and for each whose cards seem to be held as a resource that the plugin has no record of.
///
/// `live_pod` names the pod with a UID, unless that has ended.
pub fn check(
    resources: &mut Vec<Arc<UnitTable>>,
    checkpoint: &Checkpoint,
    holders: &[Holder],
    may_skip: impl Fn(&str) -> bool,
    live_pod: impl Fn(&str) -> Option<String>,
) -> Vec<String> {
    let offered: HashSet<_> = resources.iter().map(|table| table.name().to_owned()).collect();
    let is_recorded = |entry: &Entry| holders.iter().any(|holder| entry.is_of(holder));
    let unrecorded: Vec<_> = checkpoint
        .entries
        .iter()
        .filter(|entry| live_pod(&entry.pod).is_some() && !is_recorded(entry))
        .collect();
    let mut warnings = Vec::new();
    resources.retain(|table| {
        let name = table.name();
        let is_unknown = |id: &&String| table.unit(id).is_none();
        let held = || unrecorded.iter().filter(|entry| entry.resource == name).flat_map(|entry| &entry.ids).find(is_unknown);
        // Other unknown ids say nothing, since any card that failed while the plugin was down leaves some.
        let registered = || checkpoint.registered_ids(name).filter(is_unknown).find(|id| card_named_by(&table.resource, id).is_some());
        if let Some(id) = may_skip(name).then(|| held().or_else(registered)).flatten() {
            warnings.push(format!(
                "{name} is skipped: the kubelet's checkpoint holds the id {id:?}, which we would not offer, \
                 so another plugin seems to serve it; name it in --config to take it over"
            ));
            return false;
        }
        // Another plugin's ids may only look like ours, so this is no reason to withhold a card.
        let others = unrecorded.iter().filter(|entry| !offered.contains(&entry.resource));
        let mut ids = others.flat_map(|entry| entry.ids.iter().map(|id| (id, *entry)));
        if let Some((id, Entry { resource, pod, .. })) = ids.find(|(id, _)| card_named_by(&table.resource, id).is_some()) {
            let pod = live_pod(pod).unwrap_or_default();
            warnings.push(format!(
                "the kubelet's checkpoint holds the id {id:?} of {resource}, whose card is now offered as {name}; \
                 that card can be double-booked until the pod {pod} ends, so drain the node before changing how cards are named or shared"
            ));
        }
        true
    });
    warnings
}

/// Returns the card that an id of any form stands for.
pub fn card_named_by<'a>(resource: &'a Resource, id: &str) -> Option<&'a Device> {
    let devices = resource.devices.iter().chain(resource.all_handed_out());
    devices
        .filter(|device| is_id_of(device.offered_id(), id))
        .max_by_key(|device| device.offered_id().len())
        .filter(|_| resource.is_exclusive())
}

/// Says whether `id` may be that of a device or of one of its shares. Every vendor's ids start with the device's own.
pub fn is_id_of(device: &str, id: &str) -> bool {
    id.strip_prefix(device).is_some_and(|rest| {
        rest.is_empty() || rest.starts_with(['-', ':']) && rest.ends_with(|c: char| c.is_ascii_digit())
    })
}
