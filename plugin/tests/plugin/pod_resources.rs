//! Asking the kubelet who holds what: only at the one safe moment, and never for long.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use linkmap_plugin::kubelet::proto::pod_resources::{
    ContainerDevices, ContainerResources, ListPodResourcesRequest, ListPodResourcesResponse, PodResources,
    pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer},
};
use linkmap_tests::{assert_contains, process::Process};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::{ACCEL, Rig, file_rule};

/// It throttles the first call, shows gpu3 as held in the second, and never answers a later one.
struct Lister(Arc<AtomicUsize>);

#[tonic::async_trait]
impl PodResourcesLister for Lister {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        let devices = vec![ContainerDevices { resource_name: ACCEL.into(), device_ids: vec!["gpu3".into()] }];
        let pod = PodResources {
            containers: vec![ContainerResources { name: "c".into(), devices }],
            ..PodResources::default()
        };
        match self.0.fetch_add(1, SeqCst) {
            0 => Err(Status::resource_exhausted("")),
            1 => Ok(Response::new(ListPodResourcesResponse { pod_resources: vec![pod] })),
            _ => std::future::pending().await,
        }
    }
}

fn serve(rig: &Rig) -> Arc<AtomicUsize> {
    let (calls, _entered) = (Arc::<AtomicUsize>::default(), rig.kubelet.runtime.enter());
    std::fs::create_dir(rig.path("pod-resources")).unwrap();
    let incoming = UnixListenerStream::new(
        tokio::net::UnixListener::bind(rig.path("pod-resources/kubelet.sock")).unwrap(),
    );
    let service = PodResourcesListerServer::new(Lister(calls.clone()));
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    calls
}

#[test]
fn an_id_that_the_list_shows_as_held_is_neither_preferred_nor_granted() {
    let rig = Rig::new();
    let (calls, plugin) = (serve(&rig), rig.start(&file_rule("assigned-by: linkmap")));
    assert_eq!(rig.kubelet.prefer(ACCEL, "", "gpu0", 2), "gpu0 gpu1");
    rig.kubelet.allocate(ACCEL, "gpu0 gpu1").unwrap();
    assert_eq!(calls.load(SeqCst), 0, "ids may be in flight");

    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), "gpu0 gpu1");
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu2 gpu3").unwrap_err(), "another pod holds");
    assert_eq!(calls.load(SeqCst), 2);

    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), "gpu2 gpu3");
    plugin.wait_for_log("it did not answer");
}

#[test]
fn watching_pods_alone_never_asks() {
    let rig = Rig::new();
    let (calls, _plugin) = (serve(&rig), Process::start(rig.command(&file_rule("")).arg("--watch-pods")));
    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), "gpu2 gpu3");
    rig.kubelet.allocate(ACCEL, "gpu2 gpu3").unwrap();
    assert_eq!(calls.load(SeqCst), 0);
}
