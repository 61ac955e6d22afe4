//! Defines the gRPC types of the kubelet's device manager. Its checkpoint has them too.

use std::path::Path;

use tonic::transport::{Channel, Endpoint};

/// The device plugin API.
pub mod v1beta1 {
    tonic::include_proto!("v1beta1");
}

/// The PodResources API.
pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// Connects to a gRPC server on a Unix socket.
pub async fn connect(socket: &Path) -> anyhow::Result<Channel> {
    Ok(Endpoint::from_shared(format!("unix://{}", std::path::absolute(socket)?.display()))?.connect().await?)
}
