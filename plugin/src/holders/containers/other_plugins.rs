//! Finds ids in the kubelet's checkpoint that another plugin may have given out. No I/O.

use std::sync::Arc;

use linkmap::model::{Device, Resource};

use crate::{
    holders::{
        checkpoint::{Checkpoint, Entry},
        holder::Holder,
        liveness::Liveness,
    },
    inventory::units::{Served, UnitTable},
    pods::Pods,
};

/// Lists the entries of pods that may be alive, and that no holder stands for.
pub fn unrecorded<'a>(checkpoint: &'a Checkpoint, holders: &[Holder], liveness: &Liveness) -> Vec<&'a Entry> {
    let entries = checkpoint.entries.iter().filter(|entry| !holders.iter().any(|holder| entry.is_of(holder)));
    entries.filter(|entry| liveness.of(&entry.pod).may_be_alive()).collect()
}

/// Returns a warning if another plugin seems to serve the resource.
pub fn skip_warning(table: &UnitTable, checkpoint: &Checkpoint, unrecorded: &[&Entry]) -> Option<String> {
    let name = table.name();
    let held = unrecorded.iter().filter(|entry| entry.resource == name).flat_map(|entry| &entry.ids);
    let is_in_other_form = |id: &&String| card_named_by(&table.resource, id).is_some();
    // An unknown id in our own form says nothing, since a card that has failed or was renumbered leaves some.
    let has_other_shape = |id: &&String| table.units.iter().all(|unit| !has_same_shape(&unit.id, id));
    let is_unknown = |id: &&String| table.unit(id).is_none();
    let held = held.filter(is_unknown).filter(|id| is_in_other_form(id) || has_other_shape(id));
    let id =
        held.chain(checkpoint.registered_ids(name).filter(is_unknown).filter(is_in_other_form)).next()?;
    Some(format!(
        "{name} is skipped: the kubelet's checkpoint holds the id {id:?}, which we would not offer, \
         so another plugin seems to serve it; name it in --config to take it over"
    ))
}

/// Says whether two ids start with the same word and have the same punctuation, as `card0-0` and `card12-0` do.
fn has_same_shape(a: &str, b: &str) -> bool {
    let word = |id: &str| id.chars().take_while(char::is_ascii_alphabetic).collect::<String>();
    let punctuation = |id: &str| id.replace(|c: char| c.is_ascii_alphanumeric(), "");
    word(a) == word(b) && punctuation(a) == punctuation(b)
}

/// Returns a warning for each resource whose cards seem to be held as one that the plugin has no record of.
/// Another plugin's ids may only look like ours, so this is no reason to withhold a card.
pub fn warnings(served: &Served, unrecorded: &[&Entry], pods: &Pods) -> Vec<String> {
    let is_offered =
        |name: &String| served.inventory.device_plugin_resources().any(|resource| resource.name == *name);
    let warning = |table: &Arc<UnitTable>| {
        let others = unrecorded.iter().filter(|entry| !is_offered(&entry.resource));
        let mut ids = others.flat_map(|entry| entry.ids.iter().map(|id| (id, *entry)));
        let (id, Entry { resource, pod, .. }) =
            ids.find(|(id, _)| card_named_by(&table.resource, id).is_some())?;
        Some(format!(
            "the kubelet's checkpoint holds the id {id:?} of {resource}, whose card is now offered as {}; \
             that card can be double-booked until the pod {} ends, so drain the node before changing how cards are named or shared",
            table.name(),
            pods.describe(pod)
        ))
    };
    served.tables.iter().filter_map(warning).collect()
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
