//! The kubelet's gRPC types for DRA, which no code outside this front end uses.

/// The API through which the kubelet learns of a driver.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The API through which it has claims prepared.
pub mod v1 {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

/// The API through which it learns of the devices' health.
pub mod health {
    tonic::include_proto!("v1alpha1");
}
