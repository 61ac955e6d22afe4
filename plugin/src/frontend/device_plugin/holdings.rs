//! Joins the three things that say who holds what: the units, the kubelet's checkpoint, and the pods.

use std::sync::Arc;

use tokio::sync::watch;

use super::{checkpoint::CheckpointResult, units::Served};
use crate::pods::Pods;

/// Holds all three as of one moment.
pub struct Holdings {
    pub served: Arc<Served>,
    pub checkpoint: CheckpointResult,
    pub pods: Arc<Pods>,
}

/// Follows all three.
#[derive(Clone)]
pub struct HoldingsWatch {
    pub served: watch::Receiver<Arc<Served>>,
    pub checkpoint: watch::Receiver<CheckpointResult>,
    pub pods: watch::Receiver<Arc<Pods>>,
}

impl HoldingsWatch {
    pub fn now(&self) -> Holdings {
        Holdings {
            served: self.served.borrow().clone(),
            checkpoint: self.checkpoint.borrow().clone(),
            pods: self.pods.borrow().clone(),
        }
    }

    /// Waits until any of them has changed.
    pub async fn changed(&mut self) {
        tokio::select! {
            _ = self.served.changed() => {}
            _ = self.checkpoint.changed() => {}
            _ = self.pods.changed() => {}
        }
    }
}
