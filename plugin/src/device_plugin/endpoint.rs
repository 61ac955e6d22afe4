//! Keeps one resource's socket registered with the kubelet.
//!
//! A starting kubelet wipes the directory before it listens, and never redials a plugin. So the
//! order is: wait until it accepts, bind a fresh name, serve, register; and on any doubt, again.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use linkmap::host::PathWatch;
use linkmap_daemon::retry::Retry;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use super::{
    allocator::Allocator,
    readmission::Readmission,
    service::{OPTIONS, Service},
};
use crate::{
    hash::short_name,
    holders::Snapshot,
    inventory::units::UnitTable,
    kubelet::{
        directory::KUBELET,
        proto::{
            self,
            v1beta1::{
                RegisterRequest, device_plugin_server::DevicePluginServer,
                registration_client::RegistrationClient,
            },
        },
        socket::{self, GrpcService, Socket},
    },
};

const POLL: Duration = Duration::from_millis(50);
/// The kubelet itself gives up on reaching us after 10 s.
const REGISTER_DEADLINE: Duration = Duration::from_secs(15);
const STREAM_DEADLINE: Duration = Duration::from_secs(5);
/// A registration that has lasted this long counts as a success.
const STEADY: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(500);
const MAX_REQUEST: usize = 64 << 20;

/// What every endpoint knows of the kubelet.
pub struct Kubelet {
    pub plugin_dir: PathBuf,
    /// Ticks when something in `plugin_dir` may have changed.
    pub directory: watch::Receiver<()>,
    /// Lets the resources without holders register one at a time.
    pub registering: Mutex<()>,
    /// Is notified whenever the kubelet has accepted a resource.
    pub registered: Arc<Notify>,
    pub readmission: Arc<Readmission>,
}

/// Serves one resource, and registers it again whenever the kubelet has lost it.
pub async fn run(
    table: watch::Receiver<Arc<UnitTable>>,
    kubelet: Arc<Kubelet>,
    allocator: Arc<Allocator>,
) -> Infallible {
    let name = table.borrow().name().to_owned();
    let mut endpoint = Endpoint { name: name.clone(), table, allocator, retry: Retry::default() };
    let mut delay = Retry::new(FIRST_RETRY, LONGEST_RETRY);
    loop {
        let mut registered = None;
        let Err(error) = endpoint.register_and_serve(&kubelet, &mut registered).await;
        match registered {
            Some(_) => tracing::info!("{name} must register again: {error:#}"),
            None => endpoint.retry.failed(format!("cannot register {name}: {error:#}; will keep trying")),
        }
        if registered.is_some_and(|time| time.elapsed() > STEADY) {
            delay.reset_delay();
        }
        delay.wait().await;
    }
}

struct Endpoint {
    name: String,
    table: watch::Receiver<Arc<UnitTable>>,
    allocator: Arc<Allocator>,
    retry: Retry,
}

