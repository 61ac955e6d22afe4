//! Combines what each rule's source found into the resources that are offered. No I/O.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{model::Resource, source::Rule};

use super::{
    ownership::{Assignments, Ownership},
    worker::RuleState,
};
use crate::config::ConfigKind;

/// From Kubernetes 1.36 a pod's status lists each of its ids, and about 26,000 would pass etcd's limit on an object.
const MANY_UNITS: u32 = 4096;

/// Each unit takes about 200 bytes, and the chart allows the plugin 256 MiB.
const MAX_UNITS: u64 = 256 * MANY_UNITS as u64;

/// An error names this many of a resource's devices that are offered twice.
const MAX_NAMED: usize = 16;

/// Says what the front ends can offer.
#[derive(Clone, Copy)]
pub struct FrontEndChecks {
    /// Removes the devices that a sharing runtime or DRA cannot be told of, and returns the reason for each.
    pub remove_unusable: fn(&mut Resource) -> Vec<String>,
    /// Fails if a resource cannot be offered beside the others.
    pub validate: fn(&Resource, &[&Resource]) -> Result<()>,
}

/// The resources to offer, each with its rule, and all that there is to say of the rest.
#[derive(Default)]
pub struct Plan {
    pub resources: Vec<PlannedResource>,
    /// Lists the rules in force, also those that find nothing.
    pub rules: Vec<Arc<Rule>>,
    /// Lists the resources that will be offered once their hardware is provisioned.
    unprovisioned: Vec<Arc<Resource>>,
    /// Counts the units of `resources`.
    units: u64,
    /// Lists the reasons to refuse the config. Once it is in force, each costs only what it names.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    /// Says which drivers do not answer. Without a config, that is usually because the node has no such cards.
    pub outages: Vec<String>,
    /// Names the rights without which some devices cannot be listed. The others are served.
    pub missing_rights: Vec<String>,
    pub skipped: Vec<String>,
    /// Describes the changes to hardware that wait for the config to be accepted.
    pub pending: Vec<String>,
}

/// A resource with the devices that are there now.
#[derive(Clone)]
pub struct PlannedResource {
    pub rule: Arc<Rule>,
    pub resource: Arc<Resource>,
    /// Is false if a device that leaves the resource is not at fault: its source lists those itself, or
    /// provisioning is about to replace it.
    pub keeps_gone_devices: bool,
}

impl Plan {
    /// Makes the plan that follows `before`. A resource stays as it was if its new form is not valid.
    pub fn new(rules: &[RuleState], kind: ConfigKind, before: &Self, checks: FrontEndChecks) -> Self {
        let mut assignments = earlier_assignments(rules, before);
        let mut plan =
            Self { rules: rules.iter().map(|state| state.rule.clone()).collect(), ..Self::default() };
        for (index, RuleState { rule, scans, is_hung }) in rules.iter().enumerate() {
            let source = rule.common.source.name;
            let place = match kind {
                ConfigKind::Resources => format!("resources[{index}] ({source})"),
                ConfigKind::Generic => format!("devices[{index}]"),
                ConfigKind::Default | ConfigKind::Smarter => source.into(),
            };
            let placed = |text: &String| format!("{place}: {text}");
            plan.errors.extend(scans.error.iter().map(placed));
            plan.pending.extend(scans.pending.iter().map(placed));
            if *is_hung {
                plan.warnings
                    .push(format!("{place}: a call to the driver hangs; its devices stay as last seen"));
            }
            let Some(scan) = &scans.last_good else { continue };
            plan.warnings.extend(scan.warnings.iter().map(placed));
            plan.missing_rights.extend(scan.missing_right.iter().map(placed));
            plan.skipped.extend(scan.skipped.iter().map(placed));
            if let Some(outage) = &scan.outage {
                plan.outages.push(format!("{place}: {}; will keep trying", outage.cause));
            } else if scan.resources.is_empty()
                && scan.warnings.is_empty()
                && scan.missing_right.is_none()
                && kind != ConfigKind::Default
            {
                plan.warnings.push(format!("{place} matches nothing"));
            }
            for found in &scan.resources {
                let old =
                    before.resources.iter().find(|old| old.rule == *rule && old.resource.name == found.name);
                let Some(resource) = plan.without_conflicts(&place, kind, found, &mut assignments, checks)
                else {
                    continue;
                };
                plan.unprovisioned.extend((!scans.pending.is_empty()).then(|| resource.clone()));
                let resource = plan.validated(&place, resource, old.map(|old| &old.resource), checks);
                let keeps_gone_devices = !scan.lists_gone_devices && scans.pending.is_empty();
                let planned = |resource| PlannedResource { rule: rule.clone(), resource, keeps_gone_devices };
                plan.resources.extend(resource.map(planned));
            }
        }
        plan.carry_over(rules, before, &mut assignments);
        plan
    }

