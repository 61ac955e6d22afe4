//! What the plugin and the manager share: their use of the Kubernetes API, the annotations
//! through which they talk, and KubeShare's protocol. The crate is internal, and promises no API.

pub mod annotations;
pub mod api;
pub mod client;
pub mod kubeshare;
pub mod node_annotation;
pub mod objects;
pub mod pod;
pub mod resource_claim;
pub mod resource_slice;
pub mod scheduling;
pub mod watch;
pub mod workload;