impl Endpoint {
    /// Runs one registration until it is lost, and sets `registered` to the time at which it succeeded.
    async fn register_and_serve(
        &mut self,
        kubelet: &Kubelet,
        registered: &mut Option<Instant>,
    ) -> Result<Infallible> {
        // A kubelet that starts admits its pods without waiting for plugins, so a resource with holders must not queue.
        let has_holders = |now: &Snapshot| now.holders.iter().any(|holder| holder.resource == self.name);
        let is_urgent = has_holders(&self.allocator.holders.now());
        let lock = if is_urgent { None } else { Some(kubelet.registering.lock().await) };
        let (channel, kubelet_socket) = wait_for_kubelet(kubelet).await;
        kubelet.readmission.update(&self.allocator.holders.now());
        // This is short whatever the resource's name, since a socket's path has only 107 bytes.
        let prefix = format!("{}{}-", socket::PREFIX, short_name(&self.name));
        let file = format!("{prefix}{:08x}.sock", fastrand::u32(..));
        let (socket, listener) = Socket::bind(kubelet.plugin_dir.join(&file))?;

        let streams = watch::Sender::new(false);
        let ended = CancellationToken::new();
        let _ends_streams = ended.clone().drop_guard();
        let service = Service {
            table: self.table.clone(),
            allocator: self.allocator.clone(),
            streams: streams.clone(),
            ended,
            readmission: kubelet.readmission.clone(),
            last_choice: Default::default(),
        };
        let service = DevicePluginServer::new(service).max_decoding_message_size(MAX_REQUEST);
        let serve = socket::serve(GrpcService::new(service), listener);

        let register = async {
            // What was counted of a pod's containers may have died with the last kubelet.
            self.allocator.admissions.forget(&self.name);
            let request = RegisterRequest {
                version: "v1beta1".into(),
                endpoint: file.clone(),
                resource_name: self.name.clone(),
                options: Some(OPTIONS),
            };
            let reply = timeout(REGISTER_DEADLINE, RegistrationClient::new(channel).register(request)).await;
            reply
                .context("the kubelet does not answer")?
                .map_err(|status| anyhow!("{}", status.message()))?;
            drop(lock);
            kubelet.registered.notify_one();
            *registered = Some(Instant::now());
            self.retry = Retry::default();
            let _registration = self.allocator.metrics.count_registration(&self.name);
            tracing::info!("registered {} with {} ids", self.name, self.table.borrow().units.len());

            let has_opened = timeout(STREAM_DEADLINE, streams.subscribe().wait_for(|&has| has)).await.is_ok();
            ensure!(has_opened, "the kubelet did not ask for the devices");
            streams.closed().await;
            bail!("the kubelet closed the stream")
        };
        tokio::select! {
            ended = register => ended,
            error = serve => Err(error),
            cause = wait_until_registration_lost(kubelet.directory.clone(), &socket.0, &prefix, &kubelet_socket) => Err(anyhow!(cause)),
        }
    }
}

/// Waits until the kubelet accepts a connection, and starts watching the socket on which it did.
async fn wait_for_kubelet(kubelet: &Kubelet) -> (Channel, PathWatch) {
    let socket = &kubelet.plugin_dir.join(KUBELET);
    let mut changes = kubelet.directory.clone();
    let mut is_first = true;
    loop {
        let file = PathWatch::of(socket);
        match proto::connect(socket).await {
            Ok(channel) => return (channel, file),
            Err(error) if is_first => {
                tracing::info!("waiting for the kubelet at {}: {}", socket.display(), error.root_cause())
            }
            Err(_) => {}
        }
        is_first = false;
        drop(timeout(POLL, changes.changed()).await);
    }
}

/// Waits until the directory shows that the kubelet no longer uses `our_socket`, and returns the cause.
async fn wait_until_registration_lost(
    mut changes: watch::Receiver<()>,
    our_socket: &Path,
    prefix: &str,
    kubelet: &PathWatch,
) -> &'static str {
    let mut other_seen = None;
    let mut retry = Retry::default();
    loop {
        if !our_socket.exists() {
            return "its socket was removed";
        }
        if kubelet.changed() {
            return "the kubelet has a new socket";
        }
        // The newest registration wins, and the kubelet does not fall back when that one leaves.
        // Another plugin that is only registering again is back within moments.
        let is_other = |name: &str| name.starts_with(prefix) && !our_socket.ends_with(name);
        match socket::is_any_live(&our_socket.with_file_name(""), is_other).await {
            Ok(true) => other_seen = Some(Instant::now()),
            Ok(false) if other_seen.is_some_and(|time| time.elapsed() > STEADY * 2) => {
                return "the plugin that had taken over has left";
            }
            Ok(false) => {}
            Err(error) => retry.failed(format!("cannot look for other plugins: {error}")),
        }
        let _ =
            timeout(if other_seen.is_some() { STEADY / 2 } else { Duration::MAX }, changes.changed()).await;
    }
}
