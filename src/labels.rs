//! Makes node labels that are known to be valid, since NFD drops a bad one and tells nobody.

pub mod facts;
pub mod file;
pub mod free;
mod writers;

use std::fmt;

use anyhow::{Result, ensure};

pub use self::{file::LabelFile, writers::Writer};

const MAX_VALUE: usize = 63;
const MAX_DOMAIN: usize = 253;

/// A node label that Kubernetes and NFD accept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    key: String,
    value: String,
}

/// What a reading says of the labels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels {
    pub known: Vec<Label>,
    /// Lists how the keys start of which it says nothing. Those labels stay as they are, until they expire.
    pub unknown: Vec<String>,
}

impl Labels {
    /// Leaves out those of these labels that are `unknown`.
    pub fn new(mut known: Vec<Label>, unknown: Vec<String>) -> Self {
        known.retain(|label| !unknown.iter().any(|start| label.key.starts_with(start)));
        Self { known, unknown }
    }

    /// Describes a reading that has failed.
    pub fn all_unknown() -> Self {
        Self { known: Vec::new(), unknown: vec![String::new()] }
    }
}

impl Label {
    pub fn try_new(namespace: &str, name: &str, value: impl ToString) -> Result<Self> {
        let value = value.to_string();
        check_namespace(namespace)?;
        ensure!(is_name(name), "{name:?} is not a valid label name");
        ensure!(value.is_empty() || is_name(&value), "{value:?} is not a valid value for the label {name}");
        Ok(Self { key: format!("{namespace}/{name}"), value })
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn value(&self) -> &str {
        &self.value
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

/// Writes one line for each label, as NFD reads them.
pub fn render(labels: &[Label]) -> String {
    labels.iter().map(|label| format!("{label}\n")).collect()
}

/// Says whether `text` can follow the slash of a key, or be a value.
pub fn is_name(text: &str) -> bool {
    text.len() <= MAX_VALUE && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

/// Says whether `text` is a lower-case DNS name.
pub fn is_domain(text: &str) -> bool {
    let is_part = |part| is_word(part, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-");
    text.len() <= MAX_DOMAIN && text.split('.').all(is_part)
}

fn is_word(text: &str, anywhere: fn(char) -> bool, inside: &str) -> bool {
    text.starts_with(anywhere)
        && text.ends_with(anywhere)
        && text.chars().all(|c| anywhere(c) || inside.contains(c))
}

/// Fails unless NFD accepts labels that have this before their slash.
pub fn check_namespace(namespace: &str) -> Result<()> {
    ensure!(is_domain(namespace), "{namespace:?} is not a lower-case DNS name such as gpu.intel.com");
    let under =
        |domain: &str| namespace.strip_suffix(domain).is_some_and(|s| s.is_empty() || s.ends_with('.'));
    ensure!(
        !under("kubernetes.io") || under("feature.node.kubernetes.io") || under("profile.node.kubernetes.io"),
        "NFD refuses labels under {namespace}; use a domain of your own"
    );
    Ok(())
}

/// Spreads `value` over `name`, `name2`, `name3`... as Intel's tools do: each piece ends at the
/// last letter or digit that fits, and each but the first starts with an added `Z`.
pub fn split(namespace: &str, name: &str, value: &str) -> Result<Vec<Label>> {
    let mut labels = Vec::new();
    let mut rest = value;
    loop {
        let (name, mark) = match labels.len() {
            0 => (name.to_owned(), ""),
            earlier => (format!("{name}{}", earlier + 1), "Z"),
        };
        let room = MAX_VALUE - mark.len();
        let last_fit = || rest.as_bytes()[..room].iter().rposition(u8::is_ascii_alphanumeric);
        let end = if rest.len() <= room { rest.len() } else { last_fit().map_or(rest.len(), |at| at + 1) };
        labels.push(Label::try_new(namespace, &name, format!("{mark}{}", &rest[..end]))?);
        rest = &rest[end..];
        if rest.is_empty() {
            return Ok(labels);
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn pieces(value: &str) -> Vec<String> {
        split("example.com", "x", value).unwrap().into_iter().map(|label| label.value).collect()
    }

    #[test]
    fn pieces_are_as_long_as_intels() {
        let lengths = |n| pieces(&"a".repeat(n)).iter().map(String::len).collect_vec();
        assert_eq!(
            [0, 63, 64, 125, 126].map(lengths),
            [vec![0], vec![63], vec![63, 2], vec![63, 63], vec![63, 63, 2]]
        );
        assert_eq!(pieces(&format!("{}_b", "a".repeat(62)))[1], "Z_b");
    }

    #[test]
    fn split_links_are_valid_and_rejoin() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let count = rng.usize(..80);
            let mut tile = || format!("{}.{}", rng.u32(..300), rng.u32(..12));
            let value = (0..count).map(|_| format!("{}-{}", tile(), tile())).join("_");
            let labels = split("gpu.intel.com", "xe-links", &value).unwrap();
            let mut joined = labels[0].value.clone();
            for (label, number) in labels[1..].iter().zip(2..) {
                assert_eq!(label.key, format!("gpu.intel.com/xe-links{number}"));
                assert!(label.value.len() <= 63 && label.value.ends_with(|c: char| c.is_ascii_digit()));
                joined += label.value.strip_prefix('Z').unwrap();
            }
            assert_eq!(joined, value);
        }
    }

    #[test]
    fn what_nfd_would_drop_is_refused() {
        for value in ["-1", "0,1", "0000:3b:00.0", "a_", "a\nb=c", "é", &"a".repeat(64)] {
            assert!(Label::try_new("example.com", "x", value).is_err(), "{value}");
        }
        for namespace in ["", "Example.com", "a..b", "a/b", "a_b", "kubernetes.io", "topology.kubernetes.io"]
        {
            assert!(check_namespace(namespace).is_err(), "{namespace}");
        }
        for namespace in
            ["a", "feature.node.kubernetes.io", "x.profile.node.kubernetes.io", "mykubernetes.io"]
        {
            check_namespace(namespace).unwrap();
        }
        assert!(split("example.com", "x", &format!("a{}b", "_".repeat(200))).is_err());
    }
}
