//! Takes readings from xpumanager, from a source's scanner, or from the file that `--from` names.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use linkmap::{
    edits::Access,
    history::{Histories, History},
    scan::Source as _,
    settings::SourceInfo,
    source::{file, intel},
    topology::{Link, Topology, file::TopologyFile},
};

use crate::{
    args::Args,
    failure::{Cause, Failure},
    http::Exporter,
    reading::Reading,
    scan_thread::ScanThread,
    xe_links,
    xpum::{self, LineFilter, ScrapeParser},
};

/// Intel's links are not in sysfs, so the sidecar scrapes xpumanager and does not use that source's scanner.
const INTEL: &SourceInfo = &intel::Settings::INFO;

/// Takes readings of one source.
pub struct Reader {
    /// Names the source, after which the labels and files are named.
    pub name: &'static str,
    /// Says where readings come from, for messages.
    pub place: String,
    kind: Kind,
    parser: ScrapeParser,
    history: History,
}

enum Kind {
    Exporter(Exporter),
    SavedBody(InputFile),
    TopologyFile(InputFile),
    Scanner(ScanThread),
}

impl Reader {
    /// Sets up the source. `access` says whether its history may be written.
    pub fn new(args: &Args, access: Access) -> Result<Self> {
        let (input, source) = (&args.input, args.input.source.unwrap_or(INTEL));
        let histories = match input.from {
            Some(_) => Histories::default(),
            None => Histories::in_files(args.features_dir(), "sidecar", access),
        };
        let (name, place, kind) = match input.from.as_deref().map(InputFile::open).transpose()? {
            Some(file) if file.is_topology => {
                let name = input.source.unwrap_or(&file::Settings::INFO).name;
                (name, file.path.display().to_string(), Kind::TopologyFile(file))
            }
            Some(file) => {
                let place = file.path.display().to_string();
                ensure!(source == INTEL, "{place} is not a topology file, as --source {} needs", source.name);
                (source.name, place, Kind::SavedBody(file))
            }
            None if source == INTEL => {
                let exporter = Exporter::new(input)?;
                (source.name, exporter.url().to_string(), Kind::Exporter(exporter))
            }
            None => {
                ensure!(input.url.is_none(), "--url applies to --source intel only");
                (
                    source.name,
                    format!("the {} driver", source.name),
                    Kind::Scanner(ScanThread::start(source, input, histories.clone())?),
                )
            }
        };
        let history = histories.of(name);
        Ok(Self { name, place, kind, parser: ScrapeParser::new(history.clone()), history })
    }

    /// Returns the widest link that each pair of the reading's cards has had since the boot.
    pub fn widest_links(&self, reading: &Reading) -> Vec<Link> {
        let topology = &reading.topology;
        self.history.update(|known| {
            // A scanner notes its links itself, also those of cards that the reading leaves out.
            if !matches!(self.kind, Kind::Scanner(_)) {
                known.note_links(topology);
            }
            let is_listed =
                |link: &&Link| topology.position(&link.a).and(topology.position(&link.b)).is_some();
            known.widest_links.iter().filter(is_listed).cloned().collect()
        })
    }

    pub async fn read(&mut self) -> Result<Arc<Reading>, Failure> {
        match &mut self.kind {
            Kind::Exporter(exporter) => self.parser.accept(exporter.scrape().await),
            Kind::SavedBody(file) => self.parser.accept(file.filter_lines()),
            Kind::Scanner(thread) => thread.read().await.map(Arc::new),
            Kind::TopologyFile(file) => {
                let TopologyFile { topology, warnings } = Topology::parse_from(&file.path, &file.text()?)
                    .map_err(|error| Cause::File.because(error))?;
                let xe_links = (self.name == INTEL.name).then(|| xe_links::of_topology(&topology));
                Ok(Arc::new(Reading { topology, xe_links, warnings }))
            }
        }
    }

    /// Takes a reading for a single run, and repeats at once the scrapes that must confirm a body with
    /// missing rows.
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

/// Holds the file that `--from` names.
struct InputFile {
    path: PathBuf,
    is_topology: bool,
    /// Holds the text of a pipe, which can be read only once.
    piped: Option<String>,
}

impl InputFile {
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

    fn filter_lines(&self) -> Result<LineFilter, Failure> {
        let mut filter = LineFilter::default();
        filter.push(self.text()?.as_bytes())?;
        Ok(filter)
    }
}
