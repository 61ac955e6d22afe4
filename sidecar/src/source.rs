//! Where readings come from.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use linkmap::topology::{Topology, file::TopologyFile};

use crate::{
    args::{Input, Vendor},
    failure::{Cause, Failure},
    http::Exporter,
    probe::ProbeThread,
    reading::Reading,
    xe_links,
    xpum::{self, Interpreter, Sieve},
};

pub struct Source {
    /// What the labels and files are named after.
    pub name: &'static str,
    /// For messages.
    pub place: String,
    kind: Kind,
    interpreter: Interpreter,
}

enum Kind {
    Exporter(Exporter),
    SavedBody(Saved),
    TopologyFile(Saved),
    Library(ProbeThread),
}

impl Source {
    pub fn new(input: &Input) -> Result<Self> {
        let vendor = input.source.unwrap_or(Vendor::Intel);
        let (name, place, kind) = match input.from.as_deref().map(Saved::open).transpose()? {
            Some(file) if file.is_topology => (
                input.source.map_or("file", Vendor::name),
                file.path.display().to_string(),
                Kind::TopologyFile(file),
            ),
            Some(file) => {
                let place = file.path.display().to_string();
                ensure!(
                    vendor == Vendor::Intel,
                    "{place} is not a topology file, as --source {} needs",
                    vendor.name()
                );
                (vendor.name(), place, Kind::SavedBody(file))
            }
            None if vendor != Vendor::Intel => {
                ensure!(input.url.is_none(), "--url applies to --source intel only");
                (
                    vendor.name(),
                    format!("the {} driver", vendor.name()),
                    Kind::Library(ProbeThread::start(vendor, input)?),
                )
            }
            None => {
                let exporter = Exporter::new(input)?;
                (vendor.name(), exporter.url().to_string(), Kind::Exporter(exporter))
            }
        };
        Ok(Self { name, place, kind, interpreter: Interpreter::default() })
    }

    pub async fn read(&mut self) -> Result<Arc<Reading>, Failure> {
        match &mut self.kind {
            Kind::Exporter(exporter) => self.interpreter.accept(exporter.scrape().await),
            Kind::SavedBody(file) => self.interpreter.accept(file.sift()),
            Kind::Library(probe) => probe.read().await.map(Arc::new),
            Kind::TopologyFile(file) => {
                let TopologyFile { topology, warnings } = Topology::parse_from(&file.path, &file.text()?)
                    .map_err(|error| Cause::File.because(error))?;
                let xe_links = (self.name == Vendor::Intel.name()).then(|| xe_links::of_topology(&topology));
                Ok(Arc::new(Reading { topology, xe_links, warnings }))
            }
        }
    }

    /// For a single run, which cannot wait for later readings to confirm a body with holes.
    pub async fn read_settled(&mut self) -> Result<Arc<Reading>> {
        let mut result = self.read().await;
        for _ in 1..xpum::AGREEING_SCRAPES {
            if result.as_ref().is_err_and(|failure| failure.cause == Cause::Incomplete) {
                result = self.read().await;
            }
        }
        result.map_err(|failure| anyhow::anyhow!(self.describe(&failure)))
    }

    pub fn describe(&self, failure: &Failure) -> String {
        if matches!(failure.cause, Cause::File | Cause::Driver) {
            failure.to_string()
        } else {
            format!("{}: {failure}", self.place)
        }
    }
}

/// The file that `--from` names.
struct Saved {
    path: PathBuf,
    is_topology: bool,
    /// A pipe can be read only once.
    piped: Option<String>,
}

impl Saved {
    fn open(path: &Path) -> Result<Self> {
        let text = linkmap::text::read(path)?;
        let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let is_topology = is_json || text.trim_start().starts_with('{');
        Ok(Self { path: path.to_owned(), is_topology, piped: (!path.is_file()).then_some(text) })
    }

    fn text(&self) -> Result<String, Failure> {
        self.piped
            .clone()
            .map_or_else(|| linkmap::text::read(&self.path), Ok)
            .map_err(|error| Cause::File.because(error))
    }

    fn sift(&self) -> Result<Sieve, Failure> {
        let mut sieve = Sieve::default();
        sieve.push(self.text()?.as_bytes())?;
        Ok(sieve)
    }
}
