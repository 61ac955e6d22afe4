//! Works out which containers hold each card and how much of it, under both APIs. No I/O.

use std::{collections::HashMap, ptr, sync::Arc};

use itertools::Itertools;
use linkmap::model::{Device, Resource};
use linkmap_k8s::pod::Pod;
use tokio::sync::watch;

use super::{
    device_plugin::{
        holders::liveness::{self, PodCgroups},
        holdings::{Holdings, HoldingsWatch},
    },
    dra::{offer, prepared::PreparedClaim},
};
use crate::inventory::holders::{self, Holder};

/// Holds all that says who has which card, as of one moment.
pub struct Usage {
    pub holdings: Holdings,
    /// Lists the resources of both APIs.
    pub resources: Vec<Arc<Resource>>,
    containers: Arc<Vec<Holder>>,
    claims: Arc<Vec<PreparedClaim>>,
}

/// Follows the usage.
#[derive(Clone)]
pub struct UsageWatch {
    pub holdings: HoldingsWatch,
    pub containers: watch::Receiver<Arc<Vec<Holder>>>,
    pub claims: watch::Receiver<Arc<Vec<PreparedClaim>>>,
}

/// Says that a container holds a card, or some of it.
#[derive(Clone)]
pub struct CardHolder<'a> {
    pub resource: &'a Resource,
    /// Holds the card's position among the resource's devices.
    pub card: usize,
    /// Holds what the container was given: the card, or one of its virtual functions.
    pub device: &'a Device,
    pub pod_uid: &'a str,
    /// Is known if the pod watch has shown the pod.
    pub pod: Option<&'a Pod>,
    /// Is unknown for a claim, unless its pod is known.
    pub container: Option<&'a str>,
    /// Holds the namespace and name of the ResourceClaim, under DRA.
    pub claim: Option<&'a str>,
    /// Lists what it has of the card, each by a name and in units. Containers that have the same thing give it one name.
    pub shares: Vec<(String, u32)>,
}

impl UsageWatch {
    pub fn now(&self) -> Usage {
        Usage::new(self.holdings.now(), self.containers.borrow().clone(), self.claims.borrow().clone())
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.holdings.changed() => {}
            Ok(()) = self.containers.changed() => {}
            Ok(()) = self.claims.changed() => {}
        }
    }
}

impl Usage {
    pub fn new(holdings: Holdings, containers: Arc<Vec<Holder>>, claims: Arc<Vec<PreparedClaim>>) -> Self {
        Self { resources: holdings.served.plain_resources(), holdings, containers, claims }
    }

    /// Lists the holders whose pods the watch shows as alive.
    pub fn of_live_pods(&self) -> Vec<(CardHolder<'_>, &Pod)> {
        let holders =
            self.holders(&None).into_iter().filter(|holder| self.holdings.pods.is_alive(holder.pod_uid));
        holders.filter_map(|holder| Some((holder.clone(), holder.pod?))).collect()
    }

