//! Parses and prints PCI addresses.

use std::{fmt, str::FromStr};

use anyhow::{Context, Error};
use serde::{Deserialize, Serialize};

/// A PCI address as numbers, because sysfs, NVML and people each spell it differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub function: u32,
}

impl Address {
    /// Reads an address as people type it, who leave out a domain of 0 as `lspci` does.
    pub fn from_typed(text: &str) -> Option<Self> {
        text.parse().or_else(|_| format!("0:{text}").parse()).ok()
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (domain, rest) = text.split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let (device, function) = rest.split_once('.')?;
            let hex = |part| u32::from_str_radix(part, 16).ok();
            let [domain, bus, device, function] = [hex(domain)?, hex(bus)?, hex(device)?, hex(function)?];
            Some(Self { domain, bus, device, function })
        };
        parse().with_context(|| format!("{text:?} is not a PCI address such as 0000:29:00.0"))
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_sysfs_one() {
        for text in ["0000:1a:00.0", "00000000:1A:00.0", "0:1a:0.0"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "0000:1a:00.0");
        }
        assert!("1a:00.0".parse::<Address>().is_err());
    }
}
