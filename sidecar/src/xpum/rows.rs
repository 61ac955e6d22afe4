//! Collects what the kept lines say, whatever their order and however often they say it.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow};
use linkmap::{
    pci::Address,
    topology::{MAX_DEVICES, MAX_LANES},
};
use prometheus_parse::{Sample, Scrape, Value};
use regex::{Captures, Regex};

use super::line_filter::{PORT_STATUS, PORT_STATUS_TYPE, TOPOLOGY};
use crate::{
    failure::{Cause, Failure},
    xe_links::{Tile, XeLink},
};

const DIRECT_LINK: f64 = 1.0;
const DEGRADED_OR_FAILED: [f64; 2] = [1.0, 2.0];

/// Holds the tiles, cards, links and faults that a body's rows state.
#[derive(Debug, Default, PartialEq)]
pub struct Rows {
    pub tiles: BTreeSet<Tile>,
    pub cards: BTreeMap<u32, CardFacts>,
    pub links: BTreeSet<XeLink>,
    /// Says whether a port is at fault, by device.
    pub ports: BTreeMap<Option<u32>, bool>,
    pub uncorrectable: BTreeSet<Option<Address>>,
    cells: BTreeSet<(Tile, Tile)>,
    pub promises_ports: bool,
}

/// Holds what the rows' labels say of one card.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardFacts {
    pub pci: Option<Address>,
    pub numa: Option<u32>,
    pub model: Option<String>,
}

impl Rows {
    pub fn parse(lines: &[u8]) -> Result<Self, Failure> {
        let text = str::from_utf8(lines).map_err(|_| Cause::NotMetrics.because("the body is not UTF-8"))?;
        let quoted = Regex::new(r#""(?:[^"\\]|\\.)*""#).map_err(|error| Cause::Malformed.because(error))?;
        let mut rows = Self::default();
        for line in text.lines() {
            if line.starts_with(PORT_STATUS_TYPE) {
                rows.promises_ports = true;
                continue;
            }
            Row::parse(line, &quoted).and_then(|row| rows.add(&row)).map_err(|error| {
                let start: String = line.chars().take(60).collect();
                Cause::Malformed.because(format!("the row that starts {start:?} is malformed: {error:#}"))
            })?;
            if rows.tiles.len() > MAX_DEVICES {
                return Err(
                    Cause::TooLarge.because(format!("the topology is over the limit of {MAX_DEVICES} tiles"))
                );
            }
        }
        Ok(rows)
    }

    /// Fails if rows are missing. A whole body has one for every ordered pair of tiles, and one for each
    /// device's ports.
    pub fn check_whole(&self) -> Result<(), Failure> {
        let (found, expected) = (self.cells.len(), self.tiles.len().pow(2));
        let devices: BTreeSet<_> = self.tiles.iter().map(|tile| Some(tile.device)).collect();
        let incomplete =
            |what| Err(Cause::Incomplete.because(format!("{what}; overlapping scrapes lose rows")));
        if found < expected && self.promises_ports && self.ports.is_empty() {
            Err(Cause::Cut.because(format!("the body is cut after {found} of {expected} topology rows")))
        } else if found < expected {
            incomplete(format!("the body has only {found} of {expected} topology rows"))
        } else if self.promises_ports && !devices.iter().eq(self.ports.keys()) {
            incomplete(format!(
                "the body has topology for {} devices but port status for {}",
                devices.len(),
                self.ports.len()
            ))
        } else {
            Ok(())
        }
    }

    fn add(&mut self, row: &Row) -> Result<()> {
        match row.sample.metric.as_str() {
            TOPOLOGY => self.add_cell(row)?,
            PORT_STATUS => {
                // A device that has lost all its topology rows is still described here.
                row.optional("device_id").into_iter().for_each(|device| self.describe(device, row));
                *self.ports.entry(row.optional("device_id")).or_default() |=
                    DEGRADED_OR_FAILED.contains(&row.value);
            }
            _ if row.text("type") == Some("uncorrectable") && row.value > 0.0 => {
                self.uncorrectable.insert(row.optional("pci_bdf"));
            }
            _ => {}
        }
        Ok(())
    }

    fn describe(&mut self, device: u32, row: &Row) {
        let card = self.cards.entry(device).or_default();
        card.pci = card.pci.max(row.optional("pci_bdf"));
        // An unknown node is -1, printed as unsigned.
        card.numa =
            card.numa.max(row.optional::<i32>("local_numa_index").and_then(|node| node.try_into().ok()));
        card.model = card.model.take().max(row.optional("dev_name").filter(|name: &String| !name.is_empty()));
    }

    fn add_cell(&mut self, row: &Row) -> Result<()> {
        let local = Tile { device: row.number("local_device_id")?, tile: row.number("local_subdevice_id")? };
        let remote =
            Tile { device: row.number("remote_device_id")?, tile: row.number("remote_subdevice_id")? };
        self.tiles.extend([local, remote]);
        self.cells.insert((local, remote));

        self.describe(local.device, row);
        anyhow::ensure!(row.value.is_finite(), "its value is not a number");

        let lanes = ["lane_count", "lan_count"].into_iter().find(|key| row.text(key).is_some());
        if let Some(key) = lanes.filter(|_| row.value == DIRECT_LINK && local != remote) {
            let lanes = row.number(key)?;
            anyhow::ensure!(lanes <= MAX_LANES, "{lanes} lanes are over the limit of {MAX_LANES}");
            let on_subdevice =
                row.text("local_on_subdevice").is_none_or(|text| text.eq_ignore_ascii_case("true"));
            self.links.insert(XeLink { ends: (local.min(remote), local.max(remote)), lanes, on_subdevice });
        }
        Ok(())
    }
}

struct Row {
    sample: Sample,
    value: f64,
}

impl Row {
    /// Parses one line. prometheus-parse splits labels with no regard for quotes, so values that would
    /// mislead it are blanked first; we need none of those. It drops a bad line silently, so it gets one at a
    /// time.
    fn parse(line: &str, quoted: &Regex) -> Result<Self> {
        let guarded = quoted.replace_all(line, |value: &Captures| {
            if value[0].contains([',', '=', '}', '\\']) { "\"\"".to_owned() } else { value[0].to_owned() }
        });
        let sample = Scrape::parse([Ok(guarded.into_owned())].into_iter())?.samples.pop();
        match sample {
            Some(sample @ Sample { value: Value::Untyped(value), .. }) => Ok(Self { sample, value }),
            _ => Err(anyhow!("it is not a whole sample")),
        }
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.sample.labels.iter().find(|(name, _)| name.trim() == key).map(|(_, value)| value.as_str())
    }

    fn optional<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }

    fn number(&self, key: &str) -> Result<u32> {
        self.optional(key).with_context(|| format!("{key} is missing or not a whole number"))
    }
}
