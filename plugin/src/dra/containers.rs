//! Fits the specs of prepared claims to the containers that use several requests, claims or both APIs.
//!
//! The kubelet prepares each claim by itself, but a variable such as NVIDIA_VISIBLE_DEVICES must cover all of a
//! container's devices. The pod watch shows which those are.
//!
//! CDI cannot merge two values of a variable, and the kubelet applies a container's claims in any order, so some pods
//! have no spec that suits them. The kubelet does not call the plugin for a new pod whose claims are all prepared for
//! other pods.

mod divide;

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use linkmap::{host::Host, model::ContainerEdits};

use self::divide::Wanted;
use super::{
    admit::AdmittedDevice,
    offer::Offer,
    prepare::{ALL_REQUESTS, edits},
};
use crate::{
    holders::{PreparedClaim, Snapshot},
    prepare::{
        cdi::{self, Spec},
        combine, remove_order,
    },
};

/// Names one of a prepared claim's requests, by the claim's UID.
type Request<'a> = (&'a str, &'a str);

/// A container of a live pod that uses prepared claims.
struct Container<'a> {
    pod: &'a linkmap_k8s::pod::Pod,
    name: &'a str,
    /// Lists its requests, claim by claim, in the order in which the runtime applies their edits.
    requests: Vec<Request<'a>>,
}

/// The result of fitting some claims to their containers.
#[derive(Default)]
pub struct Fitted {
    /// Lists the claims that need another spec than they have.
    pub claims: Vec<PreparedClaim>,
    /// Says of each container that cannot get exactly its devices why not. It lacks a CDI device, and so cannot start.
    pub unserved: Vec<String>,
}

/// Fits the claim with this UID, and all that share a container with it. It fails if one of their devices has gone.
pub fn fit(uid: &str, now: &Snapshot, host: &Host) -> Result<Fitted> {
    let (uids, containers) = sharing_with(uid, containers(now));
    let claims = now.claims().filter(|prepared| uids.contains(&*prepared.claim.uid)).collect_vec();
    let beside =
        |container: &Container| now.selections(|owner| owner.is(&container.pod.kubelet_uid, container.name));
    let is_plain = |container: &Container| container.has_one_spec_device() && beside(container).is_empty();
    if containers.iter().all(is_plain) && claims.iter().all(|prepared| !prepared.is_combined) {
        return Ok(Fitted::default());
    }

    let offer = Offer::with_allocated(now, None);
    let allocated = claims.iter().flat_map(|prepared| {
        prepared
            .claim
            .devices
            .iter()
            .map(|allocated| AdmittedDevice::find(&prepared.claim, allocated, &offer))
    });
    let devices: Vec<_> = allocated.try_collect()?;
    let devices_of = |requests: &[Request]| {
        let is_used = |given: &&AdmittedDevice| {
            [&given.allocated.request, ALL_REQUESTS]
                .iter()
                .any(|name| requests.contains(&(given.claim, name)))
        };
        devices.iter().filter(is_used).copied().collect_vec()
    };
    let requests = claims.iter().flat_map(|prepared| requests_with_spec(prepared)).collect_vec();
    let mut alone: Vec<_> =
        requests.iter().map(|&request| edits(&devices_of(&[request]), &[], host)).try_collect()?;

    let mut wanted = Vec::new();
    for container in &containers {
        let position = |request: &Request| requests.iter().position(|other| other == request);
        let by_claim = container.requests.chunk_by(|a, b| a.0 == b.0);
        let beside = beside(container);
        wanted.push(Wanted {
            claims: by_claim.map(|requests| requests.iter().filter_map(position).collect()).collect(),
            given: combine(&beside).unwrap_or_default(),
            edits: edits(&devices_of(&container.requests), &beside, host)
                .map_err(|error| format!("{error:#}")),
        });
    }
    let (mut divided, mut unserved) = divide::divide(&alone, &wanted);
    let resources = devices.iter().map(|given| &given.resource.resource);
    let ordered = resources.filter(|resource| resource.allocation.orders_by_links());
    let orders = ordered.filter_map(|resource| resource.source.order.as_ref()).collect_vec();
    // A better order of cards is no reason to refuse a container. One that the device plugin API has set must still be overridden.
    if !unserved.is_empty() && !orders.is_empty() {
        for variables in &orders {
            let optional = wanted.iter_mut().filter(|wanted| !wanted.given.env.contains_key(variables.list));
            let all = optional.flat_map(|wanted| &mut wanted.edits).chain(&mut alone);
            all.for_each(|edits| remove_order(variables, edits));
        }
        (divided, unserved) = divide::divide(&alone, &wanted);
    }

    let mut fitted = Fitted::default();
    for prepared in claims {
        let positions = || requests.iter().positions(|(uid, _)| *uid == prepared.claim.uid);
        // A claim's own spec can have an order that `alone` lacks, also because links have changed since.
        let is_combined =
            !orders.is_empty() || positions().any(|at| divided[at].as_ref() != Some(&alone[at]));
        if is_combined || prepared.is_combined {
            let of_requests = positions().filter_map(|at| Some((requests[at].1, divided[at].as_ref()?)));
            let spec = spec(prepared, &of_requests.collect_vec(), host);
            fitted.claims.push(PreparedClaim { spec, is_combined, ..prepared.clone() });
        }
    }
    for (at, cause) in unserved {
        let Container { pod, name, .. } = &containers[at];
        fitted
            .unserved
            .push(format!("the container {name} of {} cannot get exactly its devices: {cause}", pod.key()));
    }
    Ok(fitted)
}

