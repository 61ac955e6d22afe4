//! Registers the sources, for both the sidecar and the plugin. Each has a folder of its own here, and
//! `pci` and `tracker` have what they share.

pub mod amd;
pub mod cambricon;
pub mod dev;
pub mod file;
pub mod intel;
pub mod nvidia;
pub mod pci;

mod prelude;
mod scan;
pub mod sriov;
mod tracker;

use itertools::Itertools;

pub use self::scan::*;
use crate::{
    config::{CommonSettings, Keys},
    history::Histories,
    model::SourceInfo,
};

/// Defines [`SOURCES`] and [`SourceSettings`] from one list, so that the two cannot differ.
macro_rules! sources {
    ($($variant:ident($settings:ty),)*) => {
        /// Lists every source.
        pub const SOURCES: &[&SourceInfo] = &[$(&<$settings>::INFO),*];

        /// The keys of a rule that are particular to its source.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum SourceSettings {
            $($variant($settings),)*
        }

        $(impl Registered for $settings {})*

        impl SourceSettings {
            fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self> {
                $(if rule.source.name == <$settings>::INFO.name {
                    return Source::read(keys, rule).map(Self::$variant);
                })*
                None
            }

            fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
                match self {
                    $(Self::$variant(settings) => settings.scanner(histories),)*
                }
            }

            /// Says whether two rules look at the same devices.
            pub fn finds_same_devices(&self, other: &Self) -> bool {
                match (self, other) {
                    $((Self::$variant(a), Self::$variant(b)) => a.finds_same_devices(b),)*
                    _ => false,
                }
            }
        }
    };
}

sources! {
    Intel(intel::Settings),
    Nvidia(nvidia::Settings),
    Amd(amd::Settings),
    Cambricon(cambricon::Settings),
    Dev(dev::Settings),
    File(file::Settings),
}

/// One entry of a config's `resources`, checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub common: CommonSettings,
    pub source: SourceSettings,
}

impl Rule {
    /// Reads a rule of a config, or returns every mistake in it.
    pub fn read(keys: &mut Keys) -> Result<Self, Vec<String>> {
        let name: Option<String> = keys.optional("source");
        let source = name.as_deref().and_then(find);
        let names = SOURCES.iter().map(|source| source.name).join(", ");
        let problem = name.map_or("it names no `source`".into(), |name| format!("unknown source {name:?}"));
        keys.check(source.is_some(), "source", &format!("{problem}; expected one of {names}"));
        let rule = source.and_then(|source| Self::of_source(source, keys));

        let known = all_keys();
        let unread = keys.entries().iter().map(|entry| entry.key.clone());
        for key in unread.filter(|key| key != "share" && !keys.asked.contains(&key.as_str())).collect_vec() {
            if !known.contains(&key.as_str()) {
                let message = format!("unknown key `{key}`; expected one of {}", known.join(", "));
                keys.check(false, &key, &message);
            } else if let Some(SourceInfo { name, .. }) = source {
                keys.check(!keys.has(&key), &key, &format!("`{key}` does not apply to the source {name}"));
            }
        }
        rule.filter(|_| keys.errors.is_empty()).ok_or_else(|| keys.errors.clone())
    }

    /// Makes the rule's scanner, which shares its history with the source's other rules.
    pub fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        self.source.scanner(histories)
    }

    /// Makes a rule from those of `keys` that apply to `source`, and ignores the others.
    pub fn of_source(source: &'static SourceInfo, keys: &mut Keys) -> Option<Self> {
        let common = CommonSettings::read(keys, source);
        Some(Self { source: SourceSettings::read(keys, &common)?, common })
    }
}

/// Looks a source up by its name.
pub fn find(name: &str) -> Option<&'static SourceInfo> {
    SOURCES.iter().copied().find(|source| source.name == name)
}

/// Lists every key that a rule can have, by letting each source read an empty one.
pub fn all_keys() -> Vec<&'static str> {
    let mut keys = Keys::default();
    SOURCES.iter().for_each(|source| drop(Rule::of_source(source, &mut keys)));
    ["source"].into_iter().chain(keys.asked).unique().collect()
}
