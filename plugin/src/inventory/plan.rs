//! Combines what each rule's source found into the resources that are offered. No I/O.
//!
//! The result depends only on the rules, the hardware and the holders, so it is the same after a restart. Where
//! devices clash or do not all fit, only those are left out, and a held device is never one of them.

mod limits;

use std::{collections::HashSet, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    model::{Device, PhysicalId, Resource},
    source::{Rule, dev::ONE_AT_A_TIME},
};

use super::{
    ownership::{Assignments, Ownership, directory_warnings},
    worker::RuleState,
};
use crate::config::ConfigKind;

/// From Kubernetes 1.36 a pod's status lists each of its ids, and about 26,000 would pass etcd's limit on an object.
const MANY_UNITS: u32 = 4096;

/// A fault names this many of a resource's devices.
const MAX_NAMED: usize = 16;

/// Says what the front ends can offer.
#[derive(Clone, Copy)]
pub struct FrontEndChecks {
    /// Removes the devices that a sharing runtime or DRA cannot be told of, and returns the reason for each.
    pub remove_unusable: fn(&mut Resource) -> Vec<String>,
    /// Fails if a resource cannot be offered beside the others.
    pub validate: fn(&Resource, &[&Resource]) -> Result<()>,
}

/// Returns the ids of those of a resource's cards that pods hold as that resource.
pub type HeldCards<'a> = &'a dyn Fn(&Resource) -> HashSet<String>;

/// The resources to offer, each with its rule, and all that there is to say of the rest.
#[derive(Default)]
pub struct Plan {
    pub resources: Vec<PlannedResource>,
    /// Lists the rules in force, also those that find nothing.
    pub rules: Vec<Arc<Rule>>,
    /// Lists the cards whose virtual functions each rule may change.
    pub provisioned: Vec<(Arc<Rule>, PhysicalId)>,
    /// Lists the mistakes in the files that the config names, for which it is refused unless it is in force.
    pub errors: Vec<String>,
    /// Lists the clashes and overflows. Each costs only the devices in it.
    pub faults: Vec<String>,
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
    /// Identifies the cards that the rule has found, and that a fault keeps out of the resource.
    pub left_out: HashSet<PhysicalId>,
}

/// A resource that a rule has found, on its way into the plan.
struct Candidate<'a> {
    /// Names the rule in messages.
    place: String,
    state: &'a RuleState,
    found: &'a Arc<Resource>,
    held: HashSet<String>,
    /// Has those of the found devices that are still to be offered.
    resource: Arc<Resource>,
}

impl Candidate<'_> {
    fn is_held(&self, device: &Device) -> bool {
        self.held.contains(&device.info.id)
    }
}

impl Plan {
    /// Makes the plan that follows `before`.
    pub fn new(
        rules: &[RuleState],
        kind: ConfigKind,
        before: &Self,
        held: HeldCards,
        checks: FrontEndChecks,
    ) -> Self {
        let mut plan =
            Self { rules: rules.iter().map(|state| state.rule.clone()).collect(), ..Self::default() };
        let mut candidates = Vec::new();
        for (index, state) in rules.iter().enumerate() {
            let source = state.rule.common.source.name;
            let place = match kind {
                ConfigKind::Resources => format!("resources[{index}] ({source})"),
                ConfigKind::Generic => format!("devices[{index}]"),
                ConfigKind::Default | ConfigKind::Smarter | ConfigKind::Nvidia => source.into(),
            };
            plan.add_messages(&place, kind, state);
            for found in state.scans.last_good.iter().flat_map(|scan| &scan.resources) {
                let place = place.clone();
                candidates.push(Candidate {
                    place,
                    state,
                    found,
                    held: held(found),
                    resource: found.clone(),
                });
            }
        }

        let mut candidates = plan.with_distinct_names(candidates);
        let mut assignments = Assignments::default();
        for candidate in candidates.iter().filter(|candidate| candidate.found.is_exclusive()) {
            let found = candidate.found;
            let held = found.devices.iter().filter(|device| !device.is_gone && candidate.is_held(device));
            held.for_each(|device| drop(assignments.assign(device, found)));
        }
        for candidate in &mut candidates {
            plan.remove_conflicts(candidate, kind, &mut assignments, checks);
        }
        plan.faults.extend(limits::cut_to_fit(&mut candidates, before, checks));
        candidates.into_iter().for_each(|candidate| plan.add(candidate, before));
        plan.carry_over(rules, before, &mut assignments);
        plan.warnings.extend(directory_warnings(plan.resources.iter().map(|planned| &*planned.resource)));
        plan
    }

