//! Reads the file that `--from` names, and tells its format.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::{
    failure::{Cause, Failure},
    xpum::{self, LineFilter, ScrapeParser, Scraped},
};
use crate::{
    host::text,
    model::{
        Topology,
        topology::{
            file::{TopologyFile, is_topology_file},
            matrix::Matrix,
        },
    },
    source,
};

/// A file, which is read again for each reading.
pub struct InputFile {
    path: PathBuf,
    pub format: Format,
    /// The text of a pipe, which can be read only once.
    piped: Option<String>,
}

/// Says what a file held when it was first read.
#[derive(Clone, Copy)]
pub enum Format {
    /// It is a topology file, or what `show --json` prints, which may name a vendor's source.
    Topology { source: Option<&'static str> },
    /// It is the matrix of the tool for this source's cards.
    Matrix { source: &'static str },
    /// It is taken for a saved /metrics body, whose reader says what is wrong if it is none.
    Other,
}

/// The part of what `show --json` prints that describes the node.
#[derive(Deserialize)]
struct Shown<'a> {
    source: Option<String>,
    #[serde(borrow)]
    topology: &'a RawValue,
    labels: Option<BTreeMap<String, IgnoredAny>>,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let text = text::read(path)?;
        let format = if is_topology_file(path, &text) {
            let find = |name: String| {
                let source = source::find(&name.to_lowercase());
                source.with_context(|| format!("{}: unknown source {name:.80?}", path.display()))
            };
            let source = Shown::find(&text).and_then(|shown| shown.source).map(find).transpose()?;
            Format::Topology {
                source: source.filter(|source| source.works_without_keys).map(|source| source.name),
            }
        } else if text.contains(xpum::TOPOLOGY) {
            Format::Other
        } else {
            let matrix = Matrix::find(&text).with_context(|| path.display().to_string())?;
            matrix.map_or(Format::Other, |matrix| Format::Matrix { source: matrix.source })
        };
        Ok(Self { path: path.to_owned(), format, piped: (!path.is_file()).then_some(text) })
    }

    /// Reads the topology in it, whatever its format.
    pub fn topology(&self) -> Result<TopologyFile> {
        let place = || self.path.display().to_string();
        match self.format {
            Format::Topology { .. } => {
                let text = self.text()?;
                let Some(shown) = Shown::find(&text) else { return Topology::parse_from(&self.path, &text) };
                let mut file = Topology::parse_from(&self.path, shown.topology.get())?;
                if shown.has_unknown_links() {
                    let warning =
                        "its driver had not reported all links, and the missing ones count as absent";
                    file.warnings.push(format!("{}: {warning}", place()));
                }
                Ok(file)
            }
            Format::Matrix { .. } => {
                let Matrix { topology, warnings, .. } = Matrix::parse(&self.text()?).with_context(place)?;
                let warnings = warnings.iter().map(|warning| format!("{}: {warning}", place())).collect();
                Ok(TopologyFile { topology, warnings })
            }
            Format::Other => {
                // A saved body cannot change, so one with missing rows agrees with itself.
                let mut parser = ScrapeParser::default();
                (1..xpum::AGREEING_SCRAPES).for_each(|_| drop(parser.accept(self.filter_lines())));
                let Scraped { topology, warnings, .. } =
                    parser.accept(self.filter_lines()).with_context(place)?;
                Ok(TopologyFile { topology, warnings })
            }
        }
    }

    /// Lists the positions in its `topology` of the cards that the plugin would offer only in partitions.
    pub fn partitioned_cards(&self, topology: &Topology) -> Result<Vec<usize>> {
        Ok(match self.format {
            Format::Matrix { .. } => Matrix::parse(&self.text()?)?.in_mig_mode,
            Format::Topology { source: Some(_) } => {
                topology.devices.iter().positions(|card| card.partitions.is_some()).collect()
            }
            // A `file` rule offers each device whole.
            Format::Topology { source: None } | Format::Other => Vec::new(),
        })
    }

    /// Reads it as a /metrics body.
    pub fn filter_lines(&self) -> Result<LineFilter, Failure> {
        let mut filter = LineFilter::default();
        filter.push(self.text().map_err(|error| Cause::File.because(error))?.as_bytes())?;
        Ok(filter)
    }

    fn text(&self) -> Result<String> {
        self.piped.clone().map_or_else(|| text::read(&self.path), Ok)
    }
}

impl<'a> Shown<'a> {
    /// Returns nothing for a topology file, which has no key `topology` but perhaps as a mistake.
    fn find(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|shown: &Self| shown.topology.get().contains("\"version\""))
    }

    /// Says whether its labels count the cards but give no mesh size.
    fn has_unknown_links(&self) -> bool {
        let has = |name| self.labels.iter().flat_map(BTreeMap::keys).any(|key| key.ends_with(name));
        has(".count") && !has(".mesh-size")
    }
}