    /// Keeps the resources of a replaced rule as last seen, while a rule of the same source has yet to see anything.
    fn carry_over<'a>(&mut self, rules: &[RuleState], before: &'a Self, assignments: &mut Assignments<'a>) {
        for old in &before.resources {
            let Resource { name, source, devices, .. } = &*old.resource;
            let is_blind = |state: &RuleState| state.rule.common.source == *source && state.is_blind();
            let mut is_free = |device| {
                !old.resource.is_exclusive()
                    || !matches!(assignments.assign(device, name), Ownership::Taken { .. })
            };
            if !self.rules.contains(&old.rule)
                && rules.iter().any(is_blind)
                && self.resources.iter().all(|other| other.resource.name != *name)
                && devices.iter().all(&mut is_free)
            {
                self.resources.push(old.clone());
            }
        }
    }

    /// Takes out the devices that the resource cannot have. Returns nothing if its name is taken.
    fn without_conflicts<'a>(
        &mut self,
        place: &str,
        kind: ConfigKind,
        found: &'a Arc<Resource>,
        assignments: &mut Assignments<'a>,
        checks: FrontEndChecks,
    ) -> Option<Arc<Resource>> {
        let name = &found.name;
        let mut others = self.resources.iter().map(|other| &other.resource).chain(&self.unprovisioned);
        if let Some(first) = others.find(|other| other.name == *name) {
            // Two rules may each ask for the one monitoring resource.
            if first != found || found.is_exclusive() {
                self.errors
                    .push(format!("{place}: an earlier rule offers {name} too; give one of them a `name`"));
            }
            return None;
        }
        let mut resource = found.clone();
        if found.allocation.limit().is_some() || found.allocation.is_dra() {
            let reasons = (checks.remove_unusable)(Arc::make_mut(&mut resource));
            self.errors.extend(reasons.iter().map(|reason| format!("{place}: {reason}")));
        }
        let mut taken = HashSet::new();
        for device in found.devices.iter().filter(|device| found.is_exclusive() && !device.is_gone) {
            match assignments.assign(device, name) {
                Ownership::Sole => {}
                Ownership::SharesNode { node, owner } => {
                    self.warnings.push(format!("{place}: both {owner} and {name} give containers {node}"))
                }
                Ownership::Taken { what, owner } if kind == ConfigKind::Generic => self.warnings.push(
                    format!("{place}: both {owner} and {name} offer {what}, so two pods can hold it at once"),
                ),
                Ownership::Taken { what, owner } => {
                    if taken.len() < MAX_NAMED {
                        self.errors.push(format!(
                            "{place}: {what} would be offered twice, as {owner} and as {name}; `except` leaves it out of one rule"
                        ));
                    }
                    taken.insert(&device.info.id);
                }
            }
        }
        if taken.len() > MAX_NAMED {
            self.errors
                .push(format!("{place}: and so would {} more devices of {name}", taken.len() - MAX_NAMED));
        }
        if !taken.is_empty() {
            Arc::make_mut(&mut resource).devices.retain(|device| !taken.contains(&device.info.id));
        }
        Some(resource)
    }

    /// Returns the resource to offer: the `new` one, or the `old` one if the new is the same or is not valid.
    fn validated(
        &mut self,
        place: &str,
        new: Arc<Resource>,
        old: Option<&Arc<Resource>>,
        checks: FrontEndChecks,
    ) -> Option<Arc<Resource>> {
        let checked = match old {
            // All of DRA's resources are in one slice, so one that has not changed can still cease to fit.
            Some(old) if !new.allocation.is_dra() && *old == new => Ok(old.clone()),
            _ => {
                let others = self.resources.iter().map(|other| &*other.resource).collect_vec();
                (checks.validate)(&new, &others).map(|()| new)
            }
        };
        let resource = match checked.and_then(|resource| self.check_room(&resource).map(|()| resource)) {
            Ok(resource) => resource,
            Err(error) => {
                self.errors.push(format!("{place}: {error:#}"));
                old?.clone()
            }
        };
        self.units += count_units(&resource);
        let (empty, with_units): (Vec<_>, Vec<_>) =
            resource.devices.iter().partition(|device| resource.units_of(device) == 0);
        for device in empty.into_iter().filter(|_| resource.allocation.memory().is_some()) {
            let reason = match resource.memory_mib(device) {
                Some(mib) => format!("its {mib} MiB are less than one unit"),
                None => "its memory is unknown; state it with `card-memory`".into(),
            };
            self.warnings.push(format!("{place}: {} is skipped: {reason}", device.info.id));
        }
        let most = with_units.iter().map(|device| resource.units_of(device)).max();
        if let Some(units) = most.filter(|&most| most > MANY_UNITS && !resource.allocation.is_dra()) {
            self.warnings.push(format!(
                "{place}: {} has {units} units on one device. From Kubernetes 1.36 a pod's status lists each id that it holds, \
                 and tens of thousands no longer fit in etcd; prefer at most {MANY_UNITS}",
                resource.name
            ));
        }
        (!with_units.is_empty() || old.is_some()).then_some(resource)
    }

    fn check_room(&self, resource: &Resource) -> Result<()> {
        ensure!(
            self.units + count_units(resource) <= MAX_UNITS,
            "with {}, the node would be over the limit of {MAX_UNITS} ids; use fewer or larger shares",
            resource.name
        );
        Ok(())
    }
}

/// Counts the ids that the kubelet is sent. Under DRA there are none.
fn count_units(resource: &Resource) -> u64 {
    if resource.allocation.is_dra() {
        return 0;
    }
    resource.devices.iter().map(|device| u64::from(resource.units_of(device))).sum()
}

/// Leaves each device with the resource that had it, as long as that resource's rule still finds it.
fn earlier_assignments<'a>(rules: &'a [RuleState], before: &Plan) -> Assignments<'a> {
    let mut assignments = Assignments::default();
    for found in rules.iter().flat_map(|state| &state.scans.last_good).flat_map(|scan| &scan.resources) {
        let old =
            before.resources.iter().filter(|old| old.resource.name == found.name && found.is_exclusive());
        let had: HashSet<_> =
            old.flat_map(|old| &old.resource.devices).map(|device| &device.physical).collect();
        for device in found.devices.iter().filter(|device| had.contains(&device.physical)) {
            assignments.assign(device, &found.name);
        }
    }
    assignments
}

#[cfg(test)]
mod tests;
