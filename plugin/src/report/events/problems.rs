//! Finds the problems that are worth an Event as they stand now, and which earlier ones have ended. No I/O.

use itertools::{Itertools, chain};
use linkmap::{
    model::{Degradation, Device, Resource, ResourceKind},
    state::Contents,
};
use linkmap_k8s::pod::Pod;

use super::{
    links::{self, Narrowed},
    notice::{Notice, Reason, Subject, Topic},
    unlinked,
};
use crate::{
    holders::{Holding, Snapshot, Usage},
    inventory::cordons::CordonRecord,
};

/// Describes the node at one moment.
pub struct Node<'a> {
    now: &'a Snapshot,
    cordons: &'a Contents<CordonRecord>,
    usage: Vec<(Usage<'a>, &'a Pod)>,
}

impl<'a> Node<'a> {
    pub fn new(now: &'a Snapshot, cordons: &'a Contents<CordonRecord>) -> Self {
        Self { now, cordons, usage: now.usage_of_known_pods() }
    }

    /// Lists the narrowed links and faulty cards, then the containers whose cards are not linked, and the cordons.
    pub fn problems(&self) -> Vec<Notice> {
        let faults = self
            .resources()
            .filter(|resource| self.answers(resource))
            .flat_map(|resource| self.faults(resource));
        let by_container = self
            .usage
            .iter()
            .into_group_map_by(|(usage, _)| (usage.pod_uid, usage.container, &usage.held.resource.name));
        let unlinked = by_container
            .into_iter()
            .sorted_by_key(|(key, _)| *key)
            .filter_map(|(_, usage)| unlinked::find(&usage));
        chain!(faults, unlinked, self.cordoned()).unique_by(|notice| notice.subject.clone()).collect()
    }

    /// Says that a subject's problem has ended, given that it is not among the problems, if the node shows so.
    pub fn recovery(&self, subject: &Subject) -> Option<Notice> {
        let pod = match &subject.pod {
            Some(uid) => Some(self.pod(uid)?),
            None => None,
        };
        let (reason, message) = match &subject.topic {
            Topic::Card { resource, device, name } => {
                let card = self.device(resource, device)?;
                (!card.has_failed() && !card.info.degraded).then_some(())?;
                (Reason::CardRecovered, format!("{} has recovered", card_of(name, resource, pod)))
            }
            Topic::Links { resource } => {
                let found = self.resource(resource).filter(|found| self.answers(found))?;
                let held = pod.map(|pod| self.held_by(pod, found));
                links::are_known(found, |at| held.as_ref().is_none_or(|held| held.contains(&at)))
                    .then_some(())?;
                let whose = if pod.is_some() { "this pod's cards of " } else { "" };
                (Reason::LinkRecovered, format!("no link of {whose}{resource} is narrowed any more"))
            }
            Topic::Cordon { record, devices } if !self.cordons.records.contains_key(record) => {
                (Reason::CardUncordoned, format!("the cordon of {devices} has ended"))
            }
            Topic::Cordon { .. } | Topic::Unlinked { .. } => return None,
        };
        Some(Notice::new(pod, subject.topic.clone(), reason, message))
    }

    /// Says whether there may yet be anything to tell about a subject.
    pub fn has(&self, Subject { pod, topic }: &Subject) -> bool {
        let has_topic = match topic {
            Topic::Card { resource, device, .. } => self.device(resource, device).is_some(),
            Topic::Links { .. } | Topic::Unlinked { .. } | Topic::Cordon { .. } => true,
        };
        has_topic && pod.as_ref().is_none_or(|uid| !self.now.pods().is_synced() || self.pod(uid).is_some())
    }

