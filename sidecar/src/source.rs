//! Where readings come from.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use linkmap::topology::{Parsed, Topology};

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
    SavedBody(PathBuf),
    TopologyFile(PathBuf),
    Library(ProbeThread),
}

impl Source {
    pub fn new(input: &Input) -> Result<Self> {
        let vendor = input.source.unwrap_or(Vendor::Intel);
        let (name, place, kind) = match &input.from {
            Some(path) if is_topology_file(path)? => (
                input.source.map_or("file", Vendor::name),
                path.display().to_string(),
                Kind::TopologyFile(path.clone()),
            ),
            Some(path) if vendor != Vendor::Intel => {
                bail!("{} is not a topology file, as --source {} needs", path.display(), vendor.name())
            }
            None if vendor != Vendor::Intel => {
                ensure!(input.url.is_none(), "--url applies to --source intel only");
                (
                    vendor.name(),
                    format!("the {} driver", vendor.name()),
                    Kind::Library(ProbeThread::start(vendor, input)?),
                )
            }
            Some(path) => (Vendor::Intel.name(), path.display().to_string(), Kind::SavedBody(path.clone())),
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
            Kind::SavedBody(path) => self.interpreter.accept(sift_file(path)),
            Kind::Library(probe) => probe.read().await.map(Arc::new),
            Kind::TopologyFile(path) => {
                let Parsed { topology, warnings } =
                    Topology::load(path).map_err(|error| Cause::File.because(error))?;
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

fn is_topology_file(path: &Path) -> Result<bool> {
    let unreadable = || format!("cannot read {}", path.display());
    // It is opened again for each reading, which a pipe would not survive.
    ensure!(
        path.metadata().with_context(unreadable)?.is_file(),
        "--from {}: not a regular file",
        path.display()
    );
    let mut head = Vec::new();
    File::open(path).and_then(|file| file.take(4096).read_to_end(&mut head)).with_context(unreadable)?;
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    Ok(is_json || head.into_iter().find(u8::is_ascii_graphic) == Some(b'{'))
}

fn sift_file(path: &Path) -> Result<Sieve, Failure> {
    let text = linkmap::text::read(path).map_err(|error| Cause::File.because(error))?;
    let mut sieve = Sieve::default();
    sieve.push(text.as_bytes())?;
    Ok(sieve)
}
