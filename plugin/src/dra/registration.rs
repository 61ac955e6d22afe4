//! Keeps the driver's socket in the kubelet's registration directory. The kubelet finds it there, also after a restart.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use linkmap::history::boot_time;
use linkmap::host::next_poll;
use linkmap_daemon::retry::Retry;
use linkmap_k8s::resource_slice::DRIVER;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Response, Status,
    body::Body,
    codegen::http::{self, Uri},
};
use tower::{ServiceExt, service_fn};

use super::{
    health::HealthService,
    offer::Offer,
    proto::{
        health::dra_resource_health_server::DraResourceHealthServer,
        registration::{registration_server::RegistrationServer, *},
        v1::dra_plugin_server::DraPluginServer,
    },
    service::Service,
};
use crate::{
    inventory::Inventory,
    kubelet::socket::{self, GrpcService, Socket},
};

const SERVICES: [&str; 3] = ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"];
/// The kubelet sends the socket's path, percent-encoded, as the authority of its registration calls. The HTTP/2 library
/// resets a call with a `%` in the host, but allows one in the user, which is all that comes before an `@`.
const SUFFIX: &str = "@dra.sock";
const POLL: Duration = Duration::from_secs(1);

/// Says whether the kubelet has the driver.
#[derive(Clone)]
pub enum Registration {
    Pending,
    Accepted,
    Failed(String),
    /// This process has no rule with `api: dra`, and another serves the node's claims.
    StandingBy,
}

/// Serves the driver's socket, and knows of other drivers' sockets beside it.
pub struct Registrar {
    pub directory: PathBuf,
    /// Starts the names of this process's sockets. It sorts after that of any earlier process.
    prefix: String,
    inventory: watch::Receiver<Arc<Inventory>>,
    pub state: watch::Sender<Registration>,
}

impl Registrar {
    pub fn new(directory: PathBuf, inventory: watch::Receiver<Arc<Inventory>>) -> Self {
        let prefix = format!("{}{:012x}-", socket::PREFIX, boot_time());
        Self { directory, prefix, inventory, state: watch::Sender::new(Registration::Pending) }
    }

    /// Serves the kubelet's calls, on a new socket whenever the last is lost.
    pub async fn run(&self, service: Service, offer: watch::Receiver<Arc<Offer>>) -> Infallible {
        let mut retry = Retry::default();
        loop {
            socket::remove_dead(&self.directory).await;
            while self.must_stand_by().await {
                self.state.send_replace(Registration::StandingBy);
                retry.wait().await;
            }
            let Err(error) = self.serve(service.clone(), offer.clone()).await else { continue };
            if service.holders.now().claims().next().is_some() {
                retry.failed(format!(
                    "{error:#}. Until that is mended, no pod with a claim can end. If `api: dra` was removed before a drain, bring it back until they have"
                ));
            }
            self.state.send_replace(Registration::Failed(format!("{error:#}")));
            retry.wait().await;
        }
    }

    /// Says whether a driver that started later is running, as during an upgrade. The kubelet calls that one.
    pub async fn has_newer_driver(&self) -> bool {
        let is_newer = |name: &str| name > self.prefix.as_str() && !name.starts_with(&self.prefix);
        socket::is_any_live(&self.directory, is_newer).await.unwrap_or(false)
    }

    /// Says whether this process is there only for earlier claims, and would take the kubelet's calls from another driver.
    async fn must_stand_by(&self) -> bool {
        let uses_dra = self.inventory.borrow().uses_dra;
        let is_other = |name: &str| !name.starts_with(&self.prefix);
        !uses_dra && socket::is_any_live(&self.directory, is_other).await.unwrap_or(false)
    }

    /// Serves on one socket, until that is lost or this process must stand by.
    async fn serve(&self, service: Service, offer: watch::Receiver<Arc<Offer>>) -> Result<()> {
        let name = format!("{}{:04x}{SUFFIX}", self.prefix, fastrand::u16(..));
        let (socket, listener) = Socket::bind(self.directory.join(name))?;
        self.state.send_replace(Registration::Pending);
        let ended = CancellationToken::new();
        let _ends_streams = ended.clone().drop_guard();
        let health = HealthService { api: service.api.clone(), offer, ended };
        let given_up = async {
            while !self.must_stand_by().await {
                ensure!(socket.0.exists(), "the driver's socket was removed");
                next_poll(POLL).await;
            }
            Ok(())
        };
        tokio::select! {
            error = socket::serve(route(Info(self.state.clone()), service, health), listener) => Err(error),
            ended = given_up => ended,
        }
    }
}

/// Makes one service of the three.
fn route(info: Info, service: Service, health: HealthService) -> GrpcService {
    let info = GrpcService::new(RegistrationServer::new(info));
    let claims = GrpcService::new(DraPluginServer::new(service));
    let health = GrpcService::new(DraResourceHealthServer::new(health));
    GrpcService::new(service_fn(move |mut request: http::Request<Body>| {
        if request.uri().path() == "/v1.DRAResourceHealth/NodeWatchResources" {
            *request.uri_mut() = Uri::from_static("/v1alpha1.DRAResourceHealth/NodeWatchResources");
        }
        let service = match request.uri().path().split('.').next() {
            Some("/pluginregistration") => &info,
            Some("/v1alpha1") => &health,
            _ => &claims,
        };
        service.clone().oneshot(request)
    }))
}

/// Tells the kubelet what the socket is for, and passes on its verdict.
struct Info(watch::Sender<Registration>);

#[tonic::async_trait]
impl registration_server::Registration for Info {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        let supported_versions = SERVICES.map(String::from).into();
        Ok(Response::new(PluginInfo { r#type: "DRAPlugin".into(), name: DRIVER.into(), supported_versions }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        self.0.send_replace(if plugin_registered {
            tracing::info!("registered the DRA driver {DRIVER}");
            Registration::Accepted
        } else {
            Registration::Failed(format!(
                "the kubelet, which must be of Kubernetes 1.34 or later, refuses the driver: {error}"
            ))
        });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
