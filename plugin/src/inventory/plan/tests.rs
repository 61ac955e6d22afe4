use itertools::Itertools;
use linkmap::{
    model::{Part, PartKind},
    source::Scan,
};

use super::*;
use crate::{inventory::worker::Scans, testing};

fn rule(name: &str) -> Arc<Rule> {
    Arc::new(testing::rule(name, ""))
}

fn found(rule: &Arc<Rule>, resource: Resource) -> RuleState {
    let last_good = Some(Arc::new(Scan { resources: vec![resource.into()], ..Scan::default() }));
    RuleState { rule: rule.clone(), scans: Scans { last_good, ..Scans::default() }, is_hung: false }
}

/// Makes a plan under which the node may have at most four devices. `held` lists them as `resource=id`.
fn plan(states: &[RuleState], before: &Plan, held: &[&str]) -> Plan {
    let checks = FrontEndChecks { remove_unusable: |_| Vec::new(), validate };
    let held = |resource: &Resource| {
        let ids = held.iter().filter_map(|held| held.strip_prefix(&resource.name)?.strip_prefix('='));
        ids.map(String::from).collect()
    };
    Plan::new(states, ConfigKind::Resources, before, &held, checks)
}

fn validate(resource: &Resource, others: &[&Resource]) -> Result<()> {
    let count: usize = others.iter().chain([&resource]).map(|resource| resource.devices.len()).sum();
    anyhow::ensure!(count <= 4, "too many");
    Ok(())
}

fn offered(plan: &Plan) -> String {
    let ids = |resource: &Resource| resource.devices.iter().map(|device| &device.info.id).join(",");
    plan.resources
        .iter()
        .map(|PlannedResource { resource, .. }| format!("{}={}", resource.name, ids(resource)))
        .join(" ")
}

#[test]
fn a_card_that_two_rules_find_goes_to_the_first_unless_it_is_held_whenever_it_came() {
    let (a, b) = (rule("x.y/a"), rule("x.y/b"));
    let states =
        |of_a| [found(&a, testing::resource(&a, of_a)), found(&b, testing::resource(&b, &["1", "2"]))];
    for before in [Plan::default(), plan(&states(&["0"]), &Plan::default(), &[])] {
        let unheld = plan(&states(&["0", "1"]), &before, &[]);
        assert_eq!(offered(&unheld), "x.y/a=0,1 x.y/b=2");
        assert_eq!(
            unheld.faults,
            [
                "resources[1] (file): 1 would be offered twice, as x.y/a and as x.y/b, so this rule gives no new pod 1; \
              `except` leaves it out of one rule"
            ]
        );
        assert_eq!(offered(&plan(&states(&["0", "1"]), &before, &["x.y/b=1"])), "x.y/a=0 x.y/b=1,2");
    }
}

#[test]
fn two_resources_may_have_two_parts_of_a_card_but_not_the_card_and_a_part() {
    let (a, b) = (rule("x.y/a"), rule("x.y/b"));
    let partition = |rule: &Arc<Rule>, index| {
        let mut resource = testing::resource(rule, &["0"]);
        resource.devices[0] = resource.devices[0]
            .part(format!("p{index}"), Part { kind: PartKind::Partition, index, count: 2 });
        found(rule, resource)
    };
    let beside_the_first = |other| offered(&plan(&[partition(&a, 0), other], &Plan::default(), &[]));
    assert_eq!(beside_the_first(partition(&b, 1)), "x.y/a=p0 x.y/b=p1");
    assert_eq!(beside_the_first(partition(&b, 0)), "x.y/a=p0");
    assert_eq!(beside_the_first(found(&b, testing::resource(&b, &["0"]))), "x.y/a=p0");
}

#[test]
fn an_overflow_costs_the_largest_resource_its_last_unheld_devices() {
    let (a, b) = (rule("x.y/a"), rule("x.y/b"));
    let states = [
        found(&a, testing::resource(&a, &["0", "1", "2", "3"])),
        found(&b, testing::resource(&b, &["4", "5"])),
    ];
    let cut = plan(&states, &Plan::default(), &[]);
    assert_eq!(cut.faults, ["resources[0] (file): too many. 2 of its 4 devices are offered, without 2, 3"]);
    assert_eq!(offered(&cut), "x.y/a=0,1 x.y/b=4,5");
    assert_eq!(offered(&plan(&states, &Plan::default(), &["x.y/a=3"])), "x.y/a=0,3 x.y/b=4,5");
    assert_eq!(
        offered(&plan(&states, &Plan::default(), &["x.y/a=1", "x.y/a=2", "x.y/a=3"])),
        "x.y/a=1,2,3 x.y/b=4"
    );
}