    /// Lists what the node and each pod are to be told of one resource.
    fn faults(&self, resource: &Resource) -> Vec<Notice> {
        let narrowed = links::narrowed(resource);
        let of_resource = || self.usage.iter().filter(|(usage, _)| usage.held.resource.name == resource.name);
        let pods = of_resource().map(|(_, pod)| *pod).unique_by(|pod| &pod.uid);
        let mut all = Vec::new();
        for pod in chain([None], pods.map(Some)) {
            let held = pod.map(|pod| self.held_by(pod, resource));
            let is_told = |at: &usize| held.as_ref().is_none_or(|held| held.contains(at));
            let own = narrowed.iter().filter(|link| link.ends.iter().any(is_told)).collect_vec();
            let topic = Topic::Links { resource: resource.name.clone() };
            all.extend(
                links::message(resource, &own)
                    .map(|text| Notice::new(pod, topic, Reason::LinkNarrowed, text)),
            );

            let devices = match pod {
                Some(pod) => {
                    let usage =
                        of_resource().filter(|(_, other)| other.uid == pod.uid).map(|(usage, _)| usage.held);
                    // A virtual function can fail on a card that does not.
                    let at_fault = |held: Holding<'a>| {
                        let is_own = held.device.has_failed() && !held.card().has_failed();
                        (held.key.device.card, if is_own { held.device } else { held.card() })
                    };
                    usage.map(at_fault).collect_vec()
                }
                None => resource.devices.iter().enumerate().filter(|_| resource.source.has_cards).collect(),
            };
            let faulty = devices.into_iter().filter(|(at, device)| has_other_fault(device, *at, &narrowed));
            let faulty = faulty
                .map(|(_, device)| device)
                .unique_by(|device| (&device.physical.card, &device.info.reason));
            all.extend(faulty.map(|device| card_fault(resource, device, pod)));
        }
        all
    }

    fn cordoned(&self) -> impl Iterator<Item = Notice> {
        self.cordons.records.iter().filter_map(|(record, CordonRecord { cordon, .. })| {
            let covered = |resource: &Resource| {
                let devices = resource
                    .devices
                    .iter()
                    .filter(|device| device.is_cordoned && cordon.target.covers(&(*device).into()));
                let ids = devices.map(|device| &device.info.id).join(",");
                (!ids.is_empty()).then(|| format!("{ids} of {}", resource.name))
            };
            let devices =
                self.resources().filter_map(covered).reduce(|first, next| format!("{first} and {next}"))?;
            let message = format!("{devices} is cordoned {}", cordon.status().describe());
            Some(Notice::new(
                None,
                Topic::Cordon { record: record.clone(), devices },
                Reason::CardCordoned,
                message,
            ))
        })
    }

    fn resources(&self) -> impl Iterator<Item = &'a Resource> + use<'a> {
        self.now
            .served
            .resources
            .iter()
            .map(|resource| &**resource)
            .filter(|resource| resource.kind != ResourceKind::Monitoring)
    }

    fn resource(&self, name: &str) -> Option<&'a Resource> {
        self.resources().find(|resource| resource.name == name)
    }

    fn device(&self, resource: &str, id: &str) -> Option<&'a Device> {
        let cards = self.resource(resource)?.devices.iter();
        cards.flat_map(|card| chain([card], &card.functions)).find(|device| device.info.id == id)
    }

    fn pod(&self, uid: &str) -> Option<&'a Pod> {
        self.usage.iter().map(|(_, pod)| *pod).find(|pod| pod.uid == uid)
    }

    /// Lists the positions of the pod's cards among the resource's devices.
    fn held_by(&self, pod: &Pod, resource: &Resource) -> Vec<usize> {
        let usage = self
            .usage
            .iter()
            .filter(|(usage, other)| other.uid == pod.uid && usage.held.resource.name == resource.name);
        usage.map(|(usage, _)| usage.held.key.device.card).collect()
    }

    /// Says whether the resource's driver answers. One that does not says nothing against any one card.
    fn answers(&self, resource: &Resource) -> bool {
        self.now.inventory().outages.get(resource.source.name).is_none_or(Option::is_none)
    }
}

/// Says whether the device at this position has a fault that the Event of a narrowed link does not cover.
fn has_other_fault(device: &Device, at: usize, narrowed: &[Narrowed]) -> bool {
    match device.info.degradation() {
        _ if !device.info.healthy => device.has_failed(),
        Degradation::Card => true,
        Degradation::Links => !narrowed.iter().any(|link| link.ends.contains(&at)),
        Degradation::None => false,
    }
}

fn card_fault(resource: &Resource, device: &Device, pod: Option<&Pod>) -> Notice {
    let info = &device.info;
    let mut parts = resource.devices.iter().filter(|other| other.physical.card == device.physical.card);
    let whole_card = info.partition_of.as_ref().or(info.tile_of.as_ref());
    let name = whole_card
        .filter(|_| pod.is_none() && parts.all(|part| part.info.reason == info.reason))
        .unwrap_or(&info.id);
    let (reason, state) =
        if info.healthy { (Reason::CardDegraded, "is degraded") } else { (Reason::CardFailed, "has failed") };
    let cause = info.reason.as_deref().unwrap_or("it is unhealthy");
    let message = format!("{} {state}: {cause}", card_of(name, &resource.name, pod));
    let topic = Topic::Card { resource: resource.name.clone(), device: info.id.clone(), name: name.clone() };
    Notice::new(pod, topic, reason, message)
}

fn card_of(name: &str, resource: &str, pod: Option<&Pod>) -> String {
    format!("{name} of {resource}{}", if pod.is_some() { ", which this pod holds," } else { "" })
}
