//! Reads how far the rollout of a DaemonSet or a Deployment has come.

use anyhow::Result;
use kube::Client;
use serde_json::Value;

use crate::api::Api;

/// Names a kind of workload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    DaemonSet,
    Deployment,
}

/// The numbers of a workload's pods.
#[derive(Debug)]
pub struct Rollout {
    pub kind: Kind,
    pub name: String,
    pub desired: u64,
    pub updated: u64,
    pub ready: u64,
    /// Is false until the workload's controller has seen the latest spec.
    is_current: bool,
}

impl Rollout {
    pub async fn get(client: &Client, kind: Kind, namespace: &str, name: &str) -> Result<Self> {
        let (plural, pointers) = match kind {
            Kind::DaemonSet => (
                "daemonsets",
                ["/status/desiredNumberScheduled", "/status/updatedNumberScheduled", "/status/numberReady"],
            ),
            Kind::Deployment => {
                ("deployments", ["/spec/replicas", "/status/updatedReplicas", "/status/readyReplicas"])
            }
        };
        let object: Value = Api::workloads_in(client, namespace, plural).get(name).await?;
        // Kubernetes leaves out a count of 0.
        let number = |pointer| object.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        let [desired, updated, ready] = pointers.map(number);
        let is_current = number("/status/observedGeneration") >= number("/metadata/generation");
        Ok(Self { kind, name: name.to_owned(), desired, updated, ready, is_current })
    }

    /// Says whether every pod is up to date and ready.
    pub fn is_complete(&self) -> bool {
        self.is_current && self.updated >= self.desired && self.ready >= self.desired
    }
}
