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

/// Makes a plan under which a resource may have at most two devices.
fn plan(states: &[RuleState], before: &Plan) -> Plan {
    let checks = FrontEndChecks { remove_unusable: |_| Vec::new(), validate };
    Plan::new(states, ConfigKind::Resources, before, checks)
}

fn validate(resource: &Resource, _: &[&Resource]) -> Result<()> {
    anyhow::ensure!(resource.devices.len() <= 2, "too many");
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
fn a_card_stays_with_the_resource_that_had_it_whatever_the_order_of_the_rules() {
    let (a, b) = (rule("x.y/a"), rule("x.y/b"));
    let states = |of_a| [found(&a, testing::resource(&a, of_a)), found(&b, testing::resource(&b, &["1"]))];
    let second = plan(&states(&["0", "1"]), &plan(&states(&["0"]), &Plan::default()));
    assert_eq!(offered(&second), "x.y/a=0 x.y/b=1");
    assert_eq!(
        second.errors,
        [
            "resources[0] (file): 1 would be offered twice, as x.y/b and as x.y/a; `except` leaves it out of one rule"
        ]
    );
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
    let beside_the_first = |other| offered(&plan(&[partition(&a, 0), other], &Plan::default()));
    assert_eq!(beside_the_first(partition(&b, 1)), "x.y/a=p0 x.y/b=p1");
    assert_eq!(beside_the_first(partition(&b, 0)), "x.y/a=p0");
    assert_eq!(beside_the_first(found(&b, testing::resource(&b, &["0"]))), "x.y/a=p0");
}

#[test]
fn a_resource_that_a_front_end_cannot_offer_stays_as_it_was() {
    let a = rule("x.y/a");
    let with = |ids, before: &Plan| plan(&[found(&a, testing::resource(&a, ids))], before);
    let refused = with(&["0", "1", "2"], &with(&["0"], &Plan::default()));
    assert_eq!(
        (offered(&refused), refused.errors),
        ("x.y/a=0".into(), vec!["resources[0] (file): too many".into()])
    );
}
