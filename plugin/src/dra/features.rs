//! Finds out what the cluster can do beyond plain DRA.
//!
//! An API server drops the fields of a feature gate that is off, without a word. The scheduler would then give out an
//! unhealthy card, or a whole card for a share. So such fields are first tried in a dry run.

use std::time::Duration;

use anyhow::Result;
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{
    api::Api,
    client::minor_version,
    resource_slice::{self, Capacity, MEMORY, ResourceSlice, SliceDevice, Taint},
};
use serde_json::json;
use tokio::time::Instant;

use super::{
    offer::{DeviceState, Offer},
    slice::Features,
};
use crate::api_server::ApiAccess;

/// A scheduler may be one version behind its API server, and from 1.35 it can pack shares.
const FIRST_MINOR_TO_PACK: u32 = 36;
/// A gate can be switched on without any sign of it on the watch.
const ASK_AGAIN: Duration = Duration::from_secs(300);
const ASK_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// What is known of the cluster's features. Until it has asked, it assumes none.
#[derive(Default)]
pub struct FeatureProbe {
    pub features: Features,
    /// Says when to ask next, if a feature matters then. The first list of the slices sets it.
    pub due: Option<Instant>,
    /// Says why the last dry run failed, if it did.
    pub failure: Option<String>,
    retry: Retry,
}

impl FeatureProbe {
    /// Asks the cluster, if that is due and the offer has a share or an unhealthy device. Without an answer, it
    /// relies on the fields that the `stored` devices have.
    pub async fn update(&mut self, access: &ApiAccess, offer: &Offer, stored: &[SliceDevice]) {
        let has_shares = offer.resources.iter().any(|offered| offered.resource.unit_mib().is_some());
        let has_unhealthy = offer.devices().any(|(_, device)| device.state == DeviceState::Unhealthy);
        if self.due.is_none_or(|due| due > Instant::now()) || !has_shares && !has_unhealthy {
            return;
        }
        match Box::pin(ask(access)).await {
            Ok(features) => {
                self.retry.succeeded("recovered: the cluster's DRA features are known");
                (self.features, self.failure) = (features, None);
                self.due =
                    (has_shares && !features.has_consumable_capacity).then(|| Instant::now() + ASK_AGAIN);
            }
            Err(error) => {
                let failure =
                    format!("cannot find out the cluster's DRA features by a dry run: {error:#}; will retry");
                self.retry.failed(self.failure.insert(failure).clone());
                self.features.has_consumable_capacity |= used_by(stored).has_consumable_capacity;
                self.features.has_taints |= used_by(stored).has_taints;
                self.due = Some(Instant::now() + ASK_AFTER_FAILURE);
            }
        }
    }

    /// Takes in that a real write has lost a field. The API servers of one cluster differ while a gate is being switched.
    pub fn note_dropped(&mut self, sent: &[SliceDevice], kept: &[SliceDevice]) -> bool {
        let (sent, kept) = (used_by(sent), used_by(kept));
        self.features.has_consumable_capacity &=
            kept.has_consumable_capacity || !sent.has_consumable_capacity;
        self.features.has_taints &= kept.has_taints || !sent.has_taints;
        if sent != kept {
            self.due = Some(Instant::now() + ASK_AGAIN);
        }
        sent != kept
    }
}

async fn ask(ApiAccess { client, node }: &ApiAccess) -> Result<Features> {
    let device = SliceDevice {
        name: "probe".into(),
        capacity: [(MEMORY.into(), Capacity::of_units(1, 2))].into(),
        allow_multiple_allocations: true,
        taints: vec![Taint::unhealthy()],
        ..SliceDevice::default()
    };
    let spec = resource_slice::spec(node, 0, &[device]);
    let slice = resource_slice::object(json!({"generateName": "linkmap-probe-"}), spec);
    let kept = ResourceSlice::parse(&Api::resource_slices(client).dry_run_create(slice).await?)?.devices;
    let can_pack = minor_version(client).await?.is_none_or(|minor| minor >= FIRST_MINOR_TO_PACK);
    Ok(Features { can_pack, ..used_by(&kept.unwrap_or_default()) })
}

fn used_by(devices: &[SliceDevice]) -> Features {
    Features {
        has_consumable_capacity: devices.iter().any(|device| device.allow_multiple_allocations),
        has_taints: devices.iter().any(|device| !device.taints.is_empty()),
        can_pack: false,
    }
}
