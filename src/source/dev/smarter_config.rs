//! Reads smarter-device-manager's config, which is a top-level list. One bad entry costs only itself.

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::config::{Pattern, PatternBudget};

const MATCH: &str = "devicematch";
const COUNT: &str = "nummaxdevices";
/// Ids are code points, and those from here on are not characters.
const MAX_COUNT: u64 = 0xD800;
const MAX_ENTRIES: usize = 1024;

/// The usable entries, and a warning for each of the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SmarterConfig {
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
}

/// Lets `count` containers use each node that `pattern` matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub pattern: Pattern,
    pub count: NonZeroU32,
}

impl SmarterConfig {
    pub fn new(values: &[Value]) -> Result<Self> {
        ensure!(values.len() <= MAX_ENTRIES, "it is over the limit of {MAX_ENTRIES} entries");
        ensure!(
            values.iter().all(|value| value.get("source").is_none()),
            "a top-level list is smarter-device-manager's form; put entries with `source` under `resources:`"
        );
        let mut entries = Vec::new();
        let mut warnings = Vec::new();
        let mut patterns = PatternBudget::default();
        for (value, number) in values.iter().zip(1..) {
            let pattern = value.get(MATCH).map(|pattern| format!(" ({pattern})"));
            let place = format!("entry {number}{}", pattern.unwrap_or_default());
            let keys = value.as_object().into_iter().flat_map(|object| object.keys());
            for key in keys.filter(|key| ![MATCH, COUNT].contains(&key.as_str())) {
                warnings.push(format!("{place}: unknown key {key:?}; the keys are {MATCH} and {COUNT}"));
            }
            match entry(value, &mut patterns) {
                Ok(entry) => entries.push(entry),
                Err(error) => warnings.push(format!("{place} is skipped: {error:#}")),
            }
            patterns.check()?;
        }
        Ok(Self { entries, warnings })
    }
}

fn entry(value: &Value, patterns: &mut PatternBudget) -> Result<Entry> {
    let pattern = value[MATCH].as_str().with_context(|| format!("it has no {MATCH} text"))?;
    let count = &value[COUNT];
    ensure!(!count.is_null(), "it has no {COUNT}");
    let count = count.as_u64().or_else(|| count.as_str()?.trim().parse().ok());
    let count = count.filter(|count| *count <= MAX_COUNT).and_then(|count| NonZeroU32::new(count as u32));
    let count = count.with_context(|| format!("{COUNT} must be a number from 1 to {MAX_COUNT}"))?;
    Ok(Entry { pattern: patterns.compile(pattern)?, count })
}
