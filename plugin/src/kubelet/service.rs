//! The calls that the kubelet makes.

use std::{future::ready, sync::Arc};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream::BoxStream};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::proto::{
    AllocateRequest, AllocateResponse, ContainerGrant, DeviceList, Empty, Ids, Options, PreferRequest,
    PreferResponse, device_plugin_server::DevicePlugin,
};
use crate::{limit, resource::Resource, shared::Shared};

pub const OPTIONS: Options = Options { pre_start_required: false, get_preferred_allocation_available: true };

pub struct Service {
    pub resource: watch::Receiver<Arc<Resource>>,
    pub shared: Arc<Shared>,
    pub streams: watch::Sender<Streams>,
    pub ended: CancellationToken,
}

#[derive(Default)]
pub struct Streams {
    pub open: usize,
    pub ever_opened: bool,
}

struct OpenStream(watch::Sender<Streams>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|streams| streams.open -= 1);
    }
}

impl Service {
    async fn grant(&self, resource: &Resource, ids: &[String]) -> Result<ContainerGrant> {
        let admission = self.shared.admissions.allocating(resource, ids, &self.shared);
        if let Some(id) = ids.iter().find(|id| admission.hint.held.contains(*id)) {
            bail!("the kubelet gave out {id:?} of {}, which another pod holds", resource.name());
        }
        let admitted = resource.admit(ids)?;
        if let Some(earlier) = admission.hint.given.first().and_then(|id| resource.card_of(id)) {
            let (earlier, now) = (&earlier.device.id, admitted.held.card_ids());
            ensure!(
                admitted.held.mib.is_none() || *earlier == now,
                "a pod's memory shares must sit on one card, but {earlier} has no room left for this container's"
            );
        }
        self.shared.status.allocated(resource.name(), admitted.is_connected);
        let mut grant = resource.grant(&admitted)?;
        limit::apply(resource, &admitted, admission.pod.as_ref(), &self.shared.host, &mut grant)?;
        if let Some(pod) = admission.pod.as_ref().filter(|_| resource.rule.share.wait_for_daemon) {
            crate::cluster::wait_for_vcuda(pod, &self.shared.pods).await?;
        }

        let pod = admission.pod.map(|pod| format!(" to {}", pod.key())).unwrap_or_default();
        let links = if admitted.is_connected || resource.pool.links.is_empty() {
            ""
        } else {
            ", which links do not connect"
        };
        tracing::info!(
            "gave {} of {}{pod}, on {}{links}",
            admitted.units,
            resource.name(),
            admitted.held.card_ids()
        );
        Ok(grant.into())
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Result<Response<Options>, Status> {
        Ok(Response::new(OPTIONS))
    }

    /// Sends only changes, since the kubelet rewrites its checkpoint on every message.
    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        self.streams.send_modify(|streams| *streams = Streams { open: streams.open + 1, ever_opened: true });
        let (open, mut sent) = (OpenStream(self.streams.clone()), None);
        let lists = WatchStream::new(self.resource.clone()).filter_map(move |resource| {
            let _ = &open;
            let list = resource.device_list();
            ready((sent.as_ref() != Some(&list)).then(|| Ok(sent.insert(list).clone())))
        });
        Ok(Response::new(lists.take_until(self.ended.clone().cancelled_owned()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferRequest>,
    ) -> Result<Response<PreferResponse>, Status> {
        let resource = self.resource.borrow().clone();
        let mut containers = Vec::new();
        for wish in request.into_inner().containers {
            let hint = self.shared.admissions.preferring(&resource, &wish, &self.shared).await;
            containers.push(Ids { ids: resource.prefer(&wish, &hint) });
        }
        Ok(Response::new(PreferResponse { containers }))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>, Status> {
        let resource = self.resource.borrow().clone();
        let mut containers = Vec::new();
        for Ids { ids } in request.into_inner().containers {
            containers.push(self.grant(&resource, &ids).await.map_err(|error| {
                tracing::warn!("refused a container: {error:#}");
                self.shared.status.refused(resource.name());
                Status::failed_precondition(format!("{error:#}"))
            })?);
        }
        Ok(Response::new(AllocateResponse { containers }))
    }

    async fn pre_start_container(&self, _: Request<Ids>) -> Result<Response<Empty>, Status> {
        Ok(Response::new(Empty {}))
    }
}
