//! Makes rules and resources for the unit tests.

use linkmap::{
    model::{CardId, ContainerEdits, Device, DeviceInfo, LinkmapVariable, Resource},
    source::Rule,
};

use crate::config::Config;

/// Makes a `file` rule, with more keys in YAML's flow style.
pub fn rule(name: &str, settings: &str) -> Rule {
    let text = format!("resources: [{{source: file, file: f, name: {name}, {settings}}}]");
    Config::parse(&text, "".as_ref()).unwrap().rules.remove(0)
}

/// Makes the rule's resource, of whole cards with these ids.
pub fn resource(rule: &Rule, ids: &[&str]) -> Resource {
    let card =
        |&id: &&str| Device::new(DeviceInfo::new(id), CardId::Uuid(id.into()), ContainerEdits::default());
    let empty = rule.common.resource(rule.common.resource_name("", ""), &LinkmapVariable);
    Resource { devices: ids.iter().map(card).collect(), ..empty }
}
