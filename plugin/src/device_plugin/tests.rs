use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use linkmap::{model::Link, pick::share::pod::ContainerRequest};
use prost::Message;

use super::{
    device_list,
    prefer::{self, PodHints},
};
use crate::{
    inventory::units::UnitTable, kubelet::proto::v1beta1::ContainerPreferredAllocationRequest, testing,
};

/// Cuts a resource in which cards a and b have 4 lanes, and c and d have 24.
fn resource(settings: &str, memory_mib: u64) -> Result<UnitTable> {
    let mut resource = testing::resource(&testing::rule("a.b/c", settings), &["a", "b", "c", "d"]);
    resource.links = vec![Link::new("a", "b", 4), Link::new("c", "d", 24)];
    for device in &mut resource.devices {
        (device.info.memory_mib, device.info.numa) = (Some(memory_mib), Some(1));
    }
    device_list::check_size(&resource).map(|()| UnitTable::new(Arc::new(resource)))
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

/// Asks for a preference with everything available but `busy`.
fn prefer(resource: &UnitTable, busy: &str, must: &str, size: i32, hints: PodHints) -> String {
    let available =
        resource.units.iter().map(|unit| unit.id.clone()).filter(|id| !words(busy).contains(id)).collect();
    prefer::prefer(
        resource,
        &ContainerPreferredAllocationRequest {
            available_device_ids: available,
            must_include_device_ids: words(must),
            allocation_size: size,
        },
        &hints,
    )
    .0
    .join(" ")
}

fn annotated(cards: &str, given: &str, pod_size: u32) -> PodHints {
    PodHints {
        annotated_cards: words(cards),
        earlier_ids: words(given),
        pod_units: pod_size,
        ..PodHints::default()
    }
}

#[test]
fn containers_take_a_schedulers_cards_in_order() {
    let whole = resource("", 0).unwrap();
    assert_eq!(prefer(&whole, "", "", 1, annotated("d a b", "", 3)), "d");
    assert_eq!(prefer(&whole, "d", "", 2, annotated("d a b", "d", 3)), "a b");
    assert_eq!(prefer(&whole, "", "d", 2, annotated("d a", "d", 2)), "a d", "after an init container");

    let replicas = resource("share: {replicas: 3}", 0).unwrap();
    assert_eq!(prefer(&replicas, "b::0", "", 2, annotated("b b a", "b::0", 3)), "a::0 b::1");
}

#[test]
fn an_unknown_full_or_unlinked_choice_falls_back_to_our_own() {
    let whole = resource("", 0).unwrap();
    for cards in ["all", "a a", "a nowhere", "b a"] {
        assert_eq!(prefer(&whole, "b", "", 2, annotated(cards, "", 2)), "c d", "{cards}");
    }
    assert_eq!(prefer(&resource("links: require", 0).unwrap(), "", "", 2, annotated("a d", "", 2)), "c d");
    let held = PodHints { ids_in_use: words("c").into_iter().collect(), ..annotated("c d", "", 2) };
    assert_eq!(prefer(&whole, "", "", 2, held), "a b");
}

#[test]
fn an_init_container_gets_a_card_that_the_main_container_can_pair() {
    let containers =
        vec![ContainerRequest { units: 1, is_init: true }, ContainerRequest { units: 2, is_init: false }];
    for (settings, cards) in [("", ""), ("links: require", ""), ("links: require", "a c")] {
        let pairs = resource(settings, 0).unwrap();
        assert_eq!(prefer(&pairs, "b", "", 1, PodHints::default()), "a", "by itself it spares the pair");
        let hints = PodHints { containers: containers.clone(), ..annotated(cards, "", 2) };
        assert_eq!(prefer(&pairs, "b", "", 1, hints), "c", "{settings} {cards}");
        assert_eq!(prefer(&pairs, "b", "c", 2, annotated(cards, "c", 2)), "c d");
    }
}

#[test]
fn required_links_put_three_replicas_on_one_pair() {
    let pairs = resource("links: require, share: {replicas: 4}", 0).unwrap();
    let ids = prefer(&pairs, "", "", 3, PodHints::default());
    assert_eq!(ids, "c::0 c::1 d::0");
    assert!(pairs.graph.is_connected(&pairs.select(&words(&ids)).unwrap().1));
}

#[test]
fn a_pods_memory_shares_stay_on_a_card_that_fits_them_all() {
    let memory = resource("share: {memory: 1Gi}", 3072).unwrap();
    assert_eq!(prefer(&memory, "b::0 b::1", "", 1, PodHints::default()), "b::2");
    assert_eq!(prefer(&memory, "b::0 b::1", "", 1, annotated("d", "", 1)), "d::0");
    assert_eq!(prefer(&memory, "b::0 b::1 c::0", "", 1, annotated("b", "", 2)), "c::1");
    assert_eq!(prefer(&memory, "b::0 b::1 d::0", "", 1, annotated("b", "d::0", 2)), "d::1");
    assert_eq!(prefer(&memory, "b::0", "a::2", 2, PodHints::default()), "a::0 a::2");
}

#[test]
fn any_request_gets_distinct_offered_ids_whatever_its_order() {
    let mut rng = fastrand::Rng::with_seed(10);
    let settings = [
        "",
        "links: require",
        "share: {replicas: 3}",
        "share: {replicas: 3, policy: pack}",
        "share: {memory: 1Gi}",
    ];
    for resource in settings.map(|settings| resource(settings, 4096).unwrap()) {
        let all = resource.units.iter().map(|unit| unit.id.clone()).chain(words("x a::9")).collect_vec();
        for _ in 0..500 {
            let mut some = |from: &[String], most| {
                (0..rng.usize(..most)).map(|_| rng.choice(from).unwrap().clone()).collect_vec()
            };
            let hints = PodHints {
                annotated_cards: some(&words("a b c d x"), 4),
                earlier_ids: some(&all, 2),
                pod_units: 3,
                ..PodHints::default()
            };
            let mut request = ContainerPreferredAllocationRequest {
                available_device_ids: some(&all, 30),
                must_include_device_ids: some(&all, 3),
                allocation_size: 0,
            };
            request.allocation_size = rng.choice([i32::MIN, 0, 1, 2, 3, 5, i32::MAX]).unwrap();

            let (ids, _) = prefer::prefer(&resource, &request, &hints);
            assert!(ids.iter().all_unique());
            assert!(ids.iter().all(|id| request.available_device_ids.contains(id)
                || request.must_include_device_ids.contains(id)));
            assert!(
                request
                    .must_include_device_ids
                    .iter()
                    .all(|id| ids.contains(id) || resource.unit(id).is_none())
            );
            assert!(
                ids.len()
                    <= request.must_include_device_ids.len().max(request.allocation_size.max(0) as usize)
            );
            rng.shuffle(&mut request.available_device_ids);
            assert_eq!(prefer::prefer(&resource, &request, &hints).0, ids);
        }
    }
}

#[test]
fn a_list_over_4_mib_is_refused_naming_exactly_the_smallest_unit() {
    let with_unit = |mib: u64| resource(&format!("share: {{memory: {mib}Mi}}"), 400 << 10);
    let message = with_unit(1).unwrap_err().to_string();
    let smallest: u64 = message.rsplit(' ').next().unwrap().trim_end_matches("Mi").parse().unwrap();
    assert!(with_unit(smallest - 1).is_err());

    let mut list = device_list::build(&with_unit(smallest).unwrap(), &[].into());
    list.devices.iter_mut().for_each(|device| device.health = "Unhealthy".into());
    assert!((3_700_000..=4 << 20).contains(&list.encoded_len()), "{}", list.encoded_len());
    assert!(resource("share: {replicas: 200000}", 0).unwrap_err().to_string().contains("replicas fit"));
}

#[test]
fn numa_nodes_are_sent_except_for_memory_shares_that_a_scheduler_assigns() {
    for (settings, are_sent) in [
        ("", true),
        ("numa-hints: false", false),
        ("assigned-by: linkmap, share: {replicas: 2}", true),
        ("share: {memory: 1Gi}", true),
        ("share: {memory: 1Gi}, assigned-by: example.com", false),
        ("share: {memory: 1Gi}, assigned-by: linkmap, numa-hints: true", true),
    ] {
        let list = device_list::build(&resource(settings, 2048).unwrap(), &[].into());
        assert_eq!(
            list.devices.iter().map(|device| device.topology.is_some()).all_equal_value(),
            Ok(are_sent),
            "{settings}"
        );
    }
}
