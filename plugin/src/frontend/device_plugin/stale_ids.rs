//! Finds ids in the kubelet's checkpoint that today's resources do not explain. No I/O.
//!
//! The kubelet counts every new id as free, even where a pod holds its card under an old one.

use std::{collections::HashSet, sync::Arc};

use super::{
    checkpoint::{Checkpoint, Entry},
    units::UnitTable,
};

/// Returns a warning for each resource whose cards are held under other ids.
///
/// If `may_skip` allows it, a resource that another plugin seems to serve is removed instead.
pub fn check(
    resources: &mut Vec<Arc<UnitTable>>,
    checkpoint: &Checkpoint,
    may_skip: impl Fn(&str) -> bool,
    is_alive: impl Fn(&str) -> bool,
) -> Vec<String> {
    let offered: HashSet<_> = resources.iter().map(|table| table.name().to_owned()).collect();
    let live = || checkpoint.entries.iter().filter(|entry| is_alive(&entry.pod));
    let mut warnings = Vec::new();
    resources.retain(|table| {
        let name = table.name();
        let is_unknown = |id: &&String| table.unit(id).is_none();
        let held =
            live().filter(|entry| entry.resource == name).flat_map(|entry| &entry.ids).find(is_unknown);
        // Other unknown ids say nothing, since any card that failed while the plugin was down leaves some.
        let registered =
            || checkpoint.registered_ids(name).filter(is_unknown).find(|id| names_a_card(table, id));
        if let Some(id) = held.or_else(registered).filter(|_| may_skip(name)) {
            warnings.push(format!(
                "{name} is skipped: the kubelet's checkpoint holds the id {id:?}, which we would not offer, \
                 so another plugin seems to serve it; name it in --config to take it over"
            ));
            return false;
        }
        let held = held.map(|id| format!("the id {id:?} of {name}, which is no longer offered"));
        if let Some(held) = held.or_else(|| live().find_map(|entry| held_another_way(entry, table, &offered)))
        {
            warnings.push(format!(
                "the kubelet's checkpoint holds {held}; that card can be double-booked until its pod ends, \
                 so drain the node before changing how cards are named or shared"
            ));
        }
        true
    });
    warnings
}

/// Describes an entry that holds one of the table's cards in units of another size, or as a resource that is gone.
fn held_another_way(
    Entry { resource, ids, mib, .. }: &Entry,
    table: &UnitTable,
    offered: &HashSet<String>,
) -> Option<String> {
    if resource == table.name() {
        let now = table
            .resource
            .allocation
            .memory()
            .map(|memory| memory.unit.get().saturating_mul(ids.len() as u64));
        return mib
            .filter(|_| *mib != now)
            .map(|mib| format!("a share of {mib} MiB of {resource} in units of another size"));
    }
    let id = ids.iter().find(|id| !offered.contains(resource) && names_a_card(table, id))?;
    Some(format!("the id {id:?} of {resource}, whose card is now offered as {}", table.name()))
}

/// Says whether `id` stands for one of the table's cards. Every vendor's ids start with the card's own.
fn names_a_card(table: &UnitTable, id: &str) -> bool {
    let mut rests = table.resource.devices.iter().filter_map(|device| id.strip_prefix(&device.info.id));
    table.resource.is_exclusive && rests.any(|rest| rest.is_empty() || rest.starts_with(['-', ':']))
}
