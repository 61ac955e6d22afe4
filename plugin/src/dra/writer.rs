//! Writes the node's ResourceSlice, and knows when it differs from the wanted one.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use linkmap_k8s::{
    api::Api,
    client::ApiError,
    objects::NodeObject,
    resource_slice::{self, ResourceSlice, SliceDevice},
    watch::WatchEvent,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{api_server::ApiAccess, inventory::dra_names::slice_name};

/// To write the same devices again within this time is to fight with someone else over the slice.
const REPEAT: Duration = Duration::from_secs(10);

/// In such a fight, each write waits this long.
const PAUSE: Duration = Duration::from_secs(2);

/// The node's slices as the watch and this process's own writes have shown them.
pub struct SliceWriter<'a> {
    access: &'a ApiAccess,
    api: Api,
    name: String,
    /// Is missing until the slices have been listed.
    slices: Option<BTreeMap<String, ResourceSlice>>,
    /// The version of the last write, until the watch shows it. Earlier events say nothing new.
    awaited: Option<String>,
    last: Option<Write>,
}

/// Describes one write. A webhook may have made the stored devices differ from those that were sent.
struct Write {
    sent: Vec<SliceDevice>,
    stored: Vec<SliceDevice>,
    time: Instant,
    is_repeat: bool,
}

impl<'a> SliceWriter<'a> {
    pub fn new(access: &'a ApiAccess) -> Self {
        let api = Api::resource_slices(&access.client);
        Self { access, api, name: slice_name(&access.node), slices: None, awaited: None, last: None }
    }

    pub fn apply(&mut self, event: WatchEvent<ResourceSlice>) {
        match (event, &mut self.slices) {
            (WatchEvent::Listed(slices), _) => {
                self.slices = Some(slices.into_iter().map(|slice| (slice.name.clone(), slice)).collect());
                self.awaited = None;
            }
            (WatchEvent::Applied(slice) | WatchEvent::Deleted(slice), _)
                if slice.name == self.name && self.awaited.is_some() =>
            {
                self.awaited.take_if(|version| *version == slice.version);
            }
            (WatchEvent::Applied(slice), Some(slices)) => drop(slices.insert(slice.name.clone(), slice)),
            (WatchEvent::Deleted(slice), Some(slices)) => drop(slices.remove(&slice.name)),
            _ => {}
        }
    }

    pub fn is_listed(&self) -> bool {
        self.slices.is_some()
    }

    /// Lists the devices that the slice has now.
    pub fn stored(&self) -> &[SliceDevice] {
        self.current().and_then(|current| current.devices.as_deref()).unwrap_or_default()
    }

    /// Says whether the scheduler sees other devices than these.
    pub fn is_due(&self, devices: &[SliceDevice]) -> bool {
        let Some(current) = self.current() else { return !devices.is_empty() };
        let expected =
            self.last.as_ref().filter(|last| last.sent == devices).map_or(devices, |last| &last.stored);
        let is_outranked =
            self.all().any(|other| other.name != current.name && other.generation >= current.generation);
        is_outranked || current.devices.as_deref() != Some(expected)
    }

    /// Creates or changes the slice, and returns its devices as they were stored.
    pub async fn write(&mut self, devices: &[SliceDevice]) -> Result<Vec<SliceDevice>> {
        let repeated = self.last.as_ref().filter(|last| last.sent == devices && last.time.elapsed() < REPEAT);
        // One repeat is usual, since the kubelet deletes the slice when it starts.
        ensure!(
            repeated.is_none_or(|last| !last.is_repeat || last.time.elapsed() > PAUSE),
            "something else keeps changing {}",
            self.name
        );

        let generation = self.all().map(|slice| slice.generation).max().unwrap_or(0).saturating_add(1);
        let spec = resource_slice::spec(&self.access.node, generation, devices);
        let reply = match self.current() {
            Some(_) => match self.api.patch(&self.name, json!({"spec": spec})).await {
                Err(error) if ApiError::code_of(&error) == Some(ApiError::NOT_FOUND) => {
                    self.create(spec).await
                }
                reply => reply,
            },
            None => self.create(spec).await,
        };
        let slice = ResourceSlice::parse(&reply?)?;
        tracing::debug!("wrote {slice:?}");
        let stored = slice.devices.clone().unwrap_or_default();
        let is_repeat = repeated.is_some();
        // A patch that changes nothing has no event.
        if self.current().is_none_or(|current| current.version != slice.version) {
            self.awaited = Some(slice.version.clone());
        }
        self.last =
            Some(Write { sent: devices.to_vec(), stored: stored.clone(), time: Instant::now(), is_repeat });
        self.slices.get_or_insert_default().insert(self.name.clone(), slice);
        Ok(stored)
    }

    /// Creates the slice with the Node as its owner, so that it goes when that does.
    async fn create(&self, spec: Value) -> Result<String> {
        let ApiAccess { client, node } = self.access;
        let owner: NodeObject =
            Api::nodes(client).get(node).await.with_context(|| format!("cannot read the node {node}"))?;
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": owner.metadata.uid, "controller": true});
        let metadata = json!({"name": self.name, "ownerReferences": [owner]});
        self.api.create(resource_slice::object(metadata, spec)).await
    }

    fn all(&self) -> impl Iterator<Item = &ResourceSlice> {
        self.slices.iter().flat_map(BTreeMap::values)
    }

    fn current(&self) -> Option<&ResourceSlice> {
        self.slices.as_ref()?.get(&self.name)
    }
}
