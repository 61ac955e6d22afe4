//! Works out which containers use each device and how much of it, under both APIs. No I/O.

use itertools::Itertools;
use linkmap::model::{Device, Resource};
use linkmap_k8s::{
    pod::Pod,
    resource_claim::{AllocatedDevice, ResourceClaim},
};

use super::{claims::PreparedClaim, holder::Owner, holdings::Holding, snapshot::Snapshot};

/// Says that a container uses a device, or some of it.
#[derive(Clone)]
pub struct Usage<'a> {
    pub held: Holding<'a>,
    pub pod_uid: &'a str,
    /// Is known if the pod watch has shown the pod.
    pub pod: Option<&'a Pod>,
    /// Is unknown for a claim, unless its pod is known.
    pub container: Option<&'a str>,
    /// Gives the namespace and name of the ResourceClaim, under DRA.
    pub claim: Option<&'a str>,
    /// Lists what it has of the device, each by a name and in units. Containers that have the same thing give it one name.
    pub shares: Vec<(String, u32)>,
}

impl Snapshot {
    /// Lists the usage of the live holders.
    pub fn usage(&self) -> Vec<Usage<'_>> {
        let mut all = Vec::new();
        for held in self.holdings().filter(|held| held.holder.is_live()) {
            let pod_uid = held.holder.owner.pod().unwrap_or_default();
            let pod = self.pods().by_kubelet_uid(pod_uid);
            let usage = Usage { held, pod_uid, pod, container: None, claim: None, shares: Vec::new() };
            match &held.holder.owner {
                Owner::Admitting => {}
                Owner::Container { container, .. } => {
                    all.push(Usage { container: Some(container), shares: self.ids_of(held), ..usage })
                }
                Owner::Claim { uid, .. } => all.extend(self.usage_of_claim(&self.claims.records[uid], usage)),
            }
        }
        all
    }

    /// Lists the usage of the pods that the watch has shown, and that may be alive.
    pub fn usage_of_known_pods(&self) -> Vec<(Usage<'_>, &Pod)> {
        let live = self.usage().into_iter().filter(|usage| self.liveness.of(usage.pod_uid).may_be_alive());
        live.filter_map(|usage| usage.pod.map(|pod| (usage, pod))).collect()
    }

    /// Lists the ids that the checkpoint gives a container of a device.
    fn ids_of(&self, Holding { holder, resource, device, key }: Holding) -> Vec<(String, u32)> {
        let entries = self.checkpoint.iter().flat_map(|checkpoint| checkpoint.entries_of(&resource.name));
        let ids = entries.filter(|entry| entry.is_of(holder)).flat_map(|entry| &entry.ids);
        let units = ids.filter_map(|id| self.served.table(&resource.name)?.unit(id));
        let units = units.filter(|unit| (unit.device, unit.part) == (key.device.card, key.device.part));
        let shares = units.map(|unit| (unit.id.clone(), 1)).collect_vec();
        // The other plugin may share a device in a way that the rule does not state.
        let is_unstated = shares.is_empty() && resource.allocation.is_followed();
        if is_unstated { vec![(device.info.id.clone(), resource.shares_of(device))] } else { shares }
    }

    fn usage_of_claim<'a>(&'a self, prepared: &'a PreparedClaim, usage: Usage<'a>) -> Vec<Usage<'a>> {
        let ResourceClaim { uid, key, devices, .. } = &prepared.claim;
        let Holding { holder, resource, device, .. } = usage.held;
        let is_held = |allocated: &AllocatedDevice| {
            !allocated.has_admin_access && prepared.held.get(&allocated.name) == Some(holder)
        };
        let pods = self.liveness.live_pods().filter(|pod| prepared.is_used_by(pod)).collect_vec();
        let mut all = Vec::new();
        for (at, allocated) in devices.iter().enumerate().filter(|(_, allocated)| is_held(allocated)) {
            let shares = vec![(format!("{uid} {at}"), claimed_units(resource, device, allocated))];
            let of_claim = Usage { claim: Some(key), shares, ..usage.clone() };
            let containers = pods.iter().flat_map(|&pod| {
                pod.containers_with(key, &allocated.request)
                    .into_iter()
                    .map(move |container| (pod, container))
            });
            let users = containers.map(|(pod, container)| Usage {
                pod_uid: &pod.kubelet_uid,
                pod: Some(pod),
                container,
                ..of_claim.clone()
            });
            all.extend(users.pad_using(1, |_| of_claim.clone()));
        }
        all
    }
}

/// Counts the units of a device that an allocation has. One without an amount of memory has all of them.
pub fn claimed_units(resource: &Resource, device: &Device, allocated: &AllocatedDevice) -> u32 {
    match resource.unit_mib().zip(allocated.memory_bytes) {
        Some((unit, bytes)) => bytes.div_ceil(1 << 20).div_ceil(unit).max(1).try_into().unwrap_or(u32::MAX),
        None => resource.shares_of(device),
    }
}
