//! Collects what the kept lines say, whatever their order and however often they say it.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use prometheus_parse::{Sample, Scrape, Value};
use regex::{Captures, Regex};

use super::line_filter::{PORT_STATUS, PORT_STATUS_TYPE, TOPOLOGY};
use crate::{
    input::failure::{Cause, Failure},
    model::{Address, DeviceInfo, MAX_DEVICES, MAX_LANES},
};

const DIRECT_LINK: f64 = 1.0;
/// These are the other kinds of connection that xpumanager knows. It gives -1 when it cannot tell.
const NO_DIRECT_LINK: [f64; 5] = [0.0, 2.0, 3.0, 4.0, 5.0];
const DEGRADED: f64 = 1.0;
const FAILED: f64 = 2.0;
const HEALTHY_OR_DISABLED: [f64; 2] = [0.0, 3.0];
/// A card has two counters for each tile, and two for their sum.
const MAX_COUNTERS: usize = 16 * MAX_DEVICES;
/// A card has eight ports on each of two tiles.
const MAX_PORTS: usize = 16;
/// The names of cards and counters are kept in the history, and in several copies.
const MAX_NAME: usize = 256;

/// Identifies a tile by xpumanager's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tile {
    pub device: u32,
    pub tile: u32,
}

/// Describes a direct link as one of its ends reports it, with the lower tile first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct XeLink {
    pub ends: (Tile, Tile),
    pub lanes: u32,
    pub on_subdevice: bool,
}

/// Says how the worst of a card's ports stands. A fault lists the ports that xpumanager names, such as `Tile0-3`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortStatus {
    Working,
    Degraded(Vec<String>),
    Failed(Vec<String>),
}

/// The tiles, cards, links and faults that a body's rows state.
#[derive(Debug, Default, PartialEq)]
pub struct Rows {
    pub tiles: BTreeSet<Tile>,
    cards: BTreeMap<u32, DeviceInfo>,
    pub links: BTreeSet<XeLink>,
    /// Maps a device to the kernel's name for it, such as `card1`.
    pub kernel_names: BTreeMap<u32, String>,
    /// Says by device how its ports stand, if that is known.
    pub ports: BTreeMap<Option<u32>, Option<PortStatus>>,
    /// Says by card and counter whether there have been uncorrectable errors.
    pub errors: BTreeMap<(Option<Address>, String), bool>,
    /// Lists the ordered pairs of tiles that have a row, and whether it says in full how they are connected.
    cells: BTreeMap<(Tile, Tile), bool>,
    promises_ports: bool,
    /// Is true if two rows give one device different names or addresses.
    disagrees: bool,
}

/// Returns the id of the card that xpumanager gives this number.
pub fn device_id(number: u32) -> String {
    format!("gpu{number}")
}

