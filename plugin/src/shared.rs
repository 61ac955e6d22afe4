//! What the plugin's tasks tell each other.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::sync::{Mutex, watch};

use crate::{
    args::Args,
    cluster::{Admissions, Pods},
    host::Host,
    kubelet::checkpoint::{self, Checkpoint},
    resource::Resource,
    status::Status,
};

pub struct Shared {
    pub host: Host,
    pub plugin_dir: PathBuf,
    pub resources: watch::Sender<Vec<Arc<Resource>>>,
    /// Ticks when something in `plugin_dir` may have changed.
    pub directory: watch::Sender<()>,
    pub checkpoint: watch::Sender<Result<Arc<Checkpoint>, String>>,
    pub wants_pods: watch::Sender<bool>,
    pub pods: watch::Sender<Pods>,
    pub admissions: Admissions,
    /// One registration at a time.
    pub registering: Mutex<()>,
    pub status: Status,
}

impl Shared {
    pub fn new(args: &Args) -> anyhow::Result<Self> {
        let beside =
            || args.plugin_dir.parent().unwrap_or(&args.plugin_dir).join("pod-resources/kubelet.sock");
        let status = Status::default();
        status.unscanned.set(1);
        Ok(Self {
            host: Host::new(args)?,
            plugin_dir: args.plugin_dir.clone(),
            resources: watch::Sender::default(),
            directory: watch::Sender::default(),
            checkpoint: watch::Sender::new(checkpoint::read(&args.plugin_dir)),
            wants_pods: watch::Sender::default(),
            pods: watch::Sender::default(),
            admissions: Admissions::new(args.pod_resources_socket.clone().unwrap_or_else(beside)),
            registering: Mutex::default(),
            status,
        })
    }

    pub fn changes(&self) -> Changes {
        Changes(self.resources.subscribe(), self.checkpoint.subscribe(), self.pods.subscribe())
    }
}

/// Changes in who holds what.
pub struct Changes(
    watch::Receiver<Vec<Arc<Resource>>>,
    watch::Receiver<Result<Arc<Checkpoint>, String>>,
    watch::Receiver<Pods>,
);

impl Changes {
    pub async fn next(&mut self, patience: Duration) {
        tokio::select! {
            _ = self.0.changed() => {}
            _ = self.1.changed() => {}
            _ = self.2.changed() => {}
            () = tokio::time::sleep(patience) => {}
        }
    }
}
