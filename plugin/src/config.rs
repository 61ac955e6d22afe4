//! Loads the config file, which has one rule for each thing to offer.

mod yaml;

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    config::{CommonSettings, Keys, PatternBudget},
    source::{
        Rule, SOURCES, Source, SourceSettings,
        dev::{self, generic_config, smarter_config::SmarterConfig},
        nvidia,
    },
};

use self::yaml::Document;

const MAX_RULES: usize = 256;
const MAX_ERRORS: usize = 50;

/// A config's rules, checked one by one and against each other.
#[derive(Debug)]
pub struct Config {
    pub rules: Vec<Rule>,
    pub kind: ConfigKind,
}

/// Says where a config's rules come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConfigKind {
    /// No file was given, so nobody has said that these resources are ours to take.
    Default,
    Smarter,
    /// The file is generic-device-plugin's, which lets two resources have the same node.
    Generic,
    Nvidia,
    Resources,
}

impl Config {
    /// Loads the file, or else makes a rule for each source that is served by default.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            let sources = SOURCES.iter().filter(|source| source.is_default);
            let rules = sources.filter_map(|source| Rule::of_source(source, &mut Keys::default()));
            return Ok(Self { rules: rules.collect(), kind: ConfigKind::Default });
        };
        Self::parse(&linkmap::host::text::read(path)?, &path.with_file_name(""))
            .with_context(|| path.display().to_string())
    }

    /// Parses a config whose relative paths start at `directory`. The error lists every mistake.
    pub fn parse(text: &str, directory: &Path) -> Result<Self> {
        let entries = match yaml::parse(text)? {
            Document::Resources(entries) => entries,
            Document::Smarter(values) => {
                let rule = dev_rule(dev::Settings::Smarter(SmarterConfig::new(&values)?));
                return Ok(Self { rules: vec![rule], kind: ConfigKind::Smarter });
            }
            Document::Generic(document) => {
                let rules =
                    generic_config::read(&document)?.into_iter().map(dev::Settings::Groups).map(dev_rule);
                return Ok(Self { rules: rules.collect(), kind: ConfigKind::Generic });
            }
            Document::Nvidia(document) => {
                return Ok(Self {
                    rules: vec![nvidia::plugin_config::read(document)?],
                    kind: ConfigKind::Nvidia,
                });
            }
        };
        ensure!(!entries.is_empty(), "it lists no resources; start with `resources:` and `- source: intel`");
        ensure!(entries.len() <= MAX_RULES, "it is over the limit of {MAX_RULES} resources");

        let mut rules = BTreeMap::new();
        let mut errors = Vec::new();
        let mut patterns = PatternBudget::default();
        for (index, entries) in entries.into_iter().enumerate() {
            let mut keys = Keys::new(entries, directory.into(), patterns);
            let rule = Rule::read(&mut keys);
            patterns = keys.patterns;
            patterns.check()?;
            match rule {
                Ok(rule) => {
                    let first = rules.iter().find_map(|(&at, earlier)| conflict(at, earlier, index, &rule));
                    errors.extend(first);
                    rules.insert(index, rule);
                }
                Err(mistakes) => {
                    errors.extend(mistakes.iter().map(|error| format!("resources[{index}]: {error}")))
                }
            }
        }
        let more = if errors.len() > MAX_ERRORS { "; and more" } else { "" };
        ensure!(errors.is_empty(), "{}{more}", errors.iter().take(MAX_ERRORS).join("; "));
        Ok(Self { rules: rules.into_values().collect(), kind: ConfigKind::Resources })
    }
}

fn dev_rule(settings: dev::Settings) -> Rule {
    Rule { common: CommonSettings::new(&dev::Settings::INFO), source: SourceSettings::Dev(settings) }
}

/// Says why the rules at two positions cannot both stand, if so.
fn conflict(first: usize, a: &Rule, second: usize, b: &Rule) -> Option<String> {
    if let Some(name) = a.common.name.as_ref().filter(|_| a.common.name == b.common.name) {
        return Some(format!("resources[{second}]: resources[{first}] has the name {} too", name.as_str()));
    }
    let differ_by_model = a.common.model.as_ref().zip(b.common.model.as_ref()).is_some_and(|(a, b)| a != b);
    // Which cards two lists have in common shows only in a scan.
    let overlap =
        a.source.finds_same_devices(&b.source) && !differ_by_model && a.common.cards == b.common.cards;
    overlap.then(|| {
        format!(
            "resources[{second}] offers the cards of resources[{first}] twice; \
             one card belongs to one resource, so give each its own `model`, `only` or `except`"
        )
    })
}

#[cfg(test)]
mod tests;
