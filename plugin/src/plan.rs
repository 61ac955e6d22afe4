//! From what each rule's source found to the resources that are offered. No I/O.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use linkmap_k8s::kubeshare;

use crate::{
    config::{Limit, Rule},
    kubelet::checkpoint::Checkpoint,
    resource::Resource,
    source::{Card, Pool},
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
        let mut owners = Owners::default();
        for resource in before.iter().filter(is_current) {
            for card in &resource.pool.cards {
                let _ = owners.take(card, resource.name(), resource.pool.fixed_replicas.is_none());
            }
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
            if let Some(outage) = &scan.outage {
                plan.warnings.push(format!("{place}: {}; will keep trying", outage.cause));
            } else if scan.pools.is_empty() && scan.warnings.is_empty() && !is_implicit {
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
        let names: HashSet<_> = self.resources.iter().map(|resource| resource.name().to_owned()).collect();
        self.resources.retain(|resource| {
            let (name, orphan) = (resource.name(), checkpoint.orphan(resource, &is_alive));
            if let Some(id) = orphan.or_else(|| checkpoint.foreign_share(resource)).filter(|_| may_yield(name)) {
                self.warnings.push(format!(
                    "{name} is skipped: the kubelet's checkpoint holds the id {id:?}, which we would not offer, \
                     so another plugin seems to serve it; name it in --config to take it over"
                ));
                return false;
            }
            let held = orphan.map(|id| format!("the id {id:?} of {name}, which is no longer offered"));
            let held = held.or_else(|| checkpoint.hidden_holder(resource, |name| names.contains(name), &is_alive));
            self.warnings.extend(held.map(|held| {
                format!(
                    "the kubelet's checkpoint holds {held}; that card can be double-booked until its pod ends, \
                     so drain the node before changing how cards are named or shared"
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
        owners: &mut Owners,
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
        let has_own_nodes = pool.fixed_replicas.is_none();
        if has_own_nodes && rule.share.limit == Limit::Gemini {
            for Card { device, .. } in
                pool.cards.extract_if(.., |card| !kubeshare::is_card_id(&card.device.id))
            {
                self.faults.push(format!(
                    "{place}: `limit: gemini` cannot use the id {:?}, which must be a file name of up to 128 \
                     letters, digits, '-', '_' and '.', with no '.' at the start",
                    device.id
                ));
            }
        }
        pool.cards.retain(|card| match owners.take(card, &name, has_own_nodes) {
            Ok(shared) => {
                self.warnings.extend(
                    shared.map(|(node, owner)| {
                        format!("{place}: both {owner} and {name} give containers {node}")
                    }),
                );
                true
            }
            Err((what, owner)) => {
                self.faults.push(format!("{place}: {what} would be offered twice, as {owner} and as {name}"));
                false
            }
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

/// Which resource has each card, and each card's device nodes.
#[derive(Default)]
struct Owners {
    claims: HashMap<String, String>,
    nodes: HashMap<String, String>,
}

/// A card or node, and the other resource that has it.
type Clash = (String, String);

impl Owners {
    /// A node under /dev is its own claim, so offering it and its card is offering one thing twice.
    /// A node that two cards merely list may be a control node.
    fn take(&mut self, card: &Card, resource: &str, has_own_nodes: bool) -> Result<Option<Clash>, Clash> {
        let other = |owners: &HashMap<String, String>, what: &str| {
            owners.get(what).filter(|owner| *owner != resource).map(|owner| (what.to_owned(), owner.clone()))
        };
        let nodes = || card.grant.nodes().filter(|_| has_own_nodes);
        let claimed = nodes().chain([card.claim.as_str()]).find_map(|what| other(&self.claims, what));
        if let Some(clash) = claimed.or_else(|| other(&self.nodes, &card.claim)) {
            return Err(clash);
        }
        self.claims.insert(card.claim.clone(), resource.to_owned());
        for node in nodes() {
            self.nodes.entry(node.to_owned()).or_insert_with(|| resource.to_owned());
        }
        Ok(nodes().find_map(|node| other(&self.nodes, node)))
    }
}
