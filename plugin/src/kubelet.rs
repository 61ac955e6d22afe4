//! Everything that is said to, or read from, the kubelet.

pub(crate) mod checkpoint;
pub(crate) mod directory;
pub(crate) mod endpoint;
mod service;

use std::path::Path;

use tonic::transport::{Channel, Endpoint};

pub mod proto {
    tonic::include_proto!("v1beta1");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}

pub async fn connect(socket: &Path) -> anyhow::Result<Channel> {
    Ok(Endpoint::from_shared(format!("unix://{}", std::path::absolute(socket)?.display()))?.connect().await?)
}
