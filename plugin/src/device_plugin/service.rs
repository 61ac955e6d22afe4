//! Answers the kubelet's calls for one resource.

use std::{
    collections::BTreeSet,
    future::ready,
    sync::{Arc, Mutex},
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use linkmap::{
    model::{Access, ContainerEdits, NodeEdit},
    state::lock,
};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::{allocator::Allocator, device_list, prefer::prefer, readmission::Readmission};
use crate::{
    inventory::units::UnitTable,
    kubelet::proto::v1beta1::{device_plugin_server::DevicePlugin, *},
    report::grant::Choice,
};

pub const OPTIONS: DevicePluginOptions =
    DevicePluginOptions { pre_start_required: false, get_preferred_allocation_available: true };

/// Implements the gRPC service for one registration.
pub struct Service {
    pub table: watch::Receiver<Arc<UnitTable>>,
    pub allocator: Arc<Allocator>,
    /// Is true once the kubelet has opened a ListAndWatch stream. Each open stream keeps one of its receivers.
    pub streams: watch::Sender<bool>,
    /// Ends the ListAndWatch streams when the registration is over.
    pub ended: CancellationToken,
    pub readmission: Arc<Readmission>,
    /// What the last preferred ids were chosen from, and the table that its positions are in.
    pub last_choice: Mutex<Option<(Arc<UnitTable>, Choice)>>,
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>, Status> {
        Ok(Response::new(OPTIONS))
    }

    /// Sends only changes, since the kubelet rewrites its checkpoint on every message, unless just that is wanted.
    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let open = self.streams.subscribe();
        self.streams.send_replace(true);
        let table = self.table.clone();
        let changes = WatchStream::new(table.clone()).map(|_| None);
        let relists = WatchStream::from_changes(self.allocator.relist.subscribe()).map(Some);
        let spared = self.readmission.spared.subscribe();
        let sparings = WatchStream::from_changes(spared.clone()).map(|_| None);
        let wakeups = stream::select(changes, stream::select(relists, sparings));
        let mut sent = None;
        let lists = wakeups.filter_map(move |relisted| {
            let _counts_as_open = &open;
            let table = table.borrow().clone();
            let list =
                device_list::build(&table, spared.borrow().get(table.name()).unwrap_or(&BTreeSet::new()));
            let is_due = sent.as_ref() != Some(&list) || relisted.as_deref() == Some(table.name());
            ready(is_due.then(|| Ok(sent.insert(list).clone())))
        });
        Ok(Response::new(lists.take_until(self.ended.clone().cancelled_owned()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>, Status> {
        let table = self.table.borrow().clone();
        let mut container_responses = Vec::new();
        for request in request.into_inner().container_requests {
            let mut hints = self.allocator.admissions.on_prefer(&table.resource, &request).await;
            hints.ids_in_use.extend(self.allocator.doubtful_ids(&table));
            let (device_ids, choice) = prefer(&table, &request, &hints);
            *lock(&self.last_choice) = Some((table.clone(), choice));
            container_responses.push(ContainerPreferredAllocationResponse { device_ids });
        }
        Ok(Response::new(PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>, Status> {
        self.readmission.calls.send_modify(|_| ());
        let table = self.table.borrow().clone();
        let mut container_responses = Vec::new();
        for request in request.into_inner().container_requests {
            let last = lock(&self.last_choice).take();
            let choice = last.filter(|(chosen_from, _)| *chosen_from == table).map(|(_, choice)| choice);
            let edits =
                self.allocator.allocate(&table, &request.devices_ids, choice).await.map_err(|error| {
                    tracing::warn!("refused a container: {error:#}");
                    self.allocator.metrics.count_refusal(table.name());
                    // The id may have been spared for a pod that has ended, which the kubelet then writes down.
                    if self.readmission.spared.borrow().contains_key(table.name()) {
                        self.allocator.relist.send_replace(table.name().into());
                    }
                    Status::failed_precondition(format!("{error:#}"))
                })?;
            container_responses.push(to_response(edits));
        }
        Ok(Response::new(AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>, Status> {
        Ok(Response::new(PreStartContainerResponse {}))
    }
}

fn to_response(
    ContainerEdits { env, nodes, mounts, cdi_devices }: ContainerEdits,
) -> ContainerAllocateResponse {
    let node = |NodeEdit { container_path, host_path, permissions }| DeviceSpec {
        container_path,
        host_path,
        permissions: permissions.into(),
    };
    let mount = |(container_path, (host_path, access))| Mount {
        container_path,
        host_path,
        read_only: access == Access::ReadOnly,
    };
    ContainerAllocateResponse {
        envs: env.into_iter().collect(),
        mounts: mounts.into_iter().map(mount).collect(),
        devices: nodes.into_iter().map(node).collect(),
        cdi_devices: cdi_devices.into_iter().map(|name| CdiDevice { name }).collect(),
    }
}