/// Returns the number from which `device_id` made an id.
pub fn device_number(id: &str) -> Option<u32> {
    id.strip_prefix("gpu")?.parse().ok()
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
            if rows.tiles.len().max(rows.cards.len()) > MAX_DEVICES || rows.errors.len() > MAX_COUNTERS {
                return Err(Cause::TooLarge.because(format!(
                    "the body is over the limit of {MAX_DEVICES} tiles or {MAX_COUNTERS} error counters"
                )));
            }
        }
        Ok(rows)
    }

    /// Lists the cards of the topology, each with its number.
    pub fn devices(&self) -> impl Iterator<Item = (u32, DeviceInfo)> {
        self.tiles.iter().map(|tile| tile.device).dedup_with_count().map(|(tiles, number)| {
            let info = self.cards.get(&number).cloned().unwrap_or_else(|| DeviceInfo::new(device_id(number)));
            (number, DeviceInfo { tiles: Some(tiles as u32), ..info })
        })
    }

    /// Returns a card's key in the history. That is its address, since the numbers shift when a card is lost.
    pub fn key(&self, number: u32) -> String {
        self.cards.get(&number).and_then(|card| card.pci).map_or_else(|| device_id(number), String::from)
    }

    /// Says whether the rows leave it open how one of this device's tiles is connected to any other.
    pub fn has_unknown_links(&self, number: u32) -> bool {
        let is_known = |a, b| self.cells.get(&(a, b)) == Some(&true);
        let own = self.tiles.iter().filter(|tile| tile.device == number);
        own.cartesian_product(&self.tiles)
            .any(|(&a, &b)| a.device != b.device && !is_known(a, b) && !is_known(b, a))
    }

    /// Fails if rows are missing. A whole body has one for every ordered pair of tiles, and one for each
    /// device's ports.
    pub fn check_whole(&self) -> Result<(), Failure> {
        let (found, expected) = (self.cells.len(), self.tiles.len().pow(2));
        let devices: BTreeSet<_> = self.tiles.iter().map(|tile| Some(tile.device)).collect();
        let readable = self.cells.values().filter(|&&is_readable| is_readable).count();
        let counted_cards = self.errors.keys().filter_map(|(pci, _)| *pci).dedup().count();
        let incomplete =
            |what| Err(Cause::Incomplete.because(format!("{what}; overlapping scrapes lose rows")));
        let lacks_its_end = self.ports.is_empty() && (self.promises_ports || counted_cards > devices.len());
        if found < expected && lacks_its_end {
            Err(Cause::Cut.because(format!("the body is cut after {found} of {expected} topology rows")))
        } else if expected == 1 && lacks_its_end {
            // By itself that row looks like a whole node of one card.
            Err(Cause::Cut.because("the body is cut after its first topology row"))
        } else if readable < expected {
            incomplete(format!("the body has only {readable} of {expected} topology rows"))
        } else if self.disagrees {
            incomplete("the body's rows disagree about a card".into())
        } else if self.promises_ports && !devices.iter().eq(self.ports.keys()) {
            let (devices, ports) = (devices.len(), self.ports.len());
            incomplete(format!("the body has topology for {devices} devices but port status for {ports}"))
        } else {
            Ok(())
        }
    }

    fn add(&mut self, row: &Row) -> Result<()> {
        let longest = row.sample.metric.len().max(row.text("dev_name").map_or(0, str::len));
        ensure!(longest <= MAX_NAME, "its name or its dev_name is over the limit of {MAX_NAME} bytes");
        match row.sample.metric.as_str() {
            TOPOLOGY => self.add_cell(row)?,
            PORT_STATUS => {
                // A device that has lost all its topology rows is still described here.
                let device = row.optional("device_id");
                device.into_iter().for_each(|device| self.describe(device, row));
                let status = self.ports.entry(device).or_default();
                *status = status.take().max(row.port_status());
            }
            metric
                if row.text("type") == Some("uncorrectable") && (0.0..f64::INFINITY).contains(&row.value) =>
            {
                let counter = match row.text("sub_dev").map(str::parse::<u32>) {
                    None => metric.into(),
                    Some(Ok(tile)) => format!("{metric} of tile {tile}"),
                    Some(Err(_)) => return Ok(()),
                };
                *self.errors.entry((row.optional("pci_bdf"), counter)).or_default() |= row.value > 0.0;
            }
            _ => {}
        }
        Ok(())
    }

    fn describe(&mut self, device: u32, row: &Row) {
        let card = self.cards.entry(device).or_insert_with(|| DeviceInfo::new(device_id(device)));
        let pci = row.optional("pci_bdf");
        let model = row.optional("dev_name").filter(|name: &String| !name.is_empty());
        self.disagrees |= card.pci.zip(pci).is_some_and(|(a, b)| a != b)
            || card.model.as_ref().zip(model.as_ref()).is_some_and(|(a, b)| a != b);
        card.pci = card.pci.max(pci);
        // An unknown node is -1, printed as unsigned.
        card.numa =
            card.numa.max(row.optional::<i32>("local_numa_index").and_then(|node| node.try_into().ok()));
        card.model = card.model.take().max(model);
        if let Some(index) =
            row.text("dev_file").and_then(|name| name.strip_prefix("card")?.parse::<u32>().ok())
        {
            let name = self.kernel_names.entry(device).or_default();
            *name = format!("card{index}").max(std::mem::take(name));
        }
    }

    fn add_cell(&mut self, row: &Row) -> Result<()> {
        let local = Tile { device: row.number("local_device_id")?, tile: row.number("local_subdevice_id")? };
        let remote =
            Tile { device: row.number("remote_device_id")?, tile: row.number("remote_subdevice_id")? };
        self.tiles.extend([local, remote]);
        self.describe(local.device, row);
        ensure!(row.value.is_finite(), "its value is not a number");

        let lanes = ["lane_count", "lan_count"].into_iter().find(|key| row.text(key).is_some());
        let subdevice = row.text("local_on_subdevice");
        let states_subdevice = subdevice
            .is_some_and(|text| ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word)));
        *self.cells.entry((local, remote)).or_default() |= NO_DIRECT_LINK.contains(&row.value)
            || row.value == DIRECT_LINK && lanes.is_some() && states_subdevice;
        if let Some(key) = lanes.filter(|_| row.value == DIRECT_LINK && local != remote) {
            let lanes = row.number(key)?;
            ensure!(lanes <= MAX_LANES, "{lanes} lanes are over the limit of {MAX_LANES}");
            let on_subdevice = subdevice.is_none_or(|text| text.eq_ignore_ascii_case("true"));
            self.links.insert(XeLink { ends: (local.min(remote), local.max(remote)), lanes, on_subdevice });
        }
        Ok(())
    }
}

struct Row<'a> {
    line: &'a str,
    sample: Sample,
    value: f64,
}

impl<'a> Row<'a> {
    /// Parses one line. prometheus-parse splits labels with no regard for quotes, so values that would
    /// mislead it are blanked first; we need none of those. It drops a bad line silently, so it gets one at a
    /// time.
    fn parse(line: &'a str, quoted: &Regex) -> Result<Self> {
        let guarded = quoted.replace_all(line, |value: &Captures| {
            if value[0].contains([',', '=', '}', '\\']) { "\"\"".to_owned() } else { value[0].to_owned() }
        });
        let sample = Scrape::parse([Ok(guarded.into_owned())].into_iter())?.samples.pop();
        match sample {
            Some(sample @ Sample { value: Value::Untyped(value), .. }) => Ok(Self { line, sample, value }),
            _ => Err(anyhow!("it is not a whole sample")),
        }
    }

    /// Reads a row of port status. Its description has a sentence for each state that some ports are in.
    fn port_status(&self) -> Option<PortStatus> {
        let is_port = |word: &&str| {
            let numbers = word.strip_prefix("Tile").and_then(|numbers| numbers.split_once('-'));
            numbers.is_some_and(|(tile, port)| tile.parse::<u8>().and(port.parse::<u8>()).is_ok())
        };
        let ports = |other_states: &[&str]| {
            let sentences = self
                .line
                .split("Ports")
                .filter(|text| !other_states.iter().any(|state| text.contains(state)));
            let words = sentences.flat_map(|text| text.split([' ', ',', '.', '"']));
            words.filter(is_port).take(MAX_PORTS).map(String::from).collect()
        };
        match self.value {
            DEGRADED => Some(PortStatus::Degraded(ports(&["configured down"]))),
            FAILED => Some(PortStatus::Failed(ports(&["configured down", "degradation"]))),
            value => HEALTHY_OR_DISABLED.contains(&value).then_some(PortStatus::Working),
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