    /// Lists the holders, without containers whose pods are known to have ended. A claim holds its cards until it is unprepared.
    pub fn holders(&self, cgroups: &PodCgroups) -> Vec<CardHolder<'_>> {
        let mut all = Vec::new();
        for (holder, mut held) in self.locate(self.live_containers(cgroups).collect()) {
            let Holdings { served, checkpoint, .. } = &self.holdings;
            let table = served.resources.iter().find(|table| ptr::eq(&*table.resource, held.resource));
            let entries = checkpoint.iter().flat_map(|checkpoint| checkpoint.entries_of(&held.resource.name));
            let ids = entries.filter(|entry| entry.is_of(holder)).flat_map(|entry| &entry.ids);
            let is_of_device = |id: &&String| {
                table.is_some_and(|table| {
                    table.unit(id).is_some_and(|unit| ptr::eq(table.handed_out(unit), held.device))
                })
            };
            held.shares = ids.filter(is_of_device).map(|id| (id.clone(), 1)).collect();
            all.push(CardHolder { container: Some(&holder.container), ..held });
        }
        all.extend(self.claims.iter().flat_map(|claim| self.holders_of_claim(claim)));
        all
    }

    /// Lists the holders whose device no resource has, as after it was left out of the config.
    pub fn without_card(&self, cgroups: &PodCgroups) -> Vec<&Holder> {
        let claims = self.claims.iter().flat_map(|claim| claim.held.values());
        let mut all = self.live_containers(cgroups).chain(claims).collect_vec();
        let located = self.locate(all.clone());
        all.retain(|holder| located.iter().all(|(other, _)| !ptr::eq(*other, *holder)));
        all
    }

    fn live_containers(&self, cgroups: &PodCgroups) -> impl Iterator<Item = &Holder> {
        let recorded = self.containers.iter().filter(|holder| !holder.pod.is_empty());
        recorded.filter(move |holder| {
            liveness::state_of(&holder.pod, &self.holdings.pods, cgroups).may_be_alive()
        })
    }

    fn holders_of_claim<'a>(
        &'a self,
        PreparedClaim { claim, held, .. }: &'a PreparedClaim,
    ) -> Vec<CardHolder<'a>> {
        let mut all = Vec::new();
        for (holder, located) in self.locate(held.values().collect()) {
            let is_held = |name: &String| held.get(name).is_some_and(|own| ptr::eq(own, holder));
            for (at, allocated) in claim
                .devices
                .iter()
                .enumerate()
                .filter(|(_, own)| is_held(&own.name) && !own.has_admin_access)
            {
                let units = offer::units(located.resource, located.device, allocated);
                let shares = vec![(format!("{} {at}", claim.uid), units)];
                let of_claim = CardHolder { claim: Some(&claim.key), shares, ..located.clone() };
                let users = self.holdings.pods.alive().flat_map(|pod| {
                    pod.containers_with(&claim.key, &allocated.request)
                        .into_iter()
                        .map(move |container| (pod, container))
                });
                let users = users
                    .map(|(pod, container)| CardHolder {
                        pod_uid: &pod.kubelet_uid,
                        pod: Some(pod),
                        container,
                        ..of_claim.clone()
                    })
                    .collect_vec();
                all.extend(if users.is_empty() { vec![of_claim] } else { users });
            }
        }
        all
    }

    /// Finds the cards that each holder has, whether they are there or gone.
    fn locate<'a>(&'a self, holders: Vec<&'a Holder>) -> Vec<(&'a Holder, CardHolder<'a>)> {
        let present = holders::held_devices(&self.resources, holders.iter().copied());
        let mut by_device: HashMap<_, _> =
            present.iter().map(|held| (ptr::from_ref(held.device), held.holder)).into_group_map();
        let mut located = Vec::new();
        for resource in self.resources.iter().filter(|_| !holders.is_empty()) {
            let cards = resource.devices.iter().enumerate();
            for (card, device) in
                cards.flat_map(|(at, card)| resource.handed_out(card).iter().map(move |device| (at, device)))
            {
                let own = match device.is_gone {
                    true => {
                        holders.iter().copied().filter(|holder| holder.is_named(resource, device)).collect()
                    }
                    false => by_device.remove(&ptr::from_ref(device)).unwrap_or_default(),
                };
                located.extend(own.into_iter().map(|holder| {
                    let (pod_uid, pod) =
                        (holder.pod.as_str(), self.holdings.pods.by_kubelet_uid(&holder.pod));
                    (
                        holder,
                        CardHolder {
                            resource,
                            card,
                            device,
                            pod_uid,
                            pod,
                            container: None,
                            claim: None,
                            shares: Vec::new(),
                        },
                    )
                }));
            }
        }
        located
    }
}

impl<'a> CardHolder<'a> {
    pub fn card(&self) -> &'a Device {
        &self.resource.devices[self.card]
    }
}
