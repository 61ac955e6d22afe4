//! Makes rules and resources for the unit tests.

use linkmap::{
    device::{CardId, Device},
    edits::ContainerEdits,
    resource::{LinkmapVariable, Resource},
    source::Rule,
    topology::DeviceInfo,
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
    let empty = Resource::new(rule.common.resource_name("", ""), &rule.common, &LinkmapVariable);
    Resource { devices: ids.iter().map(card).collect(), ..empty }
}
