//! Decides whether a claim may have the devices that the scheduler has allocated to it. No I/O.
//!
//! The scheduler goes by a slice that may be out of date, and some versions can allocate a device twice.

use itertools::Itertools;
use linkmap::model::Graph;
use linkmap_k8s::resource_claim::{AllocatedDevice, ResourceClaim};

use super::offer::{DeviceState, Offer, OfferedDevice, OfferedResource};
use crate::holders::{PreparedClaim, claimed_units};

/// One of a claim's devices, as the offer has it.
#[derive(Clone, Copy)]
pub struct AdmittedDevice<'a> {
    /// Gives the claim's UID.
    pub claim: &'a str,
    pub allocated: &'a AllocatedDevice,
    pub resource: &'a OfferedResource,
    pub device: &'a OfferedDevice,
    pub units: u32,
}

impl<'a> AdmittedDevice<'a> {
    /// Looks up one of a claim's devices, in whatever state it is, unless it has gone.
    pub fn find(
        claim: &'a ResourceClaim,
        allocated: &'a AllocatedDevice,
        offer: &'a Offer,
    ) -> Result<Self, Refusal> {
        let found = offer.find(&allocated.name).filter(|(_, device)| device.state != DeviceState::Gone);
        let (resource, device) = found.ok_or_else(|| Refusal::NotOffered(allocated.name.clone()))?;
        let units = claimed_units(&resource.resource, resource.handed_out(device), allocated);
        Ok(Self { claim: &claim.uid, allocated, resource, device, units })
    }

    pub fn resource_name(&self) -> &'a str {
        &self.resource.resource.name
    }
}

/// Says why a claim cannot have its devices now.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("this node offers no device named {0}. If it is gone for good, delete the pod")]
    NotOffered(String),
    #[error("{0} is unhealthy. The pod starts if it recovers; delete the pod to have it scheduled again")]
    Unhealthy(String),
    #[error("{0} is cordoned. The pod starts if it is uncordoned; delete the pod to have it scheduled again")]
    Cordoned(String),
    #[error("{0}")]
    Withheld(String),
    #[error(
        "{0} was allocated as a share, and is now offered whole. Delete the pod to have it scheduled again"
    )]
    NotShared(String),
    #[error(
        "{device} is held by the claim {holders}. The pod starts once the kubelet has had that claim unprepared"
    )]
    Held { device: String, holders: String, uids: Vec<String> },
    #[error("{0} has less memory than the claim was allocated. Delete the pod to have it scheduled again")]
    TooSmall(String),
    #[error(
        "the claim requires linked cards, and links no longer connect {0}. Delete the pod to have it scheduled again"
    )]
    Unlinked(String),
    #[error("{0} has just come to lead to another device")]
    Moved(String),
}

/// Returns the claim's devices. The `offer` must count the `others`, which are the prepared claims, and no more.
pub fn admit<'a>(
    claim: &'a ResourceClaim,
    offer: &'a Offer,
    others: &[&PreparedClaim],
) -> Result<Vec<AdmittedDevice<'a>>, Refusal> {
    let mut admitted = Vec::<AdmittedDevice>::new();
    for allocated in &claim.devices {
        let found @ AdmittedDevice { resource, device, .. } = AdmittedDevice::find(claim, allocated, offer)?;
        let handed_out = resource.handed_out(device);
        let id = || format!("{} of {}", handed_out.info.id, resource.resource.name);
        admitted.push(found);
        match &device.state {
            _ if allocated.has_admin_access => continue,
            _ if resource.is_cordoned(device) => return Err(Refusal::Cordoned(id())),
            DeviceState::Withheld(reason) => return Err(Refusal::Withheld(reason.clone())),
            DeviceState::Unhealthy if handed_out.is_withheld => {
                return Err(Refusal::Withheld(handed_out.info.reason.clone().unwrap_or_else(id)));
            }
            DeviceState::Unhealthy if !allocated.tolerates_unhealthy => return Err(Refusal::Unhealthy(id())),
            DeviceState::Healthy | DeviceState::Unhealthy | DeviceState::Gone => {}
        }
        if allocated.share_id.is_some() && resource.resource.unit_mib().is_none() {
            return Err(Refusal::NotShared(id()));
        }

        let holds_it = |other: &AllocatedDevice| other.name == device.name && !other.has_admin_access;
        let shares = admitted.iter().filter(|share| holds_it(share.allocated));
        let wanted: u64 = shares.map(|share| u64::from(share.units)).sum();
        if wanted > resource.resource.shares_of(handed_out).into() {
            return Err(Refusal::TooSmall(id()));
        }
        if wanted > resource.free_units(device).into() {
            let holders =
                others.iter().map(|other| &other.claim).filter(|other| other.devices.iter().any(holds_it));
            let (keys, uids): (Vec<_>, _) =
                holders.map(|other| (format!("{} ({})", other.key, other.uid), other.uid.clone())).unzip();
            return Err(Refusal::Held { device: id(), holders: keys.join(" and "), uids });
        }
    }

    for names in &claim.linked_sets {
        let set = admitted.iter().filter(|member| names.contains(&member.device.name)).copied().collect_vec();
        if !is_connected(&set) {
            let ids = set.iter().map(|member| &member.resource.handed_out(member.device).info.id).join(",");
            return Err(Refusal::Unlinked(ids));
        }
    }
    Ok(admitted)
}

/// Says whether links connect the cards of these devices. None joins two resources.
fn is_connected(devices: &[AdmittedDevice]) -> bool {
    let Some(first) = devices.first() else { return true };
    let cards = devices.iter().map(|member| member.device.card).unique().collect_vec();
    devices.iter().all(|member| member.resource_name() == first.resource_name())
        && Graph::new(&first.resource.resource.topology()).is_connected(&cards)
}
