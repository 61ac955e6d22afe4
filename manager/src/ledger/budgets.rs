//! Keeps the cluster's PodDisruptionBudgets.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use linkmap_k8s::{
    objects::{BudgetObject, Metadata, Watched},
    pod::Pod,
    watch::WatchEvent,
};

/// What is kept of one budget.
pub struct Budget {
    /// Its namespace and name.
    pub key: (String, String),
    /// Counts the pods that may still be disrupted.
    pub allowed: u32,
    selector: Option<LabelSelector>,
    /// Names the pods that `allowed` already takes for gone.
    disrupted: Vec<String>,
}

impl Watched for Budget {
    type Object = BudgetObject;

    fn salvage(json: &str) -> Self {
        BudgetObject { metadata: Metadata::salvage(json), ..BudgetObject::default() }.into()
    }
}

impl From<BudgetObject> for Budget {
    fn from(BudgetObject { metadata, spec, status }: BudgetObject) -> Self {
        let status = status.unwrap_or_default();
        Self {
            key: (metadata.namespace.unwrap_or_default(), metadata.name.unwrap_or_default()),
            allowed: status.disruptions_allowed.unwrap_or(0).try_into().unwrap_or(0),
            selector: spec.and_then(|spec| spec.selector),
            disrupted: status.disrupted_pods.unwrap_or_default().into_keys().collect(),
        }
    }
}

/// The budgets by namespace and name, as last seen, once they have been listed.
#[derive(Default)]
pub struct Budgets(Option<HashMap<String, BTreeMap<String, Budget>>>);

impl Budgets {
    pub fn are_known(&self) -> bool {
        self.0.is_some()
    }

    pub fn apply(&mut self, change: WatchEvent<Budget>) {
        match (change, &mut self.0) {
            (WatchEvent::Listed(listed), all) => {
                *all = Some(HashMap::new());
                listed.into_iter().for_each(|budget| self.apply(WatchEvent::Applied(budget)));
            }
            (WatchEvent::Applied(budget), Some(all)) => {
                let (namespace, name) = budget.key.clone();
                all.entry(namespace).or_default().insert(name, budget);
            }
            (WatchEvent::Deleted(Budget { key: (namespace, name), .. }), Some(all)) => {
                all.entry(namespace).or_default().remove(&name);
                all.retain(|_, budgets| !budgets.is_empty());
            }
            _ => {}
        }
    }

    /// Lists the budgets that the pod's eviction would count against.
    pub fn covering<'a>(&'a self, pod: &Pod) -> impl Iterator<Item = &'a Budget> {
        let nearby = self.0.as_ref().filter(|_| !pod.is_terminating).and_then(|all| all.get(&pod.namespace));
        nearby.into_iter().flat_map(BTreeMap::values).filter(|budget| {
            budget.selector.as_ref().is_some_and(|selector| pod.scheduling.labels.matches(selector))
                && !budget.disrupted.contains(&pod.name)
        })
    }
}
