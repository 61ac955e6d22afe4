//! Derives the labels that state facts about a source's cards, as numbers that the stock scheduler can
//! compare.

use anyhow::Result;
use itertools::Itertools;

use super::{Label, MAX_VALUE};
use crate::{
    model::{DeviceInfo, Graph, Link, Topology},
    pick::mesh,
};

pub const NAMESPACE: &str = "linkmap.feature.node.kubernetes.io";

/// These facts say what the hardware is.
const HARDWARE: [&str; 4] = ["model", "memory-mib", "tiles", "clique"];
/// So do all labels of the vendors' own labellers.
const VENDOR_NAMESPACES: [&str; 3] = ["nvidia.com", "amd.com", "beta.amd.com"];

/// Says whether the label with this key outlasts an outage. Pods may require it, and a restarting kubelet kills
/// those whose labels are missing.
pub fn is_lasting(key: &str) -> bool {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    VENDOR_NAMESPACES.contains(&namespace)
        || namespace == NAMESPACE && name.split_once('.').is_some_and(|(_, fact)| HARDWARE.contains(&fact))
}

/// Returns the key of a source's fact.
pub fn key(source: &str, name: &str) -> String {
    format!("{NAMESPACE}/{source}.{name}")
}

/// Makes the label `<source>.<name>` in linkmap's namespace.
pub fn label(source: &str, name: &str, value: impl ToString) -> Result<Label> {
    Label::try_new(NAMESPACE, &format!("{source}.{name}"), value)
}

/// Makes all of a source's labels. docs/labels.md lists them.
pub fn labels(source: &str, topology: &Topology) -> Result<Vec<Label>> {
    let graph = Graph::new(topology);
    let healthy = topology.devices.iter().positions(|device| device.healthy).collect_vec();
    let mesh = mesh::largest(&graph, &healthy);
    let group = graph.groups(&healthy).iter().map(Vec::len).max().unwrap_or(0);

    let mut labels = vec![
        label(source, "count", healthy.len())?,
        label(source, "mesh-size", mesh.size)?,
        label(source, "mesh-lanes", mesh.lanes)?,
        label(source, "group-size", group)?,
        label(source, "degraded", topology.is_degraded())?,
    ];
    let models = known(topology, |device| device.model.as_deref().map(model_value));
    if let Some(model) = models.into_iter().all_equal_value().ok().filter(|model| !model.is_empty()) {
        labels.push(label(source, "model", model)?);
    }
    if let Some(memory) = known(topology, |device| device.memory_mib).into_iter().min() {
        labels.push(label(source, "memory-mib", memory)?);
    }
    if let Some(tiles) = known(topology, |device| device.tiles).into_iter().min() {
        labels.push(label(source, "tiles", tiles)?);
    }
    let usable = |device: &DeviceInfo| device.partitions.map(|count| if device.healthy { count } else { 0 });
    if let Some(count) = topology.devices.iter().filter_map(usable).map(u64::from).sum1::<u64>() {
        labels.push(label(source, "partitions", count)?);
    }
    Ok(labels)
}

/// Lists the keys of the labels that a driver's answer leaves open. The cards may have the `possible_links`.
pub fn unknown_keys(
    source: &str,
    topology: &Topology,
    possible_links: Option<&[Link]>,
) -> Result<Vec<String>> {
    let has_cards = !topology.devices.is_empty() || topology.degraded;
    let unanswered = [
        ("model", known(topology, |device| device.model.clone()).is_empty()),
        ("memory-mib", known(topology, |device| device.memory_mib).is_empty()),
        ("tiles", known(topology, |device| device.tiles).is_empty()),
    ];
    let unanswered = unanswered.into_iter().filter(|(_, is_unanswered)| has_cards && *is_unanswered);
    let mut keys = unanswered.map(|(name, _)| key(source, name)).collect_vec();
    if let Some(links) = possible_links {
        let at_best = labels(source, &Topology { links: links.into(), ..topology.clone() })?;
        keys.extend(
            labels(source, topology)?
                .into_iter()
                .filter(|label| !at_best.contains(label))
                .map(|label| label.key),
        );
    }
    // The lanes are those of the largest mesh.
    if keys.contains(&key(source, "mesh-size")) {
        keys.push(key(source, "mesh-lanes"));
    }
    Ok(keys)
}

/// Returns every card's value, or none if a healthy card lacks it. Pods may require these labels, so a card
/// that fails must not change them: it counts if its value is known, and is no veto if not.
fn known<T>(topology: &Topology, value: impl Fn(&DeviceInfo) -> Option<T>) -> Vec<T> {
    let counted = topology.devices.iter().filter(|device| device.healthy || value(device).is_some());
    counted.map(&value).collect::<Option<_>>().unwrap_or_default()
}

fn model_value(model: &str) -> String {
    let plain = model.replace("(R)", " ").replace("(TM)", " ");
    let words = plain.split(|c: char| !c.is_ascii_alphanumeric() && c != '.' && c != '_');
    let mut value = words.filter(|word| !word.is_empty()).join("-");
    value.truncate(MAX_VALUE);
    value.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::topology_of;

    fn summary(topology: &Topology) -> String {
        let labels = labels("file", topology).unwrap();
        labels.iter().map(|label| label.to_string().replace(&format!("{NAMESPACE}/file."), "")).join(" ")
    }

    #[test]
    fn a_failed_card_lowers_the_counts_but_not_the_hardware_labels() {
        let mut chain = topology_of(4, |a, b| if b == a + 1 { 4 * b as u32 } else { 0 });
        for (device, memory) in chain.devices.iter_mut().zip([200, 200, 100, 200]) {
            (device.model, device.memory_mib) = (Some("Intel(R) Max 1100".into()), Some(memory));
        }
        let hardware = "model=Intel-Max-1100 memory-mib=100";
        assert_eq!(
            summary(&chain),
            format!("count=4 mesh-size=2 mesh-lanes=12 group-size=4 degraded=false {hardware}")
        );
        chain.devices[2].healthy = false;
        assert_eq!(
            summary(&chain),
            format!("count=3 mesh-size=2 mesh-lanes=4 group-size=2 degraded=true {hardware}")
        );
    }

    #[test]
    fn cards_that_disagree_have_no_model() {
        let mut pair = topology_of(2, |_, _| 0);
        pair.devices[0].model = Some("A".into());
        pair.devices[1].model = Some("B".into());
        assert_eq!(summary(&pair), "count=2 mesh-size=1 mesh-lanes=0 group-size=1 degraded=false");
    }

    #[test]
    fn any_model_name_gives_a_valid_value() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let model: String = (0..rng.usize(..150))
                .map(|_| rng.choice(['a', '.', '_', ' ', '\n', '=', 'é']).unwrap())
                .collect();
            label("file", "model", model_value(&model)).unwrap();
        }
    }
}
