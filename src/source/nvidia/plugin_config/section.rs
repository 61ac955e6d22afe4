//! Hands out the keys of one mapping in NVIDIA's config, and names each by its whole path in a message.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};

const MAX_WARNINGS: usize = 20;

/// A mapping, with the keys that have not been taken yet.
pub struct Section {
    path: String,
    keys: Map<String, Value>,
    /// Is true where NVIDIA's plugin ignores a key in another letter case. Elsewhere it takes that as the same key.
    minds_case: bool,
}

impl Section {
    /// Takes a mapping. A key without a value is an empty one.
    pub fn new(path: String, value: Value) -> Result<Self> {
        let keys = match value {
            Value::Null => Map::new(),
            Value::Object(keys) => keys,
            _ => bail!("`{path}` must have keys with values"),
        };
        Ok(Self { path, keys, minds_case: false })
    }

    pub fn minding_case(self) -> Self {
        Self { minds_case: true, ..self }
    }

    /// Returns a key's whole path, in backquotes.
    pub fn name(&self, key: &str) -> String {
        format!("`{}`", self.path_of(key))
    }

    /// Takes a key's value, which is null if it has none, unless the key is missing.
    pub fn take_raw(&mut self, key: &str) -> Result<Option<Value>> {
        let spellings = self.keys.keys().filter(|other| other.eq_ignore_ascii_case(key)).cloned();
        let spelled =
            spellings.at_most_one().ok().with_context(|| format!("{} is given twice", self.name(key)))?;
        let Some(spelled) = spelled else { return Ok(None) };
        ensure!(
            !self.minds_case || spelled == key,
            "NVIDIA's plugin ignores {} for its letter case; write `{key}`, or remove it",
            self.name(&spelled)
        );
        Ok(self.keys.remove(&spelled))
    }

    /// Takes a key's value, unless that is missing or empty.
    pub fn take(&mut self, key: &str) -> Result<Option<Value>> {
        Ok(self.take_raw(key)?.filter(|value| !value.is_null()))
    }

    pub fn section(&mut self, key: &str) -> Result<Self> {
        Self::new(self.path_of(key), self.take(key)?.unwrap_or_default())
    }

    /// Takes a list of mappings.
    pub fn sections(&mut self, key: &str) -> Result<Vec<Self>> {
        let Some(value) = self.take(key)? else { return Ok(Vec::new()) };
        let Value::Array(items) = value else { bail!("{} must be a list", self.name(key)) };
        let path = self.path_of(key);
        items.into_iter().enumerate().map(|(at, item)| Self::new(format!("{path}[{at}]"), item)).collect()
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        Ok(self.take(key)?.as_ref().map(text_of))
    }

    /// Takes one of some words. The first is the default.
    pub fn choice(&mut self, key: &str, words: &[&'static str]) -> Result<&'static str> {
        let Some(text) = self.text(key)? else { return Ok(words[0]) };
        let word = words.iter().copied().find(|word| *word == text);
        word.with_context(|| {
            format!("{} must be {}, and not {text:.80?}", self.name(key), words.join(" or "))
        })
    }

    pub fn is_on(&mut self, key: &str) -> Result<bool> {
        Ok(self.choice(key, &["false", "true"])? == "true")
    }

    /// Takes keys that make no difference to linkmap.
    pub fn skip(&mut self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| self.take(key).map(drop))
    }

    /// Warns of the keys that are left.
    pub fn finish(self, warnings: &mut Vec<String>) {
        let keys = self.keys.keys().take(MAX_WARNINGS.saturating_sub(warnings.len()));
        warnings.extend(keys.map(|key| {
            format!(
                "`{:.200}` is ignored, as by NVIDIA's plugin",
                self.path_of(key).escape_debug().to_string()
            )
        }));
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }
}

/// Returns a value as text, whether or not it was in quotes.
pub fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
