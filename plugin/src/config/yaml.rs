//! Turns a config's YAML into each rule's keys, with their places in the file.

use std::collections::HashMap;

use anyhow::{Result, anyhow, bail, ensure};
use itertools::Itertools;
use linkmap::{
    config::Entry,
    source::{dev::generic_config, nvidia::plugin_config},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use serde_saphyr::{Spanned, Tagged, UserMessageFormatter};

const MAX_KEYS: usize = 100;

/// A config in one of its four forms.
pub enum Document {
    Resources(Vec<Vec<Entry>>),
    Smarter(Vec<Value>),
    Generic(Value),
    Nvidia(Value),
}

type Mapping = HashMap<Spanned<String>, Tagged<Spanned<Value>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File<T> {
    resources: Vec<T>,
}

#[derive(Deserialize)]
struct ShareOnly {
    #[serde(default)]
    share: Mapping,
}

pub fn parse(text: &str) -> Result<Document> {
    match from_str(text)?.unwrap_or_default() {
        Value::Null => return Ok(Document::Resources(Vec::new())),
        Value::Array(values) => return Ok(Document::Smarter(values)),
        value if value["kind"] == "ConfigMap" => {
            bail!("it is a ConfigMap; pass the text of one entry of its `data`")
        }
        value if generic_config::is_generic(&value) => return Ok(Document::Generic(value)),
        value if plugin_config::is_nvidias(&value) => return Ok(Document::Nvidia(value)),
        _ => {}
    }
    // A `Value` has no places inside it, so each level of keys takes a pass of its own.
    let files: Option<(File<Mapping>, File<ShareOnly>)> = from_str(text)?.zip(from_str(text)?);
    let Some((rules, shares)) = files else { return Ok(Document::Resources(Vec::new())) };
    let rule = |(keys, ShareOnly { share }): (Mapping, _)| {
        ensure!(keys.len() + share.len() <= MAX_KEYS, "a rule is over the limit of {MAX_KEYS} keys");
        Ok(entries(keys, "", text).chain(entries(share, "share.", text)).collect())
    };
    rules.resources.into_iter().zip(shares.resources).map(rule).try_collect().map(Document::Resources)
}

fn entries(mapping: Mapping, prefix: &str, text: &str) -> impl Iterator<Item = Entry> {
    let in_order = mapping.into_iter().sorted_by_key(|(key, _)| key.defined.span().offset());
    in_order.map(move |(key, Tagged(mut value, tag))| {
        // A tag alone names a choice, as in `links: !require`. Serde takes this form for an enum only, so
        // `model: !Flex` is refused. The choices of `source` are the registry's names, and no enum.
        if let (Value::Null, Some(choice)) =
            (&value.value, tag.as_deref().and_then(|tag| tag.strip_prefix('!')))
        {
            value.value = if key.value == "source" { choice.into() } else { json!({ choice: null }) };
        }
        Entry {
            // A key that is written with a dot must not pass for one under `share`.
            key: format!("{prefix}{}", key.value.replace('.', "\\.")),
            place: format!("line {}, column {}", key.defined.line(), key.defined.column()),
            as_text: written(&value, text).map_or_else(|| value.value.clone(), Value::from),
            as_typed: unquoted(value.value),
        }
    })
}

/// Returns the text of a scalar that YAML has read as a boolean or a number, such as `off` or `0x0bd5`.
fn written<'a>(value: &Spanned<Value>, text: &'a str) -> Option<&'a str> {
    let span = is_typed(&value.value).then(|| value.defined.span())?;
    text.get(span.byte_offset()? as usize..)?.get(..span.byte_len()? as usize)
}

/// Reads `"4"` and `"true"` as YAML would read them without their quotes.
fn unquoted(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(unquoted).collect(),
        Value::String(ref text) => from_str(text).ok().flatten().filter(is_typed).unwrap_or(value),
        value => value,
    }
}

fn is_typed(value: &Value) -> bool {
    value.is_boolean() || value.is_number()
}

/// Parses the one document that is not empty, if there is one. Files often end in `---`.
fn from_str<T: DeserializeOwned>(text: &str) -> Result<Option<T>> {
    let mut documents: Vec<T> = serde_saphyr::from_str_multiple(text)
        .map_err(|error| anyhow!(error.without_snippet().render_with_formatter(&UserMessageFormatter)))?;
    ensure!(documents.len() <= 1, "it has several YAML documents; join them into one");
    Ok(documents.pop())
}
