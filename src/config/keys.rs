//! Hands out the keys of one rule, and collects every mistake in them with its place.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::pattern::{Pattern, PatternBudget};

/// One key and its value. The keys under `share` are named as in `share.replicas`.
pub struct Entry {
    pub key: String,
    /// Says where the key is, as in "line 2, column 5".
    pub place: String,
    /// The value with a scalar as its text, since `model: 0x0bd5` is a regex and no number.
    pub as_text: Value,
    /// The value with scalars as booleans and numbers where they can be, quoted or not.
    pub as_typed: Value,
}

/// The keys of one rule. A key that nobody asks for is a mistake too.
#[derive(Default)]
pub struct Keys {
    entries: Vec<Entry>,
    /// Relative paths start here.
    pub directory: PathBuf,
    /// Counts the regexes of this rule, and of those before it.
    pub patterns: PatternBudget,
    /// Lists the keys that have been asked for, whether or not the rule has them.
    pub asked: Vec<&'static str>,
    pub errors: Vec<String>,
}

impl Keys {
    pub fn new(entries: Vec<Entry>, directory: PathBuf, patterns: PatternBudget) -> Self {
        Self { entries, directory, patterns, ..Self::default() }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Says whether the key has a value, valid or not.
    pub fn has(&self, key: &str) -> bool {
        self.entry(key).is_some_and(|entry| !entry.as_text.is_null())
    }

    /// Returns the key's value, or the default if the rule lacks the key. An invalid or empty value is
    /// recorded as an error.
    pub fn or_default<T: DeserializeOwned + Default>(&mut self, key: &'static str) -> T {
        self.asked.push(key);
        let Some(Entry { as_text, as_typed, .. }) = self.entry(key) else { return T::default() };
        let value = T::deserialize(as_text).or_else(|error| T::deserialize(as_typed).or(Err(error)));
        value.inspect_err(|error| self.refuse(key, format!("`{key}`: {error}"))).unwrap_or_default()
    }

    /// Returns the key's value, unless it is missing or empty. An invalid one is recorded as an error.
    pub fn optional<T: DeserializeOwned>(&mut self, key: &'static str) -> Option<T> {
        self.or_default(key)
    }

    /// Returns the key's value. A missing or invalid one is recorded as an error.
    pub fn required<T: DeserializeOwned>(&mut self, key: &'static str) -> Option<T> {
        self.check(self.has(key), key, &format!("this source needs `{key}`"));
        self.optional(key)
    }

    /// Returns the key's regex, unless it is missing. An invalid one is recorded as an error.
    pub fn pattern(&mut self, key: &'static str) -> Option<Pattern> {
        let text: String = self.optional(key)?;
        self.patterns.compile(&text).inspect_err(|error| self.refuse(key, format!("`{key}`: {error}"))).ok()
    }

    /// Returns the value of a key that must keep its default unless `is_met`, which `need` describes.
    pub fn dependent<T>(&mut self, key: &'static str, is_met: bool, need: &str) -> T
    where
        T: DeserializeOwned + Default + PartialEq,
    {
        let value = self.or_default(key);
        if !is_met && value != T::default() {
            self.refuse(key, format!("`{}` needs {need}", key.trim_start_matches("share.")));
        }
        value
    }

    /// Records `message` as an error at `key`, unless `holds`.
    pub fn check(&mut self, holds: bool, key: &str, message: &str) {
        if !holds {
            self.refuse(key, message.into());
        }
    }

    pub(super) fn refuse(&mut self, key: &str, message: String) {
        let place = self.entry(key).map(|entry| format!(" (at {})", entry.place));
        self.errors.push(message + &place.unwrap_or_default());
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }
}

/// Makes keys from a program's own values, such as the sidecar's flags.
impl<const N: usize> From<[(&str, Value); N]> for Keys {
    fn from(values: [(&str, Value); N]) -> Self {
        let entry = |(key, value): (&str, Value)| Entry {
            key: key.into(),
            place: format!("--{key}"),
            as_text: value.clone(),
            as_typed: value,
        };
        Self::new(values.map(entry).into(), PathBuf::new(), PatternBudget::default())
    }
}
