//! The config file: one rule for each thing to offer.

mod check;
pub mod smarter;
mod values;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, de::DeserializeOwned};

pub use self::values::{CdiKind, Mib, Name, Pattern};

#[derive(Debug)]
pub struct Config {
    pub rules: Vec<Rule>,
    /// No file was given, so nobody has said that these resources are ours to take.
    pub is_implicit: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    resources: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rule {
    pub source: Kind,
    pub name: Option<Name>,
    pub model: Option<Pattern>,
    #[serde(default)]
    pub links: Links,
    #[serde(default)]
    pub share: Share,
    pub assigned_by: Option<String>,

    pub unit: Option<Unit>,
    pub monitoring: Option<Monitoring>,
    pub by_path: Option<ByPath>,

    pub file: Option<PathBuf>,

    #[serde(rename = "match")]
    pub pattern: Option<Pattern>,
    #[serde(skip)]
    pub smarter: Option<smarter::List>,

    pub library: Option<PathBuf>,

    pub cdi: Option<bool>,
    pub cdi_kind: Option<CdiKind>,
    pub ignore_xids: Option<Vec<u64>>,
    pub recover_after_seconds: Option<u32>,

    pub console: Option<bool>,
    pub rpmsg: Option<bool>,
    pub cnmon: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Intel,
    Nvidia,
    Cambricon,
    Dev,
    #[default]
    File,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Links {
    #[default]
    Prefer,
    Require,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Card,
    Tile,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Monitoring {
    Off,
    Split,
    Single,
}

/// Says what a container gets of /dev/dri/by-path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ByPath {
    /// It gets its own cards' entries, which arrive as device nodes and not as links.
    #[default]
    Single,
    None,
    /// It gets the whole directory, with its links intact.
    All,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Share {
    pub replicas: Option<u32>,
    pub policy: Option<Policy>,

    pub sriov: Option<u32>,
    #[serde(default)]
    pub recreate_vfs: bool,

    pub memory: Option<Mib>,
    /// For cards whose source does not know it.
    pub card_memory: Option<Mib>,
    #[serde(default)]
    pub limit: Limit,
    pub cores: Option<u32>,
    #[serde(default)]
    pub wait_for_daemon: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    Spread,
    Pack,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    #[default]
    None,
    Hami,
    Split,
    Vcuda,
    Gemini,
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            let rules = Kind::VENDORS.map(|source| Rule { source, ..Rule::default() });
            return Ok(Self { rules: rules.into(), is_implicit: true });
        };
        let mut rules = parse(&linkmap::text::read(path)?).with_context(|| path.display().to_string())?;
        for file in rules.iter_mut().filter_map(|rule| rule.file.as_mut()) {
            *file = path.with_file_name("").join(&*file);
        }
        Ok(Self { rules, is_implicit: false })
    }
}

pub fn parse(text: &str) -> Result<Vec<Rule>> {
    let rules = match yaml(text)? {
        serde_json::Value::Null => Vec::new(),
        serde_json::Value::Array(entries) => {
            vec![Rule { source: Kind::Dev, smarter: Some(smarter::List::new(&entries)?), ..Rule::default() }]
        }
        // Read again, since only the text knows where a mistake is.
        _ => yaml::<File>(text)?.resources,
    };
    check::rules(&rules)?;
    Ok(rules)
}

fn yaml<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_saphyr::from_str(text).map_err(|error| anyhow!("{}", error.without_snippet()))
}

impl Kind {
    pub const VENDORS: [Self; 3] = [Self::Intel, Self::Nvidia, Self::Cambricon];

    pub fn name(self) -> &'static str {
        match self {
            Self::Intel => "intel",
            Self::Nvidia => "nvidia",
            Self::Cambricon => "cambricon",
            Self::Dev => "dev",
            Self::File => "file",
        }
    }
}

impl Rule {
    /// The configured name, or the vendor's. Memory has its own, since its units are not cards.
    pub fn name_or(&self, cards: &str, memory: &str) -> String {
        let default = if self.share.memory.is_some() { memory } else { cards };
        self.name.as_ref().map_or(default, Name::as_str).to_owned()
    }

    pub fn stands_in_for_kube_gpu(&self) -> bool {
        self.share.limit == Limit::Vcuda && self.assigned_by.as_deref() == Some("doslab.io")
    }
}

#[cfg(test)]
mod tests;
