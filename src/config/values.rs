//! Defines the values of keys that are checked as they are read.

use anyhow::Error;
use serde::Deserialize;

use crate::labels;

/// A name that the kubelet accepts for a resource.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ResourceName(String);

impl ResourceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ResourceName {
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
