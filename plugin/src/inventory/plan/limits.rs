//! Leaves out the devices that do not fit into a device list, the slice, the node annotation or memory. No I/O.

use std::sync::Arc;

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::model::Resource;

use super::{Candidate, FrontEndChecks, MANY_UNITS, MAX_NAMED, Plan};

/// Each unit takes about 200 bytes, and the chart allows the plugin 256 MiB.
const MAX_UNITS: u64 = 256 * MANY_UNITS as u64;

/// Cuts the resources down to what fits, and returns a fault for each that has lost devices.
///
/// The room goes first to held devices, then to cards, and then to the smaller resources. So a rule that matches
/// ever more device nodes loses only its own.
pub(super) fn cut_to_fit(candidates: &mut [Candidate], before: &Plan, checks: FrontEndChecks) -> Vec<String> {
    let check = |resource: &Arc<Resource>, others: &[&Resource]| {
        let is_alone = !resource.allocation.is_dra() && resource.allocation.assigned_by().is_none();
        let is_unchanged = before.resources.iter().any(|old| Arc::ptr_eq(&old.resource, resource));
        if !(is_alone && is_unchanged) {
            (checks.validate)(resource, others)?;
        }
        check_units(resource, others)
    };
    let all = candidates.iter().map(|candidate| &*candidate.resource).collect_vec();
    if candidates.iter().enumerate().all(|(at, candidate)| check(&candidate.resource, &all[..at]).is_ok()) {
        return Vec::new();
    }

    let mut kept =
        candidates.iter().map(|candidate| with_first(candidate, candidate.held.len())).collect_vec();
    let order = (0..candidates.len()).sorted_by_key(|&at| {
        let resource = &candidates[at].resource;
        (!resource.source.has_cards, resource.all_handed_out().count())
    });
    let mut faults = Vec::new();
    for at in order {
        let candidate = &mut candidates[at];
        let others = kept[..at].iter().chain(&kept[at + 1..]).map(Arc::as_ref).collect_vec();
        if let Err(error) = check(&candidate.resource, &others) {
            let counts = (1..candidate.resource.devices.len()).collect_vec();
            let most = counts.partition_point(|&count| check(&with_first(candidate, count), &others).is_ok());
            faults.push(format!("{}: {error:#}. {}", candidate.place, name_left_out(candidate, most)));
            candidate.resource = with_first(candidate, most);
        }
        kept[at] = candidate.resource.clone();
    }
    faults
}

/// Lists the positions of a candidate's devices in the order in which they get room.
fn ranked(candidate: &Candidate) -> impl Iterator<Item = usize> {
    let devices = &candidate.resource.devices;
    (0..devices.len()).sorted_by_key(|&at| !candidate.is_held(&devices[at]))
}

/// Returns a candidate's resource with only the `count` devices that rank first.
fn with_first(candidate: &Candidate, count: usize) -> Arc<Resource> {
    let all = &candidate.resource;
    let devices = ranked(candidate).take(count).sorted().map(|at| all.devices[at].clone()).collect();
    Arc::new(Resource { devices, ..Resource::clone(all) })
}

fn name_left_out(candidate: &Candidate, kept: usize) -> String {
    let devices = &candidate.resource.devices;
    let ids = ranked(candidate).skip(kept).take(MAX_NAMED).map(|at| &devices[at].info.id).join(", ");
    let more = if devices.len() - kept > MAX_NAMED { " and more" } else { "" };
    format!("{kept} of its {} devices are offered, without {ids}{more}", devices.len())
}

fn check_units(resource: &Resource, others: &[&Resource]) -> Result<()> {
    ensure!(
        others.iter().chain([&resource]).map(|resource| count_units(resource)).sum::<u64>() <= MAX_UNITS,
        "with {}, the node would be over the limit of {MAX_UNITS} ids; use fewer or larger shares",
        resource.name
    );
    Ok(())
}

/// Counts the ids that the kubelet is sent. Under DRA there are none.
fn count_units(resource: &Resource) -> u64 {
    if resource.allocation.is_dra() {
        return 0;
    }
    resource.devices.iter().map(|device| u64::from(resource.units_of(device))).sum()
}
