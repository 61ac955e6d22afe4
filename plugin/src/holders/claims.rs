//! Keeps a record of each claim that is prepared under DRA.
//!
//! The kubelet does not prepare a claim again when the driver restarts, and may have it unprepared when the API server
//! no longer knows it.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use linkmap::{
    model::{Device, Resource},
    state::{Lifetime, Record},
};
use linkmap_k8s::{pod::Pod, resource_claim::ResourceClaim};
use serde::{Deserialize, Serialize};

use super::holder::{Holder, Owner};
use crate::{clock::Clock, prepare::cdi::Spec};

/// The kubelet looks for the claims of vanished pods once a minute.
const OVERDUE: Duration = Duration::from_secs(180);

/// Says what a claim was given. This is also the stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredClaim")]
pub struct PreparedClaim {
    pub claim: ResourceClaim,
    /// Maps the name of each device that it keeps from others to what that device was.
    pub held: BTreeMap<String, Holder>,
    pub kubelet_devices: Vec<KubeletDevice>,
    pub spec: Spec,
    /// Is true if the spec also takes in what its containers have through other requests, claims or resources.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_combined: bool,
}

/// Reads a record, whose holders do not name their claim.
#[derive(Deserialize)]
struct StoredClaim {
    claim: ResourceClaim,
    held: BTreeMap<String, Holder>,
    kubelet_devices: Vec<KubeletDevice>,
    spec: Spec,
    #[serde(default)]
    is_combined: bool,
}

impl From<StoredClaim> for PreparedClaim {
    fn from(StoredClaim { claim, mut held, kubelet_devices, spec, is_combined }: StoredClaim) -> Self {
        for Holder { owner, .. } in held.values_mut() {
            let pod = owner.pod().unwrap_or_default().into();
            *owner = Owner::Claim { uid: claim.uid.clone(), key: claim.key.clone(), pod };
        }
        Self { claim, held, kubelet_devices, spec, is_combined }
    }
}

/// Tells the kubelet which CDI devices the containers that use a request get for one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubeletDevice {
    pub request: String,
    pub name: String,
    pub share_id: Option<String>,
    pub cdi_devices: Vec<String>,
}

impl PreparedClaim {
    /// Says whether it was prepared for this claim, as that is allocated now.
    pub fn is_of(&self, claim: &ResourceClaim) -> bool {
        self.claim.uid == claim.uid && self.claim.devices == claim.devices
    }

    /// Says whether this may be that claim, of which only the name is known if it could not be read.
    pub fn may_be(&self, claim: &ResourceClaim) -> bool {
        self.claim.key == claim.key && (claim.uid.is_empty() || claim.uid == self.claim.uid)
    }

    /// Returns the name under which it has this device, if the device is still offered as it was then.
    pub fn name_of(&self, resource: &Resource, device: &Device) -> Option<&str> {
        let is_its = |holder: &Holder| holder.is_named(resource, device) && holder.fits(resource, device);
        self.held.iter().find(|(_, holder)| is_its(holder)).map(|(name, _)| name.as_str())
    }

    /// Says whether a pod has this claim.
    pub fn is_used_by(&self, pod: &Pod) -> bool {
        !pod.containers_with(&self.claim.key, "").is_empty()
    }

    /// Lists the UIDs of the pods that it was reserved for when it was prepared.
    pub fn reserved_for(&self) -> impl Iterator<Item = &str> {
        self.held.values().filter_map(|holder| holder.owner.pod())
    }
}

impl Record for PreparedClaim {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str =
        "unless a running plugin mends it, only the scheduler keeps others from that claim's devices";
    const IF_UNWRITTEN: &str = "will retry";
}

/// Remembers since when each prepared claim has had no pod in the API server.
#[derive(Default)]
pub struct Overdue(HashMap<String, Instant>);

impl Overdue {
    /// Returns the claims that the kubelet should long have had unprepared.
    pub fn update<'a>(&mut self, unused: Vec<&'a PreparedClaim>, clock: Clock) -> Vec<&'a PreparedClaim> {
        self.0.retain(|uid, _| unused.iter().any(|prepared| prepared.claim.uid == *uid));
        let mut since = |uid: &String| *self.0.entry(uid.clone()).or_insert_with(Instant::now);
        unused
            .into_iter()
            .filter(|prepared| since(&prepared.claim.uid).elapsed() > clock.real(OVERDUE))
            .collect()
    }
}
