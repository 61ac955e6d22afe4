//! Writes the node's ResourceSlice when it differs from the wanted one, and finds out which fields the cluster keeps.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use linkmap_k8s::{
    api::Api,
    client::ApiError,
    objects::NodeObject,
    resource_slice::{self, Capacity, MEMORY, ResourceSlice, SliceDevice, SliceObject, Taint},
    watch::WatchEvent,
};
use serde_json::json;

use super::{names::slice_name, slice::Features};
use crate::api_server::ApiAccess;

/// Holds the node's slices as the watch and this process's own writes have shown them.
pub struct SliceWriter<'a> {
    access: &'a ApiAccess,
    api: Api,
    name: String,
    /// Is missing until the slices have been listed.
    slices: Option<BTreeMap<String, ResourceSlice>>,
    /// Holds the version of the last write, until the watch shows it. Earlier events say nothing new.
    awaited: Option<String>,
    /// Holds the devices of the last write, and what the API server made of them. A webhook may have changed them.
    written: Option<(Vec<SliceDevice>, Option<Vec<SliceDevice>>)>,
}

impl<'a> SliceWriter<'a> {
    pub fn new(access: &'a ApiAccess) -> Self {
        let (api, name) = (Api::resource_slices(&access.client), slice_name(&access.node));
        Self { access, api, name, slices: None, awaited: None, written: None }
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

    /// Says whether the scheduler sees other devices than these.
    pub fn is_due(&self, devices: &[SliceDevice]) -> bool {
        let Some(own) = self.own() else { return !devices.is_empty() };
        let is_as_written =
            self.written.as_ref().is_some_and(|(sent, kept)| sent == devices && *kept == own.devices);
        let is_outranked =
            self.all().any(|other| other.name != own.name && other.generation >= own.generation);
        is_outranked || !is_as_written && own.devices.as_deref() != Some(devices)
    }

    /// Creates or changes the slice. It returns false if the API server has dropped a taint or a way of sharing.
    pub async fn write(&mut self, devices: &[SliceDevice]) -> Result<bool> {
        let node = &self.access.node;
        let generation = self.all().map(|slice| slice.generation).max().unwrap_or(0).saturating_add(1);
        let spec = resource_slice::spec(node, generation, devices);
        let reply = match self.own() {
            Some(own) => {
                let patch = json!({"metadata": {"resourceVersion": own.version}, "spec": spec});
                self.api.patch(&self.name, patch).await
            }
            None => {
                // Without an owner, the slice would outlive its node.
                let owner = Api::nodes(&self.access.client).get::<NodeObject>(node).await;
                let uid = owner.with_context(|| format!("cannot read the node {node}"))?.metadata.uid;
                let owner =
                    json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true});
                let metadata = json!({"name": self.name, "ownerReferences": [owner]});
                self.api.create(resource_slice::object(metadata, spec)).await
            }
        };
        let slice = read(&reply?)?;
        let gated = |device: &SliceDevice| (device.allow_multiple_allocations, device.taints.is_empty());
        let is_whole = slice.devices.iter().flatten().map(gated).eq(devices.iter().map(gated));
        (self.written, self.awaited) =
            (Some((devices.to_vec(), slice.devices.clone())), Some(slice.version.clone()));
        self.slices.get_or_insert_default().insert(self.name.clone(), slice);
        Ok(is_whole)
    }

    /// Says whether a write failed only because the watch has yet to show what another has done to the slice.
    pub fn is_behind(error: &anyhow::Error) -> bool {
        error.chain().count() == 1
            && matches!(ApiError::code_of(error), Some(ApiError::CONFLICT | ApiError::NOT_FOUND))
    }

    /// Asks by a dry run which gated fields the API server keeps. It drops the others without a word, and the
    /// scheduler would then give out an unhealthy card, or a whole card for a share.
    pub async fn probe(&self, can_pack: bool) -> Result<Features> {
        let device = SliceDevice {
            name: "probe".into(),
            capacity: [(MEMORY.into(), Capacity::of_units(1, 2))].into(),
            allow_multiple_allocations: true,
            taints: vec![Taint::unhealthy()],
            ..SliceDevice::default()
        };
        let spec = resource_slice::spec(&self.access.node, 0, &[device]);
        let reply = self
            .api
            .dry_run_create(resource_slice::object(json!({"generateName": "linkmap-probe-"}), spec))
            .await?;
        let kept = read(&reply)?.devices.unwrap_or_default().pop().unwrap_or_default();
        Ok(Features {
            has_consumable_capacity: kept.allow_multiple_allocations,
            has_taints: !kept.taints.is_empty(),
            can_pack,
        })
    }

    fn all(&self) -> impl Iterator<Item = &ResourceSlice> {
        self.slices.iter().flat_map(BTreeMap::values)
    }

    fn own(&self) -> Option<&ResourceSlice> {
        self.slices.as_ref()?.get(&self.name)
    }
}

fn read(reply: &str) -> Result<ResourceSlice> {
    Ok(serde_json::from_str::<SliceObject>(reply)
        .context("the API server's answer is no ResourceSlice")?
        .into())
}
