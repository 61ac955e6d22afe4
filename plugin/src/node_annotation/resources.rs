//! Decides what the node annotation says, so that both the manager and the API server take it. No I/O.

use std::{collections::BTreeMap, time::UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::model::{Degradation, Device, DeviceInfo, Graph, Limit, MAX_DEVICES, Resource};
use linkmap_k8s::{
    annotations::LINKMAP,
    node_annotation::{self, ANNOTATION, AnnotatedDevice, AnnotatedResource},
};

/// The API server takes this much in all of an object's annotations, with their keys.
const ALL_ANNOTATIONS: usize = 256 << 10;

/// Describes a resource to the manager, if the manager assigns it.
pub(super) fn describe(resource: &Resource) -> Option<AnnotatedResource> {
    let card = |device: &Device| {
        let DeviceInfo { id, numa, pcie, partition_of, tile_of, switched, .. } = device.info.clone();
        let healthy = device.is_available();
        let unhealthy_functions =
            device.functions.iter().filter(|function| !function.info.healthy).count() as u32;
        let units = if healthy { resource.units_of(device) - unhealthy_functions } else { 0 };
        let mut info = DeviceInfo { numa, pcie, tile_of, switched, healthy, ..DeviceInfo::new(id) };
        info.set_degradation(device.info.degradation());
        AnnotatedDevice { info, partition_of, units }
    };
    let allocation = &resource.allocation;
    (allocation.assigned_by() == Some(LINKMAP)).then(|| AnnotatedResource {
        name: resource.name.clone(),
        policy: allocation.policy(),
        unit_mib: resource.unit_mib(),
        require_links: allocation.requires_links(),
        time_shared: allocation.limit() == Some(Limit::Gemini),
        devices: resource.devices.iter().map(card).collect(),
        links: Graph::new(&resource.topology()).links().collect(),
    })
}

/// Fails if the annotation cannot describe `resource` beside the `others`.
pub fn check(resource: &Resource, others: &[&Resource]) -> Result<()> {
    if resource.allocation.assigned_by() != Some(LINKMAP) {
        return Ok(());
    }
    let name = &resource.name;
    let count = resource.devices.len();
    ensure!(
        count <= MAX_DEVICES,
        "{name} has {count} devices, and the manager takes at most {MAX_DEVICES} for one resource; split its rule, or drop `assigned-by`"
    );
    let all = others.iter().copied().chain([resource]).filter_map(describe_at_longest).collect_vec();
    if let Some(annotated) = all.last() {
        annotated.graph().with_context(|| format!("the manager would refuse {name}"))?;
    }
    ensure!(
        size(&all) <= ALL_ANNOTATIONS,
        "with {name} and its {} links, the node annotation {ANNOTATION} would take {} KiB, over the limit of {} KiB; \
         offer fewer devices with `assigned-by: linkmap`",
        resource.links.len(),
        size(&all).div_ceil(1 << 10),
        ALL_ANNOTATIONS >> 10
    );
    Ok(())
}

/// Describes a resource so that no change of health makes the text longer, apart from what `fit` can leave out.
fn describe_at_longest(resource: &Resource) -> Option<AnnotatedResource> {
    let mut annotated = describe(resource)?;
    for (card, device) in annotated.devices.iter_mut().zip(&resource.devices) {
        card.info.healthy = false;
        card.info.set_degradation(Degradation::None);
        card.units = resource.units_of(device);
    }
    Some(annotated)
}

/// Empties the largest resources until the annotation fits beside the Node's `other` ones, and returns a warning
/// for each. The manager sends no pod to a resource without cards.
pub(super) fn fit(resources: &mut [AnnotatedResource], other: &BTreeMap<String, String>) -> Vec<String> {
    let taken = other.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
    // Which cards are degraded only breaks ties, so that goes first.
    if taken + size(resources) > ALL_ANNOTATIONS {
        let cards = resources.iter_mut().flat_map(|resource| &mut resource.devices);
        cards.for_each(|card| card.info.set_degradation(Degradation::None));
    }
    let mut warnings = Vec::new();
    while taken + size(resources) > ALL_ANNOTATIONS
        && let Some(largest) = (resources.iter_mut().filter(|resource| !resource.devices.is_empty()))
            .max_by_key(|resource| size(std::slice::from_ref(resource)))
    {
        (largest.devices, largest.links) = Default::default();
        warnings.push(format!(
            "the manager gives out none of {}: the node's other annotations leave too little of the API server's 256 KiB for {ANNOTATION}",
            largest.name
        ));
    }
    warnings
}

/// Returns the bytes that the annotation takes, with its key.
fn size(resources: &[AnnotatedResource]) -> usize {
    ANNOTATION.len() + node_annotation::encode(resources, Some(UNIX_EPOCH)).len()
}
