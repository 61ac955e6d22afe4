//! Reads the file that `--from` names, and tells its format.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linkmap::model::{
    Topology,
    topology::{
        file::{TopologyFile, is_topology_file},
        matrix::Matrix,
    },
};

use crate::{
    failure::{Cause, Failure},
    xpum::{self, LineFilter},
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
    Topology,
    /// It is the matrix of the tool for this source's cards.
    Matrix {
        source: &'static str,
    },
    /// It is taken for a saved /metrics body, whose reader says what is wrong if it is none.
    Other,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let text = linkmap::host::text::read(path)?;
        let format = if is_topology_file(path, &text) {
            Format::Topology
        } else if text.contains(xpum::TOPOLOGY) {
            Format::Other
        } else {
            let matrix = Matrix::find(&text).with_context(|| path.display().to_string())?;
            matrix.map_or(Format::Other, |matrix| Format::Matrix { source: matrix.source })
        };
        Ok(Self { path: path.to_owned(), format, piped: (!path.is_file()).then_some(text) })
    }

    /// Reads it as a topology file or a matrix.
    pub fn topology(&self) -> Result<TopologyFile> {
        let Format::Matrix { .. } = self.format else {
            return Topology::parse_from(&self.path, &self.text()?);
        };
        let matrix = Matrix::parse(&self.text()?).with_context(|| self.path.display().to_string())?;
        Ok(TopologyFile { topology: matrix.topology, warnings: Vec::new() })
    }

    /// Reads it as a /metrics body.
    pub fn filter_lines(&self) -> Result<LineFilter, Failure> {
        let mut filter = LineFilter::default();
        filter.push(self.text().map_err(|error| Cause::File.because(error))?.as_bytes())?;
        Ok(filter)
    }

    fn text(&self) -> Result<String> {
        self.piped.clone().map_or_else(|| linkmap::host::text::read(&self.path), Ok)
    }
}
