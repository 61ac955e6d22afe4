use std::sync::Arc;

use linkmap::{model::Link, pick::rate};
use linkmap_k8s::resource_claim::{AllocatedDevice, ResourceClaim};

use super::*;
use crate::{inventory::Inventory, testing};

const ALL_FEATURES: Features = Features { has_consumable_capacity: true, has_taints: true, can_pack: true };

fn resource(name: &str, keys: &str, cards: usize) -> Resource {
    let ids = (0..cards).map(|card| format!("{name}{card}")).collect_vec();
    let rule = testing::rule(&format!("a.b/{name}"), &format!("api: dra, {keys}"));
    testing::resource(&rule, &ids.iter().map(String::as_str).collect_vec())
}

fn slice(resources: Vec<Resource>, held: &[String], features: Features) -> Vec<SliceDevice> {
    let allocated =
        held.iter().map(|name| AllocatedDevice { name: name.clone(), ..AllocatedDevice::default() });
    let claim = ResourceClaim { devices: allocated.collect(), ..ResourceClaim::default() };
    let inventory =
        Inventory { resources: resources.into_iter().map(Arc::new).collect(), ..Inventory::default() };
    devices(&Offer::new(&inventory, &[], &[], Some(&[claim])), features)
}

#[test]
fn a_group_number_stands_for_one_linked_set_of_free_whole_cards_of_one_resource() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut resources = [("x", ""), ("y", ""), ("z", "share: {memory: 1Gi}")]
            .map(|(name, keys)| resource(name, keys, rng.usize(..10)));
        let mut held = Vec::new();
        for Resource { devices, links, .. } in &mut resources {
            for device in &mut *devices {
                (device.info.healthy, device.info.memory_mib) = (rng.u8(..8) > 0, Some(4096));
                held.extend((rng.u8(..5) == 0).then(|| device.info.id.clone()));
            }
            let pairs = devices.iter().tuple_combinations();
            links.extend(
                pairs.map(|(a, b)| Link::new(&a.info.id, &b.info.id, rng.u32(..4).saturating_sub(1))),
            );
        }

        let listed = slice(resources.to_vec(), &held, ALL_FEATURES);
        assert_eq!(listed.len(), resources.iter().map(|resource| resource.devices.len()).sum::<usize>());
        let members = listed.iter().flat_map(|device| {
            let groups = device
                .attributes
                .iter()
                .filter_map(|(name, number)| Some((name.strip_prefix(GROUP)?, number)));
            groups
                .map(move |(size, number)| (format!("{number:?}"), (size.parse::<usize>().unwrap(), device)))
        });
        for group in members.into_group_map().into_values() {
            let (size, first) = group[0];
            let topology = resources[..2]
                .iter()
                .map(Resource::topology)
                .find(|topology| topology.position(&first.name).is_some())
                .unwrap();
            let cards =
                group.iter().map(|(_, device)| topology.position(&device.name).unwrap()).collect_vec();
            let graph = Graph::new(&topology);
            assert!(cards.len() == size && graph.is_connected(&cards), "seed {seed}");
            let lanes = (size > 1).then(|| Attribute::Int(graph.lanes_within(&cards) as i64));
            let width = (size > 1).then(|| Attribute::Int(rate(&graph, &cards).width as i64));
            for (member_size, device) in group {
                assert!(
                    member_size == size && device.taints.is_empty() && !held.contains(&device.name),
                    "seed {seed}"
                );
                assert_eq!(device.attributes.get(&format!("lanes{size}")), lanes.as_ref(), "seed {seed}");
                assert_eq!(device.attributes.get(&format!("width{size}")), width.as_ref(), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_degraded_card_is_the_last_to_be_shared_unless_the_scheduler_needs_it_first() {
    let mut shared = resource("x", "share: {memory: 1Gi}", 3);
    for (device, gib) in shared.devices.iter_mut().zip([8, 8, 4]) {
        device.info.memory_mib = Some(gib << 10);
    }
    let order = |degraded: &[usize], can_pack| {
        let mut shared = shared.clone();
        degraded.iter().for_each(|&at| shared.devices[at].info.degraded = true);
        slice(vec![shared], &[], Features { can_pack, ..ALL_FEATURES })
            .iter()
            .map(|device| &device.name)
            .join(" ")
    };
    assert_eq!(
        [order(&[2], true), order(&[0], false), order(&[0, 1], false)],
        ["x0 x1 x2", "x1 x0 x2", "x0 x1 x2"]
    );
}

#[test]
fn a_slice_stays_within_the_api_servers_limits() {
    let with_sick_card = |cards| {
        let mut resource = resource("x", "", cards);
        resource.devices[0].info.healthy = false;
        slice(vec![resource], &[], ALL_FEATURES).len()
    };
    assert_eq!([with_sick_card(64), with_sick_card(65)], [64, 64]);
    assert_eq!(slice(vec![resource("x", "", 100), resource("y", "", 100)], &[], ALL_FEATURES).len(), 128);

    let mut switch = resource("x", "", 16);
    let pairs = switch.devices.iter().tuple_combinations();
    switch.links = pairs.map(|(a, b)| Link::new(&a.info.id, &b.info.id, 1)).collect();
    for Device { info, .. } in &mut switch.devices {
        (info.model, info.pci) = (Some(format!("x{}", "é".repeat(40))), "0:1:0.0".parse().ok());
        (info.numa, info.pcie, info.memory_mib) = (Some(0), vec!["pci0000:00".into()], Some(1));
    }
    let fullest = slice(vec![switch.clone()], &[], ALL_FEATURES).swap_remove(0);
    let widths = |device: &SliceDevice| {
        device.attributes.keys().filter_map(|name| name.strip_prefix("width")).join(" ")
    };
    assert_eq!((fullest.attributes.len() + fullest.capacity.len(), &*widths(&fullest)), (32, "16 2 4 6 8"));
    switch.devices.truncate(15);
    assert_eq!(widths(&slice(vec![switch], &[], ALL_FEATURES)[0]), "2 3 4 5 6 7 8");
    assert_eq!(fullest.attributes["model"], Attribute::String(format!("x{}", "é".repeat(31))));
}