    /// Takes in all that a rule's scans have to say.
    fn add_messages(&mut self, place: &str, kind: ConfigKind, state: &RuleState) {
        let placed = |text: &String| format!("{place}: {text}");
        self.errors.extend(state.scans.error.iter().map(placed));
        if state.is_hung {
            self.warnings.push(format!("{place}: a call to the driver hangs; its devices stay as last seen"));
        }
        let Some(scan) = &state.scans.last_good else { return };
        self.faults.extend(scan.faults.iter().map(placed));
        self.warnings.extend(scan.warnings.iter().map(placed));
        self.missing_rights.extend(scan.missing_right.iter().map(placed));
        self.skipped.extend(scan.skipped.iter().map(placed));
        if let Some(outage) = &scan.outage {
            self.outages.push(format!("{place}: {}; will keep trying", outage.cause));
        } else if scan.resources.is_empty()
            && scan.warnings.is_empty()
            && scan.faults.is_empty()
            && scan.missing_right.is_none()
            && kind != ConfigKind::Default
        {
            self.warnings.push(format!("{place} matches nothing"));
        }
    }

    /// Leaves each name to the first rule whose devices pods hold under it, or else to the first rule.
    fn with_distinct_names<'a>(&mut self, candidates: Vec<Candidate<'a>>) -> Vec<Candidate<'a>> {
        let by_name = candidates.iter().enumerate().into_grouping_map_by(|(_, other)| &other.found.name);
        let owners = by_name.min_by_key(|_, (at, other)| (other.held.is_empty(), *at));
        let mut is_kept = Vec::new();
        for (at, Candidate { place, found, .. }) in candidates.iter().enumerate() {
            let (owner_at, owner) = owners[&found.name];
            // Two rules may each ask for the one monitoring resource.
            if at != owner_at && (owner.found != *found || found.is_exclusive()) {
                let other = if owner_at < at { "an earlier" } else { "a later" };
                self.faults.push(format!(
                    "{place}: {other} rule offers {} too, so this rule's devices are left out; give one of them a `name`",
                    found.name
                ));
            }
            is_kept.push(at == owner_at);
        }
        candidates
            .into_iter()
            .zip(is_kept)
            .filter_map(|(candidate, is_kept)| is_kept.then_some(candidate))
            .collect()
    }

    /// Takes out the devices that another resource has, and those that a front end cannot offer.
    fn remove_conflicts<'a>(
        &mut self,
        candidate: &mut Candidate<'a>,
        kind: ConfigKind,
        assignments: &mut Assignments<'a>,
        checks: FrontEndChecks,
    ) {
        let Candidate { place, found, held, resource, .. } = candidate;
        let found: &'a Resource = found;
        let name = &found.name;
        if found.allocation.limit().is_some() || found.allocation.is_dra() {
            let reasons = (checks.remove_unusable)(Arc::make_mut(resource));
            self.faults.extend(reasons.iter().map(|reason| format!("{place}: {reason}")));
        }
        // Which of two resources comes first depends on their holders, and a warning must not.
        let both = |owner: &str| format!("both {} and {}", owner.min(name), owner.max(name));
        let mut taken = HashSet::new();
        for device in found.devices.iter().filter(|device| found.is_exclusive() && !device.is_gone) {
            match assignments.assign(device, found) {
                Ownership::Sole => {}
                Ownership::SharesNode { node, owner } => {
                    self.warnings.push(format!("{} give containers {node}", both(owner)))
                }
                Ownership::Taken { what, owner } if kind == ConfigKind::Generic => {
                    self.warnings.push(format!("{} offer {what}; {ONE_AT_A_TIME}", both(owner)))
                }
                Ownership::Taken { what, owner } => {
                    if taken.len() < MAX_NAMED {
                        self.faults.push(format!(
                            "{place}: {what} would be offered twice, as {owner} and as {name}, so this rule gives no new pod {}; \
                             `except` leaves it out of one rule",
                            device.info.id
                        ));
                    }
                    taken.insert(&device.info.id);
                }
            }
        }
        if taken.len() > MAX_NAMED {
            self.faults
                .push(format!("{place}: and so would {} more devices of {name}", taken.len() - MAX_NAMED));
        }
        // What pods hold through both resources is withheld from further pods.
        taken.retain(|id| !held.contains(*id));
        if !taken.is_empty() {
            Arc::make_mut(resource).devices.retain(|device| !taken.contains(&device.info.id));
        }
    }

    /// Adds a candidate's resource, unless it has never had anything to offer.
    fn add(&mut self, Candidate { place, state, found, resource, .. }: Candidate, before: &Self) {
        let RuleState { rule, scans, .. } = state;
        let mut left_out = HashSet::new();
        if resource.devices.len() < found.devices.len() {
            left_out.extend(found.devices.iter().map(|card| card.physical.clone()));
            resource.devices.iter().for_each(|card| _ = left_out.remove(&card.physical));
        }
        if resource.allocation.functions().is_some() {
            for card in &resource.devices {
                self.provisioned.push((rule.clone(), card.physical.clone()));
                let pending = scans.pending.iter().filter(|(other, _)| *other == card.physical);
                self.pending.extend(pending.map(|(_, change)| format!("{place}: {change}")));
            }
        }
        self.warnings.extend(unit_warnings(&resource).iter().map(|warning| format!("{place}: {warning}")));

        let was_offered =
            before.resources.iter().any(|old| old.rule == *rule && old.resource.name == resource.name);
        if was_offered || resource.devices.iter().any(|device| resource.units_of(device) > 0) {
            let lists_gone_devices = scans.last_good.as_ref().is_some_and(|scan| scan.lists_gone_devices);
            let keeps_gone_devices = !lists_gone_devices && scans.pending.is_empty();
            self.resources.push(PlannedResource {
                rule: rule.clone(),
                resource,
                keeps_gone_devices,
                left_out,
            });
        }
    }

    /// Keeps the resources of a replaced rule as last seen, while a rule of the same source has yet to see anything.
    fn carry_over<'a>(&mut self, rules: &[RuleState], before: &'a Self, assignments: &mut Assignments<'a>) {
        for old in &before.resources {
            let Resource { name, source, devices, .. } = &*old.resource;
            let is_blind = |state: &RuleState| state.rule.common.source == *source && state.is_blind();
            let mut is_free = |device| {
                !old.resource.is_exclusive()
                    || !matches!(assignments.assign(device, &old.resource), Ownership::Taken { .. })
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
}

/// Warns of devices that have no unit, very many, or more than their memory.
fn unit_warnings(resource: &Resource) -> Vec<String> {
    let is_empty = |device: &&Device| resource.units_of(device) == 0 && resource.unit_mib().is_some();
    let skipped = |device: &Device| {
        let reason = match resource.memory_mib(device) {
            Some(mib) => format!("its {mib} MiB are less than one unit"),
            None => "its memory is unknown; state it with `card-memory`".into(),
        };
        format!("{} is skipped: {reason}", device.info.id)
    };
    let most = resource.devices.iter().map(|device| resource.units_of(device)).max();
    let too_many = most.filter(|&most| most > MANY_UNITS && !resource.allocation.is_dra()).map(|units| {
        format!(
            "{} has {units} units on one device. From Kubernetes 1.36 a pod's status lists each id that it holds, \
             and tens of thousands no longer fit in etcd; prefer at most {MANY_UNITS}",
            resource.name
        )
    });
    let overbooked = resource.devices.iter().find_map(|device| {
        let (stated, reported) = resource.memory_mib(device).zip(device.info.memory_mib)?;
        (stated > reported).then(|| {
            format!(
                "`card-memory` gives {} {stated} MiB, and it has {reported}, so its pods can run out of memory",
                device.info.id
            )
        })
    });
    resource.devices.iter().filter(is_empty).map(skipped).chain(too_many).chain(overbooked).collect()
}

#[cfg(test)]
mod tests;
