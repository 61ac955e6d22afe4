//! The kubelet's own record of who holds which ids. Unlike asking it, reading this has no effects.

use std::{collections::BTreeMap, convert::Infallible, path::Path, sync::Arc};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde::Deserialize;

use super::proto::ContainerGrant;
use crate::{resource::Resource, shared::Shared, source::Stamps};

pub const FILE: &str = "kubelet_internal_checkpoint";

#[derive(Debug, Default, PartialEq)]
pub struct Checkpoint {
    /// Ended pods stay until the kubelet next allocates.
    pub entries: Vec<Entry>,
    registered: BTreeMap<String, Option<Vec<String>>>,
}

/// What one container has of one resource.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub pod: String,
    pub container: String,
    pub resource: String,
    pub ids: Vec<String>,
    /// Host paths.
    pub mounts: Vec<String>,
    /// The size of a memory share, as the container was told it.
    mib: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    /// May be null, but a format without it is one that we cannot read.
    #[serde(deserialize_with = "Option::deserialize")]
    pod_device_entries: Option<Vec<StoredEntry>>,
    registered_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredEntry {
    #[serde(rename = "PodUID")]
    pod: String,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    ids: StoredIds,
    alloc_resp: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum StoredIds {
    ByNumaNode(BTreeMap<String, Vec<String>>),
    Flat(Vec<String>),
}

impl Checkpoint {
    pub fn load(plugin_dir: &Path) -> Result<Self> {
        let path = plugin_dir.join(FILE);
        let File { data } = serde_json::from_str(&linkmap::text::read(&path)?)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let entry = |stored: StoredEntry| {
            let grant = BASE64_STANDARD.decode(stored.alloc_resp.unwrap_or_default()).ok();
            let grant = grant.and_then(|bytes| ContainerGrant::decode(&*bytes).ok()).unwrap_or_default();
            let ids = match stored.ids {
                StoredIds::ByNumaNode(ids) => ids.into_values().flatten().collect(),
                StoredIds::Flat(ids) => ids,
            };
            let size =
                grant.envs.iter().find(|(name, _)| name.starts_with("LINKMAP_") && name.ends_with("_MIB"));
            let mib = size.and_then(|(_, mib)| mib.parse().ok());
            let mounts = grant.mounts.into_iter().map(|mount| mount.host_path).collect();
            Entry {
                pod: stored.pod,
                container: stored.container_name,
                resource: stored.resource_name,
                ids,
                mounts,
                mib,
            }
        };
        let entries = data.pod_device_entries.into_iter().flatten().map(entry).collect();
        Ok(Self { entries, registered: data.registered_devices.unwrap_or_default() })
    }

    pub fn of<'a>(&'a self, resource: &'a Resource) -> impl Iterator<Item = &'a Entry> {
        self.entries.iter().filter(|entry| entry.resource == resource.name())
    }

    /// An id that a pod holds and `resource` does not offer.
    pub fn orphan<'a>(
        &'a self,
        resource: &'a Resource,
        is_alive: impl Fn(&str) -> bool,
    ) -> Option<&'a String> {
        self.of(resource)
            .filter(|entry| is_alive(&entry.pod))
            .flat_map(|entry| &entry.ids)
            .find(|id| resource.unit(id).is_none())
    }

    /// Who holds one of `resource`'s cards in a way that its ids do not show: in units of another
    /// size, or under a name that `is_offered` does not know.
    pub fn hidden_holder(
        &self,
        resource: &Resource,
        is_offered: impl Fn(&str) -> bool,
        is_alive: impl Fn(&str) -> bool,
    ) -> Option<String> {
        self.entries.iter().filter(|entry| is_alive(&entry.pod)).find_map(
            |Entry { resource: name, ids, mib, .. }| {
                if name == resource.name() {
                    let now = resource.unit_mib().map(|unit| unit * ids.len() as u64);
                    mib.filter(|_| *mib != now)
                        .map(|mib| format!("a share of {mib} MiB of {name} in units of another size"))
                } else {
                    let id = ids.iter().find(|id| !is_offered(name) && names_a_card(resource, id))?;
                    Some(format!("the id {id:?} of {name}, whose card is now offered as {}", resource.name()))
                }
            },
        )
    }

    /// An id that another plugin has registered for a share of one of `resource`'s cards. Other
    /// unknown ids say nothing: they are left by any card that failed while we were down.
    pub fn foreign_share<'a>(&'a self, resource: &Resource) -> Option<&'a String> {
        self.registered
            .get(resource.name())?
            .iter()
            .flatten()
            .find(|id| resource.unit(id).is_none() && names_a_card(resource, id))
    }
}

/// Every vendor's ids start with the card's.
fn names_a_card(resource: &Resource, id: &str) -> bool {
    let mut rests = resource.pool.cards.iter().filter_map(|card| id.strip_prefix(&card.device.id));
    resource.pool.fixed_replicas.is_none()
        && rests.any(|rest| rest.is_empty() || rest.starts_with(['-', ':']))
}

pub fn read(plugin_dir: &Path) -> Result<Arc<Checkpoint>, String> {
    Checkpoint::load(plugin_dir).map(Arc::new).map_err(|error| format!("{error:#}"))
}

pub async fn follow(shared: &Shared) -> Infallible {
    let mut changes = shared.directory.subscribe();
    loop {
        let stamp = Stamps::of(&shared.plugin_dir.join(FILE));
        let now = read(&shared.plugin_dir);
        if *shared.checkpoint.borrow() != now {
            shared.checkpoint.send_modify(|checkpoint| *checkpoint = now);
        }
        while !stamp.changed() {
            let _ = changes.changed().await;
        }
    }
}
