//! Reads the file that `--from` names, and tells its format.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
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
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let text = text::read(path)?;
        let format = if is_topology_file(path, &text) {
            let source = Shown::find(&text).and_then(|shown| source::find(&shown.source?));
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
                Topology::parse_from(
                    &self.path,
                    Shown::find(&text).map_or(&text, |shown| shown.topology.get()),
                )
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
}
