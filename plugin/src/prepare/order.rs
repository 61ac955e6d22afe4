//! Tells a container in which order to number its cards, under `order: links`. No I/O.
//!
//! The variable hides any card that it does not list, so it must cover all of a container's cards of that vendor.

use itertools::Itertools;
use linkmap::{
    model::{ContainerEdits, Graph, OrderVariables, Selection},
    pick::numbering,
};

/// Sets the order of the cards of `selection`, if one beats the library's own. `all` has the container's every resource.
pub(super) fn add(selection: &Selection, all: &[Selection], edits: &mut ContainerEdits) {
    let Selection { resource, devices, .. } = selection;
    let Some(variables) = resource.source.order.as_ref().filter(|_| resource.allocation.orders_by_links())
    else {
        return;
    };
    // The links between two resources are not known, and the libraries number partitions in ways of their own.
    let is_plain =
        devices.iter().all(|device| device.info.pci.is_some() && device.info.partition_of.is_none());
    if !is_plain || count_cards(all, variables) > devices.len() {
        return;
    }
    let topology = resource.topology();
    let in_library = devices.iter().sorted_by_key(|device| (device.slot, device.info.pci));
    let cards = in_library.filter_map(|device| topology.position(&device.info.id)).collect_vec();
    let ordered = numbering::by_links(&Graph::new(&topology), &cards);
    if ordered != cards {
        set(variables, ordered.iter().flat_map(|card| cards.iter().position(|other| other == card)), edits);
    }
}

/// Says whether these cards, by themselves, get an order on the present links.
pub fn has_order(selection: &Selection) -> bool {
    let mut edits = ContainerEdits::default();
    add(selection, std::slice::from_ref(selection), &mut edits);
    !edits.env.is_empty()
}

/// Makes the `edits` of `all` of a container's devices override an order that one `part` of them has, since CDI cannot
/// unset a variable.
pub fn override_order(part: &Selection, all: &[Selection], edits: &mut ContainerEdits) {
    if let Some(variables) = &part.resource.source.order
        && !edits.env.contains_key(variables.list)
        && count_cards(all, variables) > part.devices.len()
    {
        set(variables, 0..count_cards(all, variables), edits);
    }
}

/// Takes an order out of some edits.
pub fn remove_order(variables: &OrderVariables, edits: &mut ContainerEdits) {
    edits
        .env
        .retain(|name, _| name != variables.list && variables.fixed.iter().all(|(fixed, _)| name != fixed));
}

/// Counts the devices to which the variables apply.
fn count_cards(all: &[Selection], variables: &OrderVariables) -> usize {
    let affected = all.iter().filter(|selection| selection.resource.source.order.as_ref() == Some(variables));
    affected.map(|selection| selection.devices.len()).sum()
}

fn set(variables: &OrderVariables, mut indices: impl Iterator<Item = usize>, edits: &mut ContainerEdits) {
    edits.set_env(variables.list, indices.join(","));
    variables.fixed.iter().for_each(|(name, value)| edits.set_env(name, value));
}
