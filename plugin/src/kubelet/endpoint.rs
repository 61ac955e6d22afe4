//! One resource's socket, and keeping it registered.
//!
//! A starting kubelet wipes the directory before it listens, and never redials a plugin. So the
//! order is: wait until it accepts, bind a fresh name, serve, register; and on any doubt, again.

use std::{
    convert::Infallible,
    fs,
    hash::Hasher,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use linkmap_daemon::log::RetryLog;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Server};

use super::{
    proto::{
        RegisterRequest, device_plugin_server::DevicePluginServer, registration_client::RegistrationClient,
    },
    service::{OPTIONS, Service, Streams},
};
use crate::{host::names_in, resource::Resource, shared::Shared, source::Stamps};

const KUBELET: &str = "kubelet.sock";
const POLL: Duration = Duration::from_millis(50);
/// The kubelet itself gives up on reaching us after 10 s.
const REGISTER_DEADLINE: Duration = Duration::from_secs(15);
const STREAM_DEADLINE: Duration = Duration::from_secs(5);
const STEADY: Duration = Duration::from_secs(1);
/// Each attempt that does not last waits this much longer than the one before.
const RETRY_STEP: Duration = Duration::from_millis(20);
const MAX_RETRY_STEPS: u32 = 50;
const MAX_REQUEST: usize = 64 << 20;

pub async fn run(resource: watch::Receiver<Arc<Resource>>, shared: Arc<Shared>) -> Infallible {
    let name = resource.borrow().name().to_owned();
    let mut endpoint =
        Endpoint { prefix: socket_prefix(&name), name, resource, shared, retry_log: RetryLog::default() };
    let mut steps = 0;
    loop {
        let mut registered = None;
        let Err(error) = endpoint.session(&mut registered).await;
        let name = &endpoint.name;
        match registered {
            Some(_) => tracing::info!("{name} must register again: {error:#}"),
            None => endpoint.retry_log.fail(format!("cannot register {name}: {error:#}; will keep trying")),
        }
        steps = if registered.is_some_and(|time| time.elapsed() > STEADY) {
            1
        } else {
            MAX_RETRY_STEPS.min(steps + 1)
        };
        sleep(RETRY_STEP * steps).await;
    }
}

struct Endpoint {
    name: String,
    prefix: String,
    resource: watch::Receiver<Arc<Resource>>,
    shared: Arc<Shared>,
    retry_log: RetryLog,
}

impl Endpoint {
    /// One registration, from start to loss.
    async fn session(&mut self, registered: &mut Option<Instant>) -> Result<Infallible> {
        let shared = self.shared.clone();
        let turn = shared.registering.lock().await;
        let (kubelet, same_kubelet) = reach(&shared.plugin_dir.join(KUBELET)).await;
        let file = format!("{}{:08x}.sock", self.prefix, fastrand::u32(..));
        let (socket, listener) = Socket::bind(shared.plugin_dir.join(&file))?;

        let (streams, ended) = (watch::Sender::new(Streams::default()), CancellationToken::new());
        let _ends_streams = ended.clone().drop_guard();
        let service = Service {
            resource: self.resource.clone(),
            shared: shared.clone(),
            streams: streams.clone(),
            ended,
        };
        let service = DevicePluginServer::new(service).max_decoding_message_size(MAX_REQUEST);
        let serve = Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener));

        let register = async {
            // What was counted of a pod's containers may have died with the last kubelet.
            shared.admissions.forget(&self.name);
            let request = RegisterRequest {
                version: "v1beta1".into(),
                endpoint: file.clone(),
                resource_name: self.name.clone(),
                options: Some(OPTIONS),
            };
            let reply = timeout(REGISTER_DEADLINE, RegistrationClient::new(kubelet).register(request)).await;
            reply
                .context("the kubelet does not answer")?
                .map_err(|status| anyhow!("{}", status.message()))?;
            drop(turn);
            *registered = Some(Instant::now());
            self.retry_log = RetryLog::default();
            let _registration = shared.status.registered(&self.name);
            tracing::info!("registered {} with {} ids", self.name, self.resource.borrow().units.len());

            let mut streams = streams.subscribe();
            let opened =
                timeout(STREAM_DEADLINE, streams.wait_for(|streams| streams.ever_opened)).await.is_ok();
            anyhow::ensure!(opened, "the kubelet did not ask for the devices");
            let _ = streams.wait_for(|streams| streams.open == 0).await;
            bail!("the kubelet closed the stream")
        };
        tokio::select! {
            ended = register => ended,
            served = serve => Err(served.map_or_else(Into::into, |()| anyhow!("the server stopped"))),
            cause = upset(&shared, &socket.0, &self.prefix, &same_kubelet) => Err(anyhow!(cause)),
        }
    }
}

/// Short whatever the resource's name, since a socket's path has only 107 bytes.
fn socket_prefix(resource: &str) -> String {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(resource.as_bytes());
    format!("linkmap-{:012x}-", hasher.finish() & 0xffff_ffff_ffff)
}

async fn reach(socket: &Path) -> (Channel, Stamps) {
    let mut attempts = 0_u64;
    loop {
        let stamp = Stamps::of(socket);
        match super::connect(socket).await {
            Ok(channel) => return (channel, stamp),
            Err(error) if attempts == 0 => {
                tracing::info!("waiting for the kubelet at {}: {}", socket.display(), error.root_cause())
            }
            Err(_) => {}
        }
        attempts += 1;
        sleep(POLL).await;
    }
}

/// Ends when the directory shows that the kubelet no longer counts on this socket.
async fn upset(shared: &Shared, own: &Path, prefix: &str, kubelet: &Stamps) -> &'static str {
    let mut changes = shared.directory.subscribe();
    let mut rival_seen = None;
    loop {
        if !own.exists() {
            return "its socket was removed";
        }
        if kubelet.changed() {
            return "the kubelet has a new socket";
        }
        // The newest registration wins, and the kubelet does not fall back when that one leaves.
        // A rival that is only registering again is back within moments.
        if has_rival(own, prefix).await {
            rival_seen = Some(Instant::now());
        } else if rival_seen.is_some_and(|time| time.elapsed() > STEADY * 2) {
            return "the plugin that had taken over has left";
        }
        let _ =
            timeout(if rival_seen.is_some() { STEADY / 2 } else { Duration::MAX }, changes.changed()).await;
    }
}

/// Whether another process serves this resource. Sockets of killed ones are removed on the way.
async fn has_rival(own: &Path, prefix: &str) -> bool {
    let others = names_in(own.with_file_name("")).into_iter().filter(|name| name.starts_with(prefix));
    let mut found = false;
    for path in others.map(|name| own.with_file_name(name)).filter(|path| path != own) {
        match UnixStream::connect(&path).await {
            Ok(_) => found = true,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => drop(fs::remove_file(path)),
            Err(_) => {}
        }
    }
    found
}

/// Removed when dropped.
struct Socket(PathBuf);

impl Socket {
    fn bind(path: PathBuf) -> Result<(Self, UnixListener)> {
        let listener = UnixListener::bind(&path);
        let listener = listener
            .with_context(|| format!("cannot make a socket in {}", path.with_file_name("").display()))?;
        Ok((Self(path), listener))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
