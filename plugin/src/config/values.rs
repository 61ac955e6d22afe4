//! Values that are checked as they are read, so that a mistake is reported with its line.

use anyhow::{Context, Error, ensure};
use linkmap::labels;
use regex::Regex;
use serde::Deserialize;

/// A name that the kubelet accepts for a resource.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let (domain, name) = text.split_once('/').unwrap_or_default();
        // Quotas put this before the name, and the result must still be a label key.
        let problem = if !labels::is_domain(&format!("requests.{domain}")) {
            "it must be a lower-case domain, a slash and a name, such as example.com/accel"
        } else if domain.ends_with("kubernetes.io") || domain.starts_with("requests.") {
            "Kubernetes reserves that domain"
        } else if !labels::is_name(name) {
            "after the slash it may have up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
        } else {
            return Ok(Self(text));
        };
        anyhow::bail!("invalid resource name {text:?}: {problem}")
    }
}

/// The `kind` of a CDI spec: a vendor and a class, such as nvidia.com/gpu.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CdiKind(String);

impl CdiKind {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for CdiKind {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphabetic())
                && part.ends_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            text.split_once('/').is_some_and(|(vendor, class)| is_part(vendor) && is_part(class)),
            "invalid CDI kind {text:?}: it must be a vendor, a slash and a class, such as nvidia.com/gpu"
        );
        Ok(Self(text))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub Regex);

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Regex::new(&text).map(Self).map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            anyhow::anyhow!("invalid regex {text:?}: {cause}")
        })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

/// A size in MiB, above zero.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mib(pub u64);

impl TryFrom<String> for Mib {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let problem = || format!("size {text:?} is not a whole number of MiB; write it as 256Mi or 1Gi");
        let bytes = linkmap::quantity::parse(&text).with_context(problem)?;
        ensure!(bytes > 0 && bytes % (1 << 20) == 0, problem());
        Ok(Self(bytes >> 20))
    }
}