impl Container<'_> {
    /// Says whether it uses one request or one whole claim, which a claim's own spec provides for.
    fn has_one_spec_device(&self) -> bool {
        let is_whole_claim = self.requests.last().is_some_and(|(_, request)| *request == ALL_REQUESTS);
        self.requests.len() == 1 || is_whole_claim && self.requests.iter().map(|(uid, _)| uid).all_equal()
    }
}

fn containers(now: &Snapshot) -> Vec<Container<'_>> {
    let mut all = Vec::new();
    for pod in now.liveness.live_pods() {
        let mut uses = Vec::new();
        for (container, key, only) in pod.claim_uses() {
            for prepared in now.claims().filter(|prepared| prepared.claim.key == key) {
                let requests = prepared.kubelet_devices.iter().map(|device| device.request.as_str()).unique();
                let used = requests.filter(|request| only.is_none_or(|only| only == *request));
                uses.extend(used.map(|request| (container, (prepared.claim.uid.as_str(), request))));
            }
        }
        uses.sort_by_key(|(container, (uid, _))| (*container, *uid));
        all.extend(uses.chunk_by(|a, b| a.0 == b.0).map(|uses| Container {
            pod,
            name: uses[0].0,
            requests: uses.iter().map(|(_, request)| *request).collect(),
        }));
    }
    all
}

/// Returns the UIDs of the claims that containers tie to this one, with those containers.
fn sharing_with<'a>(uid: &'a str, mut others: Vec<Container<'a>>) -> (BTreeSet<&'a str>, Vec<Container<'a>>) {
    let mut uids = BTreeSet::from([uid]);
    let mut containers = Vec::new();
    while let Some(at) =
        others.iter().position(|other| other.requests.iter().any(|(uid, _)| uids.contains(uid)))
    {
        uids.extend(others[at].requests.iter().map(|(uid, _)| *uid));
        containers.push(others.remove(at));
    }
    (uids, containers)
}

/// Lists the requests for which the kubelet has been told of a device in the claim's spec.
fn requests_with_spec(prepared: &PreparedClaim) -> impl Iterator<Item = Request<'_>> {
    let devices = prepared.kubelet_devices.iter();
    let in_spec =
        devices.filter(|device| device.cdi_devices.iter().any(|name| cdi::short_name(name).is_some()));
    in_spec.map(|device| (prepared.claim.uid.as_str(), device.request.as_str())).unique()
}

/// Makes a spec in which the devices that the kubelet knows have these edits of their requests.
fn spec(prepared: &PreparedClaim, requests: &[(&str, &ContainerEdits)], host: &Host) -> Spec {
    let mut spec = Spec::default();
    for &(request, edits) in requests {
        let mut edits = edits.clone();
        // The kubelet names this device, so it needs some edit even if another device sets all variables.
        if ContainerEdits::default().lacks(&edits).is_none() {
            edits.set_env("LINKMAP_DRA", 1);
        }
        let devices = prepared.kubelet_devices.iter().filter(|device| device.request == request);
        for name in devices.flat_map(|device| &device.cdi_devices).filter_map(|name| cdi::short_name(name)) {
            spec.add(name, &edits, host);
        }
    }
    spec
}
