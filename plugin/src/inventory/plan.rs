//! Combines what each rule's source found into the resources that are offered. No I/O.

use std::sync::Arc;

use anyhow::Result;
use linkmap::{resource::Resource, source::Rule};

use super::{
    ownership::{Owners, Ownership},
    worker::RuleState,
};
use crate::{config::ConfigKind, prepare};

/// From Kubernetes 1.36 a pod's status lists each of its ids, and about 26,000 would pass etcd's limit on an object.
const MANY_UNITS: u32 = 4096;

/// Says whether the front ends can offer a resource, and if not, why.
pub type Validate = fn(&Resource) -> Result<()>;

/// Holds the resources to offer, each with its rule, and all that there is to say of the rest.
#[derive(Default)]
pub struct Plan {
    resources: Vec<(Arc<Rule>, Arc<Resource>)>,
    /// Lists the resources that will be offered once their hardware is provisioned.
    unprovisioned: Vec<Resource>,
    /// Lists the reasons to refuse the config. Once it is in force, each costs only what it names.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    pub skipped: Vec<String>,
    /// Describes the changes to hardware that wait for the config to be accepted.
    pub pending: Vec<String>,
}

impl Plan {
    /// Makes the plan that follows `before`. A resource stays as it was if its new form is not valid.
    pub fn new(rules: &[RuleState], kind: ConfigKind, before: &Self, validate: Validate) -> Self {
        // A device stays with the resource that has it, since a pod may hold it there.
        let mut owners = Owners::default();
        for resource in
            rules.iter().flat_map(|state| before.of_rule(&state.rule)).filter(|old| old.is_exclusive)
        {
            resource.devices.iter().for_each(|device| drop(owners.assign(device, &resource.name)));
        }

        let mut plan = Self::default();
        for (index, RuleState { rule, scans, is_hung }) in rules.iter().enumerate() {
            let source = rule.common.source.name;
            let place = if kind == ConfigKind::Resources {
                format!("resources[{index}] ({source})")
            } else {
                source.into()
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
            plan.skipped.extend(scan.skipped.iter().map(placed));
            if let Some(outage) = &scan.outage {
                plan.warnings.push(format!("{place}: {}; will keep trying", outage.cause));
            } else if scan.resources.is_empty() && scan.warnings.is_empty() && kind != ConfigKind::Default {
                plan.warnings.push(format!("{place} matches nothing"));
            }
            for found in &scan.resources {
                let old = before.of_rule(rule).find(|old| old.name == found.name);
                let Some(resource) = plan.without_conflicts(&place, found.clone(), &mut owners) else {
                    continue;
                };
                plan.unprovisioned.extend((!scans.pending.is_empty()).then(|| resource.clone()));
                let resource = plan.validated(&place, resource, old, validate);
                plan.resources.extend(resource.map(|resource| (rule.clone(), resource)));
            }
        }
        plan
    }

    pub fn resources(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.resources.iter().map(|(_, resource)| resource)
    }

    fn of_rule(&self, rule: &Arc<Rule>) -> impl Iterator<Item = &Arc<Resource>> {
        self.resources.iter().filter(|(own, _)| Arc::ptr_eq(own, rule)).map(|(_, resource)| resource)
    }

    /// Takes out the devices that the resource cannot have. Returns nothing if its name is taken.
    fn without_conflicts(
        &mut self,
        place: &str,
        mut resource: Resource,
        owners: &mut Owners,
    ) -> Option<Resource> {
        let name = resource.name.clone();
        let first =
            self.resources().map(Arc::as_ref).chain(&self.unprovisioned).find(|other| other.name == name);
        if let Some(first) = first {
            // Two rules may each ask for the one monitoring resource.
            if *first != resource || resource.is_exclusive {
                self.errors
                    .push(format!("{place}: an earlier rule offers {name} too; give one of them a `name`"));
            }
            return None;
        }
        self.errors.extend(
            prepare::remove_unusable(&mut resource).iter().map(|reason| format!("{place}: {reason}")),
        );
        if resource.is_exclusive {
            resource.devices.retain(|device| match owners.assign(device, &name) {
                Ownership::Sole => true,
                Ownership::SharesNode { node, owner } => {
                    self.warnings.push(format!("{place}: both {owner} and {name} give containers {node}"));
                    true
                }
                Ownership::Taken { what, owner } => {
                    self.errors
                        .push(format!("{place}: {what} would be offered twice, as {owner} and as {name}"));
                    false
                }
            });
        }
        Some(resource)
    }

    /// Returns the resource to offer: the `new` one, or the `old` one if the new is the same or is not valid.
    fn validated(
        &mut self,
        place: &str,
        new: Resource,
        old: Option<&Arc<Resource>>,
        validate: Validate,
    ) -> Option<Arc<Resource>> {
        let resource = match old {
            Some(old) if **old == new => old.clone(),
            _ => match validate(&new) {
                Ok(()) => Arc::new(new),
                Err(error) => {
                    self.errors.push(format!("{place}: {error:#}"));
                    old?.clone()
                }
            },
        };
        let (empty, with_units): (Vec<_>, Vec<_>) =
            resource.devices.iter().partition(|device| resource.units_of(device) == 0);
        for device in empty.into_iter().filter(|_| resource.allocation.memory().is_some()) {
            let reason = match resource.memory_mib(device) {
                Some(mib) => format!("its {mib} MiB are less than one unit"),
                None => "its memory is unknown; state it with `card-memory`".into(),
            };
            self.warnings.push(format!("{place}: {} is skipped: {reason}", device.info.id));
        }
        if let Some(units) =
            with_units.iter().map(|device| resource.units_of(device)).max().filter(|&most| most > MANY_UNITS)
        {
            self.warnings.push(format!(
                "{place}: {} has {units} units on one device. From Kubernetes 1.36 a pod's status lists each id that it holds, \
                 and tens of thousands no longer fit in etcd; prefer at most {MANY_UNITS}",
                resource.name
            ));
        }
        (!with_units.is_empty() || old.is_some()).then_some(resource)
    }
}

#[cfg(test)]
mod tests;
