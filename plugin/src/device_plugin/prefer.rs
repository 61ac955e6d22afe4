//! Decides which of the available ids a container should get. No I/O.

use std::collections::HashSet;

use itertools::Itertools;
use linkmap::pick::share::{
    self, UnitCounts,
    pod::{ContainerRequest, ResourceRequest},
};

use crate::{
    inventory::units::UnitTable, kubelet::proto::v1beta1::ContainerPreferredAllocationRequest,
    report::grant::Choice,
};

/// What is known about the pod being admitted. It steers among available ids, and can do no more.
#[derive(Clone, Debug, Default)]
pub struct PodHints {
    /// Lists the ids that containers hold already, whatever the kubelet says is available.
    pub ids_in_use: HashSet<String>,
    /// Lists the cards that a scheduler chose for the whole pod.
    pub annotated_cards: Vec<String>,
    /// Lists the ids that the pod's earlier containers got.
    pub earlier_ids: Vec<String>,
    pub pod_units: u32,
    /// Lists the requests of this container and of the pod's later ones.
    pub containers: Vec<ContainerRequest>,
    pub requires_links: bool,
}

/// Returns the preferred ids, and what they were chosen from. It never fails, since that would fail the pod; the
/// kubelet fills up a short answer.
pub fn prefer(
    table: &UnitTable,
    request: &ContainerPreferredAllocationRequest,
    hints: &PodHints,
) -> (Vec<String>, Choice) {
    let UnitTable { units, resource, graph, .. } = table;
    let allocation = &resource.allocation;
    let mut is_free = vec![false; units.len()];
    let available = request.available_device_ids.iter().filter(|id| !hints.ids_in_use.contains(*id));
    available.filter_map(|id| table.position(id)).for_each(|at| is_free[at] = units[at].healthy);
    let mut is_taken = vec![false; units.len()];
    let required = request.must_include_device_ids.iter().filter_map(|id| table.position(id));
    required.for_each(|at| is_taken[at] = true);

    let mut before = vec![UnitCounts::default(); resource.devices.len()];
    for (at, unit) in units.iter().enumerate() {
        let counts = &mut before[unit.device];
        match (is_taken[at], is_free[at]) {
            (true, _) => counts.taken += 1,
            (false, true) => counts.free += 1,
            (false, false) => counts.used += 1,
        }
    }
    let size = u32::try_from(request.allocation_size).unwrap_or(0);
    let need = size.saturating_sub(before.iter().map(|counts| counts.taken).sum());
    let require_links = allocation.requires_links() || hints.requires_links;
    let planned = follow_hints(table, &before, need, hints).or_else(|| plan_pod(table, &before, hints));
    let is_steered = planned.is_some()
        && (!hints.annotated_cards.is_empty() || hints.containers.len() > 1 || !hints.earlier_ids.is_empty());
    let mut after = planned.unwrap_or_else(|| {
        let mut counts = before.clone();
        share::take(graph, allocation.policy(), &mut counts, need, require_links);
        counts
    });
    let list = |all: &[UnitCounts], count: fn(&UnitCounts) -> u32| {
        let devices = resource.devices.iter().zip(all.iter().map(count)).filter(|(_, count)| *count > 0);
        devices.map(|(device, count)| format!("{}={count}", device.info.id)).join(",")
    };
    tracing::debug!(
        "picked [{}] for {size} of {}; free [{}], must include [{}], annotated {:?}, policy {:?}, require links {require_links}",
        list(&after, |counts| counts.taken),
        table.name(),
        list(&before, |counts| counts.free),
        list(&before, |counts| counts.taken),
        hints.annotated_cards,
        allocation.policy(),
    );

    let mut ids = Vec::new();
    for (at, unit) in units.iter().enumerate() {
        let counts = &mut after[unit.device];
        let is_new = !is_taken[at] && is_free[at] && counts.taken > before[unit.device].taken;
        counts.taken -= u32::from(is_new);
        if is_taken[at] || is_new {
            ids.push(unit.id.clone());
        }
    }
    (ids, Choice { units: before, requires_links: require_links, is_steered })
}

/// Returns each card's counts after doing as the hints say, if that can be done in full.
fn follow_hints(
    table: &UnitTable,
    before: &[UnitCounts],
    need: u32,
    hints: &PodHints,
) -> Option<Vec<UnitCounts>> {
    let allocation = &table.resource.allocation;
    let position = |id: &String| table.resource.devices.iter().position(|device| device.info.id == *id);
    let mut annotated = hints.annotated_cards.iter().filter_map(position).collect_vec();
    let earlier =
        hints.earlier_ids.iter().unique().filter_map(|id| Some(table.unit(id)?.device)).collect_vec();
    let mut cards = before.to_vec();
    let mut take = |card: usize, units: u32| {
        cards[card].free = cards[card].free.checked_sub(units)?;
        cards[card].taken += units;
        Some(())
    };

    if allocation.policy().is_one_card() {
        // All of a pod's shares sit on one card, so it must have room for the later ones too.
        let rest = hints.pod_units.saturating_sub(earlier.len() as u32).max(need);
        let picked = || {
            let mut trial = before.to_vec();
            share::take(&table.graph, allocation.policy(), &mut trial, rest, false);
            trial.iter().position(|card| card.taken > 0)
        };
        let started = before.iter().position(|card| card.taken > 0).or(earlier.first().copied());
        let annotated = annotated.first().copied().filter(|&card| before[card].free >= rest);
        take(started.or(annotated).or_else(picked)?, need)?;
        return Some(cards);
    }

    for card in earlier {
        annotated.iter().position(|&other| other == card).map(|at| annotated.remove(at));
    }
    let followed = annotated.into_iter().filter_map(|card| take(card, 1)).take(need as usize).count();
    // Allocate would refuse such a set, or that of a later container.
    let is_refused = || {
        !table.graph.is_connected(&share::taken_cards(&cards))
            || hints.containers.len() > 1 && plan_pod(table, &cards, hints).is_none()
    };
    (followed == need as usize && !(allocation.requires_links() && is_refused())).then_some(cards)
}

/// Returns each card's counts after serving this container in a way that suits the pod's later ones, if it has any.
fn plan_pod(table: &UnitTable, before: &[UnitCounts], hints: &PodHints) -> Option<Vec<UnitCounts>> {
    let allocation = &table.resource.allocation;
    if hints.containers.len() < 2 || allocation.policy().is_one_card() {
        return None;
    }
    let plan = |links_whole_pod| {
        let containers = hints.containers.clone();
        let links_each_container = allocation.requires_links();
        let request = ResourceRequest { containers, links_each_container, links_whole_pod };
        request.plan(&table.graph, allocation.policy(), before)
    };
    // The pod's annotation binds only the manager.
    let plan = hints.requires_links.then(|| plan(true)).flatten().or_else(|| plan(false))?;
    let mut cards = before.to_vec();
    for &card in plan.first()? {
        cards[card].free -= 1;
        cards[card].taken += 1;
    }
    Some(cards)
}
