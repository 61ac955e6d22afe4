//! From what each rule's source found to the resources that are offered. No I/O.

use std::{collections::HashMap, sync::Arc};

use crate::{
    config::Rule,
    kubelet::checkpoint::Checkpoint,
    resource::Resource,
    source::Pool,
    worker::{Report, Worker},
};

#[derive(Default)]
pub struct Plan {
    pub resources: Vec<Arc<Resource>>,
    /// Reasons to refuse the config. Once it is in force they cost only what they name.
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
    pub skipped: Vec<String>,
}

impl Plan {
    /// A resource of `before` is kept if nothing about it has changed, or if its successor is faulty.
    pub fn new(workers: &[Arc<Worker>], is_implicit: bool, before: &[Arc<Resource>]) -> Self {
        let mut plan = Self::default();
        // A card stays with the resource that has it, since a pod may hold it there.
        let is_current = |resource: &&Arc<Resource>| {
            workers.iter().any(|worker| Arc::ptr_eq(&worker.rule, &resource.rule))
        };
        let mut owners = HashMap::new();
        for resource in before.iter().filter(is_current) {
            owners.extend(
                resource.pool.cards.iter().map(|card| (card.claim.clone(), resource.pool.name.clone())),
            );
        }

        for (index, worker) in workers.iter().enumerate() {
            let rule = &worker.rule;
            let source = rule.source.name();
            let place = if is_implicit || rule.smarter.is_some() {
                source.into()
            } else {
                format!("resources[{index}] ({source})")
            };
            let placed = |text: &String| format!("{place}: {text}");
            let Report { scan, error } = worker.report();
            plan.faults.extend(error.iter().map(placed));
            if worker.is_hung() {
                plan.warnings
                    .push(format!("{place}: a call to the driver hangs; its devices stay as last seen"));
            }
            let Some(scan) = scan else { continue };
            plan.warnings.extend(scan.warnings.iter().map(placed));
            plan.skipped.extend(scan.skipped.iter().map(placed));
            if scan.pools.is_empty() && scan.warnings.is_empty() && !is_implicit {
                plan.warnings.push(format!("{place} matches nothing"));
            }
            for pool in &scan.pools {
                plan.add(&place, rule, pool.clone(), &mut owners, before);
            }
        }
        plan
    }

    /// The kubelet counts every new id as free, even where pods hold its card under an old one.
    /// `may_yield` names the resources that are then better left to whoever serves them.
    pub fn heed(
        &mut self,
        checkpoint: &Checkpoint,
        may_yield: impl Fn(&str) -> bool,
        is_alive: impl Fn(&str) -> bool,
    ) {
        self.resources.retain(|resource| {
            let (name, orphan) = (resource.name(), checkpoint.orphan(resource, &is_alive));
            if let Some(id) = orphan.or_else(|| checkpoint.foreign_share(resource)).filter(|_| may_yield(name)) {
                self.warnings.push(format!(
                    "{name} is skipped: the kubelet's checkpoint holds the id {id:?}, which we would not offer, \
                     so another plugin seems to serve it; name it in --config to take it over"
                ));
                return false;
            }
            self.warnings.extend(orphan.map(|id| {
                format!(
                    "the kubelet's checkpoint holds the id {id:?} of {name}, which is no longer offered; its card can be \
                     double-booked until that pod ends, so drain the node before changing how cards are shared"
                )
            }));
            true
        });
    }

    fn add(
        &mut self,
        place: &str,
        rule: &Arc<Rule>,
        mut pool: Pool,
        owners: &mut HashMap<String, String>,
        before: &[Arc<Resource>],
    ) {
        let name = pool.name.clone();
        if let Some(first) = self.resources.iter().find(|resource| resource.pool.name == name) {
            // Two rules may each ask for the one monitoring resource.
            if first.pool != pool || pool.fixed_replicas.is_none() {
                self.faults
                    .push(format!("{place}: an earlier rule offers {name} too; give one of them a `name`"));
            }
            return;
        }
        pool.cards.retain(|card| {
            let owner = owners.entry(card.claim.clone()).or_insert_with(|| name.clone());
            if *owner != name {
                self.faults.push(format!(
                    "{place}: {} would be offered twice, as {owner} and as {name}",
                    card.claim
                ));
            }
            *owner == name
        });

        let old = before.iter().find(|old| old.pool.name == name && Arc::ptr_eq(&old.rule, rule));
        let built = match old {
            Some(old) if old.pool == pool => Ok(old.clone()),
            _ => Resource::new(rule.clone(), pool).map(Arc::new),
        };
        let resource = built
            .map_err(|error| self.faults.push(format!("{place}: {error:#}")))
            .ok()
            .or_else(|| old.cloned());
        self.warnings.extend(
            resource.iter().flat_map(|resource| &resource.warnings).map(|text| format!("{place}: {text}")),
        );
        self.resources.extend(resource.filter(|resource| !resource.units.is_empty() || old.is_some()));
    }
}
