//! Reads the kubelet's own record of who holds which ids. Unlike asking the kubelet, that has no effects.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use linkmap::host::{atomic_file::directory_of, text};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::holder::Holder;
use crate::kubelet::proto::v1beta1::ContainerAllocateResponse;

/// The checkpoint, or the reason why it cannot be read.
pub type CheckpointResult = Result<Arc<Checkpoint>, Unreadable>;

/// Says why the checkpoint cannot be read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Unreadable {
    pub cause: String,
    /// Is true if the kubelet's directory has no checkpoint, as on a node where no device plugin has ever run.
    pub is_missing: bool,
}

/// What linkmap uses of the checkpoint.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Lists what containers hold. Ended pods stay until the kubelet next allocates.
    pub entries: Vec<Entry>,
    registered: BTreeMap<String, Option<Vec<String>>>,
}

/// Says what one container has of one resource.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub pod: String,
    pub container: String,
    pub resource: String,
    pub ids: Vec<String>,
    /// Lists the host paths of its device nodes.
    pub nodes: Vec<String>,
    /// Lists the host paths of its mounts.
    pub mounts: Vec<String>,
    /// The size of a memory share, as the container was told it.
    pub mib: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    /// This may be null, but a format without it is one that linkmap cannot read.
    #[serde(deserialize_with = "Option::deserialize")]
    pod_device_entries: Option<Vec<StoredEntry>>,
    registered_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredEntry {
    #[serde(rename = "PodUID")]
    pod: String,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    /// Maps a NUMA node to the ids on it.
    ids: BTreeMap<String, Vec<String>>,
    alloc_resp: Option<String>,
}

impl Entry {
    /// Says whether a holder stands for some of this entry's ids.
    pub fn is_of(&self, holder: &Holder) -> bool {
        holder.owner.is(&self.pod, &self.container) && self.has_unit_of(holder)
    }

    pub fn has_unit_of(&self, holder: &Holder) -> bool {
        self.resource == holder.resource && self.ids.contains(&holder.unit.id)
    }
}

impl Checkpoint {
    pub fn parse(text: &str) -> Result<Self> {
        let File { data } = serde_json::from_str(text)?;
        let entry = |stored: StoredEntry| {
            let response = decode_response(&stored.alloc_resp.unwrap_or_default());
            let size = response.envs.iter().find(|(name, _)| is_share_size(name));
            let mib = size.and_then(|(_, mib)| mib.parse().ok());
            let mounts = response.mounts.into_iter().map(|mount| mount.host_path).collect();
            Entry {
                pod: stored.pod,
                container: stored.container_name,
                resource: stored.resource_name,
                ids: stored.ids.into_values().flatten().collect(),
                nodes: response.devices.into_iter().map(|node| node.host_path).collect(),
                mounts,
                mib,
            }
        };
        let entries = data.pod_device_entries.into_iter().flatten().map(entry).collect();
        Ok(Self { entries, registered: data.registered_devices.unwrap_or_default() })
    }

    pub fn entries_of(&self, resource: &str) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.resource == resource)
    }

    /// Says whether a plugin has served `resource`, though it may have no healthy id now.
    pub fn is_registered(&self, resource: &str) -> bool {
        self.registered.contains_key(resource)
    }

    /// Lists the ids that the last plugin to serve `resource` offered.
    pub fn registered_ids(&self, resource: &str) -> impl Iterator<Item = &String> {
        self.registered.get(resource).into_iter().flatten().flatten()
    }
}

fn decode_response(text: &str) -> ContainerAllocateResponse {
    let bytes = BASE64_STANDARD.decode(text).ok();
    bytes.and_then(|bytes| ContainerAllocateResponse::decode(&*bytes).ok()).unwrap_or_default()
}

fn is_share_size(variable: &str) -> bool {
    variable.starts_with("LINKMAP_") && variable.ends_with("_MIB")
}

/// Returns a checkpoint with only what linkmap reads of it. Any device plugin may have given a container a secret in a
/// variable or an annotation.
pub fn for_capture(text: &str) -> Result<String> {
    let mut file: File = serde_json::from_str(text)?;
    for stored in file.data.pod_device_entries.iter_mut().flatten() {
        let ContainerAllocateResponse { mut envs, mounts, devices, .. } =
            decode_response(stored.alloc_resp.as_deref().unwrap_or_default());
        envs.retain(|name, size| is_share_size(name) && size.parse::<u64>().is_ok());
        let response = ContainerAllocateResponse { envs, mounts, devices, ..Default::default() };
        stored.alloc_resp = Some(BASE64_STANDARD.encode(response.encode_to_vec()));
    }
    Ok(serde_json::to_string(&file)?)
}

/// Reads the checkpoint on another thread, since memory shares make it megabytes long.
pub async fn read(path: PathBuf) -> CheckpointResult {
    let is_missing = matches!(path.try_exists(), Ok(false)) && directory_of(&path).is_dir();
    let load = move || {
        Checkpoint::parse(&text::read(&path)?).with_context(|| format!("cannot read {}", path.display()))
    };
    let result = spawn_blocking(load).await.map_err(Into::into).flatten();
    result.map(Arc::new).map_err(|error| Unreadable { cause: format!("{error:#}"), is_missing })
}
